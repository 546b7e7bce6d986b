"""The grades that a judge chooses from, what each earns, and how its choice is read. Readers raise ValueError."""

import math
import re
from collections.abc import Mapping

from pawl.config.judge import JudgeReward
from pawl.errors import InputError
from pawl.usercode import load_object, place_of, summary

LEAST_PROBABILITY = 1e-3
"""If the grades together are less likely than this, the judge is not trying to give one."""

_DECORATION = r"""[\s*_`"'\[(<]{0,8}"""
_NUMBER = re.compile(
    r"(-?\d{1,6}(?:\.\d{1,6})?)(?!\.?\d|,\d|[a-z%]|\s?(?:-|\u2013|to|or)\s?\d)"
    r"(?:[*_]{0,2}\s?(?:/|out of)\s?(\d{1,6}))?",
    re.IGNORECASE,
)
_WHOLE_WORDS = ("a", "i")
"""These begin a sentence far more often than a label."""


class Grades:
    def __init__(self, spec: JudgeReward) -> None:
        self._scale = None if spec.labels else spec.scale or ((1, 5) if spec.mode == "probability" else (1, 10))
        low, high = self._scale or (0, -1)
        self.rewards: dict[str, float] = spec.labels or {str(n): (n - low) / (high - low) for n in range(low, high + 1)}
        if spec.to_reward:
            self.rewards = {
                grade: _mapped(spec.to_reward, int(grade) if self._scale else grade) for grade in self.rewards
            }
        self.range = min(self.rewards.values()), max(self.rewards.values())
        if self.range[0] == self.range[1]:
            raise InputError(
                "to_reward gives every grade the same reward, so it cannot tell answers apart.", spec.to_reward
            )

    @property
    def choices(self) -> str:
        if self._scale is None:
            return f"one of: {', '.join(self.rewards)}"
        return "a whole number from {} (worst) to {} (best)".format(*self._scale)

    def written(self, reply: str, word: str) -> float:
        """The reward for the last `word: grade` in `reply`."""
        verdict = after_last(word, reply)
        if self._scale is None:
            labels = sorted(self.rewards, key=len, reverse=True)
            any_label = rf"(?>{'|'.join(f'({re.escape(label)})' for label in labels)})(?![^\W_]|[/|+-])"
            another = rf"{_DECORATION}(?:,|or|/|\|){_DECORATION}{any_label}"  # a judge that lists them has not chosen
            if found := re.match(rf"{any_label}(?!{another})", verdict, re.IGNORECASE):
                return self.rewards[labels[(found.lastindex or 0) - 1]]
        elif found := _NUMBER.match(verdict):
            grade, (low, high) = float(found[1]), self._scale
            if low <= grade <= high and int(found[2] or high) == high:
                below, above = self.rewards[str(math.floor(grade))], self.rewards[str(math.ceil(grade))]
                return below + (above - below) * (grade % 1)
        raise ValueError(f"its grade is not {self.choices}")

    def probabilities(self, first_tokens: Mapping[str, float]) -> dict[str, float]:
        """Of each grade, given that the reply is one. A token counts for the only grade that it can begin."""
        found = dict.fromkeys(self.rewards, 0.0)
        for token, probability in first_tokens.items():
            start = token.strip(" \n\u0120\u2581").casefold()  # some servers leave in the tokenizer's mark for a space
            begun = [grade for grade in found if start and grade.casefold().startswith(start)]
            whole = [grade for grade in begun if grade.casefold() == start]
            if len(meant := whole if whole or start in _WHOLE_WORDS else begun) == 1:
                found[meant[0]] += probability
        if (total := sum(found.values())) < LEAST_PROBABILITY:
            likeliest = max(first_tokens, key=first_tokens.__getitem__, default="")
            fix = " (turn its reasoning off with chat_template_kwargs)" if "think" in likeliest else ""
            raise ValueError(f"it would begin with {likeliest!r}, and not with a grade{fix}")
        return {grade: probability / total for grade, probability in found.items()}


def read_ranking(reply: str, word: str, count: int) -> list[float]:
    """For answers 1 to `count`, the share of the others that each beats. A tie counts half."""
    line = after_last(word, reply).partition("\n")[0]
    parts = line.split(">" if ">" in line else ",")
    tiers = [[int(number) for number in re.findall(r"\d{1,6}", part)] for part in parts]
    if any(tier and len(tier) != part.count("=") + 1 for tier, part in zip(tiers, parts, strict=True)):
        raise ValueError("its ranking does not have > or = between each two answers")
    if "<" in line or sorted(number for tier in tiers for number in tier) != list(range(1, count + 1)):
        raise ValueError(f"its ranking does not name each of the {count} answers once")
    shares, left = [0.0] * count, count
    for tier in tiers:
        left -= len(tier)
        for number in tier:
            shares[number - 1] = (left + (len(tier) - 1) / 2) / (count - 1)
    return shares


def after_last(word: str, reply: str) -> str:
    # In ASCII only: a dotless i would match too, and `unused_word` does not look for such spellings.
    pattern = rf"""(?<![^\W_])(?a:{word})[*_`"']{{0,4}} ?[:=]{_DECORATION}"""
    *_, last = [None, *re.finditer(pattern, reply, re.IGNORECASE)]
    if last is None:
        raise ValueError(f'it has no line "{word}: ..."')
    return reply[last.end() :]


def _mapped(use: str, grade: int | str) -> float:
    function = load_object(use)
    try:
        if math.isfinite(reward := float(function(grade))):
            return reward
        raise ValueError(f"{reward} is not a reward")
    except Exception as error:
        raise InputError(f"to_reward fails on the grade {grade!r}. {summary(error)}", place_of(error) or use) from error
