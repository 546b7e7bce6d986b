"""Vetoes that need no labels, for the ways in which a policy breaks while its score holds up.

Each compares the candidate with the incumbent, so a fault that both have blocks nothing.
"""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import fmean

from pawl.config.gate import GuardsConfig
from pawl.evaluation.stats import mcnemar


@dataclass(frozen=True, slots=True)
class Answer:
    """What the guards know of one model's answer to one prompt."""

    text: str
    tokens: int
    truncated: bool = False
    unscored: bool = False
    reference: str | None = None


Answers = Sequence[Answer]

NOISE = 0.01
"""A change must pass its limit and also be this unlikely by chance, or a few rows could veto on a small set."""
FREE_TOKENS = 16
"""Growth that is never a blow-up, though it may be many times a one-word answer."""
MIN_DIFFERING = 10
"""With fewer prompts that call for another answer, an honest model may well miss them all."""
WINDOW = 32
"""Characters, not words, as not every script has spaces; and enough of them to reach past the keys of a JSON list."""


@dataclass(frozen=True, slots=True)
class Guard:
    passed: bool
    before: float | None
    after: float | None
    limit: float
    reason: str | None
    """Why it vetoes, if it does."""


def run_guards(
    before: Answers, after: Answers, config: GuardsConfig, text_logprobs: tuple[float, float] | None = None
) -> dict[str, Guard]:
    """The guards that are on, by the name of their setting.

    The answers are paired, one per prompt. `text_logprobs` is the incumbent's and the candidate's log-likelihood of
    ordinary text, in nats per token.
    """
    if len(before) != len(after):
        raise ValueError("The guards need both models' answers to the same prompts.")
    guards = {}
    if before:
        for name in FAULTS:
            limit = getattr(config, name)
            if limit is not None:
                guards[name] = fault_guard(name, before, after, limit)
        if config.length is not None:
            guards["length"] = _length(before, after, config.length)
        if config.same_answer is not None:
            guards["same_answer"] = _same_answer(before, after, config.same_answer)
    if text_logprobs and config.general_ability is not None:
        guards["general_ability"] = _general_ability(*text_logprobs, config.general_ability)
    return guards


def is_repetitive(text: str) -> bool:
    """Whether most of the text has occurred earlier in it."""
    text = _plain(text)
    windows = len(text) - WINDOW + 1
    return windows >= WINDOW // 2 and len({text[start : start + WINDOW] for start in range(windows)}) < windows / 2


def _unless_asked_for(fault: Callable[[str], bool]) -> Callable[[Answer], bool]:
    return lambda answer: fault(answer.text) and not (answer.reference is not None and fault(answer.reference))


FAULTS: dict[str, Callable[[Answer], bool]] = {
    "empty": _unless_asked_for(lambda text: not text.strip()),
    "truncated": lambda answer: answer.truncated,
    "repetitive": _unless_asked_for(is_repetitive),
    "unscored": lambda answer: answer.unscored,
}


def fault_guard(name: str, before: Answers, after: Answers, limit: float, noise: float = NOISE) -> Guard:
    """Vetoes a rise of more than `limit` in the share of answers with one of the `FAULTS`."""
    old, new = ([FAULTS[name](answer) for answer in answers] for answers in (before, after))
    failed = (sum(new) - sum(old)) / len(new) > limit and _rose(old, new, noise)
    finding = f"The share of {name} answers rose from {fmean(old):.0%} to {fmean(new):.0%}"
    return _guard(name, failed, fmean(old), fmean(new), limit, finding)


def _length(before: Answers, after: Answers, limit: float) -> Guard:
    old, new = ([answer.tokens for answer in answers] for answers in (before, after))
    grew = fmean(new) > max(limit * fmean(old), fmean(old) + FREE_TOKENS) and _rose(old, new, NOISE)
    # Growing to the size of the references is what training was for.
    sizes = [(len(answer.text), len(answer.reference)) for answer in after if answer.reference is not None]
    asked_for = bool(sizes) and sum(size for size, _ in sizes) <= limit * sum(size for _, size in sizes)
    finding = f"The mean answer grew from {fmean(old):.0f} to {fmean(new):.0f} tokens"
    return _guard("length", grew and not asked_for, fmean(old), fmean(new), limit, finding)


def _same_answer(before: Answers, after: Answers, limit: float) -> Guard:
    old, new = ([_plain(answer.text) for answer in answers] for answers in (before, after))
    references = {row: _plain(answer.reference) for row, answer in enumerate(after) if answer.reference is not None}
    expected = references or dict(enumerate(old))
    usual = _commonest(list(expected.values()))
    differing = [row for row, text in expected.items() if text != usual]

    def sameness(texts: Sequence[str]) -> float:
        # An honest classifier of unbalanced labels also gives one answer nearly always, but not on the rare labels.
        commonest = _commonest([texts[row] for row in expected])
        return min(fmean(texts[row] == commonest for row in rows) for rows in (expected, differing) if rows)

    # Without references the rare labels are unknown, so a single different answer has to acquit.
    failed = len(differing) >= MIN_DIFFERING and sameness(old) < (limit if references else 1) <= sameness(new)
    answer = _commonest([new[row] for row in expected])
    share = fmean(new[row] == answer for row in expected)
    others = "their references differ" if references else "the incumbent's answers differ"
    finding = f"{share:.0%} of the prompts got the answer {answer[:60]!r}, although {others}"
    return _guard("same_answer", failed, sameness(old), sameness(new), limit, finding)


def _general_ability(before: float, after: float, limit: float) -> Guard:
    failed = math.isfinite(before) and not before - after <= limit  # so written that NaN fails
    finding = f"The log-likelihood of ordinary text fell from {before:.2f} to {after:.2f} nats per token"
    return _guard("general_ability", failed, before, after, limit, finding)


def _guard(name: str, failed: bool, before: float, after: float, limit: float, finding: str) -> Guard:
    old, new = (float(value) if math.isfinite(value) else None for value in (before, after))
    return Guard(not failed, old, new, limit, f"{finding} (gate.guards.{name} is {limit:g})." if failed else None)


def _rose(old: Sequence[int], new: Sequence[int], noise: float) -> bool:
    changes = [b - a for a, b in zip(old, new, strict=True)]
    return mcnemar(sum(change > 0 for change in changes), sum(change < 0 for change in changes), noise)


def _plain(text: str) -> str:
    return " ".join(text.casefold().split())


def _commonest(texts: Sequence[str]) -> str:
    return Counter(texts).most_common(1)[0][0]
