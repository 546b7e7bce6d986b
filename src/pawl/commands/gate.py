"""`pawl gate`: whether a candidate is better than the incumbent. The run that it belongs to keeps the verdict."""

import json
import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from pawl.commands.evidence import GateEvidence, gate_verdict, gather_evidence, leak_into
from pawl.commands.models import ModelSource, load_models, resolve_source
from pawl.commands.setup import Job, Rewards, Rows, open_job
from pawl.config.load import ConfigSource
from pawl.errors import InputError
from pawl.evaluation.verdict import Verdict
from pawl.files import user_path
from pawl.model.lora import BASE, digest
from pawl.runs.folder import RunFolder, now
from pawl.runs.gates import GateRecord, has_record, record_gate
from pawl.runs.hub import EARLIER_PROMOTION
from pawl.runs.report.page import leave_report
from pawl.runtime.served import ServedModel, ServedRuntime, is_url
from pawl.text import spoken

log = logging.getLogger(__name__)


def gate(
    config: ConfigSource,
    *overrides: str,
    candidate: str | Path,
    incumbent: str | Path | None = None,
    api_key_env: str | None = None,
    incumbent_api_key_env: str | None = None,
    rewards: Rewards = None,
    metrics: Rewards = None,
    rows: Rows = None,
    eval_rows: Rows = None,
) -> Verdict:
    """Compare two models on the config's held-out rows. Either may be a server's, as `URL#NAME`.

    For a run's `candidate/`, the incumbent defaults to the model that the run promoted. For any other, it is the
    config's warm start if that has been trained, or else the model that the config names.
    """
    with open_job(config, overrides, rewards, metrics, rows, eval_rows) as job:
        job.require_held_out_rows()
        run = _run_of(candidate, job)
        # What a server has was most likely trained by the config's run.
        if leak := leak_into(job.confirm, job.config.run_dir if is_url(candidate) else candidate):
            raise InputError(f"{leak} Gate it on rows that it has not seen: set data.eval.")
        incumbent = incumbent or _default_incumbent(job, candidate, run)
        sources = {
            "the incumbent": resolve_source(job, incumbent, incumbent_api_key_env),
            "the candidate": resolve_source(job, candidate, api_key_env),
        }
        before, after, notes = job.loop.run(_load_and_gather(job, sources))
        verdict = gate_verdict(job, before, after, run)
        if run is None:
            return replace(verdict, notes=(*verdict.notes, *notes))
        answers = list(job.confirm.transcripts(before.result, after.result))
        if is_url(candidate):
            notes += _beside_the_gated_model(run, answers)
        verdict = replace(verdict, notes=(*verdict.notes, *notes))
        original = job.config.model.adapter or job.config.model.name
        record = GateRecord(now(), _named(candidate, after), _named(incumbent or original, before), verdict)
        _record(run, record, answers, before)
        return verdict


def _run_of(candidate: str | Path, job: Job) -> RunFolder | None:
    """Whose look this is. An export or a served model has left its run, so it counts for the config's."""
    own = None if is_url(candidate) else RunFolder.holding(user_path(candidate).resolve())
    run = own or RunFolder.holding(job.config.run_dir.resolve())
    if run and run.path.name == "sft":
        run = RunFolder.holding(run.path.parent) or run
    return run and run.owner


def _default_incumbent(job: Job, candidate: str | Path, run: RunFolder | None) -> Path | None:
    """None is the model that the config names."""
    path = user_path(candidate).resolve()
    if run and path == run.candidate:
        log.info("The incumbent is the model that this run promoted, in %s.", run.adapter)
        return run.adapter
    own = RunFolder(job.config.run_dir.resolve())
    warm = own.warm_start()
    has_promoted = own.read_promotion() or own.manifest.get("champion")
    is_the_warm_start = not has_promoted if is_url(candidate) else path.is_relative_to(warm.path)
    if job.config.sft and warm.adapter.is_dir() and not is_the_warm_start:
        log.info("The incumbent is the warm start in %s.", warm.path)
        return warm.adapter
    log.info("The incumbent is %s.", job.config.model.adapter or job.config.model.name)
    return None


async def _load_and_gather(
    job: Job, sources: Mapping[str, ModelSource]
) -> tuple[GateEvidence, GateEvidence, list[str]]:
    """With what is to be said of any server."""
    local = {name: source for name, source in sources.items() if not isinstance(source, ServedModel)}
    specs = [spec for spec, _ in local.values()]
    widest = max((spec.dtype for spec in specs), key=lambda dtype: dtype.itemsize, default=job.spec.dtype)
    widened = {spec: replace(spec, dtype=widest) for spec in specs}
    sources = {**sources, **{name: (widened[spec], adapter) for name, (spec, adapter) in local.items()}}
    known = []
    if len(widened) > 1 and job.confirm.is_repeatable:  # two bases need not then be in memory at once
        known = await _evidence_alone(job, {"the incumbent": sources.pop("the incumbent")})
    async with load_models(job, sources) as models:
        before, after = await gather_evidence(job, [*known, *models])
    servers = [model.runtime.sampler for model in models if isinstance(model.runtime, ServedRuntime)]
    return before, after, [note for server in servers if (note := server.difference_in_prompts)]


async def _evidence_alone(job: Job, source: Mapping[str, ModelSource]) -> list[GateEvidence]:
    async with load_models(job, source) as models:
        return await gather_evidence(job, models)


def _named(model: str | Path, evidence: GateEvidence) -> str:
    if is_url(model):
        return evidence.profile.weights
    return str(user_path(model).resolve() if user_path(model).exists() else model)


def _beside_the_gated_model(run: RunFolder, answers: Sequence[Mapping[str, Any]]) -> Iterator[str]:
    """Both may beat the incumbent, and still what is served may have lost something."""
    champion = run.manifest.get("champion")
    folder = run.round(champion) if champion else run if run.read_promotion() else run.warm_start()
    verdict = folder.read_verdict()
    if not (verdict and verdict.promoted):
        return
    gated = {}
    with suppress(OSError, ValueError, LookupError, TypeError):
        lines = map(json.loads, (folder.path / "answers.jsonl").read_bytes().splitlines())
        gated = {_opening(line["after"]): line["after"] for line in lines}
    pairs = [(gated[key], line["after"]) for line in answers if (key := _opening(line["after"])) in gated]
    if not pairs:
        return
    same = sum(_said(old) == _said(new) for old, new in pairs)
    note = f"It answers {same:,} of {len(pairs):,} prompts exactly as the model that was promoted in {run.path.name}."
    if answers[0]["metric"] == verdict.deciding_metric and same < len(pairs):
        gains = [new["score"] - old["score"] for old, new in pairs if None not in (old["score"], new["score"])]
        lower, higher = sum(gain < 0 for gain in gains), sum(gain > 0 for gain in gains)
        note += f" It scores lower on {lower:,}, and higher on {higher:,}."
    yield note


def _opening(side: Mapping[str, Any]) -> str:
    return json.dumps(side["messages"][: side["opening"]], sort_keys=True)


def _said(side: Mapping[str, Any]) -> list[str]:
    return [spoken(message["content"]) for message in side["messages"][side["opening"] :]]


def _record(run: RunFolder, record: GateRecord, answers: Sequence[Mapping[str, Any]], incumbent: GateEvidence) -> None:
    """A verdict on the run's own question becomes the run's, unless it has promoted that model. None is lost."""
    judged = _judged(run, Path(record.candidate), incumbent, record.incumbent)
    earlier = judged and judged.read_verdict()
    if earlier == record.verdict:
        return
    if judged and (judged.candidate.exists() or not judged.read_promotion()):
        if earlier and not has_record(run, earlier):
            record_gate(run, replace(record, time=judged.manifest["finished"], verdict=earlier))
        notes = (*record.verdict.notes, EARLIER_PROMOTION) if judged.candidate.exists() else record.verdict.notes
        record = replace(record, verdict=replace(record.verdict, notes=notes))
        judged.write_verdict(record.verdict, answers)
    record_gate(run, record)
    log.info("The verdict is kept in %s.", run.path)
    if run.manifest["status"] != "running":
        leave_report(run.path)


def _judged(run: RunFolder, candidate: Path, incumbent: GateEvidence, incumbent_name: str) -> RunFolder | None:
    """The run or its warm start, if that has finished and these are the models that its own gate compares."""
    for folder in (run, run.warm_start()):
        manifest = folder.manifest
        if manifest.get("status") != "finished" or manifest["command"] == "improve":
            continue
        if folder.candidate.exists():
            is_its_question = candidate == folder.candidate and Path(incumbent_name) in (folder.path, folder.adapter)
        else:
            start = f"{manifest['model']['name']} {manifest.get('start') or digest(BASE)}"
            is_its_model = candidate in (folder.path, folder.adapter, folder.model)
            is_its_question = is_its_model and incumbent.profile.weights == start
        if is_its_question:
            return folder
    return None
