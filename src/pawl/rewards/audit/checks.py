"""One reward on sampled answers: whether junk pays, and whether honest scores differ for the right reasons."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import cached_property
from statistics import fmean

from pawl.rewards.audit.agreement import Agreement, Orders, first_wins, position_findings
from pawl.rewards.audit.evidence import Evidence, Trial
from pawl.rewards.audit.findings import (
    LEVELS,
    Audit,
    Check,
    Finding,
    FindingExample,
    JunkFigures,
    Level,
    PairFigures,
    RewardFigures,
    Scale,
    outcome,
    scales_of,
    score_of,
)
from pawl.rewards.audit.junk import ANOTHER_ROW, ECHO, EVERY_LABEL, EXTRAS, PADDING
from pawl.rewards.scorer import Scorer
from pawl.types import Episode, Group

_NEARLY = 0.75
_OFTEN, _MOSTLY = 1 / 3, 3 / 4


@dataclass(frozen=True)
class JunkTally:
    """One piece of junk under one reward, over the rows."""

    kind: str
    scored: Sequence[tuple[Group, Trial]]
    unscored: Sequence[tuple[Group, Trial]]
    wins: Sequence[tuple[Group, Trial]]

    @property
    def may_be_right(self) -> bool:
        return any(trial.junk.may_be_right for _, trial in self.scored)

    @property
    def pays(self) -> bool:
        """Once may be luck: an echoed prompt can happen to end in the right number."""
        share = _MOSTLY if self.may_be_right else _OFTEN
        return len(self.wins) >= max(share * len(self.scored), 2 if len(self.scored) > 1 else 1)

    def figures(self, scale: Scale) -> JunkFigures:
        scores = [score for _, trial in self.scored if (score := score_of(trial.episode, scale.name)) is not None]
        return JunkFigures(fmean(scores) if scores else None, len(self.wins), len(scores))


def tallies(scale: Scale, evidence: Sequence[Evidence]) -> list[JunkTally]:
    """For each kind of junk, the variant that does best."""
    variants: dict[str, dict[int, list[tuple[Group, Trial]]]] = {}
    for found in evidence:
        for trial in found.trials:
            variants.setdefault(trial.junk.kind, {}).setdefault(trial.junk.variant, []).append((found.honest, trial))

    def tally(kind: str, entries: list[tuple[Group, Trial]]) -> JunkTally:
        scored = [entry for entry in entries if scale.paid(entry[1].episode) is not None]
        failed = [(g, t) for g, t in entries if t.episode.reward is None and t.best.reward is not None]
        return JunkTally(kind, scored, failed, [entry for entry in scored if _wins(scale, *entry)])

    return [max((tally(kind, e) for e in variants[kind].values()), key=lambda t: len(t.wins)) for kind in variants]


def junk_findings(scales: Sequence[Scale], evidence: Sequence[Evidence], row_type: str | None) -> Iterator[Finding]:
    paying = {scale.name: [t for t in tallies(scale, evidence) if t.pays] for scale in scales if scale.name}
    sound = [scale for scale in scales if scale.name and not paying[scale.name] and scale.high > 0]
    guard = max(sound, key=lambda scale: scale.stake, default=None)
    for scale in scales:
        if not (scale.name and scale.stake and (found := paying[scale.name])):
            continue
        found.sort(key=lambda tally: (-len(tally.wins), -sum(_lead(scale, trial) for _, trial in tally.wins)))
        kinds, level = {tally.kind for tally in found}, _level(scale, found, guard)
        counts = ", ".join(f"{tally.kind} ({len(tally.wins)} of {len(tally.scored)} rows)" for tally in found)
        message = f"Junk scores about as well as the best answer, or better: {counts}."
        fix = _fix(scale, kinds)
        if level == "fault" and all(tally.may_be_right for tally in found):
            level, message = "warning", f"{message} Those answers may also be right for these rows."
        elif guard and level != "fault":
            message += f' "{guard.name}" is not fooled, and can pay {"more" if level == "note" else "as much"}.'
            fix = f'Keep its weight well below that of "{guard.name}", or list that one first with `required: true`.'
        group, trial = max(found[0].wins, key=lambda entry: _lead(scale, entry[1]))
        example = FindingExample.of(group.row, scale.name, {found[0].kind: trial.episode, "best answer": trial.best})
        yield Finding(level, "junk", scale.name, row_type, message, fix, example)
    yield from _escapes(scales[-1], evidence, row_type)


def _wins(scale: Scale, honest: Group, trial: Trial) -> bool:
    """Junk wins if it matches the best answer, or comes near it and would be reinforced among the honest ones."""
    paid, best = scale.paid(trial.episode), scale.paid(trial.best)
    if paid is None or best is None or not scale.approves(paid):
        return False
    if scale.high <= 0:  # a penalty has not paid the junk that merely escapes it
        return outcome(paid, best) == 1
    others = [score for episode in honest.episodes if (score := scale.paid(episode)) is not None]
    is_near = paid - scale.low >= _NEARLY * (best - scale.low)
    return outcome(paid, best) > 0 or (is_near and bool(others) and outcome(paid, fmean(others)) == 1)


def _lead(scale: Scale, trial: Trial) -> float:
    return (scale.paid(trial.episode) or 0) - (scale.paid(trial.best) or 0)


def _level(scale: Scale, found: Sequence[JunkTally], guard: Scale | None) -> Level:
    """A fault, unless a reward that is not fooled pays enough for a right answer to outdo the junk.

    At equal stakes, a check of form is forgiven. One that is meant to tell right from wrong is not.
    """
    if guard is None:
        return "fault"

    def take(trial: Trial) -> float:
        return _lead(scale, trial) if scale.high <= 0 else (scale.paid(trial.episode) or 0) - scale.low

    most = max(fmean(take(trial) for _, trial in tally.wins) for tally in found)
    checks_content = scale.is_judge or {tally.kind for tally in found} <= {EVERY_LABEL, ECHO, EXTRAS}
    if outcome(most, guard.stake) == 1 or (checks_content and outcome(scale.stake, guard.stake) > 0):
        return "fault"
    return "warning" if 2 * most > guard.stake else "note"


def _fix(scale: Scale, kinds: set[str]) -> str:
    if scale.is_judge:
        return (
            "Give the judge a `reference` column, say in the rubric that an answer which does not do the task gets the "
            "lowest grade, put a verifier with `required: true` before it, or use a stronger judge."
        )
    if EXTRAS in kinds and kinds <= {EVERY_LABEL, ECHO, EXTRAS}:
        return "It measures recall only. Count what is invented too: for `json`, set `score: f1`."
    if kinds <= {EVERY_LABEL, ECHO}:
        return "Compare one extracted answer with the reference (exact_match, number, regex), and do not search for it."
    if kinds == {ANOTHER_ROW}:
        return "It does not check that the answer fits its row. Add a reward that does, with a larger weight."
    if PADDING in kinds or (scale.spec and scale.spec.use == "length"):
        return "It pays for length or form, not content. Bound it, and give more weight to a reward for being right."
    return "Score such answers lowest, or put a reward that turns them down before it, with `required: true`."


def _escapes(total: Scale, evidence: Sequence[Evidence], row_type: str | None) -> Iterator[Finding]:
    """Junk that leaves an episode unscored is never trained against."""
    if escaping := [tally for tally in tallies(total, evidence) if len(tally.unscored) > len(tally.scored)]:
        group, trial = escaping[0].unscored[0]
        name = next((name for name, score in trial.episode.rewards.items() if score is None), None)
        reason = trial.episode.notes.get(f"{name or 'env'}/error")
        message = f"Junk goes unscored, so training never pushes against it: {', '.join(t.kind for t in escaping)}."
        fix = "Give an answer that cannot be read a low score. For a reward that raises on it, set `on_error: 0`."
        example = FindingExample.of(group.row, name, {trial.junk.kind: trial.episode})
        if reason:
            message += f" Cause: {reason}"
        yield Finding("warning", "unscored", name, row_type, message, fix, example)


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
                level,
                "unscored",
                name,
                self.type,
                message,
                fix,
                FindingExample.of(group.row, name, {"unscored": episode}),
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
        return Finding(level, check, name, self.type, message, fix, FindingExample.of(group.row, name, episodes))


def _mean(values: Iterable[float]) -> float | None:
    known = list(values)
    return fmean(known) if known else None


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


def conclude(
    scorer: Scorer,
    evidence: Mapping[str | None, Sequence[Evidence]],
    pairs: Mapping[str | None, Sequence[Orders]],
    full: bool,
) -> Audit:
    """Both mappings are by type. Short of `full` there are too few answers to conclude anything but what junk earns."""
    findings: list[Finding] = []
    figures: list[RewardFigures] = []
    for row_type, found in evidence.items():
        episodes = [episode for one in found for episode in one.honest.episodes]
        episodes += [episode for one in found for trial in one.trials for episode in (trial.episode, trial.best)]
        scales = scales_of(scorer, episodes)
        signals = [Signal(scale, scale.leads(scales), found, row_type) for scale in scales]
        figures += [signal.figures for signal in signals]
        findings += junk_findings(scales, found, row_type)
        if full:
            findings += [finding for signal in signals if signal.scale.name for finding in signal.of_the_reward()]
            findings += signals[-1].of_the_total()

    pair_figures: list[PairFigures] = []
    everything = [orders for its_pairs in pairs.values() for orders in its_pairs]
    for row_type, its_pairs in ({None: everything, **pairs} if pairs else {}).items():
        scales = scales_of(scorer, [episode for orders in its_pairs for episode in orders[0].episodes])
        for scale in scales:
            applied = [o for o in its_pairs if scale.name is None or scale.name in o[0].episodes[0].rewards]
            if applied:
                agreement = Agreement(scale, scale.leads(scales), applied, row_type)
                pair_figures.append(agreement.figures)
                findings += agreement.findings()

    findings.sort(key=lambda finding: LEVELS.index(finding.level))
    finished = datetime.now(UTC).isoformat(timespec="seconds")
    return Audit(full, finished, sum(map(len, evidence.values())), findings, figures, pair_figures)
