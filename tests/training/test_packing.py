from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pawl.model.trie import build_trie, covering_rows
from pawl.training.packing import Example, pack, share_out
from tests import tiny

tokens = st.lists(st.integers(0, 1), min_size=1, max_size=6)
examples = st.lists(st.builds(tiny.turn, tokens, tokens), min_size=1, max_size=2).map(
    lambda turns: Example(tuple(turns), (1.0,) * len(turns))
)


@given(st.lists(examples, max_size=20), st.integers(1, 40), st.booleans())
def test_every_example_is_in_one_pack_and_packs_keep_to_the_budget(batch, budget, shares_prefixes):
    packs = pack(batch, budget, shares_prefixes)
    assert Counter(example for part in packs for example in part.examples) == Counter(batch)
    for part in packs:
        sequences = [sequence for example in part.examples for sequence in example.sequences]
        in_trie = sum(len(branch.tokens) for branch in build_trie(sequences)[0])
        rows = covering_rows(sequences)[0]
        assert (in_trie if shares_prefixes else len(rows) * max(map(len, rows))) <= part.tokens
        assert part.tokens <= budget or len(part.examples) == 1


def test_a_group_is_not_split_when_a_pack_can_hold_it():
    batch = [Example((tiny.turn([prompt] * 10, [answer] * 3),), (1.0,)) for prompt in (1, 2) for answer in range(4)]
    assert [(len(part.examples), part.tokens) for part in pack(batch, 32, True)] == [(4, 18), (4, 18)]


@pytest.mark.parametrize("shares_prefixes", [True, False])
def test_shares_are_balanced_by_tokens_and_not_by_episodes(shares_prefixes):
    long = [Example((tiny.turn([5], [10 + n] * 100),), (1.0,)) for n in range(2)]
    short = [Example((tiny.turn([6], [10 + n] * 10),), (1.0,)) for n in range(20)]
    assert share_out([*short, *long], 2, shares_prefixes) == [long, short]
    assert sorted(map(len, share_out(long[:1], 3, shares_prefixes))) == [0, 0, 1]


def test_later_turns_that_two_episodes_share_are_counted_once():
    turns = (tiny.turn([5] * 10, [6]), tiny.turn([5] * 10 + [6] * 20, [7]))
    assert [part.tokens for part in pack([Example(turns, (1.0, 1.0))] * 8, 40, True)] == [30]
