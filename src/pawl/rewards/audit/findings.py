"""What an audit reports, and the scale on which it weighs a reward's scores."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any, Literal

from pawl.config.rewards import RewardSettings
from pawl.rewards.scorer import Scorer
from pawl.text import abridged
from pawl.types import Episode, Reward, Row

FORMAT = 1
LEVELS = ("fault", "warning", "note")

Level = Literal["fault", "warning", "note"]
Check = Literal["junk", "noise", "length", "position", "ties", "truncation", "unscored", "agreement"]

_Z = 1.959964
_LONGEST_QUOTE = 2000


@dataclass(frozen=True)
class Share:
    """With Wilson's 95% interval."""

    share: float
    low: float
    high: float
    count: int

    @classmethod
    def of(cls, outcomes: Sequence[float]) -> "Share | None":
        """Each is 0, 1, or a half for a tie. Halves vary less, so they leave the interval a little too wide."""
        count = len(outcomes)
        if not count:
            return None
        share, pull = sum(outcomes) / count, _Z**2 / count
        centre = (share + pull / 2) / (1 + pull)
        reach = math.sqrt(pull * share * (1 - share) + pull**2 / 4) / (1 + pull)
        return cls(share, max(0.0, centre - reach), min(1.0, centre + reach), count)

    def __str__(self) -> str:
        return f"{self.share:.0%} ({self.low * 100:.0f} to {self.high * 100:.0f})"


@dataclass(frozen=True)
class Quote:
    label: str
    text: str
    score: float | None


@dataclass(frozen=True)
class FindingExample:
    place: str
    prompt: str
    answers: tuple[Quote, ...]

    @classmethod
    def of(cls, row: Row, reward: str | None, episodes: Mapping[str, Episode]) -> "FindingExample":
        """`episodes` are by their labels."""
        opening = next(iter(episodes.values())).opening
        quotes = (
            Quote(label, abridged(e.answer, _LONGEST_QUOTE), score_of(e, reward)) for label, e in episodes.items()
        )
        return cls(row.place, abridged(opening[-1]["content"] if opening else "", _LONGEST_QUOTE), tuple(quotes))


@dataclass(frozen=True)
class Finding:
    level: Level
    check: Check
    reward: str | None
    """None for the weighted sum."""
    type: str | None
    message: str
    fix: str
    example: FindingExample

    @property
    def subject(self) -> str:
        name = "the total reward" if self.reward is None else f'reward "{self.reward}"'
        return name if self.type is None else f"{name} on {self.type}"


@dataclass(frozen=True)
class JunkFigures:
    mean: float | None
    wins: int
    rows: int
    """Those on which it was scored."""


@dataclass(frozen=True)
class RewardFigures:
    """Of one reward, on one type of row."""

    reward: str | None
    type: str | None
    groups: int
    mean: float | None
    spread: float | None
    """The standard deviation within groups, which is what GRPO learns from."""
    noise: float | None
    """The part of `spread` that changes when the same answers are scored again."""
    length_correlation: float | None
    """Within groups."""
    tied: float | None
    truncated: float
    unscored: float
    first_wins: Share | None
    """For a judge that ranks: how often the answer shown first wins, over both orders."""
    junk: Mapping[str, JunkFigures]


@dataclass(frozen=True)
class PairFigures:
    """Of one reward, on the labelled pairs of one type, or on all of them."""

    reward: str | None
    type: str | None
    pairs: int
    unscored: int
    tied: int
    agreement: Share | None
    longer_wins: Share | None
    longer_is_chosen: Share | None
    """What `longer_wins` would be for a reward that always agreed."""
    first_wins: Share | None


@dataclass(frozen=True)
class Audit:
    full: bool
    finished: str
    groups: int
    findings: Sequence[Finding]
    """The worst first."""
    rewards: Sequence[RewardFigures]
    pairs: Sequence[PairFigures]

    @property
    def passed(self) -> bool:
        return all(finding.level != "fault" for finding in self.findings)

    def to_json(self) -> dict[str, Any]:
        return {"format": FORMAT, "passed": self.passed, **asdict(self)}


def score_of(episode: Episode, reward: str | None) -> float | None:
    """By one reward, before weighting, or by their weighted sum."""
    return episode.reward if reward is None else episode.rewards.get(reward)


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
    for reward in scorer.rewards:
        if any(reward.name in episode.rewards for episode in episodes):
            bounds = scorer.ranges[reward.name] or _seen(reward, episodes)
            scales.append(Scale(reward.name, reward.spec, *sorted(reward.spec.weight * bound for bound in bounds)))
    if len(scales) != 1:
        scales.append(Scale(None, None, sum(scale.low for scale in scales), sum(scale.high for scale in scales)))
    return scales


def outcome(first: float, second: float) -> float:
    """1 if the first is higher, 0 if it is lower, and a half if they differ only by rounding."""
    return 0.5 if math.isclose(first, second, rel_tol=1e-9, abs_tol=1e-12) else float(first > second)


def _seen(reward: Reward, episodes: Sequence[Episode]) -> tuple[float, float]:
    """A reward that told no answers apart, or an environment that only punished some, is taken to pay up to 1."""
    known = [score for episode in episodes if (score := episode.rewards.get(reward.name)) is not None] or [0.0]
    low, high = min(known), max(known)
    is_unearned = low == high or (reward.spec.use == "env" and high == 0)
    return (min(low, 0.0), max(high, 1.0)) if is_unearned else (low, high)
