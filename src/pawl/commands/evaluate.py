"""`pawl eval` and `pawl gate`: one model's held-out scores, and whether a candidate is better than the incumbent."""

import hashlib
import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from pawl.commands.audit import failures_unlogged, scores_of_junk
from pawl.commands.models import ModelSource, load_models, resolve_model
from pawl.commands.setup import Job, Rewards, Rows, open_job
from pawl.config.load import ConfigSource
from pawl.data.keys import likenesses
from pawl.errors import InputError, RunError
from pawl.evaluation.evaluate import EvalModel, EvalResult, EvalSet, Metric, evaluate
from pawl.evaluation.guards import run_guards
from pawl.evaluation.stats import enclosing, estimate
from pawl.evaluation.verdict import PairedScores, Verdict, decide, look_alpha, round_alpha
from pawl.files import user_path
from pawl.model.lora import digest
from pawl.model.policy import ordinary_text_likelihood
from pawl.runs.folder import RunFolder, take_look
from pawl.runs.saved_model import among, read_history
from pawl.seeds import row_index
from pawl.types import Row

log = logging.getLogger(__name__)

RANGE_ROWS = 100
"""A deciding metric that states no range gets one from this many training rows, and never from held-out ones."""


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
        result = job.loop.run(_evaluate_one(job, model))
    eval_set, alpha = job.confirm, job.config.gate.alpha
    for metric, scores in result.scores.items():
        if all(score is None for score in scores):
            raise RunError(f"{metric.name} scored none of the {len(scores)} rows. Check what it returns or raises.")

    def summary(scores: Sequence[float | None], metric: Metric) -> Score:
        known = [score for score in scores if score is not None]
        return Score(**asdict(estimate(known, metric.range, alpha)), rows=len(known), unscored=len(scores) - len(known))

    types = eval_set.by_type(result.scores[eval_set.deciding])
    return Evaluation(
        len(eval_set.rows),
        1 - alpha,
        {metric.name: summary(result.scores[metric], metric) for metric in eval_set.metrics},
        {kind: summary(scores, eval_set.deciding) for kind, scores in types.items() if set(scores) != {None}},
    )


async def _evaluate_one(job: Job, model: str | Path | None) -> EvalResult:
    sources = {str(model or "the config's model"): resolve_model(job, model)}
    if any(metric.scorer.compares for metric in job.confirm.metrics):  # a judge that ranks needs a rival
        sources["its rival, the config's model,"] = resolve_model(job, None)
    async with load_models(job, sources) as models:
        return (await evaluate([_as_exported(one) for one in reversed(models)], job.confirm, job.confirm.metrics))[-1]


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
    """Compare two models on the config's held-out rows.

    For a run's `candidate/`, the incumbent defaults to the model that the run promoted. For any other, it is the
    config's warm start if that has been trained, or else the model that the config names.
    """
    with open_job(config, overrides, rewards, metrics, rows, eval_rows) as job:
        job.require_held_out_rows()
        if leak := leak_into(job.confirm, candidate):
            raise InputError(f"{leak} Gate it on rows that it has not seen: set data.eval.")
        run = _run_of(candidate, job)
        pair = resolve_model(job, incumbent or _default_incumbent(job, candidate, run)), resolve_model(job, candidate)
        return job.loop.run(_load_and_gate(job, pair, run))


def _default_incumbent(job: Job, candidate: str | Path, run: RunFolder | None) -> Path | None:
    """None is the model that the config names."""
    if run and user_path(candidate).resolve() == run.candidate:
        log.info("The incumbent is the model that this run promoted, in %s.", run.adapter)
        return run.adapter
    warm = RunFolder(job.config.run_dir).warm_start()
    if job.config.sft and warm.adapter.is_dir():
        log.info("The incumbent is the warm start in %s.", warm.path)
        return warm.adapter
    log.info("The incumbent is %s.", job.config.model.adapter or job.config.model.name)
    return None


async def _load_and_gate(job: Job, pair: Sequence[ModelSource], run: RunFolder | None) -> Verdict:
    widest = max((spec.dtype for spec, _ in pair), key=lambda dtype: dtype.itemsize)
    widened = {spec: replace(spec, dtype=widest) for spec, _ in pair}
    incumbent, candidate = ((widened[spec], adapter) for spec, adapter in pair)
    sources, known = {"the incumbent": incumbent, "the candidate": candidate}, []
    if len(widened) > 1 and job.confirm.is_repeatable:  # two bases need not then be in memory at once
        known = [await _evidence_alone(job, "the incumbent", sources.pop("the incumbent"))]
    async with load_models(job, sources) as models:
        before, after = await gather_evidence(job, [*known, *models])
    return gate_verdict(job, before, after, run)


async def _evidence_alone(job: Job, name: str, source: ModelSource) -> "GateEvidence":
    async with load_models(job, {name: source}) as models:
        return (await gather_evidence(job, models))[0]


def _run_of(candidate: str | Path, job: Job) -> RunFolder | None:
    """Whose look this is. An export has left its run, so it counts for the config's."""
    run = RunFolder.holding(user_path(candidate).resolve()) or RunFolder.holding(job.config.run_dir)
    return run and run.owner


@dataclass(frozen=True)
class _Profile:
    """What the gate finds out about a model without a held-out row."""

    text_logprob: float
    text_tokens: int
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
            exported = _as_exported(model)
            subjects.append(exported)
            profiles.append(await _profile(job, exported))
    return list(map(GateEvidence, await evaluate(subjects, job.confirm), profiles))


def _as_exported(model: EvalModel) -> EvalModel:
    return replace(model, runtime=model.runtime.as_exported())


async def _profile(job: Job, model: EvalModel) -> _Profile:
    runtime, text = model.runtime, (0.0, 1)
    if job.config.gate.guards.general_ability is not None:
        tokenizer = runtime.spec.renderer.tokenizer
        text = await runtime.model_thread(ordinary_text_likelihood, runtime.policy, model.adapter, tokenizer)
    weights = f"{runtime.spec.base.name} {await runtime.model_thread(digest, model.adapter)}"
    return _Profile(*text, await _scores_on_training_rows(job, model), weights)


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
    tokens = before.profile.text_tokens  # for both, as two models may cut the same text into different tokens
    text = before.profile.text_logprob / tokens, after.profile.text_logprob / tokens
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
    train = job.splits.train
    drawn = [train[row_index(draw, len(train), 0)] for draw in range(min(len(train), RANGE_ROWS))]
    rows = [row for row in drawn if metric.scorer.rewards_for(row)]
    try:
        with failures_unlogged():
            metric.scorer.check(rows)
    except InputError:
        return []
    return rows
