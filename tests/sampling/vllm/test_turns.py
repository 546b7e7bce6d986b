import asyncio

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pawl.errors import RunError
from pawl.model.lora import BASE
from pawl.sampling.sample import Sequence, Snapshot
from pawl.sampling.vllm.sampler import Completion, Replica, sample_turn
from pawl.types import BASE_SLOT, ContextTooLong, Request, SamplingParams

PROMPT = (7, 8, 9)


def spell(tokens):
    return "".join("abc"[token] for token in tokens)


def drawn(script, params, stretch=100, context=100, slot="policy"):
    """The engine says `script`, and stops after every `stretch` tokens whatever they are."""
    seeds = []

    async def complete(prompt, fields):
        seeds.append(fields["seed"])
        assert prompt == (*PROMPT, *script[: len(prompt) - len(PROMPT)])
        assert fields["min_tokens"] <= fields["max_tokens"] <= context - len(prompt)
        tokens = script[len(prompt) - len(PROMPT) :][: min(stretch, fields["max_tokens"])]
        others = [{token: -3.0, 50: -1.0, 51: -9999.0, 52: -2.0, 53: float("-inf")} for token in tokens]
        return Completion(tokens, [-3.0] * len(tokens), others)

    turn = asyncio.run(sample_turn(Replica(complete, "raw", context), Request(PROMPT, params, slot, 0), 0, spell))
    assert len(set(seeds)) == len(seeds)
    return turn


@given(
    script=st.lists(st.integers(0, 2), min_size=12, max_size=12),
    stops=st.lists(st.text("abc", min_size=1, max_size=3), max_size=6),
    stop_ids=st.frozensets(st.integers(2, 3)),
    least=st.integers(0, 12),
    stretch=st.integers(1, 12),
)
def test_a_turn_ends_by_the_built_in_rule_wherever_the_engine_stops(script, stops, stop_ids, least, stretch):
    params = SamplingParams(12, least, stop_ids=stop_ids, stop_strings=tuple(stops))
    sequence = Sequence(Request(PROMPT, params, "policy", 0), Snapshot(BASE, 0))
    while not sequence.stop_reason:
        sequence.append(script[len(sequence.sampled)], -3.0, spell)
    assert drawn(script, params, stretch) == sequence.turn()


@pytest.mark.parametrize(("count", "expected"), [(2, {50: -1.0, 52: -2.0}), (5, {50: -1.0, 52: -2.0, 0: -3.0})])
def test_alternatives_are_the_likeliest_tokens_with_no_padding(count, expected):
    assert drawn([0], SamplingParams(1, top_logprobs=count)).top_logprobs == (expected,)


def test_a_short_context_cuts_off_a_frozen_model_but_never_the_policy():
    assert drawn([0] * 9, SamplingParams(9), context=8, slot=BASE_SLOT).sampled_ids == (0,) * 5
    with pytest.raises(ContextTooLong):
        drawn([0] * 9, SamplingParams(9), context=3, slot=BASE_SLOT)
    with pytest.raises(RunError, match=r"env\.max_total_tokens: 8"):
        drawn([0] * 9, SamplingParams(9), context=8)
