"""The fast path's key-value cache: a trie, in which each distinct prefix is computed once and stored once.

That covers a system prompt, a group's prompt, and answers for as long as they agree.
"""

from collections import deque
from collections.abc import Hashable
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from pawl.model.layout import Layout, StrideLayout
from pawl.model.policy import Policy
from pawl.model.trie import Branch, Indices
from pawl.sampling.sequence import Sequence, Snapshot

Edge = tuple[int | Snapshot, int]
"""A parent and a token. The parent is a slot, or for a first token the adapter that the keys were computed under."""


@dataclass
class _Path:
    slots: Indices
    """With room for the longest answer."""
    length: int = 0
    uncomputed: int = 0
    """How many of the last slots this path opened, and the next pass has to fill."""


class PrefixCache:
    """A sequence is admitted only with room for its longest answer, so none ever has to be evicted."""

    def __init__(self, policy: Policy, capacity: int, keep_finished: int) -> None:
        self._policy, self._capacity, self._keep_finished = policy, capacity, keep_finished
        self._children: dict[Edge, int] = {}
        self._edges: dict[int, Edge] = {}
        self._users = np.zeros(0, np.int64)
        self._free: list[int] = []
        self._reserved = 0
        self._paths: dict[Sequence, _Path] = {}
        self._finished: deque[Indices] = deque()
        self._paused: dict[Hashable, Indices] = {}
        self._pools: dict[int, Tensor] = {}

    def __len__(self) -> int:
        """The tokens stored."""
        return len(self._children)

    def admit(self, sequence: Sequence) -> int | None:
        """The number of prompt tokens that this adds to the next pass, or None if it has to wait for room."""
        path = _Path(np.empty(len(sequence.prompt) + sequence.decoding.max_tokens, np.int64))
        self._follow(sequence, path, sequence.prompt)
        self.forget(sequence.conversation)  # the new path now holds what is still of use
        needed = len(path.slots) - path.length
        while (self._finished or self._paused) and len(self) + self._reserved + needed > self._capacity:
            # The conversation that paused last is the one whose next turn is furthest off.
            self._let_go(self._finished.popleft() if self._finished else self._paused.popitem()[1])
        if self._paths and len(self) + self._reserved + needed > self._capacity:
            self._let_go(path.slots[: path.length])
            return None
        self._paths[sequence] = path
        self._reserved += needed
        self._grow(len(self) + self._reserved)
        self._open(sequence, path, sequence.prompt[path.length :])
        return path.uncomputed

    def advance(self, sequences: list[Sequence]) -> tuple[Tensor, list[int]]:
        """One forward pass. Returns distinct final hidden states, and which of them is each sequence's."""
        branches: list[Branch] = []
        rows: dict[int, int] = {}
        for sequence in sequences:
            self._extend(sequence, tuple(sequence.sampled[-1:]))
        for sequence in sorted(sequences, key=lambda sequence: not self._paths[sequence].uncomputed):
            path = self._paths[sequence]
            slots = path.slots[: path.length]
            if int(slots[-1]) not in rows:
                count = path.uncomputed or 1  # a cached token runs again, as its hidden state was not kept
                branches.append(Branch(slots, sequence.sampled[-1:] or sequence.prompt[-count:]))
                rows.update(zip(slots[-count:].tolist(), range(len(rows), len(rows) + count), strict=True))
            path.uncomputed = 0
        hidden = self._policy.run(Layout(branches, self._policy.device, self._store))
        last = [rows[path.slots[path.length - 1]] for path in map(self._paths.__getitem__, sequences)]
        distinct, owners = np.unique(last, return_inverse=True)
        return hidden[distinct], owners.tolist()

    def plan_stride(self, sequences: list[Sequence], steps: int, slack: float) -> StrideLayout | None:
        """None unless all are decoding, and no more than `slack` of them are copies of another."""
        if not all(sequence.sampled for sequence in sequences):
            return None
        paths = [Branch(self._paths[s].slots[: self._paths[s].length], s.sampled[-1:]) for s in sequences]
        if len({(int(branch.path[-1]), *branch.tokens) for branch in paths}) < (1 - slack) * len(paths):
            return None
        ends = [len(self._paths[sequence].slots) - 1 for sequence in sequences]
        steps = min(steps, max(sequence.tokens_left for sequence in sequences))
        return StrideLayout(paths, ends, steps, self._policy.device, self._store)

    def end_stride(self, sequences: list[Sequence], layout: StrideLayout) -> None:
        """Take in what the stride computed."""
        rows, steps, slots = [], [], []
        for row, sequence in enumerate(sequences):
            path = self._paths[sequence]
            start = path.length
            self._extend(sequence, tuple(sequence.sampled[start - len(sequence.prompt) : -1]))
            new, path.uncomputed = range(path.length - path.uncomputed, path.length), 0
            rows += [row] * len(new)
            steps += [position - start for position in new]
            slots += path.slots[new.start : new.stop].tolist()
        layout.keep(rows, steps, slots)

    def release(self, sequence: Sequence) -> None:
        """Its tokens stay for a while, in case those that are waiting begin with them."""
        path = self._paths.pop(sequence)
        self._reserved -= len(path.slots) - path.length
        if sequence.conversation is not None and sequence.stop_reason:
            self.forget(sequence.conversation)
            self._paused[sequence.conversation] = path.slots[: path.length]
            return
        self._finished.append(path.slots[: path.length])
        if len(self._finished) > self._keep_finished:
            self._let_go(self._finished.popleft())

    def forget(self, conversation: Hashable) -> None:
        if conversation in self._paused:
            self._let_go(self._paused.pop(conversation))

    def _extend(self, sequence: Sequence, tokens: tuple[int, ...]) -> None:
        path = self._paths[sequence]
        self._reserved -= (followed := self._follow(sequence, path, tokens))
        self._open(sequence, path, tokens[followed:])

    def _follow(self, sequence: Sequence, path: _Path, tokens: tuple[int, ...]) -> int:
        """Extend `path` along as many of `tokens` as the trie has already."""
        start, parent = path.length, self._tip(sequence, path)
        for token in tokens:
            if (slot := self._children.get((parent, token))) is None:
                break
            path.slots[path.length] = parent = slot
            path.length += 1
        self._users[path.slots[start : path.length]] += 1
        return path.length - start

    def _open(self, sequence: Sequence, path: _Path, tokens: tuple[int, ...]) -> None:
        """Extend `path` with new slots, out of its reserve."""
        parent = self._tip(sequence, path)
        for token in tokens:
            slot = self._free.pop()
            self._children[parent, token], self._edges[slot], self._users[slot] = slot, (parent, token), 1
            path.slots[path.length] = parent = slot
            path.length += 1
        path.uncomputed += len(tokens)
        self._reserved -= len(tokens)

    @staticmethod
    def _tip(sequence: Sequence, path: _Path) -> int | Snapshot:
        return int(path.slots[path.length - 1]) if path.length else sequence.snapshot

    def _let_go(self, slots: Indices) -> None:
        self._users[slots] -= 1
        for slot in slots[self._users[slots] == 0].tolist():
            del self._children[self._edges.pop(slot)]
            self._free.append(slot)

    def _grow(self, needed: int) -> None:
        if (size := len(self._users)) < needed:
            grown = max(needed, min(self._capacity, size * 3 // 2))
            self._users = np.pad(self._users, (0, grown - size))
            self._free[:0] = range(grown - 1, size - 1, -1)

    def _store(self, layer: int, slots: Tensor, entries: Tensor) -> Tensor:
        pool = self._pools.get(layer, entries[:0])
        if len(pool) < len(self._users):
            self._pools[layer] = entries.new_empty(len(self._users), *entries.shape[1:])
            self._pools[layer][: len(pool)] = pool
        return self._pools[layer].index_copy_(0, slots, entries)
