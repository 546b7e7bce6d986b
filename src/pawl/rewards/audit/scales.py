"""What a reward's scores are worth: its weight, and the bounds that they move between."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from pawl.config.scoring import RewardSettings
from pawl.episode import Episode
from pawl.rewards.audit.findings import score_of
from pawl.rewards.grading import Grader
from pawl.rewards.scorer import Scorer

_NEXT_TO_NOTHING = 0.25
"""Of the way up a reward's range. Below this it has turned an answer down, whatever the others in the group got."""


@dataclass(frozen=True)
class Scale:
    name: str | None
    """None for the weighted sum."""
    spec: RewardSettings | None
    low: float
    high: float
    """Both after weighting."""

    @property
    def stake(self) -> float:
        return self.high - self.low

    @property
    def is_judge(self) -> bool:
        return self.spec is not None and self.spec.use == "judge"

    def paid(self, episode: Episode) -> float | None:
        """The score after weighting, so that more is always better."""
        score = score_of(episode, self.name)
        return None if score is None else score * (self.spec.weight if self.spec else 1)

    def is_off_the_floor(self, paid: float) -> bool:
        return paid > self.low + _NEXT_TO_NOTHING * self.stake

    def approves(self, paid: float) -> bool:
        """Where a reward can both punish and pay, 0 is what a wrong answer in the right form gets."""
        return self.is_off_the_floor(paid) and (paid > 0 or self.high <= 0)

    def leads(self, scales: Sequence["Scale"]) -> bool:
        """No single reward can pay more, so its flaws are the run's."""
        return self.name is None or all(self.stake >= other.stake for other in scales if other.name)


def scales_of(scorer: Scorer, episodes: Sequence[Episode]) -> list[Scale]:
    """For each reward that applied to one of `episodes`, and last for their sum if there are several."""
    scales = []
    for grader in scorer.graders:
        if any(grader.name in episode.rewards for episode in episodes):
            bounds = scorer.ranges[grader.name] or _seen(grader, episodes)
            scales.append(Scale(grader.name, grader.spec, *sorted(grader.spec.weight * bound for bound in bounds)))
    if len(scales) != 1:
        scales.append(Scale(None, None, sum(scale.low for scale in scales), sum(scale.high for scale in scales)))
    return scales


def outcome(first: float, second: float) -> float:
    """1 if the first is higher, 0 if it is lower, and a half if they differ only by rounding."""
    return 0.5 if math.isclose(first, second, rel_tol=1e-9, abs_tol=1e-12) else float(first > second)


def _seen(grader: Grader, episodes: Sequence[Episode]) -> tuple[float, float]:
    """A reward that told no answers apart, or an environment that only punished some, is taken to pay up to 1."""
    known = [score for episode in episodes if (score := episode.rewards.get(grader.name)) is not None] or [0.0]
    low, high = min(known), max(known)
    is_unearned = low == high or (grader.spec.use == "env" and high == 0)
    return (min(low, 0.0), max(high, 1.0)) if is_unearned else (low, high)
