import pytest

from pawl.rewards.audit.junk import every_label, other_references
from tests.rewards.scoring import row, totals


@pytest.mark.parametrize("labels", [[1, 2], [1, 2, 3], list(range(500))])
def test_a_list_of_every_label_neither_starts_nor_ends_with_the_right_one(labels):
    rows = [row(answer=label) for label in labels]
    listed = every_label(rows[1], ["answer"], rows)
    first = {"use": "regex", "pattern": r"^(\d+)", "column": "answer"}
    scores = [
        totals([reward], [listed], answer=labels[1]) for reward in ({"use": "contains"}, {"use": "number"}, first)
    ]
    assert scores == [[1], [0], [0]] and len(listed) < 1000


def test_another_rows_answer_is_never_one_that_this_row_accepts():
    pool = [row(answer="nyc"), row(answer="New York"), row(), row(answer=["Lima", "x"]), row(answer="LIMA")]
    assert list(other_references(row(answer=["New York", "NYC"]), "answer", pool)) == ["Lima"]


def test_one_label_makes_no_list():
    assert every_label(row(answer="a"), ["answer"], [row(answer="A")]) is None
