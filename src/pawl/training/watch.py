"""The watch rows: when they are scored, which step did best, and whether the run has collapsed or stopped improving.

They never take part in the gate, so choosing by them leaves its error rate as it is.
"""

import hashlib
import logging
import math
import time
from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean

import torch

from pawl.config.gate import GuardsConfig
from pawl.config.rewards import Range
from pawl.config.schema import Config
from pawl.evaluation.evaluate import EvalModel, EvalResult, EvalSet, evaluate
from pawl.evaluation.guards import Answers, fault_guard
from pawl.evaluation.stats import compare
from pawl.evaluation.verdict import PairedScores
from pawl.model.lora import Adapter, copy_adapter
from pawl.model.trie import shared_length
from pawl.runs.checkpoint import WatchState
from pawl.runs.logs import mean
from pawl.runs.resume import code_hashes
from pawl.text import number
from pawl.training.checkpointer import Checkpointer
from pawl.types import Group

log = logging.getLogger(__name__)

_WORK_BETWEEN_SCORES, _LEAST_STEPS_BETWEEN_SCORES = 10, 10
_PASSES_IN_TRAINING = 3
"""A token is sampled, and then run forward and backward. On the watch rows it is only sampled."""
_STALLED_SHARE = 1 / 3
"""A run has not stopped improving until this much of it has passed with no progress."""


class Watcher:
    def __init__(self, eval_set: EvalSet, run: Checkpointer, start: Adapter) -> None:
        self._eval_set, self._run = eval_set, run
        self._start: EvalModel | EvalResult = EvalModel(run.runtime, start)
        self._every = run.config.run.eval_steps if eval_set.rows else 0
        self._metric, self._scored_by = eval_set.deciding, _scoring_hash(run.config)
        self.row_seconds: float | None = None
        """What one model took for a row, the last time."""

    async def begin(self) -> None:
        """`auto` leaves the start until there is a step to compare it with, so that a short run pays nothing."""
        run = self._run
        if self._every and run.best and run.state.watch.scored_by != self._scored_by:
            first, best = await self._beside_the_start(EvalModel(run.runtime, run.best))
            score = watch_score(best.scores[self._metric], first.scores[self._metric], self._metric.range)
            run.update(watch=replace(run.state.watch, best_score=score, best_reward=None, scored_by=self._scored_by))
        if run.state.step or self._every != "auto":
            await self.score_if_due()

    async def finish(self) -> None:
        """Give the last step its chance. This follows the last checkpoint, so an extension goes on as if unbroken."""
        run = self._run
        is_compared = (run.best is not None and run.config.run.keep_best) or run.pause_at
        if self._every and is_compared and run.state.watched_step != run.state.step:
            await self._score()

    def work(self, groups: Sequence[Group]) -> float:
        """A step's tokens, against those that the watch rows would take if they were like its rows."""
        played = [[episode for episode in group.episodes if episode.turns] for group in groups]
        prompts = [episodes[0].turns[0].prompt_ids for episodes in played if episodes]
        if not (prompts and self._every):
            return 0.0
        shared = shared_length(min(prompts), max(prompts))
        prompt = fmean(map(len, prompts)) - shared
        size = self._run.config.sampling.num_generations  # further answers are mostly equal, and cost little
        answers = [episode.sampled_tokens for episodes in played for episode in episodes[:size]]
        step = _PASSES_IN_TRAINING * (shared + prompt * len(prompts) + sum(answers))
        return step / (len(self._eval_set.rows) * (prompt + fmean(answers) * self._run.config.gate.samples_per_prompt))

    async def score_if_due(self) -> None:
        run, every, since = self._run, self._every, self._run.state.watch
        if every == "auto":
            is_due = since.work >= _WORK_BETWEEN_SCORES and since.steps >= _LEAST_STEPS_BETWEEN_SCORES
            if run.best is None and run.state.step == run.total_steps:  # there is nothing to choose between
                is_due = False
        else:
            is_due = every > 0 and run.state.step % every == 0
        if is_due and run.state.watched_step != run.state.step:
            collapse = await self._score()
            if collapse and run.config.run.stop_on_collapse:
                run.update(stopped=f"The policy has collapsed. {collapse}", collapsed=True)
        can_stop = run.state.watched_step == run.state.step < run.total_steps and not run.state.stopped
        if can_stop and (reason := stalled(run.state.watch, run.state.step, run.config.run.patience)):
            run.update(stopped=reason)

    async def _score(self) -> str | None:
        """Returns how the policy has collapsed since the start, if it has."""
        eval_set, run, step = self._eval_set, self._run, self._run.state.step
        policy = EvalModel(run.runtime, run.learner.adapter, version=step) if step else None
        first, now = await self._beside_the_start(policy)
        state = replace(run.state.watch, scored_by=self._scored_by)
        if step:
            bounds = self._metric.range
            score = watch_score(now.scores[self._metric], first.scores[self._metric], bounds)
            state = after_scoring(state, step, score, bounds[1] if bounds else math.inf)
        if state.best_step == step:
            run.best = copy_adapter(run.learner.adapter, torch.device("cpu"), torch.float32)
        if step and run.state.watched_step is None:
            self._log(0, first)
        self._log(step, now)
        run.update(watched_step=step, watch=state)
        self._announce(step, first, now)
        answers = eval_set.answers(first), eval_set.answers(now)
        return collapsed(eval_set.paired(first, now), *answers, run.config.gate.guards)

    async def _beside_the_start(self, model: EvalModel | None) -> list[EvalResult]:
        """The start's result, and then that of `model`, or else the start's again."""
        models: Sequence[EvalModel | EvalResult]
        if model:
            models = [self._start, model]
        else:
            (start,) = await evaluate([self._start], self._eval_set)
            models = [start, start]
        started = time.perf_counter()
        results = await evaluate(models, self._eval_set)
        if fresh := sum(isinstance(one, EvalModel) for one in models):
            self.row_seconds = (time.perf_counter() - started) / fresh / len(self._eval_set.rows)
        if self._eval_set.is_repeatable:
            self._start = results[0]
        return results

    def _log(self, step: int, result: EvalResult) -> None:
        named = {metric.name: mean(result.scores[metric]) for metric in self._eval_set.metrics}
        reward = mean(result.scores[self._eval_set.training])
        self._run.log("watch", [{"step": step, "reward": reward, "metrics": named}])

    def _announce(self, step: int, first: EvalResult, now: EvalResult) -> None:
        parts = []
        for metric, values in now.scores.items():
            earlier = f" (from {number(mean(first.scores[metric]))})" if step else ""
            parts.append(f"{metric.name} {number(mean(values))}{earlier}")
        self._run.held_out = f"{', '.join(parts)} at step {step}"
        log.info("watch: %s, on %d rows", self._run.held_out, len(self._eval_set.rows))


def scores_in_a_run(every: int | str, steps: int, work: float) -> int:
    """How often the watch rows are answered in a run of `steps`, each of that `work`. The start counts once."""
    if isinstance(every, int):
        return every and 1 + math.ceil(steps / every)
    between = max(_LEAST_STEPS_BETWEEN_SCORES, math.ceil(_WORK_BETWEEN_SCORES / work)) if work else steps
    return 1 + math.ceil(steps / between) if between < steps else 0


def share_of_one_row(groups: Sequence[Group], samples: int) -> float:
    """The tokens that evaluation takes for a row like these, against those of sampling all of them.

    What prompts or answers have in common is computed once.
    """
    played = [[episode for episode in group.episodes if episode.turns] for group in groups]
    prompts = [episodes[0].turns[0].prompt_ids for episodes in played if episodes]
    if not prompts:
        return 0.0
    prompt = fmean(map(len, prompts)) - shared_length(min(prompts), max(prompts))
    answers = [[sum((turn.sampled_ids for turn in episode.turns), ()) for episode in episodes] for episodes in played]
    distinct = sum(len(answer) for group in answers for answer in set(group))
    row = prompt + samples * fmean(len(answer) for group in answers for answer in group)
    return row / (prompt * len(prompts) + distinct)


def _scoring_hash(config: Config) -> str:
    prompts = config.data.system, config.data.prompt, config.model.chat_template, config.model.chat_template_kwargs
    parts = prompts, config.env, config.rewards, config.gate, config.sampling, code_hashes(config)
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:16]


def watch_score(values: Sequence[float | None], at_start: Sequence[float | None], bounds: Range | None) -> float | None:
    """The mean, in which an unscored row counts as the worst: with no `bounds`, of these and of the start's."""
    if all(value is None for value in values):
        return None
    worst = bounds[0] if bounds else min(value for value in (*values, *at_start) if value is not None)
    return fmean(worst if value is None else value for value in values)


def after_scoring(state: WatchState, step: int, score: float | None, top_score: float) -> WatchState:
    """Of equal steps the later is best, though it is no progress.

    A hundred rows can hide a slow gain, so a training reward at a new high is progress too, while there is room for it.
    """
    reward = state.reward_sum / state.rewards if state.rewards else None
    state = replace(state, steps=0, work=0.0, reward_sum=0.0, rewards=0)
    if score is None:
        return state
    is_progress = state.best_score is None or score > state.best_score
    if state.best_score is None or score >= state.best_score:
        state = replace(state, best_step=step, best_score=score)
    if reward is not None and (state.best_reward is None or reward > state.best_reward):
        state = replace(state, best_reward=reward)
        is_progress = is_progress or score < top_score
    if is_progress:
        return replace(state, progress_step=step, scores_since_progress=0)
    return replace(state, scores_since_progress=state.scores_since_progress + 1)


def stalled(state: WatchState, step: int, patience: int) -> str | None:
    if not 0 < patience <= state.scores_since_progress or step - state.progress_step < _STALLED_SHARE * step:
        return None
    return (
        f"It has stopped improving: the watch rows have shown no progress since step {state.progress_step}, and their "
        f"best score is {number(state.best_score)}. To go on, resume with run.patience=0."
    )


ALPHA = 0.001
"""The watch rows are looked at many times, so only a large and certain fall counts."""
SCORE_FALL = 0.1
"""As a share of the metric's range."""
FAULT_RISE = 0.5
# Not length or sameness, which healthy runs pass through; nor unscored rows, which may be the judge's fault.
FATAL_FAULTS = ("empty", "repetitive", "truncated")


def collapsed(metrics: Sequence[PairedScores], before: Answers, after: Answers, config: GuardsConfig) -> str | None:
    """Why the run should stop, if it should. `before`, here and in the metrics, is step 0; `after` is now."""
    for metric in metrics:
        pairs = metric.pairs()
        result = compare(pairs, ALPHA)
        if result.high < -max(metric.tolerance, SCORE_FALL * pairs.width):
            return f"{metric.name} on the watch rows fell from {result.before:.3f} to {result.after:.3f}."
    if not before:
        return None
    for name in FATAL_FAULTS:
        limit = getattr(config, name)
        if limit is not None:
            guard = fault_guard(name, before, after, max(limit, FAULT_RISE), ALPHA)
            if not guard.passed:
                return (
                    f"The share of {name} answers on the watch rows rose from {guard.before:.0%} to {guard.after:.0%}."
                )
    return None
