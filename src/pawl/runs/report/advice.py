"""Making diagnoses agree with the verdict. They read training curves, and the gate has held-out rows and bounds."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from pawl.evaluation.verdict import Verdict


@dataclass(frozen=True)
class Diagnosis:
    title: str
    evidence: str
    fix: str
    is_serious: bool = False
    """It keeps the run from learning, or makes the result untrustworthy."""


Fixes = Mapping[str, str | None]
"""By title, the advice that replaces a diagnosis's own. None leaves the diagnosis out."""

_NOT_LEARNING: Fixes = dict.fromkeys(
    ["The reward is flat", "Entropy has collapsed", "Gains do not reach held-out prompts"]
)
_PROMOTED: Fixes = {
    **_NOT_LEARNING,
    "The reward fell": "The promoted model stands. To train for longer, first lower train.target_kl or learning_rate.",
    "Most groups tie": "The promoted model stands. To gain more, use harder rows or more sampling.num_generations.",
    "Entropy is climbing": "The promoted model stands. Read the latest rollouts before you train for longer.",
}
_REFUSED: Fixes = {
    **_NOT_LEARNING,
    "Little is left to learn": None,
    "Most groups tie": None,
    "Answers have shrunk": "See whether an empty answer or a refusal scores well.",
}
_GAMED: Fixes = {**_REFUSED, "The reward fell": None}
_WORSE: Fixes = {
    "The reward is flat": "The model got worse on held-out prompts. Check in the rollouts that better answers earn "
    "more, and run `pawl audit`. If they do, lower train.target_kl or learning_rate.",
    "Little is left to learn": "The model got worse on held-out prompts, so the training rows or the reward miss "
    "something that the gate measures. Read the answers that got worse.",
    "Gains do not reach held-out prompts": "The model got worse there. Add rows, or train for fewer epochs.",
    "Answers have shrunk": _REFUSED["Answers have shrunk"],
}
_TOO_SMALL_A_GAIN: Fixes = {
    "Little is left to learn": "The gain fell short of gate.min_gain. Add harder rows, or sample more widely."
}
_TOO_LONG: Fixes = {"Answers are cut off": "The gate vetoed such answers. Make the reward pay for ending in time."}

_GUARD_FIXES = {
    "empty": "Add a required check that a blank answer fails.",
    "truncated": "Make the reward pay for ending in time.",
    "repetitive": "Make the reward penalise repeats, and lower train.target_kl or learning_rate.",
    "unscored": "Set the reward's on_error to a low score, so that an answer cannot gain by breaking it.",
    "length": "Add a length penalty. If the task needs such answers, raise gate.guards.length.",
    "same_answer": "Make sure that no single answer scores well on every row: `pawl audit` tries that.",
    "general_ability": "Lower train.target_kl or learning_rate, or set train.beta.",
}


def agreeing_with(verdict: Verdict, found: Sequence[Diagnosis]) -> list[Diagnosis]:
    """`found`, less what the verdict disproves, with advice that fits it, and with what vetoed the model."""
    fixes = {title: fix for table in _fixes(verdict) for title, fix in table.items()}
    kept = [
        replace(diagnosis, fix=fix, is_serious=diagnosis.is_serious and not verdict.promoted)
        for diagnosis in found
        if (fix := fixes.get(diagnosis.title, diagnosis.fix))
    ]
    return kept + list(_vetoes(verdict))


def is_vetoed(verdict: Verdict) -> bool:
    """Whether it was rejected for more than the deciding metric's own result."""
    is_short = verdict.metrics[verdict.deciding_metric].high < verdict.min_gain
    has_more_reasons = len(verdict.reasons) > 1
    return verdict.verdict == "rejected" and (has_more_reasons or not is_short)


def _fixes(verdict: Verdict) -> Iterator[Fixes]:
    """Later ones overrule earlier ones."""
    deciding, reward = verdict.metrics[verdict.deciding_metric], verdict.training_reward
    failed = {name for name, guard in verdict.guards.items() if not guard.passed}
    if verdict.verdict == "rejected":
        yield _WORSE if (deciding.gain or 0) < 0 else _TOO_SMALL_A_GAIN
    if deciding.low > 0 or (reward and reward.low > 0):  # it did learn, though the mean may hide that
        yield _NOT_LEARNING
    if deciding.low > 0 and verdict.verdict != "rejected":
        yield {"The reward may be gamed": None}
    if verdict.promoted:
        yield _PROMOTED
    if failed or (verdict.verdict == "rejected" and deciding.high >= verdict.min_gain):
        yield _REFUSED
    if failed & {"truncated", "repetitive", "length"}:
        yield _TOO_LONG
    if verdict.hacking:
        yield _GAMED


def _vetoes(verdict: Verdict) -> Iterator[Diagnosis]:
    failed = {name: guard.reason or name for name, guard in verdict.guards.items() if not guard.passed}
    if failed:
        fixes = [_GUARD_FIXES[name] for name in failed if name in _GUARD_FIXES]
        fix = " ".join([*fixes, "Then train again from the start."])
        yield Diagnosis("A guard vetoed the model", " ".join(failed.values()), fix, True)
