"""The decision rule. A gain must be proven to promote, and harm must be proven to veto."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from pawl.verdict.evidence import Metric, Training
from pawl.verdict.guards import Guard
from pawl.verdict.hacking import Hacking, disagreements
from pawl.verdict.paired import Comparison, Pairs, compare
from pawl.verdict.power import rows_needed
from pawl.verdict.record import Outcome, Verdict

MIN_TYPE_ROWS = 20


def decide(
    metrics: Sequence[Metric],
    guards: Mapping[str, Guard] | None = None,
    *,
    alpha: float = 0.05,
    min_gain: float = 0.0,
    training: Training | None = None,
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
        reasons.append(f"If the gain is real, a fresh set of about {needed[0]:,} to {needed[1]:,} rows would show it.")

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


def _allowed(metric: Metric, result: Comparison) -> float:
    floor = metric.range[0] if metric.range else 0.0
    return max(metric.tolerance, metric.type_slack * ((floor if result.before is None else result.before) - floor))


def _outside_its_range(metric: Metric, pairs: Pairs) -> str | None:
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
