"""Scoring models on rows that they were not trained on. `eval`, the gate, `improve` and the watch rows all use this."""

import asyncio
import logging
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from statistics import fmean
from typing import Any

from pawl.config.envs import CustomEnv
from pawl.config.rewards import Range, RewardConfig
from pawl.config.schema import Config
from pawl.data.keys import alike, likenesses
from pawl.data.records import column_value, has_column, missing_column
from pawl.errors import InputError
from pawl.evaluation.guards import Answer
from pawl.evaluation.verdict import Exchange, PairedScores, TrainingReward
from pawl.model.lora import Adapter
from pawl.rewards.scorer import Scorer, applies
from pawl.rollout import Actor, rollout_row
from pawl.runs.logs import RowCounter
from pawl.runtime.served import Runtime
from pawl.seeds import derive_seed
from pawl.text import as_text
from pawl.threads import all_of
from pawl.types import EnvGroupBuilder, Group, RewardContext, Row, TrainerState

log = logging.getLogger(__name__)

_OPEN_EPISODES = 128
_LABEL_SLACK = 0.25
"""A base that gives every row one label is perfect on that label, where any honest model does a little worse."""


@dataclass(frozen=True, eq=False)
class Metric:
    """A way of scoring, and the rows that it scores."""

    name: str
    scorer: Scorer
    range: Range | None
    rows: Sequence[Row]
    tolerance: float = 0.0

    @cached_property
    def prompts(self) -> list[list[Row]]:
        """The rows by prompt. A repeated prompt is no further evidence, so it counts once."""
        return [[self.rows[index] for index in group] for group in alike(list(map(likenesses, self.rows)))]


@dataclass(frozen=True)
class EvalModel:
    runtime: Runtime
    adapter: Adapter
    name: str | None = None
    """For the log."""
    version: int = 0


@dataclass(frozen=True)
class EvalResult:
    groups: Mapping[str, Group]
    """One model's answers, by the key of their row."""
    scored: Mapping[Metric, Mapping[str, Group]]
    """The same groups as each metric scored them."""
    name: str | None

    @cached_property
    def scores(self) -> dict[Metric, list[float | None]]:
        """For each distinct prompt."""
        return {
            metric: [_mean([_mean(_rewards(groups[row.key])) for row in forms]) for forms in metric.prompts]
            for metric, groups in self.scored.items()
        }

    def with_scored(self, metric: Metric, groups: Mapping[str, Group]) -> "EvalResult":
        return replace(self, scored={**self.scored, metric: groups})


async def evaluate(
    models: Sequence[EvalModel | EvalResult], eval_set: "EvalSet", metrics: Sequence[Metric] | None = None
) -> list[EvalResult]:
    """Each model's answers and scores: by default on all metrics, and on the training reward.

    An earlier result stands in for its model, which is sound only if the set `is_repeatable`. A metric that ranks
    answers holds the last model against the first.
    """
    metrics = list(dict.fromkeys(metrics or [*eval_set.metrics, eval_set.training]))
    alone = [metric for metric in metrics if not metric.scorer.compares]
    rows = {row.key: row for source in (eval_set.training, *metrics) for row in source.rows}
    fresh = [model for model in models if isinstance(model, EvalModel)]
    # One adapter at a time makes for wider batches. Problems that cannot be posed twice go to all models at once.
    waves = [[model] for model in fresh] if eval_set.is_repeatable or not fresh else [fresh]
    answered = []
    for wave in waves:
        answered += await _answer(wave, eval_set, rows, alone)
    results = [answered.pop(0) if isinstance(model, EvalModel) else model for model in models]

    for metric in metrics:
        if metric.scorer.compares and len(results) > 1:
            before, after = await _rank(metric, results[0], results[-1], eval_set.context)
            results[0], results[-1] = results[0].with_scored(metric, before), results[-1].with_scored(metric, after)
        if metric.range is None and all(metric in result.scored for result in results):
            results = _with_forfeits_lowest(results, metric)
    return results


def _with_forfeits_lowest(results: Sequence[EvalResult], metric: Metric) -> list[EvalResult]:
    """Where scores go below 0, a model must not gain by failing. So it gets the lowest that any of them earned."""
    episodes = [episode for result in results for group in result.scored[metric].values() for episode in group.episodes]
    floor = min([0.0, *(episode.reward or 0.0 for episode in episodes if not episode.is_forfeited)])

    def lowered(group: Group) -> Group:
        return replace(group, episodes=tuple(replace(e, reward=floor) if e.is_forfeited else e for e in group.episodes))

    return [
        result.with_scored(metric, {key: lowered(group) for key, group in result.scored[metric].items()})
        for result in results
    ]


async def _answer(
    models: Sequence[EvalModel], eval_set: "EvalSet", rows: Mapping[str, Row], metrics: Sequence[Metric]
) -> list[EvalResult]:
    """Each model answers each row once, however many metrics score it."""
    counter = None
    if all(model.name for model in models):
        counter = RowCounter(log, len(rows))
        names = " and ".join(str(model.name) for model in models)
        log.info("Scoring %s on %s %s rows.", names, f"{len(eval_set.rows):,}", eval_set.kind)
    actors = [await eval_set.actor(model, f"evaluated-{index}") for index, model in enumerate(models)]
    keys = {metric: {row.key for row in metric.rows} for metric in metrics}
    groups: list[dict[str, Group]] = [{} for _ in actors]
    scored: list[dict[Metric, dict[str, Group]]] = [{metric: {} for metric in metrics} for _ in actors]
    # Conversations hold their cache until they end, and the user's code may hold more, so not all begin at once.
    is_brief = actors[0].limits.max_turns == 1 and not isinstance(actors[0].limits, CustomEnv)
    at_once = len(rows) if is_brief else math.ceil(_OPEN_EPISODES / actors[0].group_size)
    places = asyncio.Semaphore(at_once)

    async def score(index: int, metric: Metric, key: str) -> None:
        scored[index][metric][key] = await _scored(metric, groups[index][key], eval_set.context)

    async def answer(draw: int, row: Row) -> None:
        async with places:
            played = await rollout_row(actors, row, draw)
        for index, group in enumerate(played):
            groups[index][row.key] = group
        scoring = [metric for metric in metrics if row.key in keys[metric]]
        await all_of(score(index, metric, row.key) for index in range(len(actors)) for metric in scoring)
        if counter:
            counter.add()

    await all_of(answer(draw, row) for draw, row in enumerate(rows.values()))
    return list(map(EvalResult, groups, scored, (model.name for model in models)))


async def _rank(
    metric: Metric, before: EvalResult, after: EvalResult, context: RewardContext
) -> tuple[dict[str, Group], dict[str, Group]]:
    async def ranked(row: Row) -> list[Group]:
        old, new = before.groups[row.key], after.groups[row.key]
        pairs = (replace(old, episodes=pair) for pair in zip(old.episodes, new.episodes, strict=True))
        scored = await all_of(_scored(metric, pair, context) for pair in pairs)
        return [replace(old, episodes=tuple(pair.episodes[side] for pair in scored)) for side in (0, 1)]

    sides = await all_of(map(ranked, metric.rows))
    return {old.row.key: old for old, _ in sides}, {new.row.key: new for _, new in sides}


async def _scored(metric: Metric, group: Group, context: RewardContext) -> Group:
    """An unscored row costs a model dearly at the gate, so it gets a second try."""
    for attempt in range(2):
        scored = await metric.scorer.score(group, replace(context, attempt=attempt))
        if None not in _rewards(scored):
            break
    return scored


def _rewards(group: Group) -> list[float | None]:
    return [episode.reward for episode in group.episodes]


def _mean(scores: Sequence[float | None]) -> float | None:
    """Unscored if any is: leaving out the ones that failed could leave out the bad ones."""
    known = [score for score in scores if score is not None]
    return fmean(known) if len(known) == len(scores) else None


class EvalSet:
    """Held-out rows and their metrics, and two models' results on them in the forms that the verdict takes."""

    def __init__(
        self,
        config: Config,
        env_builder: EnvGroupBuilder,
        training: Metric,
        independent: Sequence[Metric],
        steps: int,
        has_types: bool = True,
        reward_decides: bool = False,
        kind: str = "held-out",
    ) -> None:
        """`kind` names the rows in the log."""
        self._config, self._env_builder, self.is_repeatable = config, env_builder, env_builder.is_repeatable
        self.rows, self.training, self.kind = training.rows, training, kind
        self.metrics = list(independent) or [training]
        self.deciding = training if reward_decides else self.metrics[0]
        # A reward that changes over the run scores every model as it would at the end.
        epochs = config.train.num_train_epochs
        self.context = RewardContext(TrainerState(steps, steps, epochs, epochs), both_orders=True, is_held_out=True)
        types = types_of([forms[0] for forms in self.deciding.prompts], config) if has_types else None
        self._types = types.names if types else None
        self._type_slack = _LABEL_SLACK if types and types.are_labels else 0.0

    @property
    def size(self) -> int:
        """The rows that a model answers, with those that metrics bring."""
        return len({row.key for metric in (self.training, *self.metrics) for row in metric.rows})

    async def actor(self, model: EvalModel, slot: str) -> Actor:
        sampler, encoder, config = model.runtime.sampler, model.runtime.spec.encoder, self._config
        await sampler.update(slot, model.adapter, model.version)
        params, size = encoder.serving(config.gate.temperature), config.gate.samples_per_prompt
        seed = derive_seed(config.train.seed, "exam")  # the same for every model, which pairs their draws
        return Actor(sampler, encoder, self._env_builder, config.env, slot, params, size, seed)

    def by_type(self, scores: Sequence[float | None]) -> dict[str, list[float | None]]:
        """The deciding metric's scores, by `gate.by` or by task."""
        by_type: dict[str, list[float | None]] = {}
        for kind, score in zip(self._types or (), scores, strict=False):
            by_type.setdefault(kind, []).append(score)
        return by_type

    def paired(self, before: EvalResult, after: EvalResult) -> list[PairedScores]:
        first, *others = (self._paired(metric, before, after) for metric in self.metrics)
        return [replace(first, types=self._types, type_slack=self._type_slack), *others]

    def training_reward(self, before: EvalResult, after: EvalResult) -> TrainingReward | None:
        """None if the training reward is itself the metric, as nothing independent can then contradict it."""
        if self.training in self.metrics:
            return None
        exchanges = []
        for old, new in zip(self._held_out(before), self._held_out(after), strict=True):
            opening = old.episodes[0].opening
            prompt = opening[-1]["content"] if opening else ""
            exchanges.append(Exchange(old.row.place, prompt, old.episodes[0].answer, new.episodes[0].answer))
        return TrainingReward(self._paired(self.training, before, after), exchanges)

    def answers(self, result: EvalResult) -> list[Answer]:
        """For the guards. With several samples for a prompt, the first stands for them."""
        columns = [scores for metric, scores in result.scores.items() if self._is_on_held_out_rows(metric)]
        return [
            Answer(
                text=group.episodes[0].answer,
                tokens=group.episodes[0].sampled_tokens,
                truncated=group.episodes[0].is_truncated,
                unscored=any(scores[index] is None for scores in columns),
                reference=reference_of(group.row, self._config),
            )
            for index, group in enumerate(self._held_out(result))
        ]

    def transcripts(self, before: EvalResult, after: EvalResult) -> Iterator[dict[str, Any]]:
        """For `answers.jsonl`: both models' first episode on each of the deciding metric's prompts."""

        def side(result: EvalResult, index: int, row: Row) -> dict[str, Any]:
            episode, score = result.groups[row.key].episodes[0], result.scores[self.deciding][index]
            return {"messages": episode.messages, "opening": len(episode.opening), "score": score, "model": result.name}

        for index, (row, *_) in enumerate(self.deciding.prompts):
            sides = {"before": side(before, index, row), "after": side(after, index, row)}
            scored_by = {"metric": self.deciding.name, "reference": reference_of(row, self._config)}
            yield {"place": row.place, "type": self._types and self._types[index], **scored_by, **sides}

    def _held_out(self, result: EvalResult) -> list[Group]:
        return [result.groups[forms[0].key] for forms in self.training.prompts]

    def _paired(self, metric: Metric, before: EvalResult, after: EvalResult) -> PairedScores:
        scores, own_rows = (before.scores[metric], after.scores[metric]), not self._is_on_held_out_rows(metric)
        return PairedScores(metric.name, *scores, metric.range, metric.tolerance, own_rows=own_rows)

    def _is_on_held_out_rows(self, metric: Metric) -> bool:
        return [row.key for row in metric.rows] == [row.key for row in self.rows]


def metrics_for(
    specs: Sequence[RewardConfig],
    scorers: Sequence[Scorer],
    held_out: Sequence[Row],
    suites: Mapping[str, Sequence[Row]] | None,
) -> list[Metric]:
    """`gate.metrics`. Without `suites` these are the watch rows, and get only the metrics that can score them.

    That leaves out those with their own data, which training must not peek at, and any that need a column which only
    `data.eval` has.
    """
    metrics: list[Metric] = []
    for index, (spec, scorer) in enumerate(zip(specs, scorers, strict=True)):
        (name,), place = scorer.names, f"gate.metrics.{index}"
        if any(metric.name == name for metric in metrics):
            raise InputError(f'Two metrics are named "{name}". Give each its own `name`.', place)
        offered = (suites or {}).get(spec.data, ()) if spec.data else held_out
        if rows := [row for row in offered if applies(spec.when, row.values)]:
            try:
                scorer.check(rows)
            except InputError:
                if suites is None:
                    continue
                raise
            metrics.append(Metric(name, scorer, scorer.range, rows, spec.tolerance or 0.0))
        elif offered and suites is not None:
            raise InputError(
                f"No held-out row has {spec.when}. Widen `when`, or give the metric its own `data`.", place
            )
    return metrics


MOST_TYPES = 20
_LONGEST_LABEL = 60


@dataclass(frozen=True)
class Types:
    names: Sequence[str]
    """One for each row."""
    are_labels: bool = False
    """They are the references, and the user did not ask for them."""


def types_of(rows: Sequence[Row], config: Config) -> Types | None:
    """`gate.by`, so that a gain on one type of row cannot hide the loss of another.

    By default the columns that route the rewards, or else the task, or else a reference with few values.
    """
    by = config.gate.by
    if by == "none":
        return None
    if by is not None:
        for row in rows:
            if not has_column(row.values, by):
                raise missing_column("gate.by", by, row.values, row.place)
        return Types([str(column_value(row.values, by)) for row in rows])
    routing = dict.fromkeys(column for spec in (*config.rewards, *config.gate.metrics) for column in spec.when)
    routes = [", ".join(str(column_value(row.values, column)) for column in routing) for row in rows]
    if 1 < len(set(routes)) <= MOST_TYPES:
        return Types(routes)
    tasks = [str(row.task) for row in rows]
    if len(set(tasks)) > 1:
        return Types(tasks)
    labels = [" ".join((reference_of(row, config) or "").casefold().split()) for row in rows]
    is_few = 1 < len(set(labels)) <= min(MOST_TYPES, len(rows) // 4)
    return Types(labels, are_labels=True) if is_few and all(0 < len(x) <= _LONGEST_LABEL for x in labels) else None


def reference_of(row: Row, config: Config) -> str | None:
    """A function does not say which column it compares with, so the usual names are tried last."""
    declared = (getattr(spec, "reference_column", None) for spec in (*config.gate.metrics, *config.rewards))
    values = (column_value(row.values, column) for column in (*filter(None, declared), "answer", "label"))
    return next((as_text(value) for value in values if value is not None), None)
