"""Measuring a model on rows that it was not trained on. `eval`, the gate and the watch during training share this."""

import asyncio
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from statistics import fmean
from typing import Any

from pawl.config.rewards import RewardConfig
from pawl.config.scoring import Range
from pawl.config.settings import Config
from pawl.data.keys import alike, likenesses
from pawl.envs.env import World
from pawl.episode import Group, Message, Row
from pawl.errors import InputError
from pawl.jobs.row_types import reference_of, types_of
from pawl.jobs.stage import Stage
from pawl.rewards.calls import TrainerState
from pawl.rewards.grading import Occasion
from pawl.rewards.routing import applies
from pawl.rewards.scorer import Scorer
from pawl.rollout.player import Player, play_together
from pawl.seeds import derive_seed
from pawl.threads import all_of
from pawl.verdict.evidence import Answer, Exchange, Metric, Training

_OPEN_EPISODES = 128
_LABEL_SLACK = 0.25
"""A base that gives every row one label is perfect on that label, where any honest model does a little worse."""


@dataclass(frozen=True, eq=False)
class Measure:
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
class Sheet:
    """One model's results."""

    groups: Mapping[int, Group]
    """Its answers, by the `id` of their row."""
    scores: dict[Measure, Sequence[float | None]]
    """For each distinct prompt. A measure that compares models has those of the latest `Exam.compare`."""


@dataclass(frozen=True)
class Sitter:
    """A model that takes an exam: the adapter in `slot`."""

    stage: Stage
    slot: str


def measures_for(
    specs: Sequence[RewardConfig],
    scorers: Sequence[Scorer],
    held_out: Sequence[Row],
    suites: Mapping[str, Sequence[Row]] | None,
) -> list[Measure]:
    """`gate.metrics`. Without `suites`, those with their own data are left out: training must not peek at it."""
    measures: list[Measure] = []
    for index, (spec, scorer) in enumerate(zip(specs, scorers, strict=True)):
        (name,), place = scorer.names, f"gate.metrics.{index}"
        if any(measure.name == name for measure in measures):
            raise InputError(f'Two metrics are named "{name}". Give each its own `name`.', place)
        offered = (suites or {}).get(spec.data, ()) if spec.data else held_out
        if rows := [row for row in offered if applies(spec.when, row.values)]:
            scorer.check(rows)
            measures.append(Measure(name, scorer, scorer.range, rows, spec.tolerance or 0.0))
        elif offered and suites is not None:
            raise InputError(
                f"No held-out row has {spec.when}. Widen `when`, or give the metric its own `data`.", place
            )
    return measures


class Exam:
    def __init__(
        self,
        config: Config,
        world: World,
        training: Measure,
        independent: Sequence[Measure],
        steps: int,
        has_types: bool = True,
    ) -> None:
        self.settings, self.world, self.rows, self.training = config.gate, world, training.rows, training
        self._config, self._limits = config, config.env
        self.measures = list(independent) or [training]
        """The first decides."""
        self._seed = derive_seed(config.train.seed, "exam")  # the same for every model, which pairs their draws
        # A reward that changes over the run scores every model as it would at the end.
        epochs = config.train.num_train_epochs
        self.occasion = Occasion(TrainerState(steps, steps, epochs, epochs), both_orders=True)
        firsts = [rows[0] for rows in self.measures[0].prompts]
        types = types_of(firsts, config) if has_types else None
        self._types = types.names if types else None
        self._type_slack = _LABEL_SLACK if types and types.are_labels else 0.0

    async def sit(self, sitters: Sequence[Sitter], measures: Sequence[Measure] | None = None) -> list[Sheet]:
        """Each row is answered once, however many measures score it. Default: all of them, and the training reward.

        Where a problem cannot be posed twice, only the sheets of one sitting can be compared.
        """
        measures = list(dict.fromkeys(measures or [*self.measures, self.training]))
        players = [self._player(sitter) for sitter in sitters]
        rows = {id(row): row for source in (self.rows, *(measure.rows for measure in measures)) for row in source}
        members = {measure: set(map(id, measure.rows)) for measure in measures if not measure.scorer.compares}
        # Conversations hold their cache until they end, so they must not all be begun at once.
        places = asyncio.Semaphore(
            len(rows) if self._limits.max_turns == 1 else -(-_OPEN_EPISODES // players[0].group_size)
        )

        async def marked(row: Row, group: Group) -> tuple[Group, dict[Measure, float | None]]:
            mine = [measure for measure, ids in members.items() if id(row) in ids]
            rewards = await all_of(self._rewards(measure, group) for measure in mine)
            return group, dict(zip(mine, map(_mean, rewards), strict=True))

        async def answer(draw: int, row: Row) -> list[tuple[Group, dict[Measure, float | None]]]:
            async with places:
                groups = await play_together(players, row, draw)
            return await all_of(marked(row, group) for group in groups)

        results = dict(zip(rows, await all_of(answer(*entry) for entry in enumerate(rows.values())), strict=True))
        return [
            Sheet(
                {key: result[index][0] for key, result in results.items()},
                {m: [_mean([results[id(row)][index][1][m] for row in forms]) for forms in m.prompts] for m in members},
            )
            for index in range(len(players))
        ]

    async def compare(self, before: Sheet, after: Sheet, measures: Sequence[Measure] | None = None) -> None:
        """Enter on both sheets the scores of the measures that rank one model's answer against the other's."""

        async def duel(measure: Measure, forms: Sequence[Row]) -> list[list[float | None]]:
            sides = [(before.groups[id(row)], after.groups[id(row)]) for row in forms]
            pairs = [
                replace(old, episodes=pair)
                for old, new in sides
                for pair in zip(old.episodes, new.episodes, strict=True)
            ]
            return await all_of(self._rewards(measure, pair) for pair in pairs)

        for measure in dict.fromkeys(measures or [*self.measures, self.training]):
            if measure.scorer.compares:
                duels = await all_of(duel(measure, forms) for forms in measure.prompts)
                for side, sheet in enumerate((before, after)):
                    sheet.scores[measure] = [_mean([pair[side] for pair in pairs]) for pairs in duels]

    def types(self, scores: Sequence[float | None]) -> dict[str, list[float | None]]:
        """The deciding metric's scores, by `gate.by` or by task."""
        by_type: dict[str, list[float | None]] = {}
        for kind, score in zip(self._types or (), scores, strict=False):
            by_type.setdefault(kind, []).append(score)
        return by_type

    def metrics(self, before: Sheet, after: Sheet) -> list[Metric]:
        first, *others = (self._metric(measure, before, after) for measure in self.measures)
        return [replace(first, types=self._types, type_slack=self._type_slack), *others]

    def training_evidence(self, before: Sheet, after: Sheet) -> Training | None:
        """None if the training reward is itself the metric, as nothing independent can then contradict it."""
        if self.training in self.measures:
            return None
        exchanges = [
            Exchange(
                old.row.place, _last_words(old.episodes[0].opening), old.episodes[0].answer, new.episodes[0].answer
            )
            for old, new in zip(self._held_out(before), self._held_out(after), strict=True)
        ]
        return Training(self._metric(self.training, before, after), exchanges)

    def answers(self, sheet: Sheet) -> list[Answer]:
        """For the guards. With several samples for a prompt, the first stands for them."""
        columns = [sheet.scores[measure] for measure in sheet.scores if self._is_on_held_out_rows(measure)]
        return [
            Answer(
                text=group.episodes[0].answer,
                tokens=group.episodes[0].sampled_tokens,
                truncated=group.episodes[0].is_truncated,
                unscored=any(scores[index] is None for scores in columns),
                reference=reference_of(group.row, self._config),
            )
            for index, group in enumerate(self._held_out(sheet))
        ]

    def transcripts(self, before: Sheet, after: Sheet) -> Iterator[dict[str, Any]]:
        """For `answers.jsonl`: both models' first episode on each of the deciding metric's prompts."""
        deciding = self.measures[0]

        def side(sheet: Sheet, index: int, row: Row) -> dict[str, Any]:
            episode, score = sheet.groups[id(row)].episodes[0], sheet.scores[deciding][index]
            return {"messages": episode.messages, "opening": len(episode.opening), "score": score}

        for index, (row, *_) in enumerate(deciding.prompts):
            sides = {"before": side(before, index, row), "after": side(after, index, row)}
            yield {"place": row.place, "type": self._types and self._types[index], **sides}

    def _player(self, sitter: Sitter) -> Player:
        sampler, prompter, settings = sitter.stage.sampler, sitter.stage.blueprint.prompter, self.settings
        decoding, size = prompter.serving(settings.temperature), settings.samples_per_prompt
        return Player(sampler, prompter, self.world, self._limits, sitter.slot, decoding, size, self._seed)

    async def _rewards(self, measure: Measure, group: Group) -> list[float | None]:
        """An unscored row costs a model dearly at the gate, so it gets a second try."""
        for attempt in range(2):
            scored = await measure.scorer.score(group, replace(self.occasion, attempt=attempt))
            if None not in (rewards := [episode.reward for episode in scored.episodes]):
                break
        return rewards

    def _held_out(self, sheet: Sheet) -> list[Group]:
        return [sheet.groups[id(forms[0])] for forms in self.training.prompts]

    def _metric(self, measure: Measure, before: Sheet, after: Sheet) -> Metric:
        own_rows = not self._is_on_held_out_rows(measure)
        scores = before.scores[measure], after.scores[measure]
        return Metric(measure.name, *scores, measure.range, measure.tolerance, own_rows=own_rows)

    def _is_on_held_out_rows(self, measure: Measure) -> bool:
        return list(map(id, measure.rows)) == list(map(id, self.rows))


def _last_words(messages: Sequence[Message]) -> str:
    return messages[-1]["content"] if messages else ""


def _mean(scores: Sequence[float | None]) -> float | None:
    """Unscored if any is: leaving out the ones that failed could leave out the bad ones."""
    known = [score for score in scores if score is not None]
    return fmean(known) if len(known) == len(scores) else None
