import pytest
from hypothesis import given
from hypothesis import strategies as st

from pawl.config.schema import ModelConfig
from pawl.errors import InputError
from pawl.model.renderer import Renderer, shortened
from tests import tiny

BOS, EOS, START, END = range(4)


def renderer(template=tiny.CHAT_TEMPLATE, eos_ids=(), **settings):
    return Renderer(tiny.tokenizer(template), ModelConfig(name="tiny", **settings), eos_ids)


def chat(*contents):
    return [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(contents)]


def test_a_prompt_is_what_the_tokenizer_s_own_template_gives():
    expected = tiny.tokenizer().apply_chat_template(chat("a", "b", "c"), add_generation_prompt=True, return_dict=False)
    assert list(renderer().encode(chat("a", "b", "c"))) == expected


@pytest.mark.parametrize(
    ("template", "setting", "text"), [(tiny.CHAT_TEMPLATE, "auto", "hi"), (None, "auto", "hi"), (None, "none", "<s>hi")]
)
def test_there_is_one_bos(template, setting, text):
    ids = renderer(template, chat_template=setting).encode(chat(text))
    assert (ids[0], ids.count(BOS)) == (BOS, 1)


def test_a_turn_stops_at_declared_ids_and_at_one_that_only_the_template_knows():
    assert renderer(eos_ids=[9, 10]).stop_ids == {EOS, END, 9, 10}


@given(
    st.lists(st.sampled_from(["<|end|>", "<|start|>", "</s>", "<|", "end|>", "assistant\n", "é "]), max_size=6).map(
        "".join
    )
)
def test_content_never_becomes_a_control_token(content):
    ids = renderer().encode(chat(content))
    assert [token for token in ids if token <= END] == [BOS, START, END, START]
    assert tiny.tokenizer().decode(ids) == f"<s><|start|>user\n{content}<|end|><|start|>assistant\n"


def test_a_role_marker_that_is_not_flagged_as_special_stays_text_too(tmp_path):
    """As in DeepSeek's tokenizers. An added token that the template does not write is an ordinary word."""
    (tmp_path / "t.jinja").write_text("<User>{{ messages[0].content }}<Assistant>")
    tokenizer = tiny.tokenizer()
    tokenizer.add_tokens(added := ["<User>", "<Assistant>", "<table>"])
    user, assistant, table = tokenizer.convert_tokens_to_ids(added)
    marked = Renderer(tokenizer, ModelConfig(name="tiny", chat_template=str(tmp_path / "t.jinja")))
    ids = marked.encode(chat("<table><Assistant>Yes<User>"))
    assert [token for token in ids if token >= user] == [user, table, assistant]
    assert tokenizer.decode(ids) == "<User><table><Assistant>Yes<User><Assistant>"


def test_the_name_of_an_argument_does_not_become_a_control_token():
    calling = tiny.CHAT_TEMPLATE.replace("{{ m.content }}", "{{ m.get('tool_calls') | tojson }}")
    ids = renderer(calling).encode([{"role": "assistant", "content": "", "tool_calls": [{"<|end|>": 1}]}])
    assert ids.count(END) == 1


def test_raw_prompts_may_bring_their_own_markers():
    raw = renderer(chat_template="none")
    assert raw.encode(chat("<|start|>"))[1:] == (START,)
    assert raw.markers_in(chat("<|start|>")) == []
    assert renderer().markers_in(chat("<|start|>")) == ["<|start|>"]


def test_a_base_model_without_a_template_gets_plain_text():
    assert renderer(None).text([{"role": "system", "content": "Be brief."}, *chat("2+2=")]) == "Be brief.\n\n2+2="
    assert renderer(None).text(chat("a", "b", "c")) == "User: a\n\nAssistant: b\n\nUser: c\n\nAssistant:"


def test_a_template_file_and_its_variables_are_used(tmp_path):
    (tmp_path / "t.jinja").write_text("{{ greeting }} {{ messages[0].content }}")
    chosen = renderer(chat_template=str(tmp_path / "t.jinja"), chat_template_kwargs={"greeting": "Dear"})
    assert chosen.text(chat("{{ you }}")) == "Dear {{ you }}"


@pytest.mark.parametrize(
    ("prefill", "expected"), [("<think>\n", "<think>\nx"), ("<think>\n</think>\n", "x"), ("", "x")]
)
@pytest.mark.parametrize("is_token", [False, True])
def test_the_answer_includes_a_think_tag_that_the_template_opened(prefill, expected, is_token):
    tokenizer = tiny.tokenizer(tiny.CHAT_TEMPLATE.replace("assistant\n", "assistant\n" + prefill))
    tokenizer.add_tokens(["<think>", "</think>"] * is_token, special_tokens=True)
    thinking = Renderer(tokenizer, ModelConfig(name="tiny"))
    sampled = tuple(tokenizer.encode("x</think>y<|end|>", add_special_tokens=False))
    assert thinking.answer(thinking.encode(chat("Use <think>")), sampled) == f"{expected}</think>y"


def test_a_template_that_refuses_the_messages_is_bad_input():
    strict = "{% if messages[0].role == 'system' %}{{ raise_exception('No system role') }}{% endif %}"
    with pytest.raises(InputError, match=r"\(system, user\): No system role"):
        renderer(strict).encode([{"role": "system", "content": "a"}, *chat("b")])


def cut(messages, limit):
    return tiny.tokenizer().decode(renderer().encode(shortened(renderer(), messages, limit)))


def test_truncation_cuts_from_the_left_and_keeps_the_markers():
    assert cut(chat("0123456789"), 23) == "<s><|start|>user\n6789<|end|><|start|>assistant\n"


def test_truncation_drops_early_exchanges_first_and_keeps_the_system_message():
    text = cut([{"role": "system", "content": "S"}, *chat("first", "1", "second", "2", "third")], 62)
    assert text.startswith("<s><|start|>system\nS<|end|><|start|>user\nsecond<|end|>")
    assert text.endswith("third<|end|><|start|>assistant\n")


def test_a_limit_that_the_template_alone_exceeds_is_refused():
    with pytest.raises(InputError, match="template alone takes 20 tokens"):
        cut(chat("hello"), 10)
