"""The CUDA kernels' own code, run on a CPU by Triton's interpreter, against the plain kernels."""

from unittest.mock import patch

import pytest
import torch

pytest.importorskip("triton")

from pawl.model.kernels.check import Sizes, Trials, first_mismatch
from pawl.model.kernels.cuda.kernels import graph_bucket
from pawl.model.kernels.operands import Scoring
from pawl.model.kernels.plain import Kernels
from pawl.model.lora import Lora
from pawl.model.policy import Policy
from pawl.sampling.engine import Engine
from pawl.types import SamplingParams
from tests import tiny
from tests.model.kernels.interpreted import interpreted, recorded
from tests.sampling.test_builtin import ROOMY, SYSTEM
from tests.sampling.test_engine import Operators, ask, count_captures, finish, sampled

CPU = torch.device("cpu")
TURING, AMPERE = (7, 5), (8, 0)
SIZES = {
    "hybrid": Sizes(48, 2, 1, 80, 32, Scoring(0.1), "silu", (1, 2, 16, 24, 4)),
    "capped": Sizes(40, 3, 1, 144, 144, Scoring(0.2, 2.0), "gelu_pytorch_tanh"),
    "odd": Sizes(50, 2, 2, 10, 0, Scoring(0.3), "relu", (1, 3, 6, 5, 2)),
}
PROMPTS = [(*SYSTEM, 40), (*SYSTEM, 40), SYSTEM[:18]]


@pytest.mark.parametrize(
    ("name", "dtype", "card"),
    [
        ("hybrid", torch.float16, AMPERE),
        ("hybrid", torch.float32, TURING),
        ("capped", torch.float16, AMPERE),
        ("odd", torch.float16, TURING),
        ("odd", torch.float32, AMPERE),
    ],
    ids=str,
)
def test_every_kernel_gives_what_the_plain_one_does(name, dtype, card):
    with interpreted(card) as kernels:
        assert first_mismatch(kernels, SIZES[name], CPU, dtype) is None


@pytest.mark.parametrize(("trial", "summing"), [("linear", "_add_splits"), ("attend_paged", "_merge")])
def test_work_that_is_split_to_fill_a_large_card_adds_up(trial, summing):
    run = Trials(Sizes(520, 2, 1, 16, 16, Scoring(0.25), "silu"), CPU, torch.float32).by_name()[trial]
    with interpreted(processors=4) as kernels, recorded(run=True) as launches:
        found = run(kernels)
    assert summing in {launch.kernel.__name__ for launch in launches}
    torch.testing.assert_close(found, run(Kernels()), atol=1e-4, rtol=1e-4)


def training_step(policy, turns, adapter, temperature=0.8):
    """The log-probabilities, and the gradient of each of the adapter's tensors."""
    leaves = {
        path: Lora(*(part.detach().to(policy.device).requires_grad_() for part in (lora.down, lora.up)), lora.alpha)
        for path, lora in adapter.items()
    }
    with policy.using(leaves):
        logprobs = policy.logprobs(turns, temperature)
        advantages = torch.linspace(-1, 2, len(logprobs), device=policy.device)
        tensors = [part for lora in leaves.values() for part in (lora.down, lora.up)]
        return logprobs.detach(), torch.autograd.grad(logprobs @ advantages, tensors)


@pytest.mark.parametrize("architecture", ["qwen3", "qwen3_5_text"])
def test_the_engine_and_a_training_step_give_what_they_do_on_the_plain_kernels(architecture, caplog):
    plain = Policy(tiny.model(architecture), Kernels())
    adapter, params = tiny.adapter(plain.model), SamplingParams(3, temperature=0.8)
    expected = finish(Engine(plain, ROOMY, None), ask(PROMPTS, params, adapter))
    with interpreted() as kernels:
        kernels.can_capture = True  # so that batches are padded, as for a graph
        policy = Policy(tiny.model(architecture), kernels)
        captures = count_captures(policy)
        turns = finish(Engine(policy, ROOMY, None), ask(PROMPTS, params, adapter))
        step = training_step(policy, turns, adapter)
    assert policy.kernels is kernels and captures and "without graphs" not in caplog.text
    assert sampled(turns) == sampled(expected)
    torch.testing.assert_close([t.logprobs for t in turns], [t.logprobs for t in expected], atol=1e-4, rtol=0)
    torch.testing.assert_close(step, training_step(plain, turns, adapter), atol=2e-4, rtol=1e-3)


@pytest.mark.parametrize(("architecture", "for_two_layers"), [("qwen3", 44), ("qwen3_5_text", 46)])
def test_a_decoding_pass_launches_few_kernels_and_copies_none_of_the_cache(architecture, for_two_layers):
    def decoding_pass(pairs, context):
        kinds = tiny.FAST[architecture].get("layer_types", ["full_attention"] * 2) * pairs
        with interpreted() as kernels:
            kernels.can_capture = True
            policy = Policy(tiny.model(architecture, num_hidden_layers=2 * pairs, layer_types=kinds), kernels)
            engine = Engine(policy, ROOMY, None)
            engine.step(ask([(7,) * context], SamplingParams(9), tiny.adapter(policy.model)))
            engine.step([])
        with recorded() as launches, Operators() as operators, patch("pawl.sampling.engine.sample"):
            engine.step([])
        return len(launches) + sum("empty" not in name for name in operators.names), operators

    (shallow, short), (_, long), (deep, _) = decoding_pass(1, 2), decoding_pass(1, 70), decoding_pass(2, 2)
    assert deep - shallow == for_two_layers
    assert short.names == long.names and short.bytes_written == long.bytes_written
    assert not {"item", "_local_scalar_dense", "is_nonzero", "nonzero"} & set(long.names)


def test_few_graphs_serve_every_batch_size_with_little_padding():
    buckets = {rows: graph_bucket(rows) for rows in range(1, 1025)}
    assert all(rows <= bucket < max(rows + 8, 1.25 * rows) for rows, bucket in buckets.items())
    assert len(set(buckets.values())) <= 27
