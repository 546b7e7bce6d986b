import random
import re
from pathlib import Path

import pytest

from pawl.evaluation.guards import Guard
from pawl.runs.report.diagnoses import diagnose
from pawl.runs.report.reading import read_run
from tests.runs.report.folders import gamed_verdict, step_lines, verdict_of, write_lines, write_run

FLAT = {"reward": 0.4}
SYMPTOMS = [
    ("Answers go unscored", {"unscored": 4}, "50%"),
    ("The reward fell", {"reward": lambda done: 0.8 if done < 0.7 else 0.1}, "0.800 at its best, and 0.100"),
    ("Little is left to learn", {"tied_groups": lambda done: 2 * (done > 0.5)}, "100%"),
    ("Most groups tie", {"reward": 0.0, "tied_groups": 2}, "100%"),
    ("The reward is flat", FLAT, "0.400"),
    ("A reward never pays", {"reward/format": 0.0, "reward/judge": 0.5}, '"format"'),
    ("Answers are cut off", {"truncated_completions": 6}, "75%"),
    ("Prompts are cut", {"truncated_prompts": 1}, "60 prompts"),
    ("Answers keep growing", {"completion_tokens": lambda done: 80 if done < 0.5 else 800}, "from 10 to 100"),
    ("Answers have shrunk", {"completion_tokens": lambda done: 800 if done < 0.5 else 16}, "from 100 to 2"),
    ("Entropy has collapsed", FLAT | {"entropy": lambda done: 1 if done < 0.5 else 0.01}, "1.000 to 0.010"),
    ("Entropy is climbing", {"entropy": lambda done: 1 if done < 0.5 else 6}, "1.000 to 6.000"),
    ("Gradients are not finite", {"grad_norm": lambda done: None if done > 0.9 else 1}, "6 of 60"),
    ("Sampler and trainer disagree", {"logprob_gap": 0.2}, "0.200"),
    ("Episodes go stale", {"stale_dropped": 8}, "50%"),
    ("The trainer mostly waits", {"trainer_idle": 0.9, "step_seconds": 60}, "90%"),
]
VERDICTS = {
    "promoted": verdict_of(30, 70),
    "worse": verdict_of(70, 30),
    "gamed": gamed_verdict("right", "wrong"),
    "vetoed": verdict_of(50, 52, guards={"length": Guard(False, 10, 90, 3, "They grew.")}),
}
MORE_OF_THE_SAME = ["raise train.target_kl", "stop here", "fine if the task"]
CONTRADICTIONS = {
    "promoted": ["is flat", "collapsed", "Go back", "do not reach", "gamed", "If they all fail"],
    "worse": MORE_OF_THE_SAME,
    "gamed": [*MORE_OF_THE_SAME, "is flat", "The reward fell", "do not reach", "partial credit"],
    "vetoed": [*MORE_OF_THE_SAME, "is flat", "Raise sampling.max_completion_length"],
}


@pytest.fixture
def diagnosed(tmp_path):
    write_run(tmp_path, 0)

    def diagnosed(steps=60, looks=(), verdict=None, **changes):
        write_lines(tmp_path / "metrics.jsonl", step_lines(steps, **changes))
        watch = [{"step": 0, "reward": reward, "metrics": {"accuracy": accuracy}} for reward, accuracy in looks]
        write_lines(tmp_path / "watch.jsonl", watch)
        (training,) = read_run(tmp_path).trainings
        return {found.title: found for found in diagnose(training.steps, training.watch, verdict)}

    return diagnosed


@pytest.mark.parametrize(("title", "changes", "figures"), SYMPTOMS, ids=[title for title, *_ in SYMPTOMS])
def test_a_symptom_gets_its_own_diagnosis_with_the_figures(diagnosed, title, changes, figures):
    found = diagnosed(**changes)
    assert figures in found[title].evidence
    assert set(found) <= {title, "The reward is flat"}


@pytest.mark.parametrize("steps", [0, 1, 5, 60, 300])
def test_healthy_noisy_runs_get_no_diagnosis(diagnosed, steps):
    assert [found for seed in range(10) if (found := diagnosed(steps, seed=seed))] == []


def test_noise_alone_is_called_flat_and_never_a_fall(diagnosed):
    noise = random.Random(0)
    titles = [title for _ in range(100) for title in diagnosed(40, reward=lambda _: noise.gauss(0.5, 0.2))]
    assert set(titles) == {"The reward is flat"}
    assert len(titles) >= 90


def test_entropy_may_fall_while_the_reward_rises(diagnosed):
    assert not diagnosed(entropy=lambda done: 1 if done < 0.5 else 0.01)


def test_a_flat_reward_is_no_fault_once_the_gate_has_promoted(diagnosed):
    assert not diagnosed(verdict=verdict_of(30, 70), **FLAT)


def test_the_watch_rows_tell_gaming_from_gains_that_do_not_carry_over(diagnosed):
    assert list(diagnosed(looks=[(0.3, 0.6), (0.9, 0.2)])) == ["The reward may be gamed"]
    assert list(diagnosed(looks=[(0.3, 0.6), (0.3, 0.6)])) == ["Gains do not reach held-out prompts"]
    assert not diagnosed(looks=[(0.3, 0.6), (0.9, 0.58)])
    assert not diagnosed(looks=[(0.3, 0.6), (0.3, 0.6)], verdict=verdict_of(30, 70))


def test_hacking_that_the_gate_found_comes_before_lesser_diagnoses(diagnosed):
    verdict = VERDICTS["gamed"]
    assert list(diagnosed(verdict=verdict, truncated_prompts=1)) == ["The reward may be gamed", "Prompts are cut"]


@pytest.mark.parametrize("verdict", VERDICTS)
def test_no_advice_contradicts_the_verdict(diagnosed, verdict):
    looks = [(0.3, 0.6), (0.3, 0.6)]
    found = [one for _, changes, _ in SYMPTOMS for one in diagnosed(60, looks, VERDICTS[verdict], **changes).values()]
    said = "\n".join(f"{one.title}. {one.fix}" for one in found)
    assert "Answers go unscored" in said
    assert [phrase for phrase in CONTRADICTIONS[verdict] if phrase in said] == []
    assert any(one.is_serious for one in found) == (verdict != "promoted")


def test_a_guard_s_veto_is_a_diagnosis_though_the_curves_are_healthy(diagnosed):
    (found,) = diagnosed(verdict=VERDICTS["vetoed"]).values()
    assert (found.title, found.evidence) == ("A guard vetoed the model", "They grew.")
    assert "length penalty" in found.fix


def test_a_flat_reward_is_still_advised_on_when_the_gate_shows_no_gain(diagnosed):
    assert "raise train.target_kl" in diagnosed(verdict=verdict_of(50, 51), **FLAT)["The reward is flat"].fix
    assert "lower train.target_kl" in diagnosed(verdict=VERDICTS["worse"], **FLAT)["The reward is flat"].fix


def test_the_manual_has_a_section_for_each_diagnosis():
    page = (Path(__file__).parents[3] / "docs" / "not-learning.md").read_text()
    titles = {title for title, *_ in SYMPTOMS} | {"The reward may be gamed", "Gains do not reach held-out prompts"}
    titles.add("A guard vetoed the model")
    assert set(re.findall(r"^### (.*)", page, re.MULTILINE)) == titles
