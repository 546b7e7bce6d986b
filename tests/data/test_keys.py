import pytest

from pawl.data.keys import alike, exact_key, loose_key

FORMS = [
    *("{}?", "{} ?", "{}.", "{}!", "{}??", "{}?!", "{}...", "{}\u2026", '"{}"', '"{}?"', "\u201c{}\u201d", "'{}'"),
    *("{}\uff1f", "{}\u3002", "\xbf{}?", "- {}", "\u2022 {}", "{}\u200b", "\ufeff{}", "\u200e{}\u2060", "{} !"),
]


@pytest.mark.parametrize("text", ["Is the shop open", "Don't you open at nine"])
def test_the_punctuation_of_a_sentence_and_invisible_characters_make_no_new_problem(text):
    forms = [form.format(text) for form in FORMS] + [text.replace("open", "op\xaden,"), text.replace("'", "\u2019")]
    assert [form for form in forms if loose_key([form]) != loose_key([text])] == []


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ("What is 2 + 3?", "What is 2 + 3"),
        ("Solve x = 2 * (3 - y).", "Solve x = 2 * (3 - y)"),
        ("Hello, is it open? Thanks!", "Hello is it open. Thanks"),
        ("你好\uff0c商店开门吗\uff1f", "你好商店开门吗"),
        ([{"role": "user", "content": "Is it open?"}], [{"role": "user", "content": "Is it open"}]),
    ],
)
def test_forms_of_one_problem_share_a_key(one, other):
    assert loose_key([one]) == loose_key([other])


@pytest.mark.parametrize(
    ("one", "other"),
    [
        *[("2 + 3", other) for other in ("2 - 3", "2 * 3", "2 3", "23")],
        *[("What is 1.5 doubled", f"What is {other} doubled") for other in ("15", "1,5", "1 5", "-1.5")],
        ("Double .5", "Double 5"),
        ("What is 5!", "What is 5"),
        ("What is n!?", "What is n?"),
        ("- 5 is what", "5 is what"),
        ("- x is what", "x is what"),
        ("Find f' here", "Find f here"),
        ("Sort 1, 200", "Sort 1 200"),
        ("At 3:30", "At 330"),
        ("x² is", "x2 is"),
        ("a != b", "a = b"),
        ("print(a[1:])", "print(a[1])"),
        ('x = "a" + b', "x = a + b"),
        ("x = a, b", "x = a b"),
        ("Run `echo hi, there`", "Run `echo hi there`"),
        ('```\nreturn "yes"\n```', "```\nreturn yes\n```"),
        ("cd ..", "cd ."),
        ("I like C++", "I like C"),
    ],
)
def test_operators_decimals_and_code_keep_problems_apart(one, other):
    assert loose_key([one]) != loose_key([other])


def test_the_key_that_stored_runs_logged_is_unchanged():
    assert exact_key(["Be brief.", "Is it  OPEN?"]).hex() == "455a99454b0d52f7ed077e658d933859"


def test_rows_are_grouped_through_any_key_that_they_share():
    assert alike([["a"], ["b"], ["c", "d"], ["b", "a"], ["d"], []]) == [[0, 1, 3], [2, 4], [5]]
