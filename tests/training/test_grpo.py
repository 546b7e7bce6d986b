"""Sampling that runs ahead of training."""

import asyncio
from collections import Counter

import pytest

import pawl
from pawl.runs.checkpoint import newest_checkpoint
from pawl.sampling.engine import BuiltinSampler
from pawl.training.step import Learner
from tests import tiny
from tests.projects import GATE_OFF, lines
from tests.serving import served, through


def low(completion_ids, **_):
    return [sum(4 <= token < 90 for token in ids) / 4 for ids in completion_ids]


def logs(run_dir):
    return lines(run_dir / "metrics.jsonl"), lines(run_dir / "rollouts.jsonl")


def ages(rollouts):
    return [line["step"] - 1 - line["policy_version"] for line in rollouts]


@pytest.mark.parametrize("centering", [False, True])
def test_a_run_that_samples_ahead_learns_and_trains_on_nothing_older_than_its_limit(project, centering):
    settings = ("train.max_staleness=2", "train.max_steps=14", f"train.score_centering={centering}", "run.merge=false")
    run = pawl.train(project, *settings)
    metrics, rollouts = logs(run.run_dir)
    assert run.verdict.promoted
    assert max(ages(rollouts)) == metrics[-1]["max_staleness"] == 2
    assert 0 < metrics[-1]["logprob_gap"] < 1e-4
    assert [line["group"] for line in rollouts[::8]] == list(range(14 * 4))
    assert not any(line["stale_dropped"] for line in metrics)
    assert all(0 <= line[key] <= 1 for line in metrics for key in ("trainer_idle", "sampler_idle"))


def test_scoring_of_later_steps_overlaps_and_the_slowest_group_is_still_trained_on(project):
    scored = []

    async def first_is_slowest(completion_ids, text, **_):
        scored.append(text[0])
        while text[0] == scored[0] and len(scored) < 12:  # until three steps' groups have come to be scored
            await asyncio.sleep(0.01)
        return low(completion_ids)

    slow = {"use": first_is_slowest, "timeout": 60}
    run = pawl.train(
        project, *GATE_OFF, "train.audit=false", "train.max_staleness=2", "train.max_steps=3", rewards=[slow]
    )
    metrics, rollouts = logs(run.run_dir)
    assert [line["unscored"] for line in metrics] == [0, 0, 0]
    assert Counter(line["row"]["text"] for line in rollouts) == dict.fromkeys(scored, 8)


def test_episodes_that_grow_too_old_are_dropped_and_counted_and_their_prompts_played_again(project, caplog):
    run = pawl.train(project, *GATE_OFF, "train.max_staleness=1", "train.max_inflight=12", "train.max_steps=3")
    metrics, rollouts = logs(run.run_dir)
    assert [line["stale_dropped"] for line in metrics] == [0, 0, 32]
    assert ages(rollouts) == [0] * 32 + [1] * 32 + [0] * 32
    assert [line["group"] for line in rollouts[::8]] == list(range(12))
    assert "only 8 groups can be trained on in time" in caplog.text


def test_a_resume_loses_no_prompt_and_trains_none_twice(project):
    def fails_ahead(completion_ids, trainer_state, **_):
        return [1.0] if trainer_state.global_step == 2 else low(completion_ids)

    settings = (*GATE_OFF, "train.max_staleness=2", "train.max_steps=10")
    with pytest.raises(pawl.RunError, match="fails_ahead"):
        pawl.train(project, *settings, rewards=[fails_ahead])
    assert newest_checkpoint(project.parent / "runs/config/checkpoints")[1].step == 4
    _, rollouts = logs(pawl.train(project, rewards=[f"{project.parent}/rewards.py:low_tokens"], resume=True).run_dir)
    assert Counter(Counter(line["row"]["text"] for line in rollouts).values()) == {8: 40}


def test_the_plain_path_samples_ahead_through_a_server(project, tmp_path):
    hybrid = tiny.save(tmp_path / "hybrid", "qwen3_5_text")
    settings = ("train.max_staleness=2", "train.max_steps=4", "run.eval_steps=2", "train.replace_tied_groups=1")
    with served(hybrid, tmp_path) as url:
        metrics, _ = logs(pawl.train(project, f"model.name={hybrid}", *through(url), *GATE_OFF, *settings).run_dir)
    assert metrics[-1]["max_staleness"] == 2 and metrics[-1]["logprob_gap"] < 1e-3


def test_too_many_unscored_episodes_stop_the_run_with_a_checkpoint(project):
    def fails_later(completion_ids, trainer_state, **_):
        return [*low(completion_ids[:2]), *([None] * 6 if trainer_state.global_step > 1 else low(completion_ids[2:]))]

    with pytest.raises(pawl.RunError, match="72 of the last 96 episodes could not be scored"):
        pawl.train(project, *GATE_OFF, rewards=[fails_later])
    assert newest_checkpoint(project.parent / "runs/config/checkpoints")[1].step == 5
    assert pawl.train(project, *GATE_OFF, "train.max_unscored=0.8", rewards=[fails_later], resume=True)


def test_on_one_device_the_groups_ahead_are_sampled_before_the_trainer_takes_its_turn(project, monkeypatch):
    step, sample, under_way, waiting = Learner.step, BuiltinSampler.sample, [], []

    async def counted(self, request):
        under_way.append(request)
        turn = await sample(self, request)
        under_way.remove(request)
        return turn

    def learn(self, *arguments):
        waiting.append(len(under_way))
        return step(self, *arguments)

    monkeypatch.setattr(BuiltinSampler, "sample", counted)
    monkeypatch.setattr(Learner, "step", learn)
    pawl.train(project, *GATE_OFF, "train.max_staleness=2")
    assert waiting == [0] * 8


def test_a_step_counts_its_own_cut_prompts_and_not_those_ahead_or_on_the_watch_rows(project):
    limit = f"sampling.max_prompt_length={pawl.check(project).prompt_tokens['min'] - 1}"
    settings = (limit, "train.max_staleness=2", "train.max_steps=3", "run.eval_steps=1", "sampling.num_generations=2")
    metrics, _ = logs(pawl.train(project, *GATE_OFF, "sampling.long_prompts=truncate", *settings).run_dir)
    assert [line["truncated_prompts"] for line in metrics] == [4, 4, 4]
