"""What rewards are shown of the tokens that a model wrote."""

from datetime import datetime

import pytest

from pawl.config.schema import ModelConfig
from pawl.errors import InputError
from pawl.model.renderer import Renderer
from pawl.text import after_reasoning
from pawl.types import Turn
from tests import tiny

HARMONY = (
    "{% for m in messages %}<|start|>{{ m.role }}{% if m.role == 'assistant' %}<|channel|>final{% endif %}<|message|>"
    "{{ m.content }}{{ '<|return|>' if loop.last and not add_generation_prompt else '<|end|>' }}{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant{% endif %}"
)
QUESTION = [{"role": "user", "content": "Well?"}]


def renderer(special=(), template=tiny.CHAT_TEMPLATE, embeddings=None, now=None, added=(), **settings):
    tokenizer = tiny.tokenizer(template)
    tokenizer.add_tokens(list(special), special_tokens=True)
    tokenizer.add_tokens(list(added))
    return Renderer(tokenizer, ModelConfig(name="tiny", **settings), (), embeddings, now)


def sampled(rendering, text):
    return tuple(rendering.tokenizer.encode(text, add_special_tokens=False))


def test_special_tokens_are_shown_unless_they_frame_the_turn():
    rendering = renderer(["<answer>", "</answer>", "<|score|>"])
    written = sampled(rendering, "<s><answer>7</answer><|start|><|score|><|end|>")
    assert rendering.answer(rendering.encode(QUESTION), written) == "<answer>7</answer><|score|>"


def test_gpt_oss_s_channels_are_shown_and_only_the_final_one_enters_the_history():
    rendering = renderer(["<|channel|>", "<|message|>", "<|return|>"], HARMONY)
    said = "<|channel|>analysis<|message|>Maybe 5<|end|><|start|>assistant<|channel|>final<|message|>7"
    turn = Turn(rendering.encode(QUESTION), sampled(rendering, f"{said}<|return|>"), (), 0, "eos")
    assert (rendering.answer(turn.prompt_ids, turn.sampled_ids), after_reasoning(said)) == (said, "7")

    def history(content):
        return [*QUESTION, {"role": "assistant", "content": content}, *QUESTION]

    assert rendering.continued(turn, history(said)) == rendering.encode(history("7"))


@pytest.mark.parametrize(
    ("prompt", "opened"),
    [
        ("Q: 3 + 4?\nA: <think>", "<think>"),
        ("Q: 3 + 4?\nAssistant: <think>\nLet me see.", "<think>\nLet me see."),
        ("Q: 3 + 4?\n<reasoning>\n", "<reasoning>\n"),
        ("Q: 3 + 4?\nmodel\n<|channel>thought\n", "<|channel>thought\n"),
        ("Q: 3 + 4?\nAssistant: <think>\n\n</think>\n\n", ""),
        ("Begin with <think>. Q: 3 + 4?\nAssistant:", ""),
    ],
)
def test_reasoning_that_a_raw_prompt_opened_is_part_of_the_answer(prompt, opened):
    rendering = renderer(chat_template="none")
    ids = rendering.encode([{"role": "user", "content": prompt}])
    assert rendering.answer(ids, sampled(rendering, "7")) == f"{opened}7"


def test_a_tag_that_ends_the_user_s_message_opens_nothing():
    rendering = renderer()
    assert rendering.answer(rendering.encode([{"role": "user", "content": "Explain <think>"}]), ()) == ""


def test_a_template_s_date_is_the_one_that_it_is_given():
    rendering = renderer(template="{{ strftime_now('%d %b %Y') }}", now=datetime(2001, 2, 3))
    assert rendering.text(QUESTION) == "03 Feb 2001"


def test_a_token_with_no_embedding_never_reaches_the_model():
    size = len(tiny.tokenizer())
    rendering = renderer(added=["<table>"], embeddings=size)
    messages = [{"role": "user", "content": "A <table>"}]
    assert max(rendering.encode(messages)) < size
    with pytest.raises(InputError, match="has the token <table>, and the model has no embedding"):
        rendering.require_embeddings(messages)
    with pytest.raises(InputError, match="has the token <turn>"):
        renderer(["<turn>"], "<turn>{{ messages[0].content }}", embeddings=size).encode(QUESTION)


def test_a_very_long_text_is_tokenized_in_pieces_to_the_same_tokens(monkeypatch):
    rendering, messages = renderer(), [{"role": "user", "content": "grab a cab " * 500}]
    whole, sizes, encode = rendering.encode(messages), [], rendering.tokenizer.encode
    monkeypatch.setattr("pawl.model.chat_template._LONG_TEXT", 1000)
    monkeypatch.setattr("pawl.model.chat_template._PIECE", 200)
    monkeypatch.setattr(
        rendering.tokenizer, "encode", lambda text, **more: sizes.append(len(text)) or encode(text, **more)
    )
    assert rendering.encode(messages) == whole and max(sizes) <= 400
