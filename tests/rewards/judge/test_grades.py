from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pawl.config.rewards import JudgeReward
from pawl.rewards.judge import Grades, read_ranking

TEN = Grades(JudgeReward(rubric="?", scale=(0, 10)))
LABELS = {"achieved": 1, "achieved in part": 0.5, "not achieved": 0.1, "failed": 0}
WORDS = Grades(JudgeReward(rubric="?", labels=LABELS))
PIECES = [
    "Grade",
    "Ranking",
    ":",
    " ",
    "\n",
    "*",
    "1",
    "2",
    "10",
    "-",
    ".",
    ",",
    "/",
    ">",
    "=",
    "failed",
    "\u0663",
    "\xb2",
]
REPLIES = st.lists(st.sampled_from(PIECES) | st.text(max_size=3), max_size=14).map("".join)


@pytest.mark.parametrize(
    "reply",
    [
        "Grade: 8",
        "It has 3 faults.\n**Grade:** 8.",
        "**grade**: [[8]]",
        '{"reasons": "fine", "grade": 8}',
        "GRADE = 8/10",
        "Grade:\n8 out of 10",
        "Grade: 2. On reflection, Grade: 8 (2 faults)",
        "Grade: 8\nUpgrade: 3",
    ],
)
def test_a_number_is_read_however_it_is_dressed(reply):
    assert TEN.written(reply, "Grade") == 0.8


@pytest.mark.parametrize(
    "verdict",
    [
        "",
        "X",
        "N/A",
        "11",
        "-1",
        "4/5",
        "**4**/5",
        "7-8",
        "7.5-8",
        "7 or 8",
        "7,5",
        "8%",
        "1e3",
        "3rd",
        "8. Grade: none",
    ],
)
def test_a_doubtful_number_is_not_guessed_at(verdict):
    with pytest.raises(ValueError, match="is not a whole number from 0"):
        TEN.written(f"It deserves 9.\nGrade: {verdict}", "Grade")


def test_a_fraction_lies_between_its_neighbours():
    assert TEN.written("Grade: 7.5", "Grade") == pytest.approx(0.75)


@pytest.mark.parametrize("label", LABELS)
@pytest.mark.parametrize("form", ["{}", "**{}**.", "_{}_, as I said", "'{}'\nIt had failed before."])
def test_the_longest_label_that_fits_is_read(label, form):
    assert WORDS.written(f"Grade: {form.format(label.upper())}", "Grade") == LABELS[label]


@pytest.mark.parametrize(
    "verdict", ["unachieved", "achievedly", "achieved/failed", "achieved, failed", "achieved in part or failed"]
)
def test_a_doubtful_label_is_not_guessed_at(verdict):
    with pytest.raises(ValueError, match="is not one of"):
        WORDS.written(f"Grade: {verdict}", "Grade")


@pytest.mark.parametrize(
    ("line", "shares"),
    [
        ("2 > 3 > 1", [0, 1, 0.5]),
        ("**Answer 3 > Answer 1 = Answer 2**, clearly", [0.25, 0.25, 1]),
        ("[3, 1, 2]", [0.5, 0, 1]),
        ("1 = 2 = 3", [0.5, 0.5, 0.5]),
    ],
)
def test_a_ranking_gives_each_answer_the_share_that_it_beats(line, shares):
    assert read_ranking(f"Answer 1 is poor.\nRanking: {line}\nAll 3 are short.", "Ranking", 3) == shares


@pytest.mark.parametrize(
    "line", ["1", "1 > 1", "1 > 3", "1 < 2", "2 1", "2 then 1", "2 >= 1", "\n1. Answer 2\n2. Answer 1"]
)
def test_a_doubtful_ranking_is_not_taken_for_a_tie(line):
    with pytest.raises(ValueError, match="its ranking does not"):
        read_ranking(f"Ranking: {line}", "Ranking", 2)


def test_probabilities_are_among_the_grades_alone():
    grades = Grades(JudgeReward(rubric="?", mode="probability", labels={"correct": 1, "incorrect": 0}))
    tokens = {"Correct": 0.2, " correct": 0.1, "In": 0.1, "I": 0.4, "\n": 0.2}
    assert grades.probabilities(tokens) == pytest.approx({"correct": 0.75, "incorrect": 0.25})
    with pytest.raises(ValueError, match=r"would begin with '<think>'.*turn its reasoning off"):
        grades.probabilities({"<think>": 0.9999, "correct": 0.0001})


@given(REPLIES, st.integers(0, 10))
def test_the_closing_line_decides_whatever_came_before(before, grade):
    assert TEN.written(f"{before}\nGrade: {grade}", "Grade") == grade / 10


@given(REPLIES)
def test_any_reply_gives_a_reward_in_range_or_none(reply):
    for grades in (TEN, WORDS):
        with suppress(ValueError):
            assert 0 <= grades.written(f"Grade: {reply}", "Grade") <= 1
    with suppress(ValueError):
        assert sum(read_ranking(f"Ranking: {reply}", "Ranking", 2)) == 1


@given(st.permutations(range(1, 13)))
def test_any_order_is_read_back(order):
    shares = read_ranking("Ranking: " + " > ".join(map(str, order)), "Ranking", 12)
    assert [shares[number - 1] for number in order] == [left / 11 for left in range(11, -1, -1)]


@pytest.mark.parametrize("piece", ["Grade", "Grade: ", "*", " ", "9", "1.", ">", "achieved, "])
def test_a_huge_reply_does_not_hang_the_readers(piece):
    reply = "Grade: " + piece * 100_000
    for read in (TEN.written, WORDS.written, lambda *text: read_ranking(*text, 2)):
        with pytest.raises(ValueError, match="its "):
            read(reply, "Grade")
