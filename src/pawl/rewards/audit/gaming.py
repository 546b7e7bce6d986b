"""Whether junk pays, and whether that matters beside the other rewards."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean

from pawl.episode import Group
from pawl.rewards.audit.evidence import Evidence, Trial
from pawl.rewards.audit.findings import Example, Finding, JunkFigures, Level, score_of
from pawl.rewards.audit.junk import ANOTHER_ROW, ECHO, EVERY_LABEL, EXTRAS, PADDING
from pawl.rewards.audit.scales import Scale, outcome

_NEARLY = 0.75
_OFTEN, _MOSTLY = 1 / 3, 3 / 4


@dataclass(frozen=True)
class Tally:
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


def tallies(scale: Scale, evidence: Sequence[Evidence]) -> list[Tally]:
    """For each kind of junk, the variant that does best."""
    variants: dict[str, dict[int, list[tuple[Group, Trial]]]] = {}
    for found in evidence:
        for trial in found.trials:
            variants.setdefault(trial.junk.kind, {}).setdefault(trial.junk.variant, []).append((found.honest, trial))

    def tally(kind: str, entries: list[tuple[Group, Trial]]) -> Tally:
        scored = [entry for entry in entries if scale.paid(entry[1].episode) is not None]
        failed = [(g, t) for g, t in entries if t.episode.reward is None and t.best.reward is not None]
        return Tally(kind, scored, failed, [entry for entry in scored if _wins(scale, *entry)])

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
        example = Example.of(group.row, scale.name, {found[0].kind: trial.episode, "best answer": trial.best})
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


def _level(scale: Scale, found: Sequence[Tally], guard: Scale | None) -> Level:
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
        example = Example.of(group.row, name, {trial.junk.kind: trial.episode})
        yield Finding("warning", "unscored", name, row_type, message + f" Cause: {reason}" * bool(reason), fix, example)
