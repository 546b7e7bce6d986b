"""`pawl audit`: test the rewards before paying to train on them."""

import json
import logging
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from pawl import threads
from pawl.config.load import ConfigSource
from pawl.episode import Episode, Group
from pawl.errors import InputError
from pawl.files import write_text
from pawl.jobs.audit_play import Auditor, failures_unlogged, turn_saying
from pawl.jobs.gate import contestant, entered
from pawl.jobs.job import Job, Rewards, Rows, open_job
from pawl.rewards.audit.agreement import Orders
from pawl.rewards.audit.conclusions import conclude
from pawl.rewards.audit.evidence import in_each_order
from pawl.rewards.audit.findings import Audit
from pawl.rewards.audit.pairs import Pair, Replies, read_pairs
from pawl.rewards.audit.rows import by_type
from pawl.rewards.calls import TrainerState
from pawl.rewards.grading import Occasion
from pawl.runs.folder import RunFolder
from pawl.seeds import derive_seed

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
        result = threads.run(_audit(job, labelled))
    try:
        write_text(RunFolder(job.config.run_dir).full_audit, json.dumps(result.to_json(), indent=2) + "\n")
    except OSError as error:
        log.warning("The findings cannot be kept in %s: %s.", job.config.run_dir, error.strerror)
    return result


def _checked_pairs(job: Job, source: str | Path | Iterable[Any]) -> list[Pair]:
    if all(grader.spec.use == "env" for grader in job.scorer.graders):
        raise InputError("Only the environment pays here, and it cannot score a pair. Leave the pairs out.")
    pairs = read_pairs(source, job.config.data, job.config.constants)
    with failures_unlogged():  # the pairs need not cover every reward
        job.scorer.check(pair.row for pair in pairs)
    return pairs


async def _audit(job: Job, pairs: Sequence[Pair]) -> Audit:
    types = by_type(job.splits.train, job.scorer, job.config.gate.by)
    occasion = Occasion(TrainerState(0, job.total_steps, 0.0, job.config.train.num_train_epochs))
    async with entered(job, {"audited": contestant(job, None)}) as (entrant,):
        await entrant.stage.sampler.update(entrant.who, entrant.adapter)
        player = replace(job.player(entrant.stage, entrant.who), seed=derive_seed(job.config.train.seed, "audit"))
        log.info("Sampling %d groups, and trying junk on them.", sum(min(_GROUPS, len(kind.rows)) for kind in types))
        with failures_unlogged():
            evidence = await Auditor(job, player, occasion, full=True).examine(types, _GROUPS)
            scored = await _score_pairs(job, pairs, occasion) if pairs else {}
    return conclude(job.scorer, evidence, scored, full=True)


async def _score_pairs(job: Job, pairs: Sequence[Pair], occasion: Occasion) -> dict[str | None, list[Orders]]:
    """By type."""
    renderer, scored = job.blueprint.prompter.renderer, {}

    def episode(pair: Pair, replies: Replies) -> Episode:
        turns = (turn_saying(renderer, message["content"]) for message in replies if message["role"] == "assistant")
        return Episode(pair.row.messages, replies, tuple(turns))

    async def score(draw: int, pair: Pair) -> None:
        group = Group(draw, pair.row, (episode(pair, pair.chosen), episode(pair, pair.rejected)))
        scored[id(pair.row)] = await in_each_order(job.scorer, group, occasion)

    for start in range(0, len(pairs), _OPEN_PAIRS):
        log.info("Scoring pairs %d to %d of %d.", start + 1, min(start + _OPEN_PAIRS, len(pairs)), len(pairs))
        await threads.all_of(score(*entry) for entry in enumerate(pairs[start : start + _OPEN_PAIRS], start))
    types = by_type([pair.row for pair in pairs], job.scorer, job.config.gate.by)
    return {kind.name: [scored[id(row)] for row in kind.rows] for kind in types}
