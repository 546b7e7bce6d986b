"""Decoding at a GPU's pace. On a CPU, a recording of the operators stands in for a CUDA graph."""

from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from pawl.model.graphs import Graphs, is_static
from pawl.model.policy import Policy
from pawl.sampling.engine import Engine, Limits
from pawl.sampling.sampler import Decoding, Request
from pawl.sampling.sequence import Sequence, Snapshot
from pawl.sampling.stride import Pace, Stride
from tests import tiny
from tests.sampling.test_builtin import PROMPTS, ROOMY, assert_trainer_agrees, count_tokens

GPU = Pace.on(torch.device("cuda"))
LONG = Decoding(70, 5, 0.8, repetition_penalty=1.1, stop_ids=frozenset(range(0, tiny.VOCABULARY, 40)), alternatives=2)
STATIC = [name for name in tiny.FAST if name != "qwen3_moe"]


class Recording(TorchDispatchMode):
    """As in a CUDA graph, a replay runs no Python: the same operators act on the same memory."""

    def __init__(self, run):
        super().__init__()
        self.calls = []
        with self:
            self.output = run()

    def __torch_dispatch__(self, operator, _, arguments=(), options=None):
        if operator.overloadpacket.__name__ in ("item", "_local_scalar_dense", "is_nonzero", "nonzero", "lift_fresh"):
            raise RuntimeError(f"{operator} needs the host")
        self.calls.append((operator, arguments, options or {}, result := operator(*arguments, **options or {})))
        return result

    def __call__(self):
        for operator, arguments, options, result in self.calls:
            for old, new in zip(tree_leaves(result), tree_leaves(operator(*arguments, **options)), strict=True):
                if torch.is_tensor(old) and old.data_ptr() != new.data_ptr():
                    old.copy_(new)
        return self.output


def answers(policy, pace, snapshot, prompts=PROMPTS * 2, decoding=LONG, limits=ROOMY):
    engine = Engine(policy, limits, None)
    engine._pace = pace
    sequences = [Sequence(Request(prompt, decoding, "policy", seed), snapshot) for seed, prompt in enumerate(prompts)]
    ended = engine.step(sequences)
    while len(ended) < len(sequences):
        ended += engine.step([])
    return [sequence.turn() for sequence in sequences]


def sampled(turns):
    return [turn.sampled_ids for turn in turns]


@pytest.mark.parametrize("architecture", STATIC)
def test_replayed_strides_give_the_answers_of_single_steps(architecture, caplog):
    policy = Policy(tiny.model(architecture))
    snapshot = Snapshot(tiny.adapter(policy.model), 0)
    expected = answers(policy, Pace(1, 1, 1, 0.0), snapshot)
    policy.graphs, passes = Graphs(Recording), count_tokens(policy)
    turns = answers(policy, GPU, snapshot)
    assert not caplog.text
    assert len(passes) < 10 < max(map(len, sampled(turns))) - min(map(len, sampled(turns)))
    assert sampled(turns) == sampled(expected)
    assert [list(map(list, turn.alternatives)) for turn in turns] == [list(map(list, t.alternatives)) for t in expected]
    assert_trainer_agrees(policy, turns, snapshot.adapter, temperature=0.8)


def test_the_host_waits_for_the_device_once_in_several_tokens(monkeypatch):
    policy, reads, tolist = Policy(tiny.model()), [], torch.Tensor.tolist
    monkeypatch.setattr(torch.Tensor, "tolist", lambda tensor: reads.append(tensor.shape[1]) or tolist(tensor))
    advance = Stride.advance
    monkeypatch.setattr(  # a stride's first pass uploads its plan
        Stride,
        "advance",
        lambda s, decode: Recording(lambda: advance(s, decode)) if s.steps_taken else advance(s, decode),
    )
    answers(policy, GPU, Snapshot({}, 0), decoding=Decoding(65, 9, 0.7, top_k=50, stop_ids=frozenset({1})))
    assert reads == [1, 1] + [8, 8] * 8  # tokens and their log-probabilities


@pytest.mark.parametrize("capture", [lambda run: run().clone, lambda run: Recording(lambda: run().sum().item())])
def test_a_graph_that_is_wrong_or_cannot_be_recorded_costs_only_speed(capture, caplog):
    policy = Policy(tiny.model())
    expected = answers(policy, GPU, Snapshot({}, 0))
    policy.graphs = Graphs(capture)
    assert answers(policy, GPU, Snapshot({}, 0)) == expected
    assert caplog.text.count("Decoding without CUDA graphs") == 1


def test_models_whose_pass_depends_on_values_get_no_graph():
    assert [name for name in tiny.FAST if is_static(tiny.model(name).config)] == STATIC
    assert not is_static(tiny.model(rope_parameters={"rope_type": "dynamic", "factor": 2.0}).config)


def test_a_row_that_has_ended_never_runs_past_the_model_s_positions():
    policy, snapshot = Policy(tiny.model("gpt2", max_position_embeddings=32)), Snapshot({}, 0)
    engine = Engine(policy, ROOMY, None)
    engine._pace = GPU
    sequences = [Sequence(Request((5,) * n, Decoding(32 - n), "policy", 0), snapshot) for n in (2, 29)]
    engine.step(sequences)
    while not sequences[0].stop_reason:
        engine.step([])
    assert_trainer_agrees(policy, [sequence.turn() for sequence in sequences])


@pytest.fixture(scope="module")
def windowed():
    return Policy(tiny.model("gemma3_text"))


@given(
    openings=st.lists(st.lists(st.integers(5, 6), min_size=1, max_size=6).map(tuple), min_size=1, max_size=6),
    pace=st.builds(Pace, st.integers(1, 7), st.integers(1, 3), st.integers(1, 4), st.sampled_from([0.1, 0.5, 1.0])),
    limits=st.builds(Limits, st.integers(1, 6), st.integers(30, 300), st.integers(1, 20)),
)
def test_at_any_pace_a_second_turn_finds_the_right_keys_and_none_are_left_behind(windowed, openings, pace, limits):
    engine, snapshots, turns = Engine(windowed, limits, None), [Snapshot({}, 0), Snapshot({}, 1)], []
    engine._pace = pace

    def ask(prompt, number):
        decoding = Decoding(3 + 2 * (number % 3), top_k=2)
        return Sequence(Request(prompt, decoding, "policy", number, conversation=number), snapshots[number // 4])

    arrivals, forgotten = [ask(prompt, number) for number, prompt in enumerate(openings)], []
    while len(turns) < 2 * len(openings):
        ended = engine.step(arrivals, forgotten)
        turns += [sequence.turn() for sequence in ended]
        arrivals = [ask((*s.prompt, *s.sampled, 7), s.conversation) for s in ended if s.prompt[-1] != 7]
        forgotten = [sequence.conversation for sequence in ended if sequence.prompt[-1] == 7]
    engine.step([], forgotten)
    assert_trainer_agrees(windowed, turns)
    assert len(engine.cache) == engine.cache._reserved == 0


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA")
@pytest.mark.parametrize("architecture", STATIC)
def test_cuda_graphs_are_used_and_change_no_answer(architecture):
    policy, decoding = Policy(tiny.model(architecture).cuda()), replace(LONG, top_p=0.9)
    turns = answers(policy, GPU, Snapshot({}, 0), decoding=decoding)
    assert policy.graphs.is_on
    policy.graphs = Graphs(None)
    assert sampled(turns) == sampled(answers(policy, GPU, Snapshot({}, 0), decoding=decoding))
