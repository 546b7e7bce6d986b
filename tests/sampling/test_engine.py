from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

from pawl.model.kernels.operands import Storage
from pawl.model.kernels.plain import Kernels
from pawl.model.lora import BASE, copy_adapter
from pawl.model.policy import Policy
from pawl.sampling.engine import Engine
from pawl.sampling.sample import Sequence, Snapshot
from pawl.sampling.scheduler import Limits
from pawl.types import Request, SamplingParams
from tests import tiny
from tests.sampling.test_builtin import PROMPTS, ROOMY, SYSTEM, assert_trainer_agrees, count_tokens

LONG = SamplingParams(
    50, 5, 0.8, repetition_penalty=1.1, stop_ids=frozenset(range(0, tiny.VOCABULARY, 40)), top_logprobs=2
)
CAPTURED = [name for name in tiny.FAST if name != "qwen3_moe"]
KINDS = ["gemma3_text", "qwen3_5_text"]


def ask(prompts, params=LONG, adapter=BASE, conversation=None):
    snapshot = adapter if isinstance(adapter, Snapshot) else Snapshot(adapter, 0)
    requests = [
        Request(prompt, params, "policy", seed, conversation=conversation) for seed, prompt in enumerate(prompts)
    ]
    return [Sequence(request, snapshot) for request in requests]


def finish(engine, sequences, between_steps=lambda: None):
    engine.step(sequences)
    while not all(sequence.stop_reason for sequence in sequences):
        between_steps()
        engine.step([])
    return [sequence.turn() for sequence in sequences]


def answers(policy, adapter=BASE, limits=ROOMY, params=LONG):
    return finish(Engine(policy, limits, None), ask(PROMPTS * 2, params, adapter))


def sampled(turns):
    return [turn.sampled_ids for turn in turns]


def count_captures(policy):
    captures, capture = [], policy.kernels.capture
    policy.kernels.capture = lambda run: captures.append(1) or capture(run)
    return captures


@pytest.fixture(scope="module", params=KINDS)
def policy(request):
    return Policy(tiny.model(request.param))


@pytest.mark.parametrize("architecture", CAPTURED)
def test_graphs_of_compiled_kernels_give_the_answers_of_the_plain_ones(architecture, caplog):
    compiled, plain = Policy(tiny.model(architecture)), Policy(tiny.model(architecture), Kernels())
    adapter, captures = tiny.adapter(plain.model), count_captures(compiled)
    turns, expected = answers(compiled, adapter), answers(plain, adapter)
    assert captures and "slower" not in caplog.text
    assert sampled(turns) == sampled(expected)
    assert [list(map(list, turn.top_logprobs)) for turn in turns] == [list(map(list, t.top_logprobs)) for t in expected]
    assert_trainer_agrees(compiled, turns, adapter, temperature=0.8)


def test_a_graph_is_captured_once_and_outlives_adapters_and_caches():
    policy = Policy(tiny.model())
    engine, captures = Engine(policy, ROOMY, None), count_captures(policy)
    for seed in range(3):
        adapter = tiny.adapter(policy.model, seed=seed)
        assert_trainer_agrees(policy, finish(engine, ask(PROMPTS, SamplingParams(20), adapter)), adapter)
        engine.rest()
    assert len(captures) == 2  # the first is the check's


def test_adapters_of_many_shapes_can_decode_side_by_side():
    policy = Policy(tiny.model())
    whole, engine = tiny.adapter(policy.model), Engine(policy, ROOMY, None)
    for names in (["q_proj", "o_proj", "up_proj", "down_proj"], ["v_proj", "_proj"]):
        adapters = [{path: lora for path, lora in whole.items() if path.endswith(name)} for name in names]
        turns = finish(engine, [ask([SYSTEM], SamplingParams(5), adapter)[0] for adapter in adapters])
        for turn, adapter in zip(turns, adapters, strict=True):
            assert_trainer_agrees(policy, [turn], adapter)


@pytest.mark.parametrize("capture", [lambda run: torch.ones(1, 32).clone, lambda run: torch.ones(2).item()])
def test_a_graph_that_is_wrong_or_cannot_be_captured_costs_only_speed(capture, caplog):
    policy = Policy(tiny.model())
    expected = answers(policy)
    policy.kernels.capture = capture
    assert answers(policy) == expected
    assert caplog.text.count("Decoding without graphs") == 1


@pytest.mark.parametrize("cache_tokens", [1, 100, 200])
def test_answers_that_are_put_back_for_lack_of_room_end_as_they_would_have(policy, cache_tokens):
    turns = answers(policy, limits=replace(ROOMY, cache_tokens=cache_tokens))
    assert sampled(turns) == sampled(answers(policy))
    assert_trainer_agrees(policy, turns, temperature=0.8)


def test_a_device_with_less_memory_than_was_thought_changes_no_answer(policy, monkeypatch):
    expected, grow, refusals = answers(policy, params=SamplingParams(70)), Storage.grow, []

    def grow_a_little(storage, blocks):
        if len(storage):
            refusals.append(blocks)
            raise torch.OutOfMemoryError
        grow(storage, blocks)

    monkeypatch.setattr(Storage, "grow", grow_a_little)
    assert sampled(answers(policy, params=SamplingParams(70))) == sampled(expected)
    assert refusals


def test_the_trainer_can_take_the_cache_s_memory_in_the_middle_of_answers(policy):
    engine, freed = Engine(policy, ROOMY, None), []
    turns = finish(engine, ask(PROMPTS * 2), lambda: freed.append(len(freed) % 7 == 3 and policy.free_caches()))
    assert any(freed) and sampled(turns) == sampled(answers(policy))


@pytest.mark.parametrize("architecture", KINDS)
def test_a_group_s_prompt_runs_once_even_if_its_answers_start_one_by_one(architecture):
    policy = Policy(tiny.model(architecture))
    seen, engine = count_tokens(policy), Engine(policy, replace(ROOMY, batch_size=1), None)
    turns = finish(engine, ask([SYSTEM] * 4, SamplingParams(3)))
    assert sum(seen) == len(SYSTEM) + 3 + 4 * 2  # each later one runs the prompt's last token again
    assert_trainer_agrees(policy, turns)


@pytest.mark.parametrize("architecture", KINDS)
def test_a_later_turn_computes_only_what_is_new(architecture):
    policy, snapshot = Policy(tiny.model(architecture)), Snapshot(BASE, 0)
    seen, engine = count_tokens(policy), Engine(policy, ROOMY, None)
    [first] = finish(engine, ask([SYSTEM], SamplingParams(5), snapshot, conversation="one"))
    seen.clear()
    [second] = finish(
        engine, ask([(*SYSTEM, *first.sampled_ids, 7, 8)], SamplingParams(2), snapshot, conversation="one")
    )
    assert seen == [3, 1]
    assert_trainer_agrees(policy, [first, second])


pieces = st.lists(st.sampled_from([(5,), (6,), (5,) * 17]), min_size=1, max_size=4).map(lambda parts: sum(parts, ()))


@given(
    openings=st.lists(pieces, min_size=1, max_size=8),
    limits=st.builds(Limits, st.integers(1, 6), st.integers(1, 400), st.integers(1, 60)),
    rewritten=st.integers(0, 3),
)
def test_under_any_limits_every_turn_finds_the_right_context_and_nothing_is_left(policy, openings, limits, rewritten):
    engine, snapshots, turns = Engine(policy, limits, None), [Snapshot(BASE, 0), Snapshot(BASE, 1)], []

    def turn(prompt, number):
        params = SamplingParams(3 + 8 * (number % 3), top_k=2)
        return Sequence(Request(prompt, params, "policy", number, conversation=number), snapshots[number // 6])

    arrivals, forgotten = [turn(prompt, number) for number, prompt in enumerate(openings)], []
    while len(turns) < 2 * len(openings):
        ended = engine.step(arrivals, forgotten)
        turns += [sequence.turn() for sequence in ended]
        arrivals = [
            turn((*s.prompt, *s.sampled[: -rewritten or None], 7), s.conversation) for s in ended if s.prompt[-1] != 7
        ]
        forgotten = [sequence.conversation for sequence in ended if sequence.prompt[-1] == 7]
    engine.step([], forgotten)
    assert_trainer_agrees(policy, turns)
    cache = engine.scheduler.cache
    assert len(cache) == 0
    assert cache.nbytes == sum(slab.nbytes for slab in cache.storage.slabs)  # no state is left either


class Operators(TorchDispatchMode):
    """What PyTorch is asked to compute or copy, leaving out views."""

    def __init__(self):
        super().__init__()
        self.names, self.bytes_written = [], 0

    def __torch_dispatch__(self, operator, _, arguments=(), options=None):
        result = operator(*arguments, **options or {})
        if not operator.is_view:
            self.names.append(operator.overloadpacket.__name__)
            self.bytes_written += result.nbytes if torch.is_tensor(result) else 0
        return result


def decoding_pass(architecture, layers, context):
    kinds = {"layer_types": tiny.FAST[architecture]["layer_types"] * (layers // 2)} if architecture != "llama" else {}
    policy = Policy(tiny.model(architecture, num_hidden_layers=layers, **kinds))
    engine = Engine(policy, ROOMY, None)
    engine.step(ask([(token,) * context for token in range(4)], SamplingParams(20), tiny.adapter(policy.model)))
    for _ in range(5):
        engine.step([])
    with Operators() as operators:
        engine.step([])
    return operators


@pytest.mark.parametrize("architecture", ["llama", "qwen3_5_text"])
def test_a_decoding_pass_asks_the_same_of_pytorch_at_any_depth_and_context_and_reads_no_value(architecture):
    small, large = decoding_pass(architecture, 2, 16), decoding_pass(architecture, 8, 800)
    assert small.names == large.names and len(small.names) < 80
    assert small.bytes_written == large.bytes_written
    assert not {"item", "_local_scalar_dense", "is_nonzero", "nonzero"} & set(small.names)


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA")
@pytest.mark.parametrize("architecture", tiny.FAST)
def test_on_cuda_a_measured_cache_and_graphs_give_the_answers_of_the_plain_kernels(architecture, caplog):
    compiled, plain = Policy(tiny.model(architecture).cuda()), Policy(tiny.model(architecture).cuda(), Kernels())
    adapter, captures = copy_adapter(tiny.adapter(plain.model), plain.device, plain.dtype), count_captures(compiled)
    turns = answers(compiled, adapter, replace(ROOMY, is_measured=True))
    assert bool(captures) == (architecture in CAPTURED) and "slower" not in caplog.text
    assert sampled(turns) == sampled(answers(plain, adapter))
