"""When two rows are the same problem. Keys are hashes, so they can be kept where the rows must not go."""

import hashlib
import json
import re
import unicodedata
from collections.abc import Hashable, Iterable, Sequence
from functools import lru_cache
from operator import itemgetter
from typing import Any

from pawl.types import Row

_INVISIBLE = re.compile(
    "[\x00-\x08\x0e-\x1b\x7f\xad\u034f\u061c\u115f\u1160\u180e\u200b-\u200f\u202a-\u202e\u2060-\u206f\u3164"
    "\ufe00-\ufe0f\ufeff\U000e0000-\U000e01ef]"
)
_PLAIN_MARKS = str.maketrans(
    dict.fromkeys("\u201c\u201d\u201e\xab\xbb\u300c\u300d", '"')
    | dict.fromkeys("\u2018\u2019", "'")
    | dict.fromkeys("\u2026\u3002\u0964", ".")
    | dict.fromkeys("\uff0c\u3001\u060c", ",")
    | dict.fromkeys("\uff1f\u061f", "?")
    | {"\uff01": "!", "\uff1a": ":", "\uff1b": ";", "\xbf": None, "\xa1": None}
)
_CODE = re.compile(r"[={}`]|\w[(\[]|;\s*\Z|\A\s+\S")
_MARK = re.compile(r"""[.,;:!?"']""")
_AROUND_A_LINE = re.compile(r"""\A\s*[-*\u2022\u2013\u2014] +(?=[^\W\d]{2})|\A\s*"(?=[^"]*"[.?]*\s*\Z)""")
_END_OF_A_LINE = re.compile(r"""(?: ?\?[?!]*|(?<=[^\s.])\.+|(?<=[^\W\d]{2}) !+| \.{3})"?\s*\Z""")
_AROUND_A_WORD = re.compile(
    r"""(?<!\S) ["']*+ (\w++(?:[-'.]\w++)*+)
        (?: (?<=[^\W\d]{2}) [.,;:!?"']*+ | [.?"]*+ (?:[,;:](?!\s*[-\d]))? ) (?!\S)""",
    re.VERBOSE,
)
"""After a figure or a single letter, `!` is a factorial, `'` a prime, and a comma may part the items of a list."""
_IN_SCRIPT_WITHOUT_SPACES = re.compile(r"""(?<=[\u2e80-\uffff])[.,;:!?"]+|"(?=[\u2e80-\uffff])""")
_LONGEST_REMEMBERED = 10_000


def prompt_key(row: Row) -> bytes:
    """The name of a prompt in `rollouts.jsonl`. Stored runs and the splits of servers' problems depend on it."""
    return exact_key(_parts(row))


def likenesses(row: Row) -> tuple[bytes, ...]:
    """Rows that share any of these are one problem: they stay in one split, and count once."""
    key = loose_key(_parts(row))
    return (key,) if row.input_key is None else (key, row.input_key)


def exact_key(parts: Iterable[Any]) -> bytes:
    """Equal for values that differ only in case, spacing or how accents are encoded."""
    texts = (part if isinstance(part, str) else as_json(part) for part in parts)
    text = "\0".join(" ".join(unicodedata.normalize("NFC", text).casefold().split()) for text in texts)
    return hashlib.blake2b(text.encode(errors="surrogatepass"), digest_size=16).digest()


def loose_key(parts: Iterable[Any]) -> bytes:
    """Equal also where invisible characters or the punctuation of sentences differ. Operators and code still count."""
    return exact_key(map(_loosened, parts))


def alike(keys: Sequence[Iterable[Hashable]]) -> list[list[int]]:
    """The indices of `keys` in groups that are connected by a shared key, in order of first appearance."""
    parent = list(range(len(keys)))

    def root(index: int) -> int:
        while parent[index] != index:
            parent[index] = parent[parent[index]]
            index = parent[index]
        return index

    first: dict[Hashable, int] = {}
    for index, own in enumerate(keys):
        for key in own:
            low, high = sorted((root(index), root(first.setdefault(key, index))))
            parent[high] = low
    groups: dict[int, list[int]] = {}
    for index in range(len(keys)):
        groups.setdefault(root(index), []).append(index)
    return list(groups.values())


def as_json(value: Any) -> str:
    """The same in every process, though a Python caller's rows can hold any object."""

    def describe(other: Any) -> Any:
        is_set = isinstance(other, set | frozenset)
        return sorted(map(repr, other)) if is_set else re.sub(r" at 0x\w+", "", repr(other))

    return json.dumps(value, sort_keys=True, default=describe)


def _parts(row: Row) -> list[str]:
    return [row.identity] if row.identity else [message["content"] for message in row.messages]


def _loosened(value: Any) -> Any:
    if isinstance(value, str):
        return (_remembered if len(value) < _LONGEST_REMEMBERED else _without_punctuation)(value)
    if isinstance(value, dict):
        return {name: _loosened(item) for name, item in value.items()}
    return list(map(_loosened, value)) if isinstance(value, list | tuple) else value


def _without_punctuation(text: str) -> str:
    if not text.isascii():
        text = _IN_SCRIPT_WITHOUT_SPACES.sub("", text.translate(_PLAIN_MARKS))
    lines, is_fenced = [], False
    for line in _INVISIBLE.sub("", text).strip().split("\n"):
        is_fenced ^= line.lstrip().startswith("```")
        if not is_fenced:
            line, quotes = _AROUND_A_LINE.subn("", line)
            line = line[:-20] + _END_OF_A_LINE.sub("", line[-20:])
            line = line.rstrip().removesuffix('"') if quotes else line
        is_prose_with_marks = not is_fenced and _MARK.search(line) and not _CODE.search(line)
        lines.append(_AROUND_A_WORD.sub(itemgetter(1), line) if is_prose_with_marks else line)
    return "\n".join(lines)


_remembered = lru_cache(maxsize=256)(_without_punctuation)  # a system message and worked examples come with every row
