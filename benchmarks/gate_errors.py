"""How often the gate promotes a model that is no better, and how often one that is.

    python -m benchmarks.gate_errors [--scale 0.1]

Scores are synthetic and seeded; the levels, ranges and verdicts come from pawl's own code.
"""

import argparse
import math
from collections.abc import Callable
from functools import partial

import numpy as np
from numpy.random import Generator

from pawl.commands.evidence import RANGE_ROWS
from pawl.evaluation.stats import Floats, Range, enclosing
from pawl.evaluation.verdict import Outcome, PairedScores, decide, look_alpha, round_alpha

Candidate = Callable[[Generator, Floats], Floats]
"""Draws a candidate's scores, given the incumbent's."""
Incumbent = Callable[[Generator, int], Floats]

ALPHA = 0.05
FIRST_LOOK = look_alpha(ALPHA, 1)
ROUNDS = 10
LOOK_TRIALS = {20: 2000, 100: 2000, 400: 1000}
LOOP_TRIALS = {20: 1000, 100: 1000, 400: 400}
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
UNBOUNDED = {
    # Here 0 is no guide to the worst score, so only the training rows can show it.
    f"+1 a row, and {share:.0%} lose {1 / share - 1:.0f}": (
        lambda rng, rows: np.zeros(rows),
        lambda rng, before, share=share: np.where(rng.random(before.size) < share, 1 - 1 / share, 1.0),
    )
    for share in (0.05, 0.01)
}


def promotes(before: Floats, after: Floats, alpha: float, range: Range = (0, 1)) -> bool:
    """`decide` at `alpha`, asked first at looser levels, which need far fewer draws.

    The result is the same, because a smaller alpha never gives a higher lower bound.
    """
    metrics = [PairedScores("score", before.tolist(), after.tolist(), range)]
    levels = [level for level in (0.4, 0.1, 0.025, 0.006) if level > 2 * alpha]
    return all(decide(metrics, alpha=level).promoted for level in (*levels, alpha))


def gate(rng: Generator, rows: int, incumbent: Incumbent, candidate: Candidate, alpha: float = FIRST_LOOK) -> bool:
    before = incumbent(rng, rows)
    return promotes(before, candidate(rng, before), alpha)


def looks(rng: Generator, rows: int, incumbent: Incumbent, candidate: Candidate, has_range: bool = True) -> bool:
    """Whether any look promotes. Each has a candidate of its own, which is the worst case."""
    before = incumbent(rng, rows)

    def look(number: int) -> bool:
        training = incumbent(rng, RANGE_ROWS)
        bounds = (0, 1) if has_range else enclosing([*training, *candidate(rng, training)])
        return promotes(before, candidate(rng, before), look_alpha(ALPHA, number), bounds)

    return any(map(look, range(1, ROUNDS + 1)))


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

    tables = [
        (f"Any of {ROUNDS} looks", looks, LOOK_TRIALS, EQUALS),
        (f"Any of {ROUNDS} looks with no `range`", partial(looks, has_range=False), LOOP_TRIALS, EQUALS | UNBOUNDED),
        (f"Any of {ROUNDS} rounds", loop, LOOP_TRIALS, EQUALS),
    ]
    for title, trial, plan, equals in tables:
        trials = {rows: math.ceil(count * scale) for rows, count in plan.items()}
        header(f"{title}, equal models", *(f"{rows:,} rows" for rows in trials))
        for name, models in equals.items():
            line(name, *(rate(trial, count, rows, *models) for rows, count in trials.items()))
        line("Trials", *(f"{count:,}" for count in trials.values()))

    count, shares = math.ceil(POWER_TRIALS * scale), (0.2, 0.3, 0.4, 0.5)
    header("0/1 scores, +10 points, 400 rows", *(f"{share:.0%} discordant" for share in shares))
    for name, alpha in (
        ("The first look", FIRST_LOOK),
        ("With all of `alpha`", ALPHA),
        ("The second look", look_alpha(ALPHA, 2)),
    ):
        candidates = [partial(flipped, discordant=share, gain=0.1) for share in shares]
        line(name, *(rate(partial(gate, alpha=alpha), count, 400, coin, candidate) for candidate in candidates))
    line("Trials", *[f"{count:,}"] * len(shares))


if __name__ == "__main__":
    main()
