"""Measuring a model on rows that it was not trained on. `eval`, the gate and the watch during training share this."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from statistics import fmean

from pawl.config.rewards import Range, RewardConfig
from pawl.config.settings import Config
from pawl.data.records import find_column, missing_column
from pawl.data.splits import prompt_key
from pawl.episode import Group, Row
from pawl.errors import InputError
from pawl.jobs.stage import Stage
from pawl.rewards.calls import TrainerState
from pawl.rewards.routing import applies
from pawl.rewards.scorer import Scorer
from pawl.rollout.player import all_of
from pawl.rollout.seeds import derive_seed
from pawl.verdict.evidence import Answer, Exchange, Metric, Training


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
        alike: dict[bytes, list[Row]] = {}
        for row in self.rows:
            alike.setdefault(prompt_key(row), []).append(row)
        return list(alike.values())


@dataclass(frozen=True)
class Sheet:
    """One model's results, with an entry for each distinct prompt."""

    groups: Sequence[Group]
    """Its answers to the held-out prompts."""
    scores: Mapping[Measure, Sequence[float | None]]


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
    def __init__(self, config: Config, training: Measure, independent: Sequence[Measure], steps: int) -> None:
        self.settings, self.rows, self.training = config.gate, training.rows, training
        self.measures = list(independent) or [training]
        """The first decides."""
        self._seed = derive_seed(config.train.seed, "exam")  # the same for every model, which pairs their draws
        # A reward that changes over the run scores every model as it would at the end.
        self._state = TrainerState(steps, steps, config.train.num_train_epochs, config.train.num_train_epochs)
        self._types = [self._type_of(rows[0]) for rows in self.measures[0].prompts] if config.gate.by else None
        columns = (getattr(spec, "reference_column", None) for spec in (*config.gate.metrics, *config.rewards))
        self._reference_columns = [*filter(None, columns), "answer"]

    async def sit(self, stage: Stage, slot: str, measures: Sequence[Measure] | None = None) -> Sheet:
        """Each row is answered once, however many measures score it. Default: all of them, and the training reward."""
        measures = list(dict.fromkeys(measures or [*self.measures, self.training]))
        decoding = stage.blueprint.prompter.serving(self.settings.temperature)
        player = stage.player(slot, decoding, self.settings.samples_per_prompt, self._seed)
        rows = {id(row): row for source in (self.rows, *(measure.rows for measure in measures)) for row in source}

        async def answer(draw: int, row: Row) -> tuple[Group, dict[Measure, float | None]]:
            group = await player.play(row, draw)
            mine = [measure for measure in measures if id(row) in members[measure]]
            return group, dict(
                zip(mine, await all_of(_score(measure, group, self._state) for measure in mine), strict=True)
            )

        members = {measure: set(map(id, measure.rows)) for measure in measures}
        results = dict(zip(rows, await all_of(answer(*entry) for entry in enumerate(rows.values())), strict=True))
        return Sheet(
            groups=[results[id(alike[0])][0] for alike in self.training.prompts],
            scores={
                measure: [_mean([results[id(row)][1][measure] for row in alike]) for alike in measure.prompts]
                for measure in measures
            },
        )

    def metrics(self, before: Sheet, after: Sheet) -> list[Metric]:
        first, *others = (self._metric(measure, before, after) for measure in self.measures)
        return [replace(first, types=self._types), *others]

    def training_evidence(self, before: Sheet, after: Sheet) -> Training | None:
        """None if the training reward is itself the metric, as nothing independent can then contradict it."""
        if self.training in self.measures:
            return None
        exchanges = [
            Exchange(old.row.place, old.row.messages[-1]["content"], old.episodes[0].answer, new.episodes[0].answer)
            for old, new in zip(before.groups, after.groups, strict=True)
        ]
        return Training(self._metric(self.training, before, after), exchanges)

    def answers(self, sheet: Sheet) -> list[Answer]:
        """For the guards. With several samples for a prompt, the first stands for them."""
        columns = [sheet.scores[measure] for measure in sheet.scores if self._is_on_held_out_rows(measure)]
        return [
            Answer(
                text=group.episodes[0].answer,
                tokens=group.episodes[0].sampled_tokens,
                truncated=group.episodes[0].stop_reason == "length",
                unscored=any(scores[index] is None for scores in columns),
                reference=self._reference_of(group.row),
            )
            for index, group in enumerate(sheet.groups)
        ]

    def _metric(self, measure: Measure, before: Sheet, after: Sheet) -> Metric:
        own_rows = not self._is_on_held_out_rows(measure)
        scores = before.scores[measure], after.scores[measure]
        return Metric(measure.name, *scores, measure.range, measure.tolerance, own_rows=own_rows)

    def _is_on_held_out_rows(self, measure: Measure) -> bool:
        return list(map(id, measure.rows)) == list(map(id, self.rows))

    def _type_of(self, row: Row) -> str:
        assert self.settings.by is not None
        if (column := find_column(row.values, self.settings.by)) is None:
            raise missing_column("gate.by", self.settings.by, row.values, row.place)
        return str(row.values[column])

    def _reference_of(self, row: Row) -> str | None:
        found = (row.values[column] for name in self._reference_columns if (column := find_column(row.values, name)))
        return next((str(value) for value in found if value is not None), None)


async def _score(measure: Measure, group: Group, state: TrainerState) -> float | None:
    """An unscored row costs a model dearly at the gate, so it gets a second try."""
    for _ in range(2):
        scored = await measure.scorer.score(group, state)
        if (score := _mean([episode.reward for episode in scored.episodes])) is not None:
            return score
    return None


def _mean(scores: Sequence[float | None]) -> float | None:
    """Unscored if any is: leaving out the ones that failed could leave out the bad ones."""
    known = [score for score in scores if score is not None]
    return fmean(known) if len(known) == len(scores) else None
