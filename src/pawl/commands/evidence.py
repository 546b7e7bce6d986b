"""From two models to a verdict, for every command that gates."""

import hashlib
import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from pawl.commands.audit import failures_unlogged, scores_of_junk
from pawl.commands.setup import Job
from pawl.data.keys import likenesses
from pawl.errors import InputError
from pawl.evaluation.evaluate import EvalModel, EvalResult, EvalSet, Metric, evaluate
from pawl.evaluation.guards import run_guards
from pawl.evaluation.stats import enclosing
from pawl.evaluation.verdict import PairedScores, Verdict, decide, look_alpha, round_alpha
from pawl.model.lora import Adapter, digest
from pawl.model.policy import ordinary_text_likelihood
from pawl.runs.folder import RunFolder, now, take_look
from pawl.runs.gates import GateRecord, record_gate
from pawl.runs.hub import EARLIER_PROMOTION
from pawl.runs.saved_model import among, read_history
from pawl.runtime.model import ModelRuntime
from pawl.runtime.served import ServedRuntime
from pawl.seeds import first_drawn
from pawl.types import Row

log = logging.getLogger(__name__)

RANGE_ROWS = 100
"""A deciding metric that states no range gets one from this many training rows, and never from held-out ones."""


@dataclass(frozen=True)
class _Profile:
    """What the gate finds out about a model without a held-out row."""

    text: tuple[float, int] | None
    """Its log-likelihood of ordinary text, and that text's tokens."""
    training_scores: Sequence[float]
    """For a deciding metric that states no range."""
    weights: str
    """What tells it from any other model."""


@dataclass(frozen=True)
class GateEvidence:
    result: EvalResult
    profile: _Profile


async def gather_evidence(job: Job, models: Sequence[EvalModel | GateEvidence]) -> list[GateEvidence]:
    """As in `evaluate`, earlier evidence stands in for its model."""
    subjects: list[EvalModel | EvalResult] = []
    profiles = []
    for model in models:
        if isinstance(model, GateEvidence):
            subjects.append(model.result)
            profiles.append(model.profile)
        else:
            exported = as_exported(model)
            subjects.append(exported)
            profiles.append(await _profile(job, exported))
    return list(map(GateEvidence, await evaluate(subjects, job.confirm), profiles))


def as_exported(model: EvalModel) -> EvalModel:
    return replace(model, runtime=model.runtime.as_exported())


async def _profile(job: Job, model: EvalModel) -> _Profile:
    runtime, text, scores = model.runtime, None, await _scores_on_training_rows(job, model)
    if isinstance(runtime, ServedRuntime):
        return _Profile(text, scores, runtime.sampler.name)
    if job.config.gate.guards.general_ability is not None:
        tokenizer = runtime.spec.renderer.tokenizer
        text = await runtime.model_thread(ordinary_text_likelihood, runtime.policy, model.adapter, tokenizer)
    return _Profile(text, scores, f"{runtime.spec.base.name} {await runtime.model_thread(digest, model.adapter)}")


async def gate_trained(
    job: Job, runtime: ModelRuntime, folders: Sequence[RunFolder], start: Adapter, name: str
) -> Verdict:
    """The gate at the end of training. The run is the last of `folders`, and each gets the verdict."""
    run = folders[-1]
    candidate = EvalModel(runtime, await runtime.read_adapter(run.latest_adapter), name)
    incumbent = EvalModel(runtime, start, "the warm start" if job.config.sft else "the starting model")
    if is_extension := run.candidate.exists():
        incumbent = EvalModel(runtime, await runtime.read_adapter(run.adapter), "the promoted model")
    before, after = await gather_evidence(job, [incumbent, candidate])
    verdict = gate_verdict(job, before, after, run)
    if is_extension:
        verdict = replace(verdict, notes=(*verdict.notes, EARLIER_PROMOTION))
    elif not (verdict.promoted or run.read_promotion()):
        await gate_warm_start(job, runtime, run, before)
    for folder in folders:
        folder.write_verdict(verdict, job.confirm.transcripts(before.result, after.result))
    return verdict


async def gate_warm_start(job: Job, runtime: ModelRuntime, run: RunFolder, known: GateEvidence | None) -> None:
    """Where GRPO has added nothing to a warm start, that may itself be worth having. This is one more look."""
    folder, settings = run.warm_start(), run.read_settings()
    if not settings.get("sft") or folder.read_promotion():
        return
    first = settings["model"]["adapter"]
    warm: EvalModel | GateEvidence = EvalModel(runtime, await runtime.read_adapter(folder.adapter), "the warm start")
    if known and job.confirm.is_repeatable:
        warm = known
    original = EvalModel(runtime, await runtime.read_adapter(first), "the original model")
    before, after = await gather_evidence(job, [original, warm])
    verdict = gate_verdict(job, before, after, run)
    record_gate(run, GateRecord(now(), str(folder.path), first or job.config.model.name, verdict))
    folder.write_verdict(verdict, job.confirm.transcripts(before.result, after.result))


def warm_start_verdict(run: RunFolder) -> Verdict | None:
    """For a run that has promoted nothing of its own."""
    return None if run.read_promotion() else run.warm_start().read_verdict()


def gate_verdict(
    job: Job, before: GateEvidence, after: GateEvidence, run: RunFolder | None, alpha: float | None = None
) -> Verdict:
    """`run` trained the candidate. Unless `alpha` is given, this is one of its looks, at that look's level."""
    eval_set, settings, old, new = job.confirm, job.config.gate, before.result, after.result
    deciding, *others = eval_set.paired(old, new)
    notes = []
    if deciding.range is None:
        seen = [*before.profile.training_scores, *after.profile.training_scores, *_rewards_in_training(job, run)]
        low, high = enclosing(seen)
        deciding = replace(deciding, range=(low, high))
        notes.append(f"{deciding.name} has no `range`, so {low:g} to {high:g} was taken from training rows.")
    if alpha is None:
        number, alpha = _look(job, run, deciding, after.profile.weights)
        if number > 1:
            share = f"{alpha:.2g} of the {settings.alpha:g} that they share"
            notes.insert(0, f"This is look {number} at the same held-out rows, so its error rate is {share}.")
    text = None
    if before.profile.text and after.profile.text:
        tokens = before.profile.text[1]  # for both, as two models may cut the same text into different tokens
        text = before.profile.text[0] / tokens, after.profile.text[0] / tokens
    elif settings.guards.general_ability is not None:
        notes.append("A server gives no likelihood of ordinary text, so the guard general_ability did not run.")
    verdict = decide(
        [deciding, *others],
        run_guards(eval_set.answers(old), eval_set.answers(new), settings.guards, text),
        alpha=alpha,
        min_gain=settings.min_gain,
        training=eval_set.training_reward(old, new),
        budget=settings.alpha,
    )
    if verdict.promoted and _is_one_problem(eval_set, old, new):
        reason = "Every held-out episode of each model is the same, so the server's seeds pose one problem."
        verdict = replace(verdict, verdict="inconclusive", reasons=(reason,))
    return replace(verdict, notes=(*notes, *verdict.notes, *_notes(eval_set)))


def _rewards_in_training(job: Job, run: RunFolder | None) -> Sequence[float]:
    """If the reward that decides is the one that `run` trained on."""
    if run is None or job.confirm.deciding is not job.confirm.training:
        return ()
    rewards = job.config.model_dump(mode="json", by_alias=True)["rewards"]
    return run.reward_span if run.read_settings().get("rewards") == rewards else ()


def _look(job: Job, run: RunFolder | None, deciding: PairedScores, weights: str) -> tuple[int, float]:
    """Its number and its level."""
    settings = job.config.gate
    if run is None:
        return 1, look_alpha(settings.alpha, 1)
    prompts = [likenesses(forms[0])[-1] for forms in job.confirm.deciding.prompts]
    evidence = repr((weights, deciding.before, deciding.after, deciding.range, settings.min_gain))
    run = run.owner
    number = take_look(run, prompts, hashlib.sha256(evidence.encode(errors="replace")).hexdigest()[:16])
    if run.manifest["command"] == "improve":  # it takes the place of a round
        return number, round_alpha(settings.alpha, ["inconclusive"] * (number - 1))
    return number, look_alpha(settings.alpha, number)


def _is_one_problem(eval_set: EvalSet, *results: EvalResult) -> bool:
    """A server's problems that open alike are told apart by their seeds, which may change nothing."""
    if any(row.task is None for row in eval_set.rows):
        return False
    transcripts = ([result.groups[row.key].episodes[0].messages for row in eval_set.rows] for result in results)
    return all(messages == played[0] for played in transcripts for messages in played)


def _notes(eval_set: EvalSet) -> Iterator[str]:
    rows, prompts = len(eval_set.deciding.rows), len(eval_set.deciding.prompts)
    if rows > prompts:
        yield f"The {rows:,} rows hold {prompts:,} distinct prompts, and each counts once."
    if not eval_set.is_repeatable:
        yield "The server takes no seed, so these problems are fresh resets, and another gate would draw others."
    if eval_set.training in eval_set.metrics:
        yield "The only metric is the training reward, which cannot reveal reward hacking: see gate.metrics."


def leak_into(eval_set: EvalSet, model: str | Path) -> str | None:
    """A sentence about the held-out rows that `model` was trained on, if there are any."""
    rows = list({row.key: row for metric in eval_set.metrics for row in metric.rows}.values())
    seen = among(rows, read_history(model))
    if not seen:
        return None
    return f"{model} was trained on {len(seen):,} of the {len(rows):,} held-out rows, such as {seen[0].place}."


async def _scores_on_training_rows(job: Job, model: EvalModel) -> list[float]:
    """What the deciding metric pays one model there, and what it pays the audit's junk. Empty if it has a range."""
    deciding = job.confirm.deciding
    rows = _scorable(job, deciding) if deciding.range is None else []
    if not rows:
        return []
    log.info("%s has no range, so it is first tried on %d training rows.", deciding.name, len(rows))
    metric = replace(deciding, rows=rows)
    eval_set = EvalSet(job.config, job.env_builder, metric, (), job.total_steps, has_types=False)
    with failures_unlogged():
        (result,) = await evaluate([replace(model, name=None)], eval_set)
        scores = list(result.scores.get(metric, ()))
        if eval_set.is_repeatable:
            try:
                scores += await scores_of_junk(job, model, deciding.scorer, rows, eval_set.context)
            except Exception as error:  # junk is no reason to lose a verdict
                log.warning("%s could not be tried on junk. %s", deciding.name, error)
    return [score for score in scores if score is not None]


def _scorable(job: Job, metric: Metric) -> Sequence[Row]:
    """A metric may need columns that only the held-out rows have."""
    drawn = first_drawn(job.splits.train, RANGE_ROWS, seed=0)
    rows = [row for row in drawn if metric.scorer.rewards_for(row)]
    try:
        with failures_unlogged():
            metric.scorer.check(rows)
    except InputError:
        return []
    return rows
