"""What going through OpenAI's API costs: the `agent` example's steps against the `tools` example's.

The two get the same rows, prompts and seeds, and the policy is held still, so they play the same episodes until one
makes a bad call. From a trained adapter most groups tie, which leaves the API's cost the largest share of a step.
"""

import argparse
import logging
import tempfile
from pathlib import Path
from statistics import fmean
from unittest.mock import patch

import pawl
from pawl.seeds import derive_seed

_NO_EXTRAS = ("train.audit=false", "gate.enabled=false", "run.merge=false", "run.save_steps=0", "run.eval_steps=0")


def _of_the_episode(*parts: object) -> int:
    """One seed for all its turns, in place of one by the turn's number or by the call's prompt."""
    return derive_seed(*parts[:3])


@patch("pawl.rollout.derive_seed", _of_the_episode)
@patch("pawl.agents.episode.derive_seed", _of_the_episode)
def main(steps: int, adapter: str | None) -> None:
    logging.disable(logging.WARNING)
    start = [f"model.adapter={Path(adapter).absolute()}"] if adapter else []
    lines: dict[str, list[dict]] = {"tools": [], "agent": []}
    for example in ("tools", "agent", "agent", "tools"):  # so that a drift in the machine's speed cancels
        with tempfile.TemporaryDirectory() as folder:
            settings = (
                f"train.max_steps={steps + 1}",
                "train.learning_rate=1e-12",
                "data.eval_size=0",
                *_NO_EXTRAS,
                *start,
            )
            lines[example] += pawl.train(pawl.init(example, folder), *settings).history[1:]
    print(
        "| `env.use` | Seconds a step | Of them, sampling | Turns | Tokens sampled | Trained |",
        "|---" * 6 + "|",
        sep="\n",
    )
    keys = ("step_seconds", "sample_seconds", "turns", "completion_tokens", "trained_tokens")
    means = {example: [fmean(line[key] for line in own) for key in keys] for example, own in lines.items()}
    for example, (step, sampling, *counts) in means.items():
        print(f"| {example} | {step:.2f} | {sampling:.2f} | {' | '.join(f'{count:,.0f}' for count in counts)} |")
    print(f"\nThe agent's step takes {means['agent'][0] / means['tools'][0]:.2f} times as long.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--steps", type=int, default=2, help="timed in each of four runs, after one warm-up")
    parser.add_argument("--adapter", help="a run of either example, to start from")
    main(**vars(parser.parse_args()))
