"""`pawl eval`: one model's held-out scores, with intervals."""

import logging
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from pawl import threads
from pawl.errors import RunError
from pawl.jobs.exam import Exam, Sheet
from pawl.jobs.gate import contestant, leak_into
from pawl.jobs.job import ConfigSource, Rewards, Rows, open_job
from pawl.jobs.stage import Blueprint, open_stage
from pawl.verdict.bounds import estimate

log = logging.getLogger(__name__)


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
    rows: int
    confidence: float
    metrics: Mapping[str, Score]

    def to_json(self) -> dict[str, Any]:
        return asdict(self)


def eval(
    config: ConfigSource,
    *overrides: str,
    model: str | Path | None = None,
    rewards: Rewards = None,
    metrics: Rewards = None,
    rows: Rows = None,
    eval_rows: Rows = None,
) -> Evaluation:
    """Score `model`, or else the model that the config names, with the gate's rows, metrics and decoding."""
    with open_job(config, overrides, rewards, metrics, rows, eval_rows) as job:
        job.require_held_out_rows()
        if model and (leak := leak_into(job.confirm, model)):
            log.warning("%s Its scores flatter it.", leak)
        log.info("Scoring %s on %s held-out rows.", model or "the config's model", f"{len(job.confirm.rows):,}")
        sheet = threads.run(_sit(job.confirm, *contestant(job, model)))
    alpha, results = job.config.gate.alpha, {}
    for measure, scores in sheet.scores.items():
        if not (known := [score for score in scores if score is not None]):
            raise RunError(f"{measure.name} scored none of the {len(scores)} rows. Check what it returns or raises.")
        interval = asdict(estimate(known, measure.range, alpha))
        results[measure.name] = Score(**interval, rows=len(known), unscored=len(scores) - len(known))
    return Evaluation(len(job.confirm.rows), 1 - alpha, results)


async def _sit(exam: Exam, blueprint: Blueprint, adapter: str | Path | None) -> Sheet:
    async with open_stage(blueprint) as stage:
        await stage.sampler.update("examined", await stage.read_adapter(adapter))
        return await exam.sit(stage, "examined", exam.measures)
