"""Cutting a batch into packs, each one forward pass under the token budget."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby

from pawl.episode import Tokens, Turn
from pawl.model.trie import covering_rows, shared_length


@dataclass(frozen=True)
class Example:
    """An episode as the learner sees it. Only sampled tokens carry loss."""

    turns: tuple[Turn, ...]
    advantages: tuple[float, ...]
    """One for each turn, shared by its tokens."""

    @property
    def sampled_tokens(self) -> int:
        return sum(len(turn.sampled_ids) for turn in self.turns)

    @property
    def sequences(self) -> list[Tokens]:
        """What the model is run on. A turn's last token is only ever a target."""
        return [turn.prompt_ids + turn.sampled_ids[:-1] for turn in self.turns]

    @cached_property
    def row_lengths(self) -> list[int]:
        """On the plain path, turns that continue each other share a row."""
        return [len(row) for row in covering_rows(self.sequences)[0]]


@dataclass(frozen=True)
class Pack:
    examples: tuple[Example, ...] = ()
    tokens: int = 0
    """The size of the forward pass: exact for single turns on the fast path, and otherwise an upper bound."""

    @property
    def turns(self) -> list[Turn]:
        return [turn for example in self.examples for turn in example.turns]


def pack(examples: Iterable[Example], token_budget: int, shares_prefixes: bool) -> list[Pack]:
    """An example never spans packs, so one that is over the budget by itself gets a pack of its own.

    Examples with the same prompt stay together if a pack can hold them, so that the prompt is computed once.
    """
    extend = _extend_trie if shares_prefixes else _extend_padded
    packs = [Pack()]
    ordered = sorted(examples, key=lambda example: (example.turns[0].prompt_ids, example.turns[0].sampled_ids))
    for _, same_prompt in groupby(ordered, key=lambda example: example.turns[0].prompt_ids):
        group = list(same_prompt)
        fits_alone = extend(Pack(), group).tokens <= token_budget
        for part in [group] if fits_alone else [[example] for example in group]:
            if (extended := extend(packs[-1], part)).tokens <= token_budget:
                packs[-1] = extended
            else:
                packs.append(extend(Pack(), part))
    return [pack for pack in packs if pack.examples]


def _extend_trie(pack: Pack, examples: Sequence[Example]) -> Pack:
    tokens, previous = pack.tokens, pack.examples[-1].sequences[0] if pack.examples else ()
    for example in examples:
        sequences = example.sequences
        for before, sequence in zip([previous, *sequences], sequences, strict=False):
            tokens += len(sequence) - shared_length(before, sequence)
        previous = sequences[0]
    return Pack((*pack.examples, *examples), tokens)


def _extend_padded(pack: Pack, examples: Sequence[Example]) -> Pack:
    joined = Pack((*pack.examples, *examples))
    rows = [length for example in joined.examples for length in example.row_lengths]
    return Pack(joined.examples, len(rows) * max(rows))
