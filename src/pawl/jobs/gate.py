"""`pawl gate`: is the candidate better than the incumbent, on rows that neither was trained on?"""

import asyncio
import hashlib
import logging
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from pawl import threads
from pawl.config.load import ConfigSource
from pawl.config.settings import ModelConfig
from pawl.data.keys import likenesses
from pawl.errors import InputError
from pawl.files import user_path
from pawl.jobs.blueprint import Blueprint
from pawl.jobs.exam import Exam, Sheet, Sitter
from pawl.jobs.job import Job, Rewards, Rows, open_job
from pawl.jobs.score_range import scores_on_training_rows
from pawl.jobs.stage import Stage, open_stage
from pawl.model.lora import Adapter, digest, highest_rank
from pawl.model.ordinary_text import ordinary_text_likelihood
from pawl.runs.folder import RunFolder
from pawl.runs.history import among, read_history
from pawl.runs.looks import take_look
from pawl.runs.saved_model import find_model
from pawl.verdict.bounds import enclosing
from pawl.verdict.budget import look_alpha, round_alpha
from pawl.verdict.decision import decide
from pawl.verdict.evidence import Metric
from pawl.verdict.guards import run_guards
from pawl.verdict.record import Verdict

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Evidence:
    """All that the gate knows of one model."""

    sheet: Sheet
    text_logprob: float
    text_tokens: int
    training_scores: Sequence[float]
    """For a deciding metric that states no range."""
    weights: str
    """What tells it from any other model."""


@dataclass(frozen=True)
class Entrant:
    who: str
    stage: Stage
    adapter: Adapter


Contestant = tuple[Blueprint, str | Path | None]
"""Weights, and the adapter over them."""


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

    The incumbent defaults to the config's warm start if that has been trained, or else to the model that it names.
    """
    with open_job(config, overrides, rewards, metrics, rows, eval_rows) as job:
        job.require_held_out_rows()
        if leak := leak_into(job.confirm, candidate):
            raise InputError(f"{leak} Gate it on rows that it has not seen: set data.eval.")
        warm = RunFolder(job.config.run_dir).warm_start()
        if incumbent is None and job.config.sft and warm.adapter.is_dir():
            log.info("The incumbent is the warm start in %s.", warm.path)
            incumbent = warm.adapter
        contestants = [contestant(job, incumbent), contestant(job, candidate)]
        return threads.run(_gate(job, contestants, _run_of(candidate, job)))


def _run_of(candidate: str | Path, job: Job) -> RunFolder | None:
    """Whose look this is. An export has left its run, so it counts for the config's."""
    run = RunFolder.holding(user_path(candidate).resolve()) or RunFolder.holding(job.config.run_dir)
    if run and run.path.parent.name == "rounds":
        return RunFolder.holding(run.path.parent.parent) or run
    return run


async def seated(entrants: Sequence[Entrant]) -> list[Sitter]:
    sitters = [Sitter(entrant.stage.as_exported(), f"examined-{index}") for index, entrant in enumerate(entrants)]
    for sitter, entrant in zip(sitters, entrants, strict=True):
        await sitter.stage.sampler.update(sitter.slot, entrant.adapter)
    return sitters


async def examine(job: Job, entrants: Sequence[Entrant]) -> list[Evidence]:
    exam = job.confirm
    if len(entrants) > 1 and exam.world.is_repeatable:  # one adapter at a time makes for wider batches
        return [evidence for entrant in entrants for evidence in await examine(job, [entrant])]
    sitters = await seated(entrants)
    training_scores = [await scores_on_training_rows(job, sitter) for sitter in sitters]
    log.info("Scoring %s on %s held-out rows.", " and ".join(e.who for e in entrants), f"{len(exam.rows):,}")

    async def evidence(entrant: Entrant, sheet: Sheet, scores: Sequence[float]) -> Evidence:
        stage, tokenizer = entrant.stage, entrant.stage.blueprint.prompter.renderer.tokenizer
        text = 0.0, 1
        if exam.settings.guards.general_ability is not None:
            text = await stage.worker(ordinary_text_likelihood, stage.policy, entrant.adapter, tokenizer)
        weights = f"{stage.blueprint.base.name} {await stage.worker(digest, entrant.adapter)}"
        return Evidence(sheet, *text, scores, weights)

    return [await evidence(*parts) for parts in zip(entrants, await exam.sit(sitters), training_scores, strict=True)]


async def judge(
    job: Job, before: Evidence, after: Evidence, run: RunFolder | None, alpha: float | None = None
) -> Verdict:
    """`run` trained the candidate. Unless `alpha` is given, this is one of its looks, at that look's level."""
    exam, old, new = job.confirm, before.sheet, after.sheet
    await exam.compare(old, new)
    deciding, *others = exam.metrics(old, new)
    notes = []
    if deciding.range is None:
        bounds = enclosing([*before.training_scores, *after.training_scores, *_rewards_in_training(job, run)])
        deciding = replace(deciding, range=bounds)
        notes.append(f"{deciding.name} has no `range`, so {bounds[0]:g} to {bounds[1]:g} was taken from training rows.")
    if alpha is None:
        number, alpha = _look(job, run, deciding, after.weights)
        if number > 1:
            share = f"{alpha:.2g} of the {exam.settings.alpha:g} that they share"
            notes.insert(0, f"This is look {number} at the same held-out rows, so its error rate is {share}.")
    # Both over the incumbent's count, as two models may cut the same text into different tokens.
    text = before.text_logprob / before.text_tokens, after.text_logprob / before.text_tokens
    verdict = decide(
        [deciding, *others],
        run_guards(exam.answers(old), exam.answers(new), exam.settings.guards, text),
        alpha=alpha,
        min_gain=exam.settings.min_gain,
        training=exam.training_evidence(old, new),
        budget=exam.settings.alpha,
    )
    if verdict.promoted and _is_one_problem(exam, old, new):
        reason = "Every held-out episode of each model is the same, so the server's seeds pose one problem."
        verdict = replace(verdict, verdict="inconclusive", reasons=(reason,))
    return replace(verdict, notes=(*notes, *verdict.notes, *_notes(exam)))


def _rewards_in_training(job: Job, run: RunFolder | None) -> Sequence[float]:
    """If the reward that decides is the one that `run` trained on."""
    if run is None or job.confirm.measures[0] is not job.confirm.training:
        return ()
    rewards = job.config.model_dump(mode="json", by_alias=True)["rewards"]
    return run.reward_span if run.read_settings().get("rewards") == rewards else ()


def _look(job: Job, run: RunFolder | None, deciding: Metric, weights: str) -> tuple[int, float]:
    """Its number and its level."""
    settings = job.config.gate
    if run is None:
        return 1, look_alpha(settings.alpha, 1)
    prompts = [likenesses(forms[0])[-1] for forms in job.confirm.measures[0].prompts]
    evidence = repr((weights, deciding.before, deciding.after, deciding.range, settings.min_gain))
    number = take_look(run, prompts, hashlib.sha256(evidence.encode(errors="replace")).hexdigest()[:16])
    if run.manifest["command"] == "improve":  # it takes the place of a round
        return number, round_alpha(settings.alpha, ["inconclusive"] * (number - 1))
    return number, look_alpha(settings.alpha, number)


def _is_one_problem(exam: Exam, *sheets: Sheet) -> bool:
    """A server's problems that open alike are told apart by their seeds, which may change nothing."""
    if any(row.task is None for row in exam.rows):
        return False
    transcripts = ([sheet.groups[id(row)].episodes[0].messages for row in exam.rows] for sheet in sheets)
    return all(messages == played[0] for played in transcripts for messages in played)


def _notes(exam: Exam) -> Iterator[str]:
    if (rows := len(exam.measures[0].rows)) > (prompts := len(exam.measures[0].prompts)):
        yield f"The {rows:,} rows hold {prompts:,} distinct prompts, and each counts once."
    if not exam.world.is_repeatable:
        yield "The server takes no seed, so these problems are fresh resets, and another gate would draw others."
    if exam.training in exam.measures:
        yield "The only metric is the training reward, which cannot reveal reward hacking: see gate.metrics."


def leak_into(exam: Exam, model: str | Path) -> str | None:
    """A sentence about the held-out rows that `model` was trained on, if there are any."""
    rows = list({id(row): row for measure in exam.measures for row in measure.rows}.values())
    seen = among(rows, read_history(model))
    return (
        f"{model} was trained on {len(seen):,} of the {len(rows):,} held-out rows, such as {seen[0].place}."
        if seen
        else None
    )


def contestant(job: Job, name: str | Path | None) -> Contestant:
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
    settings = own.settings.model_copy(update=weights.model_dump(include={"name", "revision", "quantize", "adapter"}))
    if saved.adapter and weights.name != own.settings.name and settings.init_kwargs.get("trust_remote_code"):
        # The adapter's files chose this base, and the user has not.
        log.warning(
            "trust_remote_code does not extend to %s, the base of %s, unless it is model.name.", weights.name, name
        )
        settings = settings.model_copy(update={"init_kwargs": settings.init_kwargs | {"trust_remote_code": False}})
    sampling = own.sampling.model_copy(update={"engine": "builtin"})  # a server has only the config's base
    return Blueprint.of(settings, sampling, job.config.env.max_total_tokens, own.prompter.renderer.now), saved.adapter


def _same_weights(weights: ModelConfig, blueprint: Blueprint) -> bool:
    revisions = (None, blueprint.settings.revision, blueprint.base.revision)
    is_held_alike = weights.quantize in (None, blueprint.base.quantize)
    return weights.name == blueprint.settings.name and weights.revision in revisions and is_held_alike


@asynccontextmanager
async def entered(job: Job, contestants: Mapping[str, Contestant]) -> AsyncIterator[list[Entrant]]:
    """Load them all at once. Those over the same base share one copy of it."""
    adapters = {
        who: threads.on_passing_thread(partial(base.read_adapter, name)) for who, (base, name) in contestants.items()
    }
    rank = highest_rank(*adapters.values())
    if any(base.sampling.engine != "builtin" for base, _ in contestants.values()):
        await asyncio.to_thread(job.check_engine, rank, training=False)
    async with AsyncExitStack() as stack:
        stages: dict[int, Stage] = {}
        for base, _ in contestants.values():
            if id(base) not in stages:
                stages[id(base)] = await stack.enter_async_context(
                    open_stage(base) if stages else job.staged(base, rank)
                )
        yield [Entrant(who, stages[id(base)], adapters[who]) for who, (base, _) in contestants.items()]


async def _gate(job: Job, contestants: Sequence[Contestant], run: RunFolder | None) -> Verdict:
    exam, widest = job.confirm, max((base.dtype for base, _ in contestants), key=lambda dtype: dtype.itemsize)
    widened = {id(base): replace(base, dtype=widest) for base, _ in contestants}
    pair = [(widened[id(base)], adapter) for base, adapter in contestants]
    waiting, found = dict(zip(("the incumbent", "the candidate"), pair, strict=True)), list[Evidence]()
    if len(widened) > 1 and exam.world.is_repeatable:  # two bases need not then be in memory at once
        found = await _examine_alone(job, "the incumbent", waiting.pop("the incumbent"))
    async with entered(job, waiting) as entrants:
        before, after = *found, *await examine(job, entrants)
        return await judge(job, before, after, run)


async def _examine_alone(job: Job, who: str, model: Contestant) -> list[Evidence]:
    async with entered(job, {who: model}) as entrants:
        return await examine(job, entrants)
