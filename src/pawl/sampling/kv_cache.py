"""The paged cache. Its tokens form a trie, so each distinct prefix is computed once and stored once.

A block holds consecutive tokens. Sequences share blocks by reference, even partly filled ones: the first to go on
fills the rest, and any other that differs takes a new block. Nothing is ever copied.

A hybrid model can only go on from a token at which its recurrent state was kept. Each sequence has one at its end,
and more are kept where sequences are expected to fork.
"""

from array import array
from collections import deque
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field

from torch import Tensor

from pawl.model.hardware import is_out_of_memory
from pawl.model.kernels.operands import BLOCK_TOKENS, Chunk, Storage
from pawl.sampling.sample import Sequence, Snapshot

Edge = tuple[int | Snapshot, int]
"""A parent and a token. The parent is a slot, or for a first token the adapter that the keys were computed under."""

_SMALLEST_SLAB = 16
_SHORTEST_FORK = 16
"""A state is not worth keeping to save fewer tokens than this."""


class CacheFull(Exception):
    pass


@dataclass(eq=False, slots=True)
class _State:
    """A hybrid model's recurrent state after `position` tokens, of which the last is in `slot`."""

    tensor: Tensor
    slot: int = -1
    position: int = 0
    is_fork: bool = False
    users: int = 0


@dataclass(eq=False, slots=True)
class _Path:
    """A sequence's way through the trie."""

    slots: "array[int]" = field(default_factory=lambda: array("q"))
    table: "array[int]" = field(default_factory=lambda: array("q"))
    """As a `Chunk` has it."""
    computed: int = 0
    """The position at which its next chunk starts."""
    state: _State | None = None
    forks: list[int] = field(default_factory=list)
    """Positions at which to keep a state."""
    kept: list[_State] = field(default_factory=list)


def _edge(sequence: Sequence, path: _Path, token: int) -> Edge:
    return path.slots[-1] if path.slots else sequence.snapshot, token


class KvCache:
    def __init__(self, storage: Storage, capacity: int, keep_finished: int) -> None:
        """`capacity` is in bytes, for blocks and states together. Memory is only taken as it is needed."""
        self.storage, self._capacity, self._keep_finished = storage, capacity, keep_finished
        self._block_bytes = BLOCK_TOKENS * storage.shape.bytes_per_token(storage.dtype)
        self._state_bytes = storage.shape.bytes_per_state
        self._children: dict[Edge, int] = {}
        self._edges: list[list[Edge]] = []
        """For each block, the edges that lead to its tokens."""
        self._users: list[int] = []
        self._free: list[int] = []
        self._states: dict[int, _State] = {}
        self._state_count = 0
        self._paths: dict[Sequence, _Path] = {}
        self._finished: deque[_Path] = deque()
        self._paused: dict[Hashable, _Path] = {}
        self._chunks: dict[int, Chunk] = {}
        """Those of the coming pass, by the slot of their last token."""
        self._sources: list[_State] = []
        """The states that it reads."""

    def __len__(self) -> int:
        """The tokens stored."""
        return len(self._children)

    @property
    def nbytes(self) -> int:
        return len(self.storage) * self._block_bytes + self._state_count * self._state_bytes

    def admit(self, sequence: Sequence, forks: Iterable[int] = ()) -> bool:
        """Take it in, if its tokens fit and leave every sequence room to go on for a while. A lone one always fits.

        `forks` are the lengths of the prefixes that sequences still to come will share with it.
        """
        path = self._paths[sequence] = _Path()
        self._follow(sequence, path)
        if self._state_bytes:
            path.forks = sorted({min(fork, len(sequence.tokens) - 1) for fork in (*forks, len(path.slots))})
        self._skip_ahead(sequence, path)
        self.forget(sequence.conversation)  # the new path now holds what is still of use
        if len(self._paths) == 1:
            return True
        # A group's sequences are at the same slot, with the same tokens still to come.
        unstored = {(len(one.tokens) - len(its.slots), *its.slots[-1:]) for one, its in self._paths.items()}
        blocks = sum(count // BLOCK_TOKENS for count, *_ in unstored) + len(self._paths)
        states = sum(its.state is None or its.state.users > 1 for its in self._paths.values())
        if self._make_room(blocks, states + 1):
            return True
        self._set_aside(sequence, self._paths.pop(sequence))
        return False

    def extend(self, sequence: Sequence, most: int) -> Chunk | None:
        """What the coming pass has to compute for it, up to `most` tokens. None if others compute that anyway.

        After `CacheFull`, nothing is lost, and the call can be repeated.
        """
        path = self._paths[sequence]
        self._follow(sequence, path)
        if self._skip_ahead(sequence, path) or not most:
            return None
        start, stored = path.computed, len(path.slots)
        forks = [fork for fork in path.forks if fork - start >= _SHORTEST_FORK]
        end = min(len(sequence.tokens), start + most, *forks)
        is_in_place = path.state is not None and path.state.users == 1
        blocks = -(-max(0, end - stored - self._room_at_end(path)) // BLOCK_TOKENS)
        tensor = self._allocate(blocks, needs_state=bool(self._state_bytes) and not is_in_place)
        for token in sequence.tokens[stored:end]:
            self._store(sequence, path, token)
        path.computed = end
        source, target = self._move_state(path, tensor, end in path.forks) if self._state_bytes else (None, None)
        slots = [-1] * (min(stored, end) - start) + path.slots[stored:end].tolist()
        chunk = Chunk(sequence.tokens[start:end], start, path.table, slots, source, target)
        self._chunks[path.slots[end - 1]] = chunk
        return chunk

    def last_chunk(self, sequence: Sequence) -> Chunk | None:
        """The chunk of the coming pass that ends with its last token, if there is one."""
        path = self._paths[sequence]
        return self._chunks[path.slots[-1]] if path.computed == len(sequence.tokens) else None

    def end_pass(self) -> None:
        self._chunks = {}
        while self._sources:
            self._drop_state(self._sources.pop())

    def release(self, sequence: Sequence) -> None:
        """Its prompt stays for a while, for others that begin with it. All of it stays if it may have another turn."""
        self._set_aside(sequence, self._paths.pop(sequence))

    def forget(self, conversation: Hashable) -> None:
        if conversation in self._paused:
            self._shorten(self._paused.pop(conversation), 0)

    def _follow(self, sequence: Sequence, path: _Path) -> None:
        """Extend `path` along as many of the sequence's tokens as the trie has already."""
        for token in sequence.tokens[len(path.slots) :]:
            slot = self._children.get(_edge(sequence, path, token))
            if slot is None:
                break
            self._link(path, slot)

    def _skip_ahead(self, sequence: Sequence, path: _Path) -> bool:
        """Move `computed` past what others have computed. Returns whether it must now wait for the coming pass.

        The last token runs again unless it is in that pass, as its hidden state was not kept.
        """
        for position in range(len(path.slots), max(0, path.computed - 1), -1):
            slot, is_last = path.slots[position - 1], position == len(sequence.tokens)
            is_coming = slot in self._chunks
            if (is_last and not is_coming) or (self._state_bytes and slot not in self._states):
                continue
            if self._state_bytes and position > path.computed:
                self._take_state(path, self._states[slot])
            path.computed = position
            return is_last or (is_coming and self._states.get(slot) is path.state is not None)
        return False

    def _store(self, sequence: Sequence, path: _Path, token: int) -> None:
        edge = _edge(sequence, path, token)
        slot = path.slots[-1] + 1 if self._room_at_end(path) else self._free.pop() * BLOCK_TOKENS
        self._children[edge] = slot
        self._edges[slot // BLOCK_TOKENS].append(edge)
        self._link(path, slot)

    def _room_at_end(self, path: _Path) -> int:
        """In its last block, unless another sequence has gone on there."""
        if not path.table:
            return 0
        block, _, count = path.table[-3:]
        return BLOCK_TOKENS - count if len(self._edges[block]) == count else 0

    def _link(self, path: _Path, slot: int) -> None:
        block, offset = divmod(slot, BLOCK_TOKENS)
        if offset:
            path.table[-1] += 1
        else:
            path.table.extend((block, len(path.slots), 1))
            self._users[block] += 1
        path.slots.append(slot)

    def _move_state(self, path: _Path, tensor: Tensor | None, is_fork: bool) -> tuple[Tensor | None, Tensor]:
        """Bring its state to `computed`: into `tensor`, or else in place. Returns the source and the target."""
        source = path.state
        if tensor is None:
            assert source is not None
            target = source
            self._unlist(target)
        else:
            target = _State(tensor)
            self._state_count += 1
            if source is not None:  # so that no other sequence updates it in place during the pass
                source.users += 1
                self._sources.append(source)
        target.slot, target.position, target.is_fork = path.slots[path.computed - 1], path.computed, is_fork
        self._states[target.slot] = target
        self._take_state(path, target)
        return None if source is None else source.tensor, target.tensor

    def _take_state(self, path: _Path, state: _State) -> None:
        state.users += 1
        if state.is_fork:
            state.users += 1
            path.kept.append(state)
        if path.state is not None:
            self._drop_state(path.state)
        path.state = state

    def _drop_state(self, state: _State) -> None:
        state.users -= 1
        if not state.users:
            self._unlist(state)
            self._state_count -= 1

    def _unlist(self, state: _State) -> None:
        if self._states.get(state.slot) is state:
            del self._states[state.slot]

    def _set_aside(self, sequence: Sequence, path: _Path) -> None:
        if sequence.conversation is not None and not sequence.abandoned:
            self.forget(sequence.conversation)
            self._paused[sequence.conversation] = path
            return
        self._shorten(path, len(sequence.prompt))
        self._finished.append(path)
        if len(self._finished) > self._keep_finished:
            self._shorten(self._finished.popleft(), 0)

    def _shorten(self, path: _Path, length: int) -> None:
        """Let go of its state, and of all that begins past `length` tokens. It cannot be extended after this."""
        if path.state is not None:
            self._drop_state(path.state)
            path.state = None
        while path.kept and path.kept[-1].position > length:
            self._drop_state(path.kept.pop())
        while path.table and path.table[-2] >= length:
            block = path.table[-3]
            del path.table[-3:]
            self._users[block] -= 1
            if not self._users[block]:
                while self._edges[block]:
                    del self._children[self._edges[block].pop()]
                self._free.append(block)

    def _make_room(self, blocks: int, states: int) -> bool:
        """Evict what no running sequence needs, until so many more fit."""
        while True:
            needed = max(0, blocks - len(self._free)) * self._block_bytes + states * self._state_bytes
            if not needed or self.nbytes + needed <= self._capacity:
                return True
            if not (self._finished or self._paused):
                return False
            # The conversation that paused last is the one whose next turn is furthest off.
            self._shorten(self._finished.popleft() if self._finished else self._paused.popitem()[1], 0)

    def _allocate(self, blocks: int, needs_state: bool) -> Tensor | None:
        """See that `blocks` are free. If the device has less memory than was thought, the capacity shrinks."""
        while self._make_room(blocks, needs_state) or len(self._paths) == 1:
            try:
                if blocks > len(self._free):
                    self._grow(blocks - len(self._free), reserved=needs_state * self._state_bytes)
                return self.storage.new_state() if needs_state else None
            except RuntimeError as error:
                if not is_out_of_memory(error) or self._capacity <= self.nbytes:
                    raise
                self._capacity = self.nbytes
        raise CacheFull

    def _grow(self, blocks: int, reserved: int) -> None:
        size, room = len(self.storage), self._capacity - self.nbytes - reserved
        blocks = max(blocks, min(max(_SMALLEST_SLAB, size // 10), room // max(1, self._block_bytes)))
        self.storage.grow(blocks)
        self._free[:0] = reversed(range(size, size + blocks))
        self._edges += [[] for _ in range(blocks)]
        self._users += [0] * blocks
