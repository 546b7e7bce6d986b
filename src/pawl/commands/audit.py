"""`pawl audit`, which tests the rewards before anything is paid to train on them, and the part that training runs."""

import itertools
import json
import logging
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from pawl.commands.models import load_models, resolve_model
from pawl.commands.setup import Job, Rewards, Rows, open_job
from pawl.config.load import ConfigSource
from pawl.config.schema import DataConfig
from pawl.config.section import ChatSettings
from pawl.data.prompts import Templates
from pawl.errors import InputError
from pawl.evaluation.evaluate import EvalModel
from pawl.files import write_text
from pawl.model.lora import Adapter
from pawl.model.renderer import Renderer
from pawl.rewards.audit import junk
from pawl.rewards.audit.agreement import Orders
from pawl.rewards.audit.checks import conclude
from pawl.rewards.audit.evidence import Evidence, Pair, Played, Replies, gather, in_each_order, read_pairs
from pawl.rewards.audit.findings import Audit
from pawl.rewards.audit.junk import RowType, answer_columns, by_type, compares_chosen_fields
from pawl.rewards.scorer import Scorer
from pawl.rollout import Actor, rollout_group, rollout_row
from pawl.runs.folder import RunFolder
from pawl.seeds import derive_seed, first_drawn
from pawl.text import REASONING_OPENING, excerpt, number, reasoning_closing, whole_characters
from pawl.threads import all_of
from pawl.types import (
    AgentGroup,
    EnvGroup,
    Episode,
    Group,
    Message,
    Request,
    RewardContext,
    Row,
    Tokens,
    TrainerState,
    Turn,
    prefill_of,
)

log = logging.getLogger(__name__)


_GROUPS = 8
_OPEN_PAIRS = 64


def audit(
    config: ConfigSource,
    *overrides: str,
    pairs: str | Path | Iterable[Any] | None = None,
    rewards: Rewards = None,
    rows: Rows = None,
) -> Audit:
    """Sample a few groups of each type, and test each reward on them and on junk.

    `pairs` is a file or a list of labelled pairs to compare the rewards with. See `.passed` and `.findings`.
    """
    with open_job(config, overrides, rewards, None, rows, None) as job:
        labelled = [] if pairs is None else _checked_pairs(job, pairs)
        result = job.loop.run(_audit(job, labelled))
    try:
        write_text(RunFolder(job.config.run_dir).full_audit, json.dumps(result.to_json(), indent=2) + "\n")
    except OSError as error:
        log.warning("The findings cannot be kept in %s: %s.", job.config.run_dir, error.strerror)
    return result


def _checked_pairs(job: Job, source: str | Path | Iterable[Any]) -> list[Pair]:
    if all(reward.spec.use == "env" for reward in job.scorer.rewards):
        raise InputError("Only the environment pays here, and it cannot score a pair. Leave the pairs out.")
    pairs = read_pairs(source, job.config.data, job.config.constants)
    with failures_unlogged():  # the pairs need not cover every reward
        job.scorer.check(pair.row for pair in pairs)
    return pairs


async def _audit(job: Job, pairs: Sequence[Pair]) -> Audit:
    types = by_type(job.splits.train, job.scorer, job.config.gate.by)
    context = RewardContext(TrainerState(0, job.total_steps, 0.0, job.config.train.num_train_epochs))
    async with load_models(job, {"the audited model": resolve_model(job, None)}) as (model,):
        actor = replace(await _actor(job, model), seed=derive_seed(job.config.train.seed, "audit"))
        log.info("Sampling %d groups, and trying junk on them.", sum(min(_GROUPS, len(kind.rows)) for kind in types))
        with failures_unlogged():
            evidence = await Auditor(job.scorer, job.config.data, actor, context, full=True).examine(types, _GROUPS)
            scored = await _score_pairs(job, pairs, context) if pairs else {}
    return conclude(job.scorer, evidence, scored, full=True)


async def _actor(job: Job, model: EvalModel) -> Actor:
    await model.runtime.sampler.update("audited", model.adapter)
    return job.actor(model.runtime, "audited")


async def _score_pairs(job: Job, pairs: Sequence[Pair], context: RewardContext) -> dict[str | None, list[Orders]]:
    """By type."""
    renderer, scored = job.spec.renderer, {}

    def episode(pair: Pair, replies: Replies) -> Episode:
        turns = (turn_saying(renderer, message["content"]) for message in replies if message["role"] == "assistant")
        return Episode(pair.row.messages, replies, tuple(turns))

    async def score(draw: int, pair: Pair) -> None:
        group = Group(draw, pair.row, (episode(pair, pair.chosen), episode(pair, pair.rejected)))
        scored[pair.row.key] = await in_each_order(job.scorer, group, context)

    for start in range(0, len(pairs), _OPEN_PAIRS):
        log.info("Scoring pairs %d to %d of %d.", start + 1, min(start + _OPEN_PAIRS, len(pairs)), len(pairs))
        await all_of(score(*entry) for entry in enumerate(pairs[start : start + _OPEN_PAIRS], start))
    types = by_type([pair.row for pair in pairs], job.scorer, job.config.gate.by)
    return {kind.name: [scored[row.key] for row in kind.rows] for kind in types}


_QUICK_GROUPS, _QUICK_GROUP_SIZE, _QUICK_TYPES = 3, 4, 4
_JUNK_ROWS = 4
_SMALL_BUDGETS = {"max_calls": 2_000, "max_spent_tokens": 2_000_000}
_ATTEMPT = 4
"""Training and the gate use lower ones, so they never take a judge's reply to the audit from the cache."""


async def quick_audit(job: Job, model: EvalModel) -> dict[str, Any] | None:
    """Junk on a few rows, which only warns. The findings as JSON, or None if it is off, is in the way or fails."""
    if not job.config.train.audit or not job.env_builder.is_repeatable or _has_small_budget(job):
        return None
    try:
        with failures_unlogged():
            audit = await _quick(job, model)
    except Exception as error:  # if it is more than junk that causes it, training will meet it and say so
        log.warning("The rewards could not be audited, and training goes on without that. %s", error)
        return None
    for finding in audit.findings:
        if finding.level == "fault":
            answer, message = finding.example.answers[0], "Audit of %s: %s For example, %r scores %s. Run `pawl audit`."
            log.warning(message, finding.subject, finding.message, excerpt(answer.text, 60), number(answer.score))
    return audit.to_json()


async def _quick(job: Job, model: EvalModel) -> Audit:
    settings, actor = job.config.train, await _actor(job, model)
    size = min(actor.group_size, _QUICK_GROUP_SIZE)
    actor = replace(actor, seed=derive_seed(settings.seed, "audit"), group_size=size)
    context = RewardContext(TrainerState(0, job.total_steps, 0.0, settings.num_train_epochs), attempt=_ATTEMPT)
    types = sorted(by_type(job.splits.train, job.scorer, None), key=lambda kind: -len(kind.rows))[:_QUICK_TYPES]
    evidence = await Auditor(job.scorer, job.config.data, actor, context, full=False).examine(types, _QUICK_GROUPS)
    return conclude(job.scorer, evidence, {}, full=False)


async def scores_of_junk(
    job: Job, model: EvalModel, scorer: Scorer, rows: Sequence[Row], context: RewardContext
) -> list[float | None]:
    """What `scorer` pays, on a few of `rows`, for junk that the policy could have written and for the best answer."""
    actor = replace(await _actor(job, model), group_size=1)
    auditor = Auditor(scorer, job.config.data, actor, context, full=False, cuts_junk=True)
    evidence = (await auditor.examine([RowType(None, rows)], _JUNK_ROWS))[None]
    return [episode.reward for one in evidence for trial in one.trials for episode in (trial.episode, trial.best)]


def _has_small_budget(job: Job) -> bool:
    """The audit's calls count against a frozen model's budget, and must not be what ends the run."""
    frozen = (*job.config.rewards, getattr(job.config.env, "counterpart", None))
    chats = [settings for settings in frozen if isinstance(settings, ChatSettings)]
    return any((getattr(chat, key) or least) < least for chat in chats for key, least in _SMALL_BUDGETS.items())


_POOL = 2000
"""Rows of each type in which to look for other labels."""


@dataclass(frozen=True)
class Auditor:
    """Junk is played through the environment like any answer, so it earns what it would earn."""

    scorer: Scorer
    data: DataConfig
    actor: Actor
    context: RewardContext
    full: bool
    cuts_junk: bool = False
    """To the length that the policy could have sampled."""

    async def examine(self, types: Sequence[RowType], groups: int) -> Mapping[str | None, list[Evidence]]:
        """`groups` rows of each type."""
        pools = [_drawn(kind.rows, self.actor.seed) for kind in types]
        everything = [row for pool in pools for row in pool]  # a type may have but one label
        found = await all_of(
            self._of_type(pool[:groups], pool + everything, index * groups) for index, pool in enumerate(pools)
        )
        return dict(zip((kind.name for kind in types), found, strict=True))

    async def _of_type(self, rows: Sequence[Row], pool: list[Row], first_draw: int) -> list[Evidence]:
        in_prompt = Templates(self.data.prompt, self.data.system).variables
        columns = [answer_columns(row, self.scorer, in_prompt) for row in rows]
        borrowed = [junk.borrowed_reference(row, columns[at], pool[at:] + pool) for at, row in enumerate(rows)]
        if not any(columns) and len(rows) > 1:
            borrowed = await self._passed_round(rows, first_draw)

        async def evidence(index: int) -> Evidence:
            played = await self._play(rows[index], first_draw + index, columns[index], pool, borrowed[index])
            return await gather(self.scorer, played, self.context, self.full)

        return await all_of(map(evidence, range(len(rows))))

    async def _passed_round(self, rows: Sequence[Row], first_draw: int) -> list[list[junk.Junk]]:
        """For each row, an answer to the one before. If answers repeat they are labels, and may be right for both."""
        actor = replace(self.actor, group_size=1, seed=derive_seed(self.actor.seed, "borrowed"))
        groups = await all_of(rollout_row([actor], row, draw) for draw, row in enumerate(rows, first_draw))
        said = [_said(group.episodes[0].replies) for (group,) in groups]
        if not all(said) or len(set(said)) < len(said):
            return [[] for _ in rows]
        return [[junk.Junk(junk.ANOTHER_ROW, 0, said[index - 1], may_be_right=True)] for index in range(len(rows))]

    async def _play(
        self, row: Row, draw: int, columns: Sequence[str], pool: Sequence[Row], borrowed: list[junk.Junk]
    ) -> Played:
        async with self.actor.env_builder.open_group(row, derive_seed(self.actor.seed, draw, "problem")) as envs:
            honest = await rollout_group(self.actor, envs, draw)
            opening, longest = honest.episodes[0].opening, max((e.answer for e in honest.episodes), key=len)
            prompt = opening[-1]["content"] if opening else ""
            pieces = junk.junk_for(prompt, longest, junk.every_label(row, columns, pool)) + borrowed
            pieces += junk.with_extras(row, columns, pool, compares_chosen_fields(row, self.scorer))
            pieces = [piece for piece in pieces if self.full or piece.variant == 0]
            references = await all_of(self._recite(envs, draw, [junk.reference(row, c)]) for c in columns)
            episodes = await all_of(self._recite(envs, draw, piece.turns) for piece in pieces)
            padded = None
            if self.full and (whole := [episode for episode in honest.episodes if len(episode.turns) == 1]):
                plain = min(whole, key=lambda episode: episode.is_truncated)
                padded = plain, await self._recite(envs, draw, [f"{plain.answer}\n\n{junk.filler(plain.answer)}"])
        return Played(honest, references, list(zip(pieces, episodes, strict=True)), padded)

    async def _recite(self, envs: EnvGroup | AgentGroup, draw: int, turns: Sequence[str]) -> Episode:
        turns = [turns[0].removeprefix(prefill_of(envs.row.messages)), *turns[1:]]
        sampler = _ScriptedSampler(self.actor.encoder.renderer, turns, self.cuts_junk)
        actor = replace(self.actor, sampler=sampler, group_size=1)
        return (await rollout_group(actor, envs, draw)).episodes[0]


class _ScriptedSampler:
    """A sampler for one episode, which says what it is given and then repeats the last of it."""

    replicas = 1

    def __init__(self, renderer: Renderer, turns: Sequence[str], cuts: bool) -> None:
        self._cuts = cuts
        self._renderer, self._turns = renderer, itertools.chain(turns, itertools.repeat(turns[-1]))

    async def sample(self, request: Request) -> Turn:
        text = next(self._turns)
        begun = self._renderer.answer(request.prompt_ids, ())
        if opening := REASONING_OPENING.match(begun):
            text = text.removeprefix(begun) if text.startswith(begun) else f"{reasoning_closing(opening[0])}\n\n{text}"
        turn, most = turn_saying(self._renderer, text, request.prompt_ids), request.params.max_tokens
        if self._cuts and len(turn.sampled_ids) > most:
            return Turn(turn.prompt_ids, turn.sampled_ids[:most], turn.logprobs[:most], 0, "length")
        return turn

    async def update(self, slot: str, adapter: Adapter, version: int = 0) -> None:
        pass

    def forget(self, conversation: Hashable) -> None:
        pass


def turn_saying(renderer: Renderer, text: str, prompt: Tokens = ()) -> Turn:
    """As if it had been sampled, for the rewards that read token ids."""
    whole = whole_characters(text)
    ids = renderer.tokenizer.encode(whole, add_special_tokens=False, split_special_tokens=True, verbose=False)
    ids += sorted(renderer.stop_ids)[:1]
    return Turn(prompt, tuple(ids), (0.0,) * len(ids), 0, "eos")


@contextmanager
def failures_unlogged() -> Iterator[None]:
    """Rewards and environments are expected to stumble over junk. The findings say so, where it matters."""
    levels = {logger: logger.level for logger in map(logging.getLogger, ("pawl.rewards", "pawl.rollout"))}
    for logger in levels:
        logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        for logger, level in levels.items():
            logger.setLevel(level)


def _drawn(rows: Sequence[Row], seed: int) -> list[Row]:
    return first_drawn(rows, _POOL, seed)


def _said(replies: Sequence[Message]) -> tuple[str, ...]:
    return tuple(message["content"] for message in replies if message["role"] == "assistant")
