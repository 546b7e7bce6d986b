import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pawl.config.schema import DataConfig
from pawl.data.splits import load_splits
from pawl.errors import InputError


def questions(count):
    return [f"Question {number}" for number in range(count)]


def split(rows, eval_rows=None, watch=True, **settings):
    return load_splits(DataConfig(**settings), watch=watch, rows=rows, eval_rows=eval_rows)


def column(splits, name="prompt"):
    return [sorted(row.values[name] for row in rows) for rows in (splits.train, splits.watch, splits.confirm)]


@pytest.mark.parametrize(
    ("count", "settings", "sizes"),
    [
        (1200, {}, [700, 100, 400]),
        (50, {}, [20, 5, 25]),
        (50, {"watch": False}, [25, 0, 25]),
        (50, {"watch": False, "watch_size": 3, "eval_size": 40}, [10, 0, 40]),
        (50, {"watch": False, "eval_size": 0}, [50, 0, 0]),
        (50, {"eval_rows": list("abcde")}, [40, 10, 5]),
        (50, {"eval_rows": list("abcde"), "eval_size": 2}, [40, 10, 2]),
        (1, {}, [1, 0, 0]),
    ],
)
def test_the_sizes_follow_the_settings(count, settings, sizes):
    assert [len(rows) for rows in column(split(questions(count), **settings))] == sizes


def test_the_split_is_the_same_in_every_version():
    assert column(split(list("abcdefgh"), eval_size=2, watch_size=1))[1:] == [["h"], ["d", "g"]]


@given(st.permutations(questions(20)))
def test_the_order_of_the_file_does_not_matter(rows):
    assert column(split(rows)) == column(split(questions(20)))


@given(st.lists(st.text("abc", min_size=1, max_size=3)))
def test_adding_rows_never_holds_out_a_row_that_was_trained_on(added):
    trained, _, _ = column(split(questions(30), eval_size=8, watch_size=4))
    still_trained, _, _ = column(split(questions(30) + added, eval_size=8, watch_size=4))
    assert set(trained) <= set(still_trained)


def test_rewording_the_templates_keeps_the_split():
    reworded = split(questions(30), prompt="Answer this: {{ prompt }}", system="Be brief.")
    assert column(reworded) == column(split(questions(30)))


def test_prompts_that_differ_in_case_or_spacing_stay_together():
    train, watch, confirm = column(split(questions(30) + [f" QUESTION  {number}" for number in range(30)]))
    assert (len(train), len(watch), len(confirm)) == (24, 6, 30)
    assert sum(len({prompt.split()[1] for prompt in rows}) for rows in (train, watch, confirm)) == 30


def test_rows_with_one_split_by_value_stay_together():
    rows = [{"prompt": prompt, "user": number % 10} for number, prompt in enumerate(questions(60))]
    assert [len(set(users)) for users in column(split(rows, split_by="user"), "user")] == [4, 1, 5]


def test_a_held_out_prompt_is_not_trained_on_under_another_split_by_value():
    rows = [{"prompt": prompt, "user": user} for user in range(4) for prompt in ("Hello", f"I am {user}")]
    train, _, confirm = column(split(rows, split_by="user"))
    assert (len(train), confirm.count("Hello"), train.count("Hello")) == (2, 2, 0)


def test_a_prompt_that_is_in_both_files_is_dropped_from_training_and_reported(caplog):
    train, _, confirm = column(split(["Play jazz", "Book a table"], ["play  jazz", "Rate it"], watch=False))
    assert (train, confirm) == (["Book a table"], ["Rate it", "play  jazz"])
    assert "Dropped 1 of 2 training rows" in caplog.text


def test_snips_requests_that_are_in_both_files_are_dropped_from_training_and_reported(public_data, caplog):
    def requests(part):
        return [
            {"text": "".join(piece["text"] for piece in request["data"]), "intent": intent}
            for path in sorted(public_data.glob(f"snips/{part}_*.json"))
            for intent, examples in json.loads(path.read_bytes()).items()
            for request in examples
        ]

    splits = split(requests("train"), requests("validate"), watch=False, prompt="Classify: {{ text }}")
    train, _, confirm = ([text.lower().strip() for text in texts] for texts in column(splits, "text"))
    assert (len(train), len(confirm)) == (2088, 700)  # some differ in spacing or punctuation
    assert set(train).isdisjoint(confirm)
    assert "Dropped 12 of 2100 training rows" in caplog.text


def test_hashes_follow_the_content_and_not_the_file(tmp_path):
    (tmp_path / "a.txt").write_text("\n".join(questions(20)))
    splits = split(None, train=str(tmp_path / "a.txt"))
    assert splits.hashes() == split(questions(20)).hashes()

    edited = splits.confirm[0].values["prompt"]
    changed = split([{"prompt": row, "answer": 1} if row == edited else row for row in questions(20)]).hashes()
    assert [name for name, digest in splits.hashes().items() if changed[name] != digest] == ["confirm"]


@pytest.mark.parametrize(
    ("rows", "settings", "message"),
    [
        (None, {}, "Set data.train"),
        (["a", "b"], {"eval_size": 2}, "leaves none of the 2 rows"),
        (["a", "b"], {"watch_size": 1}, "data.watch_size is 1"),
        (["a"], {"eval_rows": ["A"]}, "none is left to train on"),
        (["a"], {"split_by": "user"}, 'needs the column "user"'),
    ],
)
def test_a_split_that_cannot_be_made_is_refused(rows, settings, message):
    with pytest.raises(InputError, match=message):
        split(rows, **settings)


def test_forms_of_one_prompt_stay_in_one_split_and_other_rows_stay_where_they_were():
    forms = [f"{question}{ending}" for question in questions(30) for ending in ("", "?", ".", "\u200b")]
    sides = [{prompt.rstrip("?.\u200b") for prompt in side} for side in column(split(forms))]
    assert sum(map(len, sides)) == 30 and all(sides)
    distinct = [f"{question}, please?" for question in questions(100)]
    assert column(split(distinct)) == column(load_splits(DataConfig(), watch=True, rows=distinct, exact=True))


def test_another_form_of_a_held_out_prompt_is_not_trained_on():
    assert column(split(["Is it open?", "Is it shut?"], ["is it open"], watch=False))[0] == ["Is it shut?"]
