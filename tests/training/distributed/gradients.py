"""Run on two ranks. Prints, for each case, how far two ranks' gradient is from that of one."""

import json
import sys

import torch

from pawl import threads
from pawl.config.load import load_config
from pawl.model.lora import BASE
from pawl.runtime.model import on_first_rank, open_runtime
from pawl.runtime.spec import ModelSpec
from pawl.training.step import Learner
from tests import tiny
from tests.training.test_step import batch

EVERYTHING = ["train.beta=0.1", "train.num_iterations=2", "train.gradient_checkpointing=true", "train.loss_type=grpo"]
CASES = {
    "plain": ([], slice(None)),
    "uneven packs": (["train.token_budget=40", *EVERYTHING], slice(None)),
    "one rank idle": (EVERYTHING, slice(1)),
    "imitation": (["train.token_budget=40", "sft.data=unread.csv"], slice(None)),
}


def gradients(runtime, case, examples=None):
    overrides, part = CASES[case]
    config = load_config({"model": {"name": "tiny"}, "train": {"max_grad_norm": 0}}, overrides)
    learner = Learner(runtime.policy, tiny.adapter(runtime.spec.meta_model), BASE, config, config.sft, runtime.backprop)
    examples = examples or batch(learner)[part]
    with tiny.gradients() as seen:
        report = learner.step(examples, 1e-5)
    return examples, torch.cat(seen), report.loss


async def compare(workers, folder, is_sharded):
    config = load_config({"model": {"name": folder, "device": "cpu", "dtype": "float32"}})
    spec = ModelSpec.of(config.model, config.sampling)
    async with open_runtime(spec) as one, open_runtime(spec, workers=workers, shard_base=is_sharded) as two:
        share = two.policy.estimate.weights / one.policy.estimate.weights
        for case in CASES:
            examples, expected, expected_loss = await one.model_thread(gradients, one, case)
            _, found, loss = await two.model_thread(gradients, two, case, examples)
            error = ((found - expected).norm() / expected.norm()).item()
            result = {"sharded": is_sharded, "case": case, "error": error, "loss": abs(loss - expected_loss)}
            print(json.dumps(result | {"weights": share}), flush=True)


if __name__ == "__main__":
    for folder in sys.argv[1:]:
        for is_sharded in (False, True):
            on_first_rank(lambda workers: threads.run(compare(workers, folder, is_sharded)))  # noqa: B023
