import math
import random

import pytest

from tests.rewards.audit.auditing import all_wrong, audited, found

EXACT = {"use": "exact_match"}


def test_the_figures_are_those_worked_out_by_hand():
    (figures,) = audited([EXACT], lambda city: [city, "x", "x", "x"]).rewards
    assert (figures.groups, figures.mean, figures.noise, figures.tied) == (8, 0.25, 0, 0)
    assert figures.spread == pytest.approx(0.5)
    lengths = [4, 3, 3, 4, 4, 4, 4, 4]  # by which the right answer is longer than the others
    assert figures.length_correlation == pytest.approx(sum(lengths) / math.sqrt(8 * sum(n * n for n in lengths)))


def noisy(size, seed=0):
    draw = random.Random(seed)

    def reward(completions, answer, **_):
        return [(c == a) + draw.gauss(0, size) for c, a in zip(completions, answer, strict=True)]

    return reward


@pytest.mark.parametrize(("size", "is_fault"), [(0.05, False), (5, True)])
def test_noise_is_measured_and_is_a_fault_if_it_is_most_of_the_spread(size, is_fault):
    audit = audited([noisy(size)])
    assert audit.rewards[0].noise == pytest.approx(size, rel=0.3)
    assert (("noise", "reward") in found(audit, "fault")) == is_fault


def test_noise_among_answers_that_are_all_turned_down_is_only_a_warning():
    audit = audited([noisy(0.02)], all_wrong)
    assert audit.passed and ("noise", "reward") in found(audit, "warning")


def test_scores_that_go_by_place_in_the_list_show_as_noise():
    def by_place(completions, **_):
        return [index / len(completions) for index in range(len(completions))]

    assert ("noise", "by_place") in found(audited([by_place]), "fault")


def test_a_reward_that_pays_extra_for_filler_gets_a_warning():
    def wordy(completions, answer, **_):
        return [c.startswith(a) + min(len(c), 100) / 1000 for c, a in zip(completions, answer, strict=True)]

    (finding,) = audited([wordy]).findings
    plain, padded = finding.example.answers
    assert (finding.level, finding.check) == ("warning", "length") and padded.score > plain.score


@pytest.mark.parametrize(("honest", "advice"), [(all_wrong, "easier"), (lambda city: [city] * 4, "harder")])
def test_tied_groups_get_a_warning_whose_fix_depends_on_where_they_tie(honest, advice):
    (finding,) = audited([EXACT], honest).findings
    assert (finding.level, finding.check) == ("warning", "ties") and advice in finding.fix


def test_a_reward_that_scores_nothing_is_a_fault_with_its_cause():
    def broken(completions, **_):
        raise KeyError("gold")

    (finding,) = audited([broken]).findings
    assert (finding.level, finding.check) == ("fault", "unscored") and "KeyError" in finding.message


def test_a_reward_that_never_applies_is_a_fault():
    def silent(completions, **_):
        return [None] * len(completions)

    assert found(audited([silent]), "fault") == [("unscored", None)]
