"""The episodes of an audit. Junk is played through the environment like any answer, so it earns what it would earn."""

import itertools
import logging
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

from pawl import reasoning
from pawl.data.prompts import Templates
from pawl.envs.env import Problem
from pawl.episode import Episode, Message, Row, Tokens, Turn
from pawl.jobs.job import Job
from pawl.model.lora import Adapter
from pawl.model.renderer import Renderer
from pawl.rewards.audit import junk
from pawl.rewards.audit.evidence import Evidence, Played, gather
from pawl.rewards.audit.rows import RowType, answer_columns, compares_chosen_fields
from pawl.rewards.grading import Occasion
from pawl.rollout.player import Player
from pawl.sampling.sampler import Request
from pawl.seeds import derive_seed, row_index
from pawl.text import whole_characters
from pawl.threads import all_of

_POOL = 2000
"""Rows of each type in which to look for other labels."""


@dataclass(frozen=True)
class Auditor:
    job: Job
    player: Player
    occasion: Occasion
    full: bool
    cuts_junk: bool = False
    """To the length that the policy could have sampled."""

    async def examine(self, types: Sequence[RowType], groups: int) -> Mapping[str | None, list[Evidence]]:
        """`groups` rows of each type."""
        pools = [_drawn(kind.rows, self.player.seed) for kind in types]
        everything = [row for pool in pools for row in pool]  # a type may have but one label
        found = await all_of(
            self._of_type(pool[:groups], pool + everything, index * groups) for index, pool in enumerate(pools)
        )
        return dict(zip((kind.name for kind in types), found, strict=True))

    async def _of_type(self, rows: Sequence[Row], pool: list[Row], first_draw: int) -> list[Evidence]:
        in_prompt = Templates(self.job.config.data.prompt, self.job.config.data.system).variables
        columns = [answer_columns(row, self.job.scorer, in_prompt) for row in rows]
        borrowed = [junk.borrowed_reference(row, columns[at], pool[at:] + pool) for at, row in enumerate(rows)]
        if not any(columns) and len(rows) > 1:
            borrowed = await self._passed_round(rows, first_draw)

        async def evidence(index: int) -> Evidence:
            played = await self._play(rows[index], first_draw + index, columns[index], pool, borrowed[index])
            return await gather(self.job.scorer, played, self.occasion, self.full)

        return await all_of(map(evidence, range(len(rows))))

    async def _passed_round(self, rows: Sequence[Row], first_draw: int) -> list[list[junk.Junk]]:
        """For each row, an answer to the one before. If answers repeat they are labels, and may be right for both."""
        player = replace(self.player, group_size=1, seed=derive_seed(self.player.seed, "borrowed"))
        groups = await all_of(player.play(row, draw) for draw, row in enumerate(rows, first_draw))
        said = [_said(group.episodes[0].replies) for group in groups]
        if not all(said) or len(set(said)) < len(said):
            return [[] for _ in rows]
        return [[junk.Junk(junk.ANOTHER_ROW, 0, said[index - 1], may_be_right=True)] for index in range(len(rows))]

    async def _play(
        self, row: Row, draw: int, columns: Sequence[str], pool: Sequence[Row], borrowed: list[junk.Junk]
    ) -> Played:
        async with self.player.world.pose(row, derive_seed(self.player.seed, draw, "problem")) as problem:
            honest = await self.player.attempt(problem, draw)
            opening, longest = honest.episodes[0].opening, max((e.answer for e in honest.episodes), key=len)
            prompt = opening[-1]["content"] if opening else ""
            pieces = junk.junk_for(prompt, longest, junk.every_label(row, columns, pool)) + borrowed
            pieces += junk.with_extras(row, columns, pool, compares_chosen_fields(row, self.job.scorer))
            pieces = [piece for piece in pieces if self.full or piece.variant == 0]
            references = await all_of(self._recite(problem, draw, [junk.reference(row, c)]) for c in columns)
            episodes = await all_of(self._recite(problem, draw, piece.turns) for piece in pieces)
            padded = None
            if self.full and (whole := [episode for episode in honest.episodes if len(episode.turns) == 1]):
                plain = min(whole, key=lambda episode: episode.is_truncated)
                padded = plain, await self._recite(problem, draw, [f"{plain.answer}\n\n{junk.filler(plain.answer)}"])
        return Played(honest, references, list(zip(pieces, episodes, strict=True)), padded)

    async def _recite(self, problem: Problem, draw: int, turns: Sequence[str]) -> Episode:
        script = _Script(self.player.prompter.renderer, turns, self.cuts_junk)
        player = replace(self.player, sampler=script, group_size=1)
        return (await player.attempt(problem, draw)).episodes[0]


class _Script:
    """A sampler for one episode, which says what it is given and then repeats the last of it."""

    replicas = 1

    def __init__(self, renderer: Renderer, turns: Sequence[str], cuts: bool) -> None:
        self._cuts = cuts
        self._renderer, self._turns = renderer, itertools.chain(turns, itertools.repeat(turns[-1]))

    async def sample(self, request: Request) -> Turn:
        text = next(self._turns)
        begun = self._renderer.answer(request.prompt_ids, ())
        if opening := reasoning.OPENING.match(begun):
            text = text.removeprefix(begun) if text.startswith(begun) else f"{reasoning.closing(opening[0])}\n\n{text}"
        turn, most = turn_saying(self._renderer, text, request.prompt_ids), request.decoding.max_tokens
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
    levels = {logger: logger.level for logger in map(logging.getLogger, ("pawl.rewards", "pawl.rollout.player"))}
    for logger in levels:
        logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        for logger, level in levels.items():
            logger.setLevel(level)


def _drawn(rows: Sequence[Row], seed: int) -> list[Row]:
    return [rows[row_index(draw, len(rows), seed)] for draw in range(min(len(rows), _POOL))]


def _said(replies: Sequence[Message]) -> tuple[str, ...]:
    return tuple(message["content"] for message in replies if message["role"] == "assistant")
