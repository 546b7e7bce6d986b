"""How often the gate promotes a model that is no better, and how often one that is.

    python -m benchmarks.gate_errors [--scale 0.1]

Scores are synthetic and seeded; the verdicts come from pawl's own `decide` and `round_alpha`.
"""

import argparse
import math
from collections.abc import Callable
from functools import partial

import numpy as np
from numpy.random import Generator

from pawl.verdict.bounds import Floats
from pawl.verdict.budget import round_alpha
from pawl.verdict.decision import decide
from pawl.verdict.evidence import Metric
from pawl.verdict.record import Outcome

Candidate = Callable[[Generator, Floats], Floats]
"""Draws a candidate's scores, given the incumbent's."""
Incumbent = Callable[[Generator, int], Floats]

ALPHA = 0.05
ROUNDS = 10
GATE_TRIALS = {20: 4000, 100: 4000, 400: 2000, 1000: 2000}
LOOP_TRIALS = {20: 1000, 100: 1000, 400: 400, 1000: 300}
POWER_TRIALS = 2000


def coin(rng: Generator, rows: int) -> Floats:
    return rng.integers(0, 2, rows).astype(float)


def flipped(rng: Generator, before: Floats, discordant: float, gain: float = 0.0) -> Floats:
    flips = rng.random(before.size) < np.where(before == 1, discordant - gain, discordant + gain)
    return np.where(flips, 1 - before, before)


def bell(rng: Generator, rows: int) -> Floats:
    return rng.beta(2, 2, rows)


def nearly_always_better(rate: float) -> tuple[Incumbent, Candidate]:
    """A candidate that scores 1, except for a share `rate` of zeros that cancels its gain exactly."""
    return (
        lambda rng, rows: 1 - rate + rng.uniform(-rate, rate, rows),
        lambda rng, before: (rng.random(before.size) >= rate).astype(float),
    )


EQUALS: dict[str, tuple[Incumbent, Candidate]] = {
    "0/1, 30% discordant": (coin, partial(flipped, discordant=0.3)),
    "Continuous, Beta(2, 2)": (bell, lambda rng, before: bell(rng, before.size)),
    "Skewed: 5% of rows lose 0.95": nearly_always_better(0.05),
}


def promotes(before: Floats, after: Floats, alpha: float) -> bool:
    """`decide` at `alpha`, asked first at looser levels, which need far fewer draws.

    The result is the same, because a smaller alpha never gives a higher lower bound.
    """
    metrics = [Metric("score", before.tolist(), after.tolist(), (0, 1))]
    levels = [level for level in (0.4, 0.1, 0.025, 0.006) if level > 2 * alpha]
    return all(decide(metrics, alpha=level).promoted for level in (*levels, alpha))


def gate(rng: Generator, rows: int, incumbent: Incumbent, candidate: Candidate) -> bool:
    before = incumbent(rng, rows)
    return promotes(before, candidate(rng, before), ALPHA)


def loop(rng: Generator, rows: int, incumbent: Incumbent, candidate: Candidate) -> bool:
    """Whether any round promotes. The champion keeps its scores, lucky or not, as it does on one held-out set."""
    before = incumbent(rng, rows)
    earlier: list[Outcome] = ["inconclusive"] * ROUNDS  # a rejection leaves the next round the same level
    return any(promotes(before, candidate(rng, before), round_alpha(ALPHA, earlier[:k])) for k in range(ROUNDS))


def rate(trial: Callable[..., bool], trials: int, rows: int, incumbent: Incumbent, candidate: Candidate) -> str:
    """The percentage of trials that promote, with its standard error."""
    rng = np.random.default_rng([rows, trials])
    share = sum(trial(rng, rows, incumbent, candidate) for _ in range(trials)) / trials
    return f"{100 * share:.1f} ± {100 * math.sqrt(share * (1 - share) / trials):.1f}"


def line(*cells: str) -> None:
    print("|", " | ".join(cells), "|", flush=True)


def header(*cells: str) -> None:
    print()
    line(*cells)
    line(*["---"] * len(cells))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--scale", type=float, default=1.0, help="multiplies the number of trials")
    scale = parser.parse_args().scale

    for title, trial, plan in ("One gate", gate, GATE_TRIALS), (f"Any of {ROUNDS} rounds", loop, LOOP_TRIALS):
        trials = {rows: math.ceil(count * scale) for rows, count in plan.items()}
        header(f"{title}, equal models", *(f"{rows:,} rows" for rows in trials))
        for name, models in EQUALS.items():
            line(name, *(rate(trial, count, rows, *models) for rows, count in trials.items()))
        line("Trials", *(f"{count:,}" for count in trials.values()))

    count, shares = math.ceil(POWER_TRIALS * scale), (0.2, 0.3, 0.4, 0.5)
    header("One gate, +10 points, 400 rows", *(f"{share:.0%} discordant" for share in shares))
    line("0/1", *(rate(gate, count, 400, coin, partial(flipped, discordant=share, gain=0.1)) for share in shares))
    line("Trials", *[f"{count:,}"] * len(shares))


if __name__ == "__main__":
    main()
