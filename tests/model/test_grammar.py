"""Answers under a grammar: what is allowed, and that sampler and trainer have the same probabilities for them."""

import asyncio
import json
from dataclasses import replace

import jsonschema
import numpy as np
import pytest
import torch

from pawl.config.schema import SamplingConfig
from pawl.envs.tools import ToolCall, read_calls
from pawl.errors import InputError
from pawl.model.policy import Policy
from pawl.sampling.engine import BuiltinSampler
from pawl.sampling.scheduler import Limits
from pawl.threads import ModelThread, all_of
from pawl.training.mismatch import Logprobs
from pawl.types import Request, SamplingParams
from tests import tiny
from tests.model.test_turn_rendering import NUMBER, OPENING, TAGS, TOOLS, published, renderer, spelt
from tests.playing import END, FORGETFUL

SCHEMA = {
    "type": "object",
    "$defs": {"Flag": {"type": "boolean"}},
    "properties": {"name": {"type": "string", "maxLength": 3}, "sure": {"$ref": "#/$defs/Flag"}},
    "required": ["name", "sure"],
    "additionalProperties": False,
}
ANSWER = '{"name": "Ada", "sure": true}'


def bits(mask):
    return torch.from_numpy(np.unpackbits(np.frombuffer(mask, np.uint8), bitorder="little")).bool()


def allows(rendering, text, schema=SCHEMA, functions=None, is_parallel=True):
    prompt = rendering.encode(OPENING, TOOLS if functions else ())
    grammar, ids = rendering.grammar(prompt, schema, functions or {}, is_parallel), spelt(rendering, text)
    ids += (min(rendering.stop_ids),)
    return all(bits(mask)[token] for token, mask in zip(ids, rendering.grammars().masks(grammar, ids), strict=True))


def sampled(policy, count=6, **params):
    """Turns under the schema, and as many from the same prompt without it."""
    rendering = renderer()
    prompt = rendering.encode(OPENING)
    free = SamplingParams(60, stop_ids=rendering.stop_ids, **params)
    held = replace(free, grammar=rendering.grammar(prompt, SCHEMA, {}, False))

    async def main():
        with ModelThread() as thread:
            sampler = BuiltinSampler(policy, thread, Limits(64, 9999, 999), rendering.decode, False, rendering.grammars)
            await sampler.update("policy", {})
            kinds = [held, replace(free, max_tokens=3)] * count
            return await all_of(sampler.sample(Request(prompt, kind, "policy", n)) for n, kind in enumerate(kinds))

    return asyncio.run(main())


@pytest.mark.parametrize("architecture", ["llama", "gemma2", "cohere"])
def test_answers_fit_and_the_trainer_has_the_sampler_s_probabilities_and_their_gradient(architecture):
    policy, reference = Policy(tiny.model(architecture)), tiny.model(architecture)
    turns = sampled(policy, temperature=0.8, top_logprobs=4)
    for turn in turns[::2]:
        jsonschema.validate(json.loads(tiny.tokenizer().decode(turn.sampled_ids[:-1])), SCHEMA)
        assert turn.logprobs[0] == 0 and turn.top_logprobs[0] == {turn.sampled_ids[0]: 0}
    assert len({turn.sampled_ids for turn in turns[::2]}) > 3

    def expected(turn):
        ids = torch.tensor([turn.prompt_ids + turn.sampled_ids[:-1]])
        logits = reference(input_ids=ids).logits[0, len(turn.prompt_ids) - 1 :] / 0.8
        if turn.allowed:
            logits = logits.masked_fill(
                ~torch.stack([bits(mask)[: tiny.VOCABULARY] for mask in turn.allowed]), -torch.inf
            )
        return logits.log_softmax(-1).gather(1, torch.tensor(turn.sampled_ids)[:, None])[:, 0]

    name, adapter = "model.layers.1.mlp.down_proj", tiny.adapter(policy.model, size=0)
    lora, weight = adapter[name], reference.get_submodule(name).weight.requires_grad_()
    lora.up.requires_grad_()
    theirs = torch.cat(list(map(expected, turns)))
    with policy.using(adapter):
        ours = policy.logprobs(turns, 0.8)
        weights = torch.randn(len(ours), generator=torch.Generator().manual_seed(0))
        (weights @ (ours + theirs)).backward()
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=0)
    torch.testing.assert_close(
        ours, torch.tensor([value for turn in turns for value in turn.logprobs]), atol=1e-4, rtol=0
    )
    torch.testing.assert_close(lora.up.grad, lora.scale * weight.grad @ lora.down.T, atol=1e-3, rtol=1e-3)


def test_values_from_before_temperature_and_score_centering_keep_to_the_grammar():
    policy, sampling = Policy(tiny.model()), SamplingConfig(temperature=0.7)
    turns = [replace(turn, reported="untempered") for turn in sampled(policy, top_logprobs=4)]
    logprobs = Logprobs(policy, turns, sampling)
    torch.testing.assert_close(logprobs.sampled_logp(), logprobs.logp(), atol=1e-4, rtol=0)
    assert not logprobs.drift().any()


@pytest.mark.parametrize("tags", [(), TAGS], ids=["as text", "as tokens"])
def test_a_model_that_reasons_first_still_may(tags):
    opened = renderer(FORGETFUL, ordinary=tags)
    assert allows(opened, f"Hm, a < b.</think>\n\n{ANSWER}") and not allows(opened, ANSWER)
    free = renderer(FORGETFUL, ordinary=tags, chat_template_kwargs={"enable_thinking": False})
    assert allows(free, f"<think>Hm.</think>{ANSWER}") and allows(free, ANSWER)
    assert not allows(renderer(), f"<think>Hm.</think>{ANSWER}")


@pytest.mark.parametrize(
    ("template", "call"),
    [
        ("qwen3", '<tool_call>\n{"name": "find_order", "arguments": {"number": 7}}\n</tool_call>'),
        ("llama3_1", '{"name": "find_order", "parameters": {"number": 7}}'),
        ("qwen3_6", '<tool_call>{"name": "find_order", "arguments": {"number": 7}}</tool_call>'),
        ("gemma3", '<tool_call>{"name": "find_order", "arguments": {"number": 7}}</tool_call>'),
    ],
)
def test_a_forced_call_is_in_the_template_s_own_form_if_that_is_json(template, call):
    special = ["<|im_start|>", "<|im_end|>", "<|eot_id|>", "<|start_header_id|>", "<|end_header_id|>"]
    rendering = renderer(published(template), special, TAGS, chat_template_kwargs={"enable_thinking": False})
    functions = {"find_order": NUMBER}
    assert read_calls(call, functions) == [ToolCall("find_order", {"number": 7})]
    assert allows(rendering, call, None, functions) and allows(rendering, call, SCHEMA, functions)
    assert allows(rendering, ANSWER, SCHEMA, functions)
    assert not allows(rendering, ANSWER, None, functions) and not allows(
        rendering, call.replace("7", '"7"'), None, functions
    )
    assert allows(rendering, f"{call}\n{call}", None, functions) == call.startswith("<")
    assert not allows(rendering, f"{call}\n{call}", None, functions, is_parallel=False)


def test_a_schema_that_cannot_be_enforced_is_refused_and_a_lost_matcher_ends_the_answer():
    rendering = renderer()
    for schema in ({"type": "array", "uniqueItems": True}, {"$ref": "absent.json"}, {"type": "text"}):
        with pytest.raises(InputError, match="cannot be held"):
            allows(rendering, "", schema)
    after_a_wrong_token = rendering.grammars().masks(
        rendering.grammar((5,), SCHEMA, {}, False), spelt(rendering, "xy")
    )[1]
    assert set(bits(after_a_wrong_token).nonzero()[:, 0].tolist()) <= {1, END} and any(after_a_wrong_token)
