"""The decision rule, and its record. A gain must be proven to promote, and harm must be proven to veto.

`before` is always the incumbent's, and `after` the candidate's. There is one entry for each distinct prompt.
"""

import json
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any, Literal, Self

import numpy as np
from pydantic import TypeAdapter

from pawl.evaluation.guards import Guard
from pawl.evaluation.stats import Comparison, Pairs, Range, Scores, compare, pair, rows_needed


@dataclass(frozen=True, slots=True)
class PairedScores:
    """One way of scoring, applied to both models."""

    name: str
    before: Scores
    after: Scores
    range: Range | None = None
    tolerance: float = 0.0
    """The drop that is acceptable. For the deciding metric, the drop on any one type."""
    types: Sequence[str] | None = None
    """Each row's value in the `gate.by` column. Only the deciding metric's are used."""
    own_rows: bool = False
    """Its rows are not the held-out rows, as with a regression suite."""
    type_slack: float = 0.0
    """The share of its height above the range's floor that a type may lose, if that is more than `tolerance`."""

    def __post_init__(self) -> None:
        if len({len(column) for column in (self.before, self.after, self.types) if column is not None}) > 1:
            raise ValueError(f"The columns of {self.name} differ in length.")

    def pairs(self) -> Pairs:
        return pair(self.before, self.after, self.range)


@dataclass(frozen=True, slots=True)
class Exchange:
    """A held-out prompt and both answers, to show to the user."""

    place: str
    prompt: str
    before: str
    after: str


@dataclass(frozen=True, slots=True)
class TrainingReward:
    """The reward that the candidate was trained on, scored on the held-out rows."""

    reward: PairedScores
    exchanges: Sequence[Exchange]


ROWS_SHOWN = 5


@dataclass(frozen=True, slots=True)
class Disagreement:
    place: str
    prompt: str
    before: str
    """The incumbent's answer."""
    after: str
    """The candidate's answer."""
    reward_gain: float
    metric_gain: float


@dataclass(frozen=True, slots=True)
class Hacking:
    metric: str
    """The independent metric that was rejected."""
    rows: tuple[Disagreement, ...]
    """The widest disagreement first. Empty if the metric has its own rows."""


def disagreements(training: TrainingReward, metric: PairedScores) -> tuple[Disagreement, ...]:
    """The rows on which the reward's gain most exceeds the metric's, each as a share of its range."""
    if metric.own_rows:
        return ()
    paid, earned = training.reward.pairs(), metric.pairs()
    reward_gain, metric_gain = paid.differences, earned.differences
    gap = reward_gain / paid.width - metric_gain / earned.width
    rows = np.flatnonzero((reward_gain >= 0) & (metric_gain <= 0) & (gap > 0)).tolist()
    # Equal answers show nothing, though a noisy reward or an earlier turn can set their scores apart.
    rows.sort(key=lambda row: (training.exchanges[row].before == training.exchanges[row].after, -gap[row]))
    shown = [(row, training.exchanges[row]) for row in rows[:ROWS_SHOWN]]
    return tuple(
        Disagreement(seen.place, seen.prompt, seen.before, seen.after, float(reward_gain[row]), float(metric_gain[row]))
        for row, seen in shown
    )


Outcome = Literal["promoted", "rejected", "inconclusive"]


@dataclass(frozen=True, slots=True)
class Verdict:
    verdict: Outcome
    reasons: tuple[str, ...]
    """Why, in sentences for the user, the most important first."""
    notes: tuple[str, ...]
    """What the evidence leaves open, whatever the verdict."""
    metrics: Mapping[str, Comparison]
    """The first decides."""
    types: Mapping[str, Comparison]
    """The deciding metric, for each value of `gate.by`."""
    unchecked_types: tuple[str, ...]
    """Types with too few rows to veto."""
    guards: Mapping[str, Guard]
    alpha: float
    min_gain: float
    rows_needed: tuple[int, int] | None
    """How large a fresh held-out set would settle an inconclusive gain."""
    training_reward: Comparison | None
    hacking: Hacking | None

    @property
    def promoted(self) -> bool:
        return self.verdict == "promoted"

    @property
    def deciding_metric(self) -> str:
        return next(iter(self.metrics))

    @property
    def rows(self) -> int:
        return self.metrics[self.deciding_metric].rows

    @property
    def approximate(self) -> bool:
        return any(metric.approximate for metric in self.metrics.values())

    def to_json(self) -> dict[str, Any]:
        data = json.loads(json.dumps(asdict(self)))
        for table in ("metrics", "types"):
            data[table] = {name: _written(comparison) for name, comparison in getattr(self, table).items()}
        data["training_reward"] = self.training_reward and _written(self.training_reward)
        return data | {"rows": self.rows, "approximate": self.approximate, "deciding_metric": self.deciding_metric}

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> Self:
        # JSON promises no order of keys, so the deciding metric is put back in front.
        metrics = {name: data["metrics"][name] for name in (data["deciding_metric"], *data["metrics"])}
        return TypeAdapter(cls).validate_python({**data, "metrics": metrics})


def _written(comparison: Comparison) -> dict[str, Any]:
    return asdict(comparison) | {"drop_not_ruled_out": comparison.drop_not_ruled_out}


def comparisons(verdict: Verdict, type_prefix: str) -> list[tuple[str, Comparison]]:
    """The rows of its table: the deciding metric and its types, the other metrics, and the training reward."""
    first, *others = verdict.metrics.items()
    rows = [first, *((type_prefix + name, result) for name, result in verdict.types.items()), *others]
    if verdict.training_reward:
        rows.append(("(training reward)", verdict.training_reward))
    return rows


MIN_TYPE_ROWS = 20


def decide(
    metrics: Sequence[PairedScores],
    guards: Mapping[str, Guard] | None = None,
    *,
    alpha: float = 0.05,
    min_gain: float = 0.0,
    training: TrainingReward | None = None,
    budget: float | None = None,
) -> Verdict:
    """The first metric decides. Its types, the other metrics and the guards can only veto.

    `alpha` is this look's share of `budget`. Harm is tested at the whole of that, or later looks would see none.
    """
    if not metrics or len({metric.name for metric in metrics}) < len(metrics):
        raise ValueError("The gate needs at least one metric, and a different name for each.")
    guards, budget = guards or {}, budget or alpha
    deciding, *others = metrics
    pairs = deciding.pairs()
    by_type = _by_type(pairs, deciding.types)
    checked = [name for name, rows in by_type.items() if rows.rows >= MIN_TYPE_ROWS]
    unchecked = tuple(name for name in by_type if name not in checked)

    # Sharing alpha keeps a harmless candidate from being vetoed by chance, however many checks there are.
    veto_alpha = budget / max(1, len(others) + len(checked))
    main = compare(pairs, alpha)
    results = {deciding.name: main} | {metric.name: compare(metric.pairs(), veto_alpha) for metric in others}
    types = {name: compare(rows, veto_alpha) for name, rows in by_type.items()}
    checks = [(metric.name, results[metric.name], metric.tolerance) for metric in others]
    checks += [(f'{deciding.name} on type "{name}"', types[name], _allowed(deciding, types[name])) for name in checked]

    vetoes = [_harm(name, result, tolerance) for name, result, tolerance in checks if result.high < -tolerance]
    vetoes += [guard.reason for guard in guards.values() if guard.reason]
    outcome, finding = _judge(deciding.name, main, min_gain)
    if outcome == "promoted" and (stray := _outside_its_range(deciding, pairs)):
        outcome, finding = "inconclusive", stray
    reasons = [finding, *vetoes] if outcome == "rejected" else [*vetoes, finding]
    if vetoes:
        outcome = "rejected"

    needed = rows_needed(pairs, budget, min_gain) if outcome == "inconclusive" and main.low <= min_gain else None
    if needed:
        fresh = f"a fresh set of about {needed[0]:,} to {needed[1]:,} rows"
        reasons.append(f"If the gain is real, {fresh} in data.eval would show it.")

    reward = compare(training.reward.pairs(), budget) if training else None
    # A metric that rose, though by less than `min_gain`, is no sign of hacking.
    failed = [deciding] if main.high < min_gain and (main.gain or 0) <= 0 else []
    failed += [metric for metric in others if results[metric.name].high < -metric.tolerance]
    hacking = None
    if training and reward and reward.low > 0 and failed:
        witness = min(failed, key=lambda metric: metric.own_rows)
        hacking = Hacking(witness.name, disagreements(training, witness))
        reasons.insert(
            0, f"This looks like reward hacking: the training reward rose ({reward}); {witness.name} did not."
        )

    return Verdict(
        verdict=outcome,
        reasons=tuple(reasons),
        notes=tuple(_notes(results, checks, unchecked)),
        metrics=results,
        types=types,
        unchecked_types=unchecked,
        guards=guards,
        alpha=alpha,
        min_gain=min_gain,
        rows_needed=needed,
        training_reward=reward,
        hacking=hacking,
    )


def _allowed(metric: PairedScores, result: Comparison) -> float:
    floor = metric.range[0] if metric.range else 0.0
    return max(metric.tolerance, metric.type_slack * ((floor if result.before is None else result.before) - floor))


def _outside_its_range(metric: PairedScores, pairs: Pairs) -> str | None:
    """The bounds allow for a loss as large as the range. Once a score lies outside it, they prove nothing."""
    if metric.range is None or not pairs.approximate:
        return None
    scores = np.concatenate([pairs.before, pairs.after])
    seen = f"{metric.name} scored from {np.nanmin(scores):g} to {np.nanmax(scores):g} on the held-out rows"
    fix = "Give it a `range` that holds every score it can give."
    return f"{seen}, outside the range of {metric.range[0]:g} to {metric.range[1]:g}, so no gain is proven. {fix}"


def _by_type(pairs: Pairs, types: Sequence[str] | None) -> dict[str, Pairs]:
    rows = defaultdict(list)
    for row, name in enumerate(types or ()):
        rows[name].append(row)
    return {name: pairs.only(rows[name]) for name in sorted(rows)}


def _judge(name: str, result: Comparison, min_gain: float) -> tuple[Outcome, str]:
    """The verdict that the deciding metric gives on its own."""
    if result.gain is None:
        return "inconclusive", f"{name} cannot decide: {result}."
    if result.low > min_gain:
        claim = f"clears the required gain of {min_gain:g}" if min_gain else "improved"
        return "promoted", f"{name} {claim}: {result}."
    if result.high < min_gain:
        claim = f"falls short of the required gain of {min_gain:g}" if min_gain else "got worse"
        return "rejected", f"{name} {claim}: {result}."
    claim = f"gained more than {min_gain:g}" if min_gain else "improved"
    return "inconclusive", f"The held-out rows do not show whether {name} {claim}: {result}."


def _harm(name: str, result: Comparison, tolerance: float) -> str:
    beyond = f" by more than its tolerance of {tolerance:g}" if tolerance else ""
    return f"{name} got worse{beyond}: {result}."


def _notes(
    results: Mapping[str, Comparison], checks: Sequence[tuple[str, Comparison, float]], unchecked: Sequence[str]
) -> Iterator[str]:
    for name, result in results.items():
        if result.approximate:
            yield f"The bounds of {name} are approximate: it has no `range`, or scores outside it."
        if result.half_scored:
            yield f"{name} scored only one of the models on {result.half_scored:,} rows, which widens its bounds."
        if result.dropped:
            yield f"{name} scored neither model on {result.dropped:,} of its rows, which are left out."
    for name, result, tolerance in checks:
        if result.low < -tolerance <= result.high:
            yield f"A drop of up to {result.drop_not_ruled_out:.3f} in {name} is not ruled out."
    if unchecked:
        yield f"Types with under {MIN_TYPE_ROWS} rows were not checked: {', '.join(unchecked)}."


def look_alpha(alpha: float, number: int) -> float:
    """The level for a run's look `number`, from 1. Most runs look once, so the first has four fifths of `alpha`.

    Look k then has 2 / (k (k + 1)) of the other fifth, and these shares sum to 1.
    """
    return alpha * 4 / 5 if number == 1 else alpha / 5 * 2 / (number * (number + 1))


def round_alpha(alpha: float, earlier: Sequence[Outcome]) -> float:
    """The level for the round after those in `earlier`, which lists every verdict given on these held-out rows.

    Round k's share is 3 / ((k + 2)(k + 3)), and the shares sum to 1 however long the loop runs. A round that promotes
    passes its level on: if it was right, it spent none, and if it was wrong, the one error is already counted.
    """
    level = alpha / 4
    for k, previous in enumerate(earlier, start=2):
        level = alpha * 3 / ((k + 2) * (k + 3)) + (level if previous == "promoted" else 0)
    return level
