"""The bounds within which scores stay. They may be loose, but never too tight."""

from collections.abc import Sequence

from pawl.config.judge import JudgeReward
from pawl.config.scoring import Range, RewardSettings
from pawl.config.verifiers import VerifierSettings
from pawl.rewards.routing import overlaps


def score_range(spec: RewardSettings, known: Range | None) -> Range | None:
    """Of one reward before weighting. `known` is what the reward says of itself."""
    bounds = spec.range or known
    if bounds is None or spec.on_error == "unscored":
        return bounds
    return min(bounds[0], spec.on_error), max(bounds[1], spec.on_error)


def total_range(specs: Sequence[RewardSettings], ranges: Sequence[Range | None]) -> Range | None:
    """Of the weighted sum."""
    terms = []
    for index, (spec, bounds) in enumerate(zip(specs, ranges, strict=True)):
        if bounds is None:
            return None
        # A function may return None. A lone reward that does not apply leaves no total, rather than 0.
        may_not_apply = len(specs) > 1 and (spec.when or not isinstance(spec, VerifierSettings | JudgeReward))
        may_add_nothing = may_not_apply or any(earlier.required for earlier in specs[:index])
        terms.append([spec.weight * bound for bound in bounds] + ([0.0] if may_add_nothing else []))
    cases = list(overlaps([spec.when for spec in specs]))
    return (
        min(sum(min(terms[index]) for index in case) for case in cases),
        max(sum(max(terms[index]) for index in case) for case in cases),
    )
