"""The bounds within which scores stay. They may be loose, but never too tight."""

from collections.abc import Sequence

from pawl.config.rewards import BuiltInSettings, Range, RewardSettings
from pawl.rewards.routing import overlaps


def score_range(spec: RewardSettings, marked: Range | None) -> Range | None:
    """Of one reward before weighting. `marked` is what `@pawl.reward` was told."""
    bounds = spec.range or ((0.0, 1.0) if isinstance(spec, BuiltInSettings) else marked)
    if bounds is None or spec.on_error == "unscored":
        return bounds
    return min(bounds[0], spec.on_error), max(bounds[1], spec.on_error)


def total_range(specs: Sequence[RewardSettings], ranges: Sequence[Range | None]) -> Range | None:
    """Of the weighted sum."""
    terms = []
    for spec, bounds in zip(specs, ranges, strict=True):
        if bounds is None:
            return None
        # A function may return None. A lone reward that does not apply leaves no total, rather than 0.
        may_add_nothing = len(specs) > 1 and (spec.when or not isinstance(spec, BuiltInSettings))
        terms.append([spec.weight * bound for bound in bounds] + ([0.0] if may_add_nothing else []))
    cases = list(overlaps([spec.when for spec in specs]))
    return (
        min(sum(min(terms[index]) for index in case) for case in cases),
        max(sum(max(terms[index]) for index in case) for case in cases),
    )
