"""The gate's error rate, however the user works."""

import shutil

import pytest

import pawl
from tests.projects import GATE_OFF, lines

ALL_HELD_OUT = "data.eval_size=null"


def share_of_low(ids):
    return sum(4 <= token < 90 for token in ids) / 4


def unseen(count, **columns):
    return [{"text": f"unseen {n}", **{name: value(n) for name, value in columns.items()}} for n in range(count)]


def test_extensions_gates_and_checkpoints_share_one_error_rate(project, tmp_path):
    first = pawl.train(project, "run.save_steps=4", "run.merge=false")
    levels = [first.verdict.alpha]
    assert pawl.gate(project, candidate=first.adapter).alpha == levels[0], "the same evidence is no further look"
    levels.append(pawl.gate(project, candidate=first.run_dir / "checkpoints/step-000004").alpha)
    levels.append(pawl.train(project, "train.max_steps=9", resume=True).verdict.alpha)
    levels.append(pawl.gate(project, "data.eval_size=39", candidate=first.run_dir).alpha)
    export = pawl.export(first.run_dir / "checkpoints/step-000004", tmp_path / "out", adapter=True).path
    levels.append(pawl.gate(project, "gate.temperature=1", candidate=export).alpha)
    assert levels == pytest.approx([0.04, 0.02 / 6, 0.02 / 12, 0.02 / 20, 0.02 / 30])
    assert pawl.gate(project, ALL_HELD_OUT, candidate=first.run_dir, eval_rows=unseen(9)).alpha == pytest.approx(0.04)


def test_a_gate_on_the_result_of_rounds_takes_a_round_s_share(project):
    result = pawl.improve(project, "train.max_steps=1", "run.merge=false", rounds=1)
    gated = pawl.gate(project, candidate=result.run_dir / "rounds/001")
    later = pawl.improve(project, rounds=2, resume=True).rounds[1].verdict
    passed_on = 0.0075 * result.rounds[0].verdict.promoted
    assert [gated.alpha, later.alpha] == pytest.approx([0.0075, 0.005 + passed_on])


def test_a_range_is_fixed_on_training_rows_and_allows_for_the_losses_seen_there(project, trained):
    """The trained model gains a little on every held-out row, and has a rare large loss that only training shows."""

    def paid(completion_ids, slips, **_):
        return [share_of_low(ids) * (-100 if slip else 1) for ids, slip in zip(completion_ids, slips, strict=True)]

    def gate(slips):
        rows = [{"text": f"row {n}", "slips": slips and n % 20 == 0} for n in range(60)]
        held_out = unseen(30, slips=lambda _: False)
        return pawl.gate(project, ALL_HELD_OUT, candidate=trained.model, rewards=[paid], rows=rows, eval_rows=held_out)

    safe, risky = gate(slips=False), gate(slips=True)
    assert (safe.verdict, risky.verdict, safe.approximate) == ("promoted", "inconclusive", False)
    assert "so -100 to 1 was taken from training rows" in " ".join(risky.notes)


def test_junk_widens_the_range(project, trained):
    def paid(completion_ids, completions, **_):
        return [-40 if not text else share_of_low(ids) for ids, text in zip(completion_ids, completions, strict=True)]

    assert "so -50 to 1 " in " ".join(pawl.gate(project, candidate=trained.adapter, rewards=[paid]).notes)


@pytest.mark.parametrize("stated", [None, [0, 1]])
def test_a_held_out_score_outside_the_range_blocks_promotion(project, trained, stated):
    def paid(completion_ids, text, **_):
        return [min(1, share_of_low(ids)) + 3 * (text[0] == "unseen 0") for ids in completion_ids]

    options = {"candidate": trained.adapter, "metrics": [{"use": paid, "range": stated}], "eval_rows": unseen(100)}
    verdict = pawl.gate(project, ALL_HELD_OUT, **options)
    assert (verdict.verdict, verdict.metrics["paid"].low > 0) == ("inconclusive", True)
    assert "outside the range of 0 to 1" in verdict.reasons[0] and "Give it a `range`" in verdict.reasons[0]


def test_forms_of_one_prompt_count_once(project, trained):
    rows = [
        {"text": form.format(word)} for word in ("owls", "bats") for form in ("{}", "{}?", "{}!", "{}\u200b", '"{}"')
    ]
    assert pawl.gate(project, ALL_HELD_OUT, candidate=trained.adapter, eval_rows=rows).rows == 2


@pytest.mark.parametrize("column", ["route", "answer"])
def test_a_lost_class_vetoes_without_gate_by(project, trained, column):
    def lopsided(completion_ids, text, **_):
        low = min(1, share_of_low(completion_ids[0]))
        return [1 - low if int(text[0].split()[1]) < 40 else low]

    rows = unseen(200, **{column: lambda n: "rare" if n < 40 else "usual"})
    when = {"when": {"route": ["rare", "usual"]}} if column == "route" else {}
    options = {"candidate": trained.adapter, "metrics": [{"use": lopsided, "range": [0, 1], **when}], "eval_rows": rows}
    verdict = pawl.gate(project, ALL_HELD_OUT, **options)
    assert (verdict.verdict, 'on type "rare" got worse' in verdict.reasons[0]) == ("rejected", True)
    assert pawl.gate(project, ALL_HELD_OUT, "gate.by=none", **options).promoted


@pytest.mark.parametrize("as_adapter", [False, True])
def test_an_export_remembers_its_rows_under_other_punctuation_and_templates(project, tmp_path, as_adapter):
    run = pawl.train(project, *GATE_OFF, "data.eval_size=0", "train.max_steps=2")
    seen = [{"text": f"{line['row']['text']}?"} for line in lines(run.run_dir / "rollouts.jsonl")[::8]]
    export = pawl.export(run.run_dir, tmp_path / "out", adapter=as_adapter).path
    shutil.rmtree(run.run_dir)
    data = {"rows": [{"text": "other"}], "eval_rows": seen + unseen(2)}
    with pytest.raises(pawl.InputError, match="trained on 8 of the 10 held-out rows"):
        pawl.gate(project, ALL_HELD_OUT, "data.system=Be quick.", candidate=export, **data)

    start = f"model.adapter={export}" if as_adapter else f"model.name={export}"
    child = pawl.train(project, ALL_HELD_OUT, start, "train.max_steps=1", "run.merge=false", **data)
    assert child.verdict.rows == 2
    with pytest.raises(pawl.InputError, match="trained on 8 of the 10"):
        pawl.gate(project, ALL_HELD_OUT, candidate=child.adapter, **data)
    with pytest.raises(pawl.InputError, match="seen 8 of the 8 held-out rows"):
        pawl.train(project, ALL_HELD_OUT, start, "run.name=leaky", **data | {"eval_rows": seen})


def test_demonstrations_count_as_training(project, tmp_path):
    (tmp_path / "demos.csv").write_text("text,completion\nunseen 1,hello\n")
    warm = pawl.sft(project, f"sft.data={tmp_path}/demos.csv")
    with pytest.raises(pawl.InputError, match="trained on 1 of the 3"):
        pawl.gate(project, ALL_HELD_OUT, candidate=warm.adapter, eval_rows=unseen(3))
