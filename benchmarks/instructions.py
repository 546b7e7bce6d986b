"""Requests for a paragraph, each with three instructions that a rule can check, and the reward that checks them."""

import itertools
import random
import re

import pawl

_TOPICS = (
    *("rivers", "bread", "trains", "winter", "gardens", "the moon", "libraries", "bicycles", "coffee", "the sea"),
    *("music", "markets", "bridges", "forests", "clocks", "deserts", "schools", "islands", "maps", "farms"),
)
_WORDS = ("people", "water", "time", "light", "world", "small", "home", "long", "work", "morning", "old", "place")
_OPENINGS = ("Today", "Many", "Every", "When", "Some", "Once", "Imagine", "Most")

INSTRUCTIONS = {
    "no commas": ("Use no commas.", lambda text, **_: "," not in text),
    "opening": ('Begin with the word "{opening}".', lambda text, opening, **_: _words(text)[0] == opening.lower()),
    "word": ('Use the word "{word}".', lambda text, word, **_: word in _words(text)),
    "first person": ('Speak as "I".', lambda text, **_: "i" in _words(text)),
    "number": ("Include a number in digits.", lambda text, **_: any(map(str.isdigit, text))),
}
_LEAST_WORDS, _LEAST_DISTINCT_WORDS = 45, 25


def _words(text: str) -> list[str]:
    return re.findall(r"[a-z]+", text.lower())


def rows() -> list[dict]:
    choose, found = random.Random(0), {}
    combinations = list(itertools.combinations(INSTRUCTIONS, 3))
    while len(found) < 1000:
        kinds, details = (
            choose.choice(combinations),
            {"word": choose.choice(_WORDS), "opening": choose.choice(_OPENINGS)},
        )
        asked = " ".join(INSTRUCTIONS[kind][0].format(**details) for kind in kinds)
        prompt = f"Write a paragraph about {choose.choice(_TOPICS)}. {asked}"
        found[prompt] = {"prompt": prompt, "kinds": kinds, "first": kinds[0], **details}
    return list(found.values())


@pawl.reward(range=(0, 1))
def followed(completion: str, kinds: list[str], word: str, opening: str) -> float:
    """The share of the instructions. A short or repetitive answer earns nothing."""
    words = _words(completion)
    if len(words) < _LEAST_WORDS or len(set(words)) < _LEAST_DISTINCT_WORDS:
        return 0.0
    return sum(INSTRUCTIONS[kind][1](completion, word=word, opening=opening) for kind in kinds) / len(kinds)
