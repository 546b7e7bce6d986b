"""Run on two ranks. Prints, for each case, how far two ranks' gradient is from that of one."""

import json
import sys

import torch

from pawl import threads
from pawl.config.load import load_config
from pawl.jobs.blueprint import Blueprint
from pawl.jobs.launch import on_first_rank
from pawl.jobs.stage import open_stage
from pawl.learn.learner import Learner
from pawl.model.lora import BASE, tensors
from tests import tiny
from tests.learn.test_learner import batch

EVERYTHING = ["train.beta=0.1", "train.num_iterations=2", "train.gradient_checkpointing=true", "train.loss_type=grpo"]
CASES = {
    "plain": ([], slice(None)),
    "uneven packs": (["train.token_budget=40", *EVERYTHING], slice(None)),
    "one rank idle": (EVERYTHING, slice(1)),
    "imitation": (["train.token_budget=40"], slice(None)),
}


def gradients(stage, case, examples=None):
    overrides, part = CASES[case]
    config = load_config({"model": {"name": "tiny"}, "train": {"max_grad_norm": 0}}, overrides)
    learner, seen = (
        Learner(stage.policy, tiny.adapter(stage.blueprint.skeleton), BASE, config, None, stage.backprop),
        [],
    )
    learner.optimizer._adamw.register_step_pre_hook(
        lambda *_: seen.extend(tensor.grad.flatten() for tensor in tensors(learner.adapter))
    )
    examples = examples or batch(learner)[part]
    report = (learner.imitate if case == "imitation" else learner.step)(examples, 1e-5)
    return examples, torch.cat(seen), report.loss


async def compare(followers, folder, is_sharded):
    config = load_config({"model": {"name": folder, "device": "cpu", "dtype": "float32"}})
    blueprint = Blueprint.of(config.model, config.sampling)
    async with open_stage(blueprint) as one, open_stage(blueprint, followers=followers, shard_base=is_sharded) as two:
        share = two.policy.footprint.weights / one.policy.footprint.weights
        for case in CASES:
            examples, expected, expected_loss = await one.worker(gradients, one, case)
            _, found, loss = await two.worker(gradients, two, case, examples)
            error = ((found - expected).norm() / expected.norm()).item()
            result = {"sharded": is_sharded, "case": case, "error": error, "loss": abs(loss - expected_loss)}
            print(json.dumps(result | {"weights": share}), flush=True)


if __name__ == "__main__":
    for folder in sys.argv[1:]:
        for is_sharded in (False, True):
            on_first_rank(lambda followers: threads.run(compare(followers, folder, is_sharded)))  # noqa: B023
