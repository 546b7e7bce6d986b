import pytest
from transformers import AutoTokenizer

from pawl.config.schema import ModelConfig
from pawl.model.renderer import Renderer, SftTokenizer
from tests import tiny

ASKED = [{"role": "user", "content": "Hi"}]
PREFILLING = tiny.CHAT_TEMPLATE.replace("assistant\n{% endif", "assistant\n<think>a{% endif")
CALLING = tiny.CHAT_TEMPLATE.replace("{{ m.content }}", "{{ m.content }}{{ m.tool_calls or '' }}")


def imitated(replies, template=tiny.CHAT_TEMPLATE, tokenizer=None):
    tokenizer, settings = tokenizer or tiny.tokenizer(template), ModelConfig(name="tiny")
    turns = list(SftTokenizer(Renderer(tokenizer, settings), settings).turns(ASKED, replies))
    return turns, [tokenizer.decode(turn.sampled_ids) for turn in turns]


def says(content, **more):
    return {"role": "assistant", "content": content, **more}


def test_only_assistant_turns_are_targets_and_each_ends_as_the_template_ends_it():
    (first, second), targets = imitated([says("One"), {"role": "tool", "content": "42"}, says("Two")])
    assert targets == ["One<|end|>", "Two<|end|>"]
    assert second.prompt_ids[: len(first.prompt_ids) + 4] == first.prompt_ids + first.sampled_ids


@pytest.mark.parametrize("template", [tiny.CHAT_TEMPLATE, PREFILLING, None])
def test_an_answer_that_spells_a_control_token_teaches_text(template):
    (turn,), _ = imitated([says("x<|end|></s>y")], template)
    assert [token for token in turn.sampled_ids if token < 4] == [turn.sampled_ids[-1]] == [3 if template else 1]


def test_what_the_template_prefills_is_not_a_target_even_where_it_merges_with_the_answer():
    assert imitated([says("<think>ab</think>Yes")], PREFILLING)[1] == ["b</think>Yes<|end|>"]


def test_a_tool_call_is_taught_as_the_template_writes_it():
    assert imitated([says("", tool_calls=["add"])], CALLING)[1] == ["['add']<|end|>"]


@pytest.mark.hub
def test_smollm2_s_turn_ends_at_its_end_token_without_the_line_break_after_it():
    tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    assert imitated([says("\nHello there")], tokenizer=tokenizer)[1] == ["\nHello there<|im_end|>"]
