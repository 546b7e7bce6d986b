"""`pawl eval`: one model's held-out scores, with intervals."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from pawl import threads
from pawl.config.load import ConfigSource
from pawl.errors import RunError
from pawl.jobs.exam import Measure, Sheet
from pawl.jobs.gate import contestant, entered, leak_into, seated
from pawl.jobs.job import Job, Rewards, Rows, open_job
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
    types: Mapping[str, Score]
    """The first metric, by `gate.by` or by task."""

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
        sheet = threads.run(_sit(job, model))
    alpha, (deciding, *_) = job.config.gate.alpha, job.confirm.measures
    for measure, scores in sheet.scores.items():
        if all(score is None for score in scores):
            raise RunError(f"{measure.name} scored none of the {len(scores)} rows. Check what it returns or raises.")

    def summary(scores: Sequence[float | None], measure: Measure) -> Score:
        known = [score for score in scores if score is not None]
        return Score(
            **asdict(estimate(known, measure.range, alpha)), rows=len(known), unscored=len(scores) - len(known)
        )

    types = job.confirm.types(sheet.scores[deciding]).items()
    return Evaluation(
        len(job.confirm.rows),
        1 - alpha,
        {measure.name: summary(sheet.scores[measure], measure) for measure in job.confirm.measures},
        {kind: summary(scores, deciding) for kind, scores in types if any(score is not None for score in scores)},
    )


async def _sit(job: Job, model: str | Path | None) -> Sheet:
    """A judge that ranks needs a rival, which is the model that the config names."""
    exam, contestants = job.confirm, {"examined": contestant(job, model)}
    if any(measure.scorer.compares for measure in exam.measures):
        contestants["rival"] = contestant(job, None)
    async with entered(job, contestants) as entrants:
        sheets = await exam.sit(await seated(entrants), exam.measures)
        await exam.compare(sheets[-1], sheets[0], exam.measures)
        return sheets[0]
