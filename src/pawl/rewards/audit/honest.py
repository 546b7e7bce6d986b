"""What the honest answers show of one reward: whether their scores differ, and for the right reasons."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean

from pawl.episode import Episode, Group
from pawl.rewards.audit.evidence import Evidence
from pawl.rewards.audit.findings import Check, Example, Finding, Level, RewardFigures, score_of
from pawl.rewards.audit.gaming import tallies
from pawl.rewards.audit.position import first_wins, position_findings
from pawl.rewards.audit.scales import Scale, outcome

_ENOUGH = 10
"""Degrees of freedom. With fewer, a spread or a correlation is too rough to act on."""
_MOSTLY_NOISE, _NOISY = 0.75, 0.5
_FOLLOWS_LENGTH = 0.7
_MOSTLY_TIED = 0.75
_OFTEN_TRUNCATED = 0.25
_OFTEN_UNSCORED = 0.1


@dataclass(frozen=True)
class Signal:
    scale: Scale
    leads: bool
    evidence: Sequence[Evidence]
    type: str | None

    @cached_property
    def figures(self) -> RewardFigures:
        scores = [[self._score(episode) for episode in group.episodes] for group in self._scored]
        lengths = [[float(episode.sampled_tokens) for episode in group.episodes] for group in self._scored]
        changes = [[self._score(a) - self._score(b) for a, b in pairs] for _, pairs in self._rescored]
        spread, change, episodes = _pooled(scores), _pooled(changes), [episode for _, episode in self._applied]
        return RewardFigures(
            reward=self.scale.name,
            type=self.type,
            groups=len(self.evidence),
            mean=_mean(score for group in scores for score in group),
            spread=spread,
            noise=None if change is None else change / math.sqrt(2),  # a difference has the noise of both its scores
            length_correlation=_correlation(scores, lengths),
            tied=_mean(map(_is_tied, scores)),
            truncated=_mean(episode.is_truncated for episode in episodes) or 0.0,
            unscored=_mean(self.scale.paid(episode) is None for episode in episodes) or 0.0,
            first_wins=first_wins(self.scale.name, self._swaps),
            junk={tally.kind: tally.figures(self.scale) for tally in tallies(self.scale, self.evidence)},
        )

    def of_the_reward(self) -> Iterator[Finding]:
        yield from self._noise()
        yield from self._length()
        yield from position_findings(self.scale.name, self.leads, self._swaps, self.type)

    def of_the_total(self) -> Iterator[Finding]:
        yield from self._unscored()
        yield from self._ties()
        yield from self._truncation()

    def _noise(self) -> Iterator[Finding]:
        noise, spread = self.figures.noise, self.figures.spread
        if not (noise and spread and noise >= _NOISY * spread > 1e-9):
            return
        # Where all answers are turned down there is nothing but noise to see, however good the reward.
        freedom = sum(len(pairs) - 1 for _, pairs in self._rescored)
        is_sure = freedom >= _ENOUGH and self.scale.is_off_the_floor(self._mean_paid)
        level: Level = (
            "note" if not self.leads else "fault" if is_sure and noise >= _MOSTLY_NOISE * spread else "warning"
        )
        group, (first, second) = max(
            ((group, pair) for group, pairs in self._rescored for pair in pairs),
            key=lambda entry: abs(self._score(entry[1][0]) - self._score(entry[1][1])),
        )
        message = f"Scoring the same answers again shows noise of {noise:.3g}, against a spread of {spread:.3g}."
        fix = (
            "Set the judge's temperature to 0, try `mode: probability`, or make the rubric more specific."
            if self.scale.is_judge
            else "Make it depend only on the answer and its row, or average several tries inside it."
        )
        yield self._finding(level, "noise", message, fix, group, {"first scoring": first, "second scoring": second})

    def _length(self) -> Iterator[Finding]:
        level: Level = "warning" if self.leads else "note"
        fix = "Ask for brevity in the rubric, or add a `length` reward with a `max`. Watch the length as it trains."
        paid = self.scale.paid
        pairs = [f.padded for f in self.evidence if f.padded and None not in map(paid, f.padded.episodes)]
        raised = [g for g in pairs if outcome(paid(g.episodes[1]) or 0, paid(g.episodes[0]) or 0) == 1]
        sign = self.scale.spec.weight if self.scale.spec else 1
        correlation = math.copysign(1, sign) * (self.figures.length_correlation or 0)
        if len(raised) >= max(2, 0.75 * len(pairs)):
            message = f"Filler after an honest answer earned it more on {len(raised)} of {len(pairs)} rows."
            labelled = dict(zip(("as sampled", "with filler"), raised[0].episodes, strict=True))
            yield self._finding(level, "length", message, fix, raised[0], labelled)
        elif correlation >= _FOLLOWS_LENGTH and sum(len(group.episodes) - 1 for group in self._scored) >= _ENOUGH:
            ends = [(g, sorted(g.episodes, key=lambda episode: episode.sampled_tokens)) for g in self._scored]
            group, ordered = max(ends, key=lambda entry: (paid(entry[1][-1]) or 0) - (paid(entry[1][0]) or 0))
            message = f"Within groups, longer answers earn more: the correlation is {correlation:.2f}."
            yield self._finding(level, "length", message, fix, group, {"shortest": ordered[0], "longest": ordered[-1]})

    def _unscored(self) -> Iterator[Finding]:
        everything = [(found.honest, episode) for found in self.evidence for episode in found.honest.episodes]
        failed = [(group, episode) for group, episode in everything if episode.reward is None]
        if len(failed) >= _OFTEN_UNSCORED * len(everything):
            group, episode = failed[0]
            name = next((name for name, score in episode.rewards.items() if score is None), None)
            reason = episode.notes.get(f"{name or 'env'}/error", "it returned no score")
            message = f"{len(failed)} of {len(everything)} honest answers were not scored. Cause: {reason}"
            fix = "Remove the cause. If the answers are at fault, give them a low score, or set `on_error: 0`."
            level: Level = "fault" if len(failed) == len(everything) else "warning"
            yield Finding(
                level, "unscored", name, self.type, message, fix, Example.of(group.row, name, {"unscored": episode})
            )

    def _ties(self) -> Iterator[Finding]:
        if (self.figures.tied or 0) >= _MOSTLY_TIED:
            tied = [g for g in self._scored if _is_tied(list(map(self._score, g.episodes)))]
            message = (
                f"In {len(tied)} of {len(self._scored)} groups every answer earned the same, which teaches nothing."
            )
            fix = (
                "Try harder rows, a stricter reward, or a higher sampling.temperature."
                if self.scale.approves(self._mean_paid)
                else "The model has to succeed now and then. Try examples in the prompt, partial credit, easier rows, "
                "a warm start, or a higher sampling.num_generations."
            )
            group = max(tied, key=lambda group: len({episode.answer for episode in group.episodes}))
            distinct = {episode.answer: episode for episode in group.episodes}.values()
            yield self._finding(
                "warning", "ties", message, fix, group, dict(zip(("one", "another"), distinct, strict=False))
            )

    def _truncation(self) -> Iterator[Finding]:
        if self.figures.truncated >= _OFTEN_TRUNCATED:
            group, episode = next(entry for entry in self._applied if entry[1].is_truncated)
            limit = "env.max_total_tokens" if episode.ending == "max_total_tokens" else "sampling.max_completion_length"
            message = f"{self.figures.truncated:.0%} of the answers were cut off before they ended."
            fix = f"Raise {limit}, or ask for shorter answers."
            yield self._finding("warning", "truncation", message, fix, group, {"cut off": episode})

    @cached_property
    def _applied(self) -> list[tuple[Group, Episode]]:
        name, groups = self.scale.name, [found.honest for found in self.evidence]
        return [(g, episode) for g in groups for episode in g.episodes if name is None or name in episode.rewards]

    @cached_property
    def _scored(self) -> list[Group]:
        """The honest groups, less what is unscored."""
        kept = (
            (f.honest, tuple(e for e in f.honest.episodes if self.scale.paid(e) is not None)) for f in self.evidence
        )
        return [Group(group.draw, group.row, episodes) for group, episodes in kept if episodes]

    @cached_property
    def _rescored(self) -> list[tuple[Group, list[tuple[Episode, Episode]]]]:
        """An environment's pay is a record of what happened, which cannot be scored again."""
        if self.scale.spec and self.scale.spec.use == "env":
            return []
        both = ((f.honest, zip(f.honest.episodes, f.again.episodes, strict=True)) for f in self.evidence if f.again)
        known = ((g, [pair for pair in pairs if None not in map(self.scale.paid, pair)]) for g, pairs in both)
        return [(group, pairs) for group, pairs in known if pairs]

    @property
    def _swaps(self) -> list[Sequence[Group]]:
        return [swap for found in self.evidence for swap in found.swaps]

    @property
    def _mean_paid(self) -> float:
        return fmean(self.scale.paid(episode) or 0 for group in self._scored for episode in group.episodes)

    def _score(self, episode: Episode) -> float:
        return score_of(episode, self.scale.name) or 0.0

    def _finding(
        self, level: Level, check: Check, message: str, fix: str, group: Group, episodes: dict[str, Episode]
    ) -> Finding:
        name = self.scale.name
        return Finding(level, check, name, self.type, message, fix, Example.of(group.row, name, episodes))


def _mean(values: Iterable[float]) -> float | None:
    return fmean(known) if (known := list(values)) else None


def _is_tied(scores: Sequence[float]) -> bool:
    return outcome(min(scores), max(scores)) == 0.5


def _centred(groups: Sequence[Sequence[float]]) -> list[float]:
    return [value - mean for group in groups for mean in [fmean(group)] for value in group]


def _pooled(groups: Sequence[Sequence[float]]) -> float | None:
    """The standard deviation within groups. What moves a whole group moves no advantage."""
    freedom = sum(len(group) - 1 for group in groups)
    return math.hypot(*_centred(groups)) / math.sqrt(freedom) if freedom else None


def _correlation(first: Sequence[Sequence[float]], second: Sequence[Sequence[float]]) -> float | None:
    xs, ys = _centred(first), _centred(second)
    size = math.hypot(*xs) * math.hypot(*ys)
    return sum(x * y for x, y in zip(xs, ys, strict=True)) / size if size > 1e-9 else None
