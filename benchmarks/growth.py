"""How a step's time and memory grow with ten times the work, beside its arithmetic and `pawl check`'s estimate."""

import argparse
from dataclasses import replace
from statistics import fmean

from benchmarks.sides import Result, Trial, measure
from benchmarks.step_time import add_common_arguments, prepared
from benchmarks.workloads import Workload

SMALL = Workload(prompts_per_step=1, prompt_tokens=105, answer_tokens=32)
SIZES = ("answer_tokens", "prompt_tokens", "group_size", "prompts_per_step")


def arithmetic(result: Result) -> float:
    return fmean(2 * step["forward"] + step["backward"] for step in result.work)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_common_arguments(parser)
    options = parser.parse_args()
    with prepared(options) as (_, changes):
        print(
            "\n| Ten times the | Step | Times as long | Times the arithmetic | Peak memory | Estimate |",
            "|---" * 6 + "|",
            sep="\n",
        )
        small, results = replace(SMALL, **changes), []
        for size in (None, *SIZES):
            workload = replace(small, **{size: 10 * getattr(small, size)}) if size else small
            results.append(result := measure(Trial("pawl", workload, options.dtype, 1 + options.steps)))
            growth = f"{result.seconds / results[0].seconds:.1f} | {arithmetic(result) / arithmetic(results[0]):.1f}"
            memory = f"{result.gigabytes:.2f} GB | {result.estimate / result.gigabytes - 1:+.0%}"
            print(f"| {size or '(nothing)'} | {result.seconds:.1f} s | {growth} | {memory} |", flush=True)


if __name__ == "__main__":
    main()
