"""`pawl eval`: one model's scores on a split, in all and row by row."""

import logging
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from statistics import fmean
from typing import Any, Literal

from pawl.commands.evidence import as_exported, leak_into
from pawl.commands.models import ModelSource, load_models, origin_of, resolve_model, resolve_source
from pawl.commands.setup import Job, Rewards, Rows, open_job
from pawl.config.envs import ServerEnv
from pawl.config.load import ConfigSource, load_config
from pawl.config.rewards import Range
from pawl.config.schema import Config
from pawl.data.splits import EVAL_PREFIX, SPLIT_COLUMN, held_out_file_for
from pawl.data.writers import output_path, write_rows
from pawl.errors import InputError, RunError
from pawl.evaluation.evaluate import EvalResult, EvalSet, Metric, evaluate, reference_of
from pawl.evaluation.stats import estimate, mcnemar
from pawl.files import user_path
from pawl.runs.folder import RunFolder
from pawl.runs.gates import gated_among
from pawl.runtime.served import ServedRuntime
from pawl.types import Row

log = logging.getLogger(__name__)

Split = Literal["test", "validation", "train"]

MOST_SAMPLES = 1024
_KEPT_TYPES: dict[str, set[type]] = {".csv": {str}, ".parquet": {str, int, float, bool}}


@dataclass(frozen=True)
class Score:
    mean: float
    low: float
    high: float
    approximate: bool
    """The metric has no `range`, so the interval may be too narrow."""
    rows: int
    """The distinct prompts that were scored."""
    unscored: int


@dataclass(frozen=True)
class Evaluation:
    split: Split
    rows: int
    confidence: float
    metrics: Mapping[str, Score]
    types: Mapping[str, Score]
    """The first metric, by `gate.by` or by task."""
    pass_at: Mapping[int, Score] = field(default_factory=dict)
    """With several samples: the chance that one of k is right."""
    wrong: int = 0
    """The rows with an answer that falls short of the first metric's full marks."""
    output: Path | None = None

    def to_json(self) -> dict[str, Any]:
        pass_at = {str(k): asdict(score) for k, score in self.pass_at.items()}
        return asdict(self) | {"pass_at": pass_at, "output": self.output and str(self.output)}


def eval(
    config: ConfigSource,
    *overrides: str,
    model: str | Path | None = None,
    split: Split | None = None,
    samples: int | None = None,
    output: str | Path | None = None,
    wrong_only: bool = False,
    overwrite: bool = False,
    api_key_env: str | None = None,
    rewards: Rewards = None,
    metrics: Rewards = None,
    rows: Rows = None,
    eval_rows: Rows = None,
) -> Evaluation:
    """Score `model`, or else the model that the config names, with the gate's metrics and decoding.

    `wrong_only` writes the training rows that it gets wrong, as a file that `data.train` takes.
    """
    split = _checked_split(split, wrong_only, output)
    settings = _with_samples(load_config(config, overrides), samples)
    inputs = [settings.data.train, settings.data.eval, settings.sft.data if settings.sft else None]
    inputs += [metric.data for metric in settings.gate.metrics]
    path = None if output is None else output_path(output, overwrite, inputs)
    with open_job(settings, (), rewards, metrics, rows, eval_rows) as job:
        eval_set, test_file = _eval_set(job, split, model and origin_of(job, model, api_key_env)), None
        if path and wrong_only:
            _require_trainable(job, eval_set.rows, path)
            if job.confirm.rows and settings.data.eval is None and eval_rows is None:
                test_file = output_path(held_out_file_for(path), overwrite, inputs)
        sources = {str(model or "the config's model"): resolve_source(job, model, api_key_env)}
        result = job.loop.run(_evaluate_one(job, eval_set, sources))
    for metric, scores in result.scores.items():
        if all(score is None for score in scores):
            raise RunError(f"{metric.name} scored none of the {len(scores)} rows. Check what it returns or raises.")

    marks = _Marks(eval_set.deciding, result)
    lines = list(_lines(job.config, eval_set, result, marks, split, wrong_only)) if path else []
    if test_file and lines:
        write_rows(test_file, lambda: ({**row.values, SPLIT_COLUMN: "test"} for row in job.confirm.rows))
        log.info("The held-out rows are in %s. A run on %s is gated on them.", test_file, path and path.name)
    if path:
        write_rows(path, lambda: iter(lines))
    if wrong_only and lines and settings.gate.enabled:
        _warn_if_no_gain_could_show(len(lines) / len(eval_set.rows), len(job.confirm.rows), settings.gate.alpha)
    return _summary(eval_set, result, marks, split, job.config, path)


def _checked_split(split: Split | None, wrong_only: bool, output: str | Path | None) -> Split:
    if split not in (None, "test", "validation", "train"):
        raise InputError("--split must be test, validation or train.")
    if wrong_only and split not in (None, "train"):
        fix = f"To see what is wrong in the {split} split, leave it out, and read the column {EVAL_PREFIX}right."
        raise InputError(f"--wrong-only writes rows to train on, so it reads only the training split. {fix}")
    if wrong_only and output is None:
        raise InputError("--wrong-only needs a file to write to. Add --output wrong.jsonl.")
    return split or ("train" if wrong_only else "test")


def _with_samples(config: Config, samples: int | None) -> Config:
    if samples is None:
        return config
    if not 1 <= samples <= MOST_SAMPLES:
        raise InputError(f"--samples must be from 1 to {MOST_SAMPLES:,}.")
    temperature = config.gate.temperature
    if samples > 1 and not temperature:
        temperature = config.sampling.temperature
        log.info("Greedy answers would all be the same, so these are drawn at temperature %g.", temperature)
    return config.changed(gate={"samples": samples, "temperature": temperature})


def _eval_set(job: Job, split: Split, model: str | Path | None) -> EvalSet:
    if split == "test":
        job.require_held_out_rows()
        if model and (leak := leak_into(job.confirm, model)):
            log.warning("%s Its scores flatter it.", leak)
        return job.confirm
    if split == "train":
        return job.eval_set_of(_never_held_out(job, model), "training")
    if not job.splits.watch:
        raise InputError("There are no validation rows. Set data.watch_size, and leave run.eval_steps above 0.")
    return job.eval_set_of(job.splits.watch, "validation")


def _never_held_out(job: Job, model: str | Path | None) -> list[Row]:
    """A run may have been gated on other rows than the config now holds out."""
    folders = [job.config.run_dir, *([user_path(model).resolve()] if model else [])]
    runs = [run.owner for folder in folders if (run := RunFolder.holding(folder))]
    held_out = {row.key for run in runs for row in gated_among(job.splits.train, run)}
    rows = [row for row in job.splits.train if row.key not in held_out]
    if not rows:
        raise InputError("This model's run was gated on all of these rows, so they are held out.", "data.train")
    if left_out := len(job.splits.train) - len(rows):
        log.warning("%d of these rows were held out when this model's run was gated, so they are left out.", left_out)
    return rows


def _require_trainable(job: Job, rows: Sequence[Row], path: Path) -> None:
    if isinstance(job.config.env, ServerEnv):
        raise InputError("A server's problems cannot go in data.train. In place of --wrong-only, give --split train.")
    shapes = {tuple((column, type(value)) for column, value in row.values.items()) for row in rows}
    kept = _KEPT_TYPES.get(path.suffix.lower())
    if kept and (len(shapes) > 1 or not {kind for _, kind in shapes.pop()} <= kept):
        cause = "These rows have values, such as nested ones, that this kind of file would not give back as they are."
        raise InputError(f"{cause} Name a .jsonl file.", path.name)


def _warn_if_no_gain_could_show(share_wrong: float, held_out: int, alpha: float) -> None:
    expected = round(share_wrong * held_out)
    if held_out and not mcnemar(expected, 0, alpha):
        log.warning(
            "At this rate about %d of the %s held-out rows would be wrong, which is too few for the gate to show a "
            "gain even if a second run fixed them all. For a verdict, give more held-out rows in data.eval.",
            expected,
            f"{held_out:,}",
        )


async def _evaluate_one(job: Job, eval_set: EvalSet, sources: dict[str, ModelSource]) -> EvalResult:
    if any(metric.scorer.compares for metric in eval_set.metrics):  # a judge that ranks needs a rival
        sources["its rival, the config's model,"] = resolve_model(job, None)
    async with load_models(job, sources) as models:
        results = await evaluate([as_exported(one) for one in reversed(models)], eval_set, eval_set.metrics)
    runtime = models[0].runtime
    if isinstance(runtime, ServedRuntime) and runtime.sampler.difference_in_prompts:
        log.warning("%s", runtime.sampler.difference_in_prompts)
    return results[-1]


class _Marks:
    """An answer is right if it has all that the first metric can give."""

    def __init__(self, metric: Metric, result: EvalResult) -> None:
        self._metric, self._groups = metric, result.scored[metric]
        scores = (episode.reward for group in self._groups.values() for episode in group.episodes)
        self._highest = max([1.0, *(score for score in scores if score is not None)])

    def of(self, row: Row) -> list[bool | None]:
        """For each sample. None is unscored, and so is a row that the metric does not apply to."""
        if row.key not in self._groups:
            return []
        full = self._full(row)
        scores = [episode.reward for episode in self._groups[row.key].episodes]
        return [None if score is None else score > full or math.isclose(score, full) for score in scores]

    def pass_at(self, k: int) -> list[float | None]:
        """For each distinct prompt, the unbiased estimate of Chen et al. (2021)."""

        def chance(marks: Sequence[bool | None]) -> float:
            return 1 - math.comb(marks.count(False), k) / math.comb(len(marks), k)

        by_prompt = ([self.of(row) for row in forms] for forms in self._metric.prompts)
        return [None if any(None in marks for marks in forms) else fmean(map(chance, forms)) for forms in by_prompt]

    def _full(self, row: Row) -> float:
        """Rewards differ from row to row. With no range, it is 1 or the highest score seen."""
        scorer = self._metric.scorer
        ranges = [(reward.spec.weight, scorer.ranges[reward.name]) for reward in scorer.rewards_for(row)]
        if any(bounds is None for _, bounds in ranges):
            return self._highest
        return sum(max(weight * bound for bound in bounds or ()) for weight, bounds in ranges)


def _lines(
    config: Config, eval_set: EvalSet, result: EvalResult, marks: _Marks, split: Split, wrong_only: bool
) -> Iterator[dict[str, Any]]:
    """A line for each answer, or for the first wrong one of each row."""
    rows = {row.key: row for source in (eval_set.training, *eval_set.metrics) for row in source.rows}
    for row in rows.values():
        episodes, right = result.groups[row.key].episodes, marks.of(row)
        first_wrong = [right.index(False)] if False in right else []
        for sample in first_wrong if wrong_only else range(len(episodes)):
            episode = episodes[sample]
            added: dict[str, Any] = {"split": split, "place": row.place}
            if len(episodes) > 1:
                added["sample"] = sample + 1
            added |= {"answer": episode.answer, "reference": reference_of(row, config)}
            added["right"] = right[sample] if right else None
            notes = dict(episode.notes)
            for metric, groups in result.scored.items():
                if row.key in groups:
                    added[f"score/{metric.name}"] = groups[row.key].episodes[sample].reward
                    notes |= groups[row.key].episodes[sample].notes
            added["stop_reason"] = episode.stop_reason
            if len(episode.replies) > 1:
                added["messages"] = episode.messages
            if notes:
                added["notes"] = notes
            yield {**row.values, **{EVAL_PREFIX + name: value for name, value in added.items()}}


def _summary(
    eval_set: EvalSet, result: EvalResult, marks: _Marks, split: Split, config: Config, output: Path | None
) -> Evaluation:
    alpha, deciding, samples = config.gate.alpha, eval_set.deciding, config.gate.samples_per_prompt

    def summary(scores: Sequence[float | None], bounds: Range | None) -> Score:
        known = [score for score in scores if score is not None]
        return Score(**asdict(estimate(known, bounds, alpha)), rows=len(known), unscored=len(scores) - len(known))

    types = eval_set.by_type(result.scores[deciding])
    sizes = sorted({*(2**power for power in range(samples.bit_length())), samples}) if samples > 1 else []
    return Evaluation(
        split,
        len(eval_set.rows),
        1 - alpha,
        {metric.name: summary(result.scores[metric], metric.range) for metric in eval_set.metrics},
        {kind: summary(scores, deciding.range) for kind, scores in types.items() if set(scores) != {None}},
        {k: summary(marks.pass_at(k), (0.0, 1.0)) for k in sizes},
        sum(False in marks.of(row) for row in deciding.rows),
        output,
    )
