from collections import Counter
from statistics import fmean

import pytest

import pawl
from pawl.sampling.model_runner import ModelRunner
from pawl.training.step import Learner
from tests.projects import GATE_OFF, lines

ONE_STEP = (*GATE_OFF, "train.max_steps=1", "sampling.max_generations=auto")


def only_cats_succeed(completion_ids, kind, **_):
    assert len(completion_ids) == 8
    return [sum(ids) % 10 / 100 + 0.9 * (one == "cats") for ids, one in zip(completion_ids, kind, strict=True)]


def sizes(project, *settings):
    run = pawl.train(project, *ONE_STEP, "train.prompts_per_step=8", *settings, rewards=[only_cats_succeed])
    rollouts = lines(run.run_dir / "rollouts.jsonl")
    counts = Counter((line["group"], line["row"]["kind"]) for line in rollouts)
    return run, {kind: {size for (_, own), size in counts.items() if own == kind} for kind in ("cats", "dogs")}


@pytest.mark.parametrize(
    ("settings", "failed"),
    [
        (["sampling.max_completion_length=12"], {8}),
        (["sampling.max_completion_length=2", "sampling.temperature=2"], {16}),
        (["sampling.top_k=1", "sampling.max_completion_length=2"], {64}),
        (["sampling.max_completion_length=1", "train.scale_rewards=group"], {8}),
        (["train.scale_rewards=group", "sampling.max_generations=20"], {16}),
    ],
)
def test_only_a_group_that_failed_grows_and_by_what_that_costs(project, settings, failed):
    assert sizes(project, *settings)[1] == {"cats": {8}, "dogs": failed}


def test_further_answers_find_their_prompt_in_the_cache_which_is_gone_when_training_begins(project, monkeypatch):
    run, step, prefilled, caches = ModelRunner.run, Learner.step, [], []

    def counted(runner, snapshot, chunks, storage):
        prefilled[-1] += sum(len(chunk.tokens) - 1 for chunk in chunks)
        return run(runner, snapshot, chunks, storage)

    def noted(learner, *arguments):
        caches.append(learner.policy.free_caches())
        return step(learner, *arguments)

    monkeypatch.setattr(ModelRunner, "run", counted)
    monkeypatch.setattr(Learner, "step", noted)
    for most in (24, 8):
        prefilled.append(0)
        assert sizes(project, f"sampling.max_generations={most}", f"run.name={most}")[1]["dogs"] == {most}
    assert prefilled[0] == prefilled[1] > 0
    assert caches == [False, False]


def test_further_answers_are_new_draws_and_leave_the_mean_reward_alone(project):
    (grown, _), (plain, _) = sizes(project, "sampling.max_generations=24"), sizes(project, "run.name=plain")
    (with_more,), (without,) = (lines(run.run_dir / "metrics.jsonl") for run in (grown, plain))
    assert with_more["reward"] == without["reward"] == pytest.approx(with_more["reward/only_cats_succeed"])
    rollouts = lines(grown.run_dir / "rollouts.jsonl")
    assert with_more["episodes"] == len(rollouts)
    assert fmean(line["reward"] for line in rollouts) < without["reward"]
    assert len({(line["group"], line["messages"][-1]["content"]) for line in rollouts}) > 0.9 * len(rollouts)
