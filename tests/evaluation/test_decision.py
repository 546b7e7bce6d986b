import json

import pytest

from pawl.evaluation.guards import Guard
from pawl.evaluation.verdict import Exchange, PairedScores, TrainingReward, Verdict, decide

VETO = {"empty": Guard(False, 0.0, 0.5, 0.05, "Half are empty.")}
EXCHANGES = [Exchange(f"eval.csv:{row}", f"prompt {row}", "old", "new") for row in range(100)]


def metric(wins, losses, name="accuracy", rows=100, **options):
    ties = [0] * (rows - wins - losses)
    return PairedScores(name, [0] * wins + [1] * losses + ties, [1] * wins + [0] * losses + ties, (0, 1), **options)


def training(gain):
    return TrainingReward(
        PairedScores("paid", [0.0] * 100, [gain * row / 100 for row in range(100)], (0, 1)), EXCHANGES
    )


@pytest.mark.parametrize(
    ("wins", "losses", "min_gain", "expected"),
    [
        (30, 5, 0, "promoted"),
        (5, 30, 0, "rejected"),
        (12, 8, 0, "inconclusive"),
        (0, 0, 0, "inconclusive"),
        (30, 5, 0.1, "promoted"),
        (30, 5, 0.25, "inconclusive"),
        (30, 5, 0.4, "rejected"),
    ],
)
def test_the_bounds_against_min_gain_give_the_verdict(wins, losses, min_gain, expected):
    assert decide([metric(wins, losses)], min_gain=min_gain).verdict == expected


def test_a_guard_vetoes_a_proven_gain_and_is_the_first_reason():
    verdict = decide([metric(30, 5)], VETO)
    assert (verdict.verdict, verdict.reasons[0]) == ("rejected", "Half are empty.")
    assert verdict.reasons[1].startswith("accuracy improved: 0.050 to 0.300, gain +0.250")


def test_another_metric_vetoes_only_on_harm_proven_beyond_its_tolerance():
    assert decide([metric(30, 5), metric(0, 15, "style")]).verdict == "rejected"
    assert decide([metric(30, 5), metric(0, 15, "style", tolerance=0.15)]).promoted
    unproven = decide([metric(30, 5), metric(1, 3, "style", rows=10, own_rows=True)])
    assert unproven.promoted
    assert unproven.notes == (f"A drop of up to {-unproven.metrics['style'].low:.3f} in style is not ruled out.",)


def test_veto_checks_share_alpha():
    metrics = [metric(30, 5), metric(0, 5, "style")]  # five losses have a chance of 1 in 32
    assert not decide(metrics).promoted
    shared = decide([*metrics, metric(0, 0, "tone")])
    assert shared.promoted
    assert [result.alpha for result in shared.metrics.values()] == [0.05, 0.025, 0.025]


def test_a_gain_on_one_type_cannot_hide_a_collapse_on_another():
    verdict = decide([metric(80, 20, types=["math"] * 80 + ["code"] * 20)])
    assert verdict.verdict == "rejected"
    assert verdict.reasons[0].startswith('accuracy on type "code" got worse')


def test_types_under_twenty_rows_are_listed_but_cannot_veto():
    verdict = decide([metric(81, 19, types=["math"] * 81 + ["code"] * 19)])
    assert (verdict.verdict, verdict.unchecked_types, verdict.types["code"].gain) == ("promoted", ("code",), -1)


def test_rows_needed_is_given_only_for_an_inconclusive_positive_gain():
    fewest, most = decide([metric(12, 8)]).rows_needed
    assert 100 <= fewest < 770 < most  # a gain of 4 points at 20% discordant takes about 770 rows
    assert [decide([metric(*counts)]).rows_needed for counts in [(8, 12), (8, 8), (30, 5)]] == [None] * 3


def test_nothing_scored_is_never_promoted():
    assert decide([PairedScores("judge", [None] * 9, [None] * 9)], min_gain=-5).verdict == "inconclusive"


def test_hacking_is_named_with_the_rows_that_disagree_most():
    verdict = decide([metric(2, 30)], training=training(1))
    assert "reward hacking" in verdict.reasons[0]
    assert [row.place for row in verdict.hacking.rows] == [f"eval.csv:{row}" for row in (31, 30, 29, 28, 27)]
    assert (verdict.hacking.rows[0].reward_gain, verdict.hacking.rows[0].metric_gain) == (0.31, -1)


def test_hacking_needs_both_a_risen_reward_and_a_rejected_metric():
    assert decide([metric(8, 12)], training=training(1)).hacking is None
    assert decide([metric(2, 30)], training=training(0)).hacking is None
    assert decide([metric(30, 5)], VETO, training=training(1)).hacking is None
    assert decide([metric(30, 5)], min_gain=0.5, training=training(1)).hacking is None


def test_a_rejected_suite_with_its_own_rows_shows_no_held_out_rows():
    verdict = decide([metric(30, 5), metric(0, 20, "suite", rows=30, own_rows=True)], training=training(1))
    assert (verdict.hacking.metric, verdict.hacking.rows) == ("suite", ())


def test_gate_json_has_the_documented_names():
    written = decide([metric(30, 5)], VETO).to_json()
    assert {"verdict", "reasons", "rows", "metrics", "guards", "approximate", "alpha", "rows_needed"} <= set(written)
    result = written["metrics"]["accuracy"]
    assert (written["rows"], result["before"], result["after"], result["gain"]) == (100, 0.05, 0.3, 0.25)
    assert (result["low"], result["high"]) == pytest.approx((0.15, 0.34), abs=0.02)


@pytest.mark.parametrize(
    "metrics",
    [
        [metric(12, 8, "z"), metric(0, 0, "a")],
        [metric(2, 30, types=["a"] * 95 + ["b"] * 5)],
        [PairedScores("judge", [None] * 100, [float("nan")] * 100)],
    ],
)
def test_a_verdict_survives_strict_json(metrics):
    verdict = decide(metrics, {"empty": Guard(True, 0.0, 0.0, 0.05, None)}, training=training(1))
    read = Verdict.from_json(json.loads(json.dumps(verdict.to_json(), allow_nan=False, sort_keys=True)))
    assert read == verdict
    assert read.deciding_metric == metrics[0].name


def test_mismatched_input_is_refused():
    with pytest.raises(ValueError, match="differ in length"):
        PairedScores("accuracy", [1], [1, 0])
    with pytest.raises(ValueError, match="different name"):
        decide([metric(1, 0), metric(1, 0)])


@pytest.mark.parametrize("after", [0.3, 0.1 + 0.2])
@pytest.mark.parametrize("min_gain", [0, 0.01])
def test_equal_scores_without_a_range_do_not_give_certain_bounds(after, min_gain):
    verdict = decide([PairedScores("flat", [0.3] * 40, [after] * 40)], min_gain=min_gain)
    result = verdict.metrics["flat"]
    assert (verdict.verdict, verdict.approximate) == ("inconclusive", True)
    assert (result.low, result.high) == pytest.approx((-0.072, 0.072), abs=0.01)  # 1 - 0.05 ** (1 / 40)


def test_harm_vetoes_as_readily_at_a_late_look():
    metrics = [metric(60, 0), metric(2, 12, "other")]
    assert [decide(metrics, alpha=1e-3, budget=budget).verdict for budget in (0.05, 1e-3)] == ["rejected", "promoted"]


@pytest.mark.parametrize(("lost", "expected"), [(15, "promoted"), (60, "rejected")])
def test_a_label_that_the_base_gave_every_row_may_lose_a_little(lost, expected):
    before, after = [1] * 100 + [0] * 200, [0] * lost + [1] * (300 - lost)
    labels = PairedScores("accuracy", before, after, (0, 1), types=["no"] * 100 + ["yes"] * 200, type_slack=0.25)
    assert decide([labels]).verdict == expected
