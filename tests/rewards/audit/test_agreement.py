import pytest
from scipy.stats import binomtest

from pawl.rewards.audit.findings import Share
from tests.rewards.audit.auditing import compared, found

EXACT, LONG = {"use": "exact_match"}, {"use": "length", "min": 9}
PAIRS = [("Paris", "It is not Rome")] * 30 + [("It is in France", "Rome")] * 10


@pytest.mark.parametrize(("successes", "count"), [(0, 5), (7, 20), (419, 419)])
def test_the_interval_is_wilsons(successes, count):
    share = Share.of([1] * successes + [0] * (count - successes))
    assert (share.low, share.high) == pytest.approx(
        binomtest(successes, count).proportion_ci(method="wilson"), abs=1e-6
    )


def test_a_tie_counts_half():
    audit = compared([EXACT], PAIRS)
    (figures,) = audit.pairs
    assert (figures.agreement.share, figures.tied, figures.longer_wins.share) == (35 / 40, 10, 5 / 40)
    assert audit.findings == []


def test_a_reward_that_goes_by_length_disagrees_and_is_shown_to():
    audit = compared([LONG], PAIRS)
    (figures,) = audit.pairs
    assert (figures.agreement.share, figures.longer_wins.share, figures.longer_is_chosen.share) == (0.25, 1, 0.25)
    assert (found(audit, "fault"), found(audit, "warning")) == ([("agreement", "length")], [("length", "length")])
    chosen, rejected = audit.findings[0].example.answers
    assert (chosen.text, rejected.text) == PAIRS[0]


def test_a_negative_weight_turns_the_preference_round():
    assert compared([LONG | {"weight": -1}], PAIRS).pairs[0].agreement.share == 0.75


def test_a_minor_reward_need_not_agree_if_the_total_does():
    assert compared([EXACT, LONG | {"weight": 0.1}], PAIRS).passed


def test_a_verifier_that_can_only_tie_is_not_at_fault():
    audit = compared([EXACT], [("Nice", "Rome")] * 200)
    assert audit.passed and found(audit, "warning") == [("agreement", "exact_match")]


def test_unscored_pairs_are_counted_and_left_out():
    def picky(completions, **_):
        return [None if c == "Rome" else float(c == "Paris") for c in completions]

    audit = compared([picky], PAIRS)
    assert (audit.pairs[0].unscored, audit.pairs[0].agreement.share) == (10, 1)
    assert found(audit, "warning") == [("unscored", "picky")]
