"""`pawl gate`: is the candidate better than the incumbent, on rows that neither was trained on?"""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from pawl import threads
from pawl.config.settings import ModelConfig
from pawl.errors import InputError
from pawl.jobs.exam import Exam, Sheet
from pawl.jobs.job import ConfigSource, Job, Rewards, Rows, open_job
from pawl.jobs.stage import Blueprint, Stage, open_stage
from pawl.model.lora import Adapter
from pawl.model.ordinary_text import ordinary_text_likelihood
from pawl.runs.history import trained_on
from pawl.runs.saved_model import find_model
from pawl.verdict.decision import decide
from pawl.verdict.guards import run_guards
from pawl.verdict.record import Verdict

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Evidence:
    """All that the gate knows of one model."""

    sheet: Sheet
    text_logprob: float
    text_tokens: int


def gate(
    config: ConfigSource,
    *overrides: str,
    candidate: str | Path,
    incumbent: str | Path | None = None,
    rewards: Rewards = None,
    metrics: Rewards = None,
    rows: Rows = None,
    eval_rows: Rows = None,
) -> Verdict:
    """Compare two models on the config's held-out rows. The incumbent defaults to the model that the config names."""
    with open_job(config, overrides, rewards, metrics, rows, eval_rows) as job:
        job.require_held_out_rows()
        if leak := leak_into(job.confirm, candidate):
            raise InputError(f"{leak} Gate it on rows that it has not seen: set data.eval.")
        contestants = [contestant(job, incumbent), contestant(job, candidate)]
        before, after = threads.run(_examine_all(job.confirm, contestants))
        return judge(job.confirm, before, after, job.config.gate.alpha)


async def examine(stage: Stage, exam: Exam, adapter: Adapter, who: str) -> Evidence:
    log.info("Scoring %s on %s held-out rows.", who, f"{len(exam.rows):,}")
    await stage.sampler.update("examined", adapter)
    sheet = await exam.sit(stage, "examined")
    if exam.settings.guards.general_ability is None:
        return Evidence(sheet, 0.0, 1)
    renderer = stage.blueprint.prompter.renderer
    return Evidence(sheet, *await stage.worker(ordinary_text_likelihood, stage.policy, adapter, renderer.tokenizer))


def judge(exam: Exam, before: Evidence, after: Evidence, alpha: float) -> Verdict:
    # Both over the incumbent's count, as two models may cut the same text into different tokens.
    text = before.text_logprob / before.text_tokens, after.text_logprob / before.text_tokens
    verdict = decide(
        exam.metrics(before.sheet, after.sheet),
        run_guards(exam.answers(before.sheet), exam.answers(after.sheet), exam.settings.guards, text),
        alpha=alpha,
        min_gain=exam.settings.min_gain,
        training=exam.training_evidence(before.sheet, after.sheet),
    )
    notes = list(verdict.notes)
    if (rows := len(exam.measures[0].rows)) > (prompts := len(exam.measures[0].prompts)):
        notes.append(f"The {rows:,} rows hold {prompts:,} distinct prompts, and each counts once.")
    if exam.training in exam.measures:
        notes.append("The only metric is the training reward, which cannot reveal reward hacking: see gate.metrics.")
    return replace(verdict, notes=tuple(notes))


def leak_into(exam: Exam, model: str | Path) -> str | None:
    """A sentence about the held-out rows that `model` was trained on, if there are any."""
    rows = list({id(row): row for measure in exam.measures for row in measure.rows}.values())
    seen = trained_on(model, rows)
    return (
        f"{model} was trained on {len(seen):,} of the {len(rows):,} held-out rows, such as {seen[0].place}."
        if seen
        else None
    )


def contestant(job: Job, name: str | Path | None) -> tuple[Blueprint, str | Path | None]:
    """The weights and the adapter that a MODEL argument stands for. Dtype, limits and prompts stay the config's."""
    own = job.blueprint
    if name is None:
        return own, own.settings.adapter
    saved = find_model(name)
    weights = saved.weights
    if saved.adapter and (not weights.name or (Path(weights.name).is_absolute() and not Path(weights.name).exists())):
        log.warning('The base of %s, "%s", is not here, so model.name stands in for it.', name, weights.name)
        return own, saved.adapter
    if _same_weights(weights, own):
        return own, saved.adapter
    settings = own.settings.model_copy(update={"name": weights.name, "revision": weights.revision, "adapter": None})
    return Blueprint.of(settings, own.sampling), saved.adapter


def _same_weights(weights: ModelConfig, blueprint: Blueprint) -> bool:
    revisions = (None, blueprint.settings.revision, blueprint.base.revision)
    return weights.name == blueprint.settings.name and weights.revision in revisions


async def _examine_all(exam: Exam, contestants: Sequence[tuple[Blueprint, str | Path | None]]) -> list[Evidence]:
    """Models over the same base share one copy of it. Others are loaded one after the other."""
    entries = list(zip(("the incumbent", "the candidate"), contestants, strict=True))
    widest = max((blueprint.dtype for blueprint, _ in contestants), key=lambda dtype: dtype.itemsize)
    found: dict[str, Evidence] = {}

    async def examine_over(base: Blueprint) -> None:
        async with open_stage(replace(base, dtype=widest)) as stage:
            adapters = {who: await stage.read_adapter(name) for who, (its, name) in entries if its is base}
            for who, adapter in adapters.items():
                found[who] = await examine(stage, exam, adapter, who)

    for base in {id(blueprint): blueprint for blueprint, _ in contestants}.values():
        await examine_over(base)
    return [found[who] for who, _ in entries]
