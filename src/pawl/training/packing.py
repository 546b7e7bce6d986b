"""Cutting a batch into a share for each process, and a share into packs: forward passes under the token budget."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, groupby, pairwise

from pawl.model.trie import covering_rows, shared_length
from pawl.types import Tokens, Turn


@dataclass(frozen=True, eq=False)
class Example:
    """An episode as the learner sees it. Only sampled tokens carry loss."""

    turns: tuple[Turn, ...]
    advantages: tuple[float, ...]
    """One for each turn, shared by its tokens."""

    @property
    def sampled_tokens(self) -> int:
        return sum(len(turn.sampled_ids) for turn in self.turns)

    @cached_property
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
    for _, same_prompt in groupby(_in_order(examples), key=lambda example: example.turns[0].prompt_ids):
        group = list(same_prompt)
        fits_alone = extend(Pack(), group).tokens <= token_budget
        for part in [group] if fits_alone else [[example] for example in group]:
            extended = extend(packs[-1], part)
            if extended.tokens <= token_budget:
                packs[-1] = extended
            else:
                packs.append(extend(Pack(), part))
    return [pack for pack in packs if pack.examples]


def share_out(examples: Iterable[Example], count: int, shares_prefixes: bool) -> list[list[Example]]:
    """`count` shares of about as many tokens each. Neighbours stay together, so that few prompts are computed twice."""
    ordered = _in_order(examples)
    costs = [
        _extend_trie(Pack(tuple(ordered[max(0, index - 1) : index])), [example]).tokens
        if shares_prefixes
        else sum(example.row_lengths)
        for index, example in enumerate(ordered)
    ]
    shares: list[list[Example]] = [[] for _ in range(count)]
    total = sum(costs) + 1
    for example, cost, end in zip(ordered, costs, accumulate(costs), strict=True):
        shares[int((end - cost / 2) * count / total)].append(example)
    return shares


def _in_order(examples: Iterable[Example]) -> list[Example]:
    return sorted(examples, key=lambda example: (example.turns[0].prompt_ids, example.sequences))


def _extend_trie(pack: Pack, examples: Sequence[Example]) -> Pack:
    """In sorted order, an example shares the most with the one before it."""
    tokens, previous = pack.tokens, pack.examples[-1].sequences if pack.examples else []
    for example in examples:
        ordered = sorted([*previous, *example.sequences])
        tokens += _trie_size(ordered) - _trie_size(sorted(previous))
        previous = example.sequences
    return Pack((*pack.examples, *examples), tokens)


def _trie_size(ordered: Sequence[Tokens]) -> int:
    return sum(len(sequence) - shared_length(before, sequence) for before, sequence in pairwise([(), *ordered]))


def _extend_padded(pack: Pack, examples: Sequence[Example]) -> Pack:
    joined = Pack((*pack.examples, *examples))
    rows = [length for example in joined.examples for length in example.row_lengths]
    return Pack(joined.examples, len(rows) * max(rows))
