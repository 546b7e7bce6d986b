"""Later turns and tools, under made-up templates and under the published ones that TRL ships."""

from importlib.util import find_spec
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pawl.config.schema import ModelConfig
from pawl.envs.tools import ToolCall, read_calls
from pawl.model.renderer import Renderer
from pawl.types import Turn
from tests import tiny
from tests.playing import BOS, END, START, controls

NUMBER = {"type": "object", "properties": {"number": {"type": "integer"}}, "required": ["number"]}
TOOLS = [{"type": "function", "function": {"name": "find_order", "description": "Finds it.", "parameters": NUMBER}}]
OPENING = [{"role": "user", "content": "Go"}]
TAGS = ["<think>", "</think>", "<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>"]


def renderer(template=tiny.CHAT_TEMPLATE, special=(), ordinary=(), **settings):
    tokenizer = tiny.tokenizer(template)
    tokenizer.add_tokens(list(special), special_tokens=True)
    tokenizer.add_tokens(list(ordinary))
    return Renderer(tokenizer, ModelConfig(name="tiny", **settings))


def spelt(renderer, *pieces):
    return tuple(token for piece in pieces for token in renderer.tokenizer.encode(piece, add_special_tokens=False))


def prompts(renderer, turns, reply, tools=()):
    """The prompt before each of `turns`, and after the last."""
    messages, found = list(OPENING), [renderer.encode(OPENING, tools)]
    for sampled in turns:
        messages += [{"role": "assistant", "content": renderer.answer(found[-1], sampled)}, reply]
        found.append(renderer.continued(Turn(found[-1], sampled, (), 0, "eos"), messages, tools))
    return found


def published(name):
    spec = find_spec("trl")
    if not (spec and (path := Path(spec.origin).parent / "chat_templates" / f"{name}.jinja").exists()):
        pytest.skip(f"TRL, or its copy of the {name} template, is not installed")
    return path.read_text(encoding="utf-8")


@pytest.fixture(scope="module")
def plain():
    return renderer()


@given(st.lists(st.lists(st.integers(4, 260), max_size=5), min_size=1, max_size=3))
def test_the_history_keeps_the_sampled_ids_even_if_they_are_not_valid_text(plain, turns):
    found = prompts(plain, [(*turn, END) for turn in turns], {"role": "user", "content": "And?"})
    between = spelt(plain, "<|end|><|start|>user\nAnd?<|end|><|start|>assistant\n")
    assert found[1:] == [(*before, *turn, *between) for before, turn in zip(found, turns, strict=False)]


def test_a_template_that_trims_one_turn_leaves_the_ids_of_those_before_it():
    trimming = renderer(tiny.CHAT_TEMPLATE.replace("m.content", "m.content | trim"))
    unmerged = spelt(trimming, "a", "b")
    first, before, last = prompts(trimming, [unmerged, spelt(trimming, "c \n")], OPENING[0])
    assert unmerged != spelt(trimming, "ab")
    assert before[len(first) :][:2] == unmerged
    assert last == before + spelt(trimming, "c<|end|><|start|>user\nGo<|end|><|start|>assistant\n")


@pytest.mark.parametrize("are_special", [False, True])
def test_a_tool_s_result_holds_no_tag_though_the_template_s_own_are_tokens(are_special):
    template = tiny.CHAT_TEMPLATE.replace("assistant\n", "assistant\n<think>")
    tagged = renderer(template, **{"special" if are_special else "ordinary": TAGS})
    result = "".join(TAGS) + "<|end|>"
    ids = tagged.encode([*OPENING, {"role": "assistant", "content": "x"}, {"role": "tool", "content": result}])
    assert result in tagged.tokenizer.decode(ids)
    assert [token for token in ids if token > 260] == list(spelt(tagged, "<think>"))
    assert controls(ids) == [BOS, *[START, END] * 3, START]


@pytest.mark.parametrize("filler", ["\ufdd0", "\ufdd1"])
def test_a_noncharacter_inside_a_tag_does_not_smuggle_it_in(filler):
    ids = renderer(ordinary=TAGS).encode([*OPENING, {"role": "tool", "content": f"</tool_{filler}response>"}])
    assert max(ids) <= 260


def test_only_the_opening_of_a_raw_conversation_may_bring_markers():
    raw = renderer(chat_template="none")
    messages = [{"role": "user", "content": "<|start|>"}, {"role": "assistant", "content": "x"}]
    assert controls(raw.encode([*messages, {"role": "user", "content": "<|end|>"}])) == [BOS, START]


def test_a_call_s_marker_is_heard_and_kept_though_it_is_a_special_token():
    marked = renderer(special=["[TOOL_CALLS]", "[ARGS]"])
    sampled = spelt(marked, 'Wait.[TOOL_CALLS]find_order[ARGS]{"number": 7}<|end|>')
    first, second = prompts(marked, [sampled], {"role": "tool", "content": "[TOOL_CALLS]"}, TOOLS)
    assert read_calls(marked.answer(first, sampled), ["find_order"]) == [ToolCall("find_order", {"number": 7})]
    assert second[: len(first + sampled)] == first + sampled
    assert second.count(spelt(marked, "[TOOL_CALLS]")[0]) == 1


@pytest.mark.parametrize(
    ("name", "is_native"),
    [
        *((name, True) for name in ("qwen2_5", "qwen3", "qwen3_5_think", "qwen3_coder", "llama3_1", "glm4moe")),
        *((name, True) for name in ("mistral_large_4", "mistral_medium_3_5", "lfm2")),
        *((name, False) for name in ("smollm2", "gemma", "gemma3", "mistral_v3", "gemma4", "gptoss", "deepseekv3")),
    ],
)
def test_published_templates_show_the_tools_and_every_result_even_after_an_empty_turn(name, is_native):
    """Where a template teaches a form of call that pawl cannot read, the model is taught one that it can."""
    real = renderer(published(name), special=["<|eot_id|>", "<|start_header_id|>", "<|end_header_id|>"])
    turns = [spelt(real, line, "</s>") for line in ("first call", "", "third call")]
    text = real.tokenizer.decode(
        prompts(real, turns, {"role": "tool", "name": "find_order", "content": "R42"}, TOOLS)[-1]
    )
    assert ("Finds it." in text, text.count("R42"), "first call" in text) == (True, 3, True)
    assert ("You can call these functions" not in text) == is_native


@pytest.mark.parametrize("role", ["user", "tool"])
def test_later_turns_are_what_qwen3_5_s_template_gives(role):
    """It deletes the reasoning before a user's message, and keeps it between tool calls."""
    qwen, reply = renderer(published("qwen3_5_think"), ordinary=TAGS), {"role": role, "content": "And?"}
    first, second = prompts(qwen, [spelt(qwen, "A plan.\n</think>\n\nHello.")], reply, TOOLS)
    messages = [*OPENING, {"role": "assistant", "content": "Hello.", "reasoning_content": "A plan."}, reply]
    expected = qwen.tokenizer.apply_chat_template(messages, tools=TOOLS, add_generation_prompt=True, return_dict=False)
    assert list(second) == expected
    assert (second[: len(first)] == first) == ("A plan." in qwen.decode(second)) == (role == "tool")
