"""`pawl gate`: whether a candidate is better than the incumbent. The run that it belongs to keeps the verdict."""

import json
import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from pawl.commands.evidence import GateEvidence, gate_verdict, gather_evidence, leak_into
from pawl.commands.models import ModelSource, load_models, origin_of, resolve_source
from pawl.commands.setup import Job, Rewards, Rows, open_job
from pawl.config.load import ConfigSource
from pawl.config.schema import Config
from pawl.errors import InputError
from pawl.evaluation.verdict import Verdict
from pawl.files import user_path
from pawl.model.lora import BASE, digest
from pawl.runs.folder import RunFolder, now
from pawl.runs.gates import GateRecord, has_record, record_gate
from pawl.runs.report.page import leave_report
from pawl.runs.saved_model import read_history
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
        origin = origin_of(job, candidate, api_key_env)
        run = _run_of(origin, job)
        manifest = run and run.manifest
        if leak := leak_into(job.confirm, origin):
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
        is_unchanged = run.manifest == manifest  # another command may have trained it further meanwhile
        _record(run, _judged(job, run, Path(record.candidate), before) if is_unchanged else None, record, answers)
        return verdict


def _run_of(origin: str | Path, job: Job) -> RunFolder | None:
    """Whose look this is. An export has left its run, so it counts for the config's."""
    run = RunFolder.holding(user_path(origin).resolve()) or RunFolder.holding(job.config.run_dir.resolve())
    if run and run.path.name == "sft":
        run = RunFolder.holding(run.path.parent) or run
    return run and run.owner


def _default_incumbent(job: Job, candidate: str | Path, run: RunFolder | None) -> Path | None:
    """None is the model that the config names."""
    path = user_path(candidate).resolve()
    if run and path == run.candidate:
        log.info("The incumbent is the model that this run promoted, in %s.", run.adapter)
        return run.adapter
    own, original = RunFolder(job.config.run_dir.resolve()), job.config.model.adapter or job.config.model.name
    warm = own.warm_start()
    if job.config.sft and warm.adapter.is_dir():
        if is_url(candidate) and not _promoted_in(own):
            cause = "This run promoted nothing over its warm start, so the server may have either model."
            fix = f"For GRPO's, add --incumbent {warm.path}. For the warm start, add --incumbent {original}."
            raise InputError(f"{cause} {fix}")
        # An export of the warm start has been trained on its rows and no others.
        is_an_export = not RunFolder.holding(path) and read_history(path) == read_history(warm.adapter) != set()
        if not (path.is_relative_to(warm.path) or is_an_export):
            log.info("The incumbent is the warm start in %s.", warm.path)
            return warm.adapter
    log.info("The incumbent is %s.", original)
    return None


def _promoted_in(run: RunFolder) -> RunFolder | None:
    """The folder whose verdict promoted the run's model."""
    if champion := run.manifest.get("champion"):
        return run.round(champion)
    verdict = _verdict_of(run)
    return run if run.earlier_promotion.exists() or (verdict and verdict.promoted) else None


def _verdict_of(folder: RunFolder) -> Verdict | None:
    """None also if it is damaged, which a new verdict can mend."""
    with suppress(InputError, ValueError, LookupError, TypeError):
        return folder.read_verdict()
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
    folder = _promoted_in(run) or run.warm_start()
    verdict = _verdict_of(folder)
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


def _record(run: RunFolder, judged: RunFolder | None, record: GateRecord, answers: Sequence[Mapping[str, Any]]) -> None:
    """`judged` takes the verdict as its own, unless it has promoted that model. No verdict is lost."""
    earlier = _verdict_of(judged) if judged else None
    if earlier == record.verdict:
        return
    if judged and not _promoted_in(judged):
        if earlier and not has_record(run, earlier):
            record_gate(run, replace(record, time=judged.manifest["finished"], verdict=earlier))
        judged.write_verdict(record.verdict, answers)
    record_gate(run, record)
    log.info("The verdict is kept in %s.", run.path)
    if run.manifest["status"] != "running":
        leave_report(run.path)


def _judged(job: Job, run: RunFolder, candidate: Path, incumbent: GateEvidence) -> RunFolder | None:
    """The run or its warm start, if that has finished and its own gate would ask this very question."""
    for folder in (run, run.warm_start()):
        manifest = folder.manifest
        if manifest.get("status") != "finished" or manifest["command"] == "improve":
            continue
        start = f"{manifest['model']['name']} {manifest.get('start') or digest(BASE)}"
        if candidate in (folder.path, folder.adapter, folder.model) and incumbent.profile.weights == start:
            stored = folder.read_settings()
            was_gated = stored.get("gate", {}).get("enabled", True)
            return None if was_gated and not _scores_alike(job.config, stored) else folder
    return None


def _scores_alike(config: Config, stored: Mapping[str, Any]) -> bool:
    """Fresh rows may settle a verdict. A laxer metric, guard or prompt may not overturn it."""

    def scoring(one: Config) -> list[Any]:
        return [one.gate, one.rewards, one.env, one.data.system, one.data.prompt, one.sampling.completion_limit]

    try:
        return scoring(Config.model_validate(stored)) == scoring(config)
    except ValidationError:
        return False
