"""Sequences as a trie of tokens, in which a shared prefix stands once."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray

from pawl.types import Tokens

Indices = NDArray[np.int64]


@dataclass(frozen=True, slots=True)
class Branch:
    """Tokens for one forward pass to compute, with the context that they attend to."""

    path: Indices
    """The slot that holds each position's key and value, from position 0 to the branch's last token."""
    tokens: Sequence[int]
    """The tokens to compute, which are the last ones on the path."""

    @property
    def start(self) -> int:
        return len(self.path) - len(self.tokens)


def shared_length(first: ArrayLike, second: ArrayLike) -> int:
    """The length of the longest common prefix."""
    a, b = np.asarray(first), np.asarray(second)
    length = min(len(a), len(b))
    differ = np.flatnonzero(a[:length] != b[:length])
    return int(differ[0]) if len(differ) else length


def build_trie(sequences: Sequence[Tokens]) -> tuple[list[Branch], list[Indices]]:
    """The branches of the trie, and each sequence's path through it. Slots count up in the order of the branches."""
    branches: list[Branch] = []
    paths: dict[Tokens, Indices] = {}
    previous: Tokens = ()
    path = np.empty(0, np.int64)
    size = 0
    for sequence in sorted(set(sequences)):  # once sorted, each shares the most with the one before it
        shared = shared_length(previous, sequence)
        tokens = sequence[shared:]
        path = np.concatenate([path[:shared], np.arange(size, size + len(tokens))])
        branches.append(Branch(path, tokens))
        paths[sequence], previous, size = path, sequence, size + len(tokens)
    return branches, [paths[sequence] for sequence in sequences]


def covering_rows(sequences: Sequence[Tokens]) -> tuple[list[Tokens], list[int]]:
    """The sequences that no other begins with, and which of them begins with each sequence."""
    rows: list[Tokens] = []
    owners: dict[Tokens, int] = {}
    for sequence in sorted(set(sequences), reverse=True):
        if not rows or rows[-1][: len(sequence)] != sequence:
            rows.append(sequence)
        owners[sequence] = len(rows) - 1
    return rows, [owners[sequence] for sequence in sequences]
