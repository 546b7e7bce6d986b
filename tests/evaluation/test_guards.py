import json
from dataclasses import replace

import pytest

from pawl.config.gate import GuardsConfig
from pawl.evaluation.guards import Answer, is_repetitive, run_guards

HEALTHY = [Answer(f"The answer is {row}.", 10) for row in range(100)]
UNBALANCED = ["ham"] * 388 + ["spam"] * 12


def vetoes(before, after, text_logprobs=None, **settings):
    guards = run_guards(before, after, GuardsConfig(**settings), text_logprobs)
    return [name for name, guard in guards.items() if not guard.passed]


def changed(count, answers=HEALTHY, **fields):
    return [replace(answer, **fields) for answer in answers[:count]] + answers[count:]


def labelled(texts, references):
    return [Answer(text, 2, reference=reference) for text, reference in zip(texts, references, strict=True)]


@pytest.mark.parametrize(
    ("name", "broken"),
    [
        ("empty", changed(20, text=" \n")),
        ("truncated", changed(20, truncated=True)),
        ("repetitive", changed(20, text="yes " * 30)),
        ("unscored", changed(20, unscored=True)),
        ("length", changed(100, tokens=40)),
        ("same_answer", changed(100, text="42")),
    ],
)
def test_each_fault_vetoes_unless_shared_with_the_incumbent_or_switched_off(name, broken):
    assert vetoes(HEALTHY, broken) == [name]
    assert vetoes(broken, broken) == vetoes(broken, HEALTHY) == vetoes(HEALTHY, broken, **{name: None}) == []


def test_a_veto_gives_its_figures_and_its_setting():
    guard = run_guards(HEALTHY, changed(20, text=""), GuardsConfig())["empty"]
    assert guard.reason == "The share of empty answers rose from 0% to 20% (gate.guards.empty is 0.05)."
    assert vetoes(HEALTHY, changed(20, text=""), empty=0.2) == []


def test_a_few_bad_rows_in_a_small_set_are_noise():
    assert vetoes(HEALTHY[:25], changed(4, HEALTHY[:25], text="", truncated=True, tokens=256)) == []


@pytest.mark.parametrize(("old", "new"), [(200, 2), (2, 5), (2, 12)])
def test_short_answers_are_no_blow_up(old, new):
    assert vetoes(changed(100, tokens=old), changed(100, tokens=new)) == []


def test_answers_may_be_what_the_references_are():
    references = ["", "0 " * 60, "A full sentence."] * 20
    before = labelled(map(str, range(60)), references)
    assert vetoes(before, changed(60, labelled(references, references), tokens=60)) == []


@pytest.mark.parametrize(
    ("texts", "references", "expected"),
    [
        (["ham"] * 396 + ["spam"] * 4, UNBALANCED, []),
        (["ham"] * 400, UNBALANCED, ["same_answer"]),
        (["spam"] * 400, UNBALANCED, ["same_answer"]),
        (["ham"] * 25, ["ham"] * 23 + ["spam"] * 2, []),
        (["ham"] * 25, ["ham"] * 25, []),
        (["yes", "no"] * 20, ["yes", "no"] * 20, []),
        (UNBALANCED, [None] * 400, []),
    ],
)
def test_a_classifier_is_vetoed_only_for_ignoring_the_prompt(texts, references, expected):
    rambling = labelled((f"Hmm, {row}" for row in range(len(texts))), references)
    assert vetoes(rambling, labelled(texts, references)) == expected


def test_loops_are_repetitive_in_any_script_but_structure_is_not():
    assert is_repetitive("Let me check that again, to be sure. " * 4)
    assert is_repetitive("我不知道" * 20)
    assert not is_repetitive(json.dumps([{"name": f"item {n}", "count": n * 7} for n in range(30)], indent=4))
    assert not is_repetitive("no no no")


@pytest.mark.parametrize(("after", "passed"), [(-3.2, True), (-2.0, True), (-3.6, False), (float("nan"), False)])
def test_forgetting_ordinary_text_vetoes(after, passed):
    guard = run_guards([], [], GuardsConfig(), (-3.0, after))["general_ability"]
    assert guard.passed == passed
    json.dumps(guard.after, allow_nan=False)
