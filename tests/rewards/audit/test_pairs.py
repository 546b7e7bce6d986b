from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pawl.config.schema import DataConfig
from pawl.errors import InputError
from pawl.rewards.audit.evidence import read_pairs

ASKED, GOOD, BAD = ({"role": r, "content": c} for r, c in (("user", "Q?"), ("assistant", "4"), ("assistant", "5")))


def read(source, **data):
    return read_pairs(source, DataConfig(**data), {})


@pytest.mark.parametrize(
    "pair",
    [
        {"prompt": "Q?", "chosen": "4", "rejected": "5"},
        {"Question": "Q?", "Chosen": 4, "Rejected": 5},
        {"prompt": [ASKED], "chosen": [GOOD], "rejected": [BAD]},
        {"prompt": [ASKED], "chosen": GOOD, "rejected": BAD},
        {"chosen": [ASKED, GOOD], "rejected": [ASKED, BAD]},
        {"prompt": "Q?", "chosen": [ASKED, GOOD], "rejected": [ASKED, BAD]},
        {"input": "Q?", "output_1": "4", "output_2": "5", "label": 1},
        {"input": "Q?", "output_1": "5", "output_2": "4", "label": "2"},
    ],
)
def test_each_usual_form_gives_the_same_pair(pair):
    (found,) = read([pair])
    assert (found.row.messages, found.chosen, found.rejected) == ((ASKED,), (GOOD,), (BAD,))


def test_a_table_is_read_and_the_rewards_get_its_other_columns_but_not_the_label(tmp_path):
    (tmp_path / "pairs.csv").write_text("input,output_1,output_2,label,answer\nQ?,5,4,2,four\n")
    (found,) = read(tmp_path / "pairs.csv")
    assert (found.row.values, found.row.place) == ({"input": "Q?", "answer": "four"}, "pairs.csv:2")


def test_earlier_turns_that_both_share_are_the_prompt():
    (found,) = read([{"chosen": [ASKED, BAD, ASKED, GOOD], "rejected": [ASKED, BAD, ASKED, BAD]}])
    assert (found.row.messages, found.chosen) == ((ASKED, BAD, ASKED), (GOOD,))


@pytest.mark.parametrize(("columns", "asked"), [({"text": "Q?"}, "Say: Q?"), ({"prompt": "Q?"}, "Q?")])
def test_the_configs_templates_apply_where_the_pair_has_their_columns(columns, asked):
    (found,) = read([columns | {"chosen": "4", "rejected": "5"}], prompt="Say: {{ text }}", system="Be brief.")
    assert [message["content"] for message in found.row.messages] == ["Be brief.", asked]


@pytest.mark.parametrize(
    ("pair", "cause"),
    [
        ({"prompt": "Q?", "good": "4", "bad": "5"}, "Columns: prompt, good, bad"),
        ({"chosen": "4", "rejected": "5"}, "has no prompt"),
        ({"prompt": "Q?", "chosen": "4", "rejected": None}, '"rejected" is null'),
        ({"input": "Q?", "output_1": "4", "output_2": "5", "label": 0}, "must be 1 or 2"),
        ({"chosen": [ASKED, GOOD], "rejected": [ASKED | {"content": "R?"}, BAD]}, "must be the same up to"),
    ],
)
def test_a_bad_pair_is_refused_with_its_place(pair, cause):
    with pytest.raises(InputError, match=rf"pairs\[0\] .*{cause}"):
        read([pair])


_MESSAGE = st.fixed_dictionaries({"role": st.sampled_from(["user", "assistant", "x"]), "content": st.text(max_size=2)})
_CELL = st.none() | st.integers(0, 3) | st.text(max_size=5) | _MESSAGE | st.lists(_MESSAGE, max_size=3)


@given(st.fixed_dictionaries({"chosen": _CELL, "rejected": _CELL}, optional={"prompt": _CELL, "input": _CELL}))
def test_any_row_is_a_pair_of_answers_or_a_clear_error(row):
    with suppress(InputError):
        (found,) = read([row])
        assert found.row.has_prompt and found.chosen[0]["role"] == found.rejected[0]["role"] == "assistant"
