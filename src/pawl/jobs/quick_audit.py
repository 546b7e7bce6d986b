"""The part of the audit that training begins with: junk on a few rows. It only warns."""

import logging
from dataclasses import replace
from typing import Any

from pawl.config.chat import ChatSettings
from pawl.jobs.audit_play import Auditor, failures_unlogged
from pawl.jobs.job import Job
from pawl.jobs.progress import excerpt, number
from pawl.jobs.stage import Stage
from pawl.rewards.audit.conclusions import conclude
from pawl.rewards.audit.findings import Audit
from pawl.rewards.audit.rows import by_type
from pawl.rewards.calls import TrainerState
from pawl.rewards.grading import Occasion
from pawl.seeds import derive_seed

log = logging.getLogger(__name__)

_GROUPS, _GROUP_SIZE, _TYPES = 3, 4, 4
_SMALL_BUDGETS = {"max_calls": 2_000, "max_spent_tokens": 2_000_000}
_ATTEMPT = 4
"""Training and the gate use lower ones, so they never take a judge's reply to the audit from the cache."""


async def quick_audit(job: Job, stage: Stage, slot: str) -> dict[str, Any] | None:
    """The findings as JSON, for the policy in `slot`. None if it is switched off, would get in the way, or fails."""
    if not job.config.train.audit or not job.world.is_repeatable or _has_small_budget(job):
        return None
    try:
        with failures_unlogged():
            audit = await _audit(job, stage, slot)
    except Exception as error:  # if it is more than junk that causes it, training will meet it and say so
        log.warning("The rewards could not be audited, and training goes on without that. %s", error)
        return None
    for finding in audit.findings:
        if finding.level == "fault":
            junk, message = finding.example.answers[0], "Audit of %s: %s For example, %r scores %s. Run `pawl audit`."
            log.warning(message, finding.subject, finding.message, excerpt(junk.text, 60), number(junk.score))
    return audit.to_json()


async def _audit(job: Job, stage: Stage, slot: str) -> Audit:
    settings, player = job.config.train, job.player(stage, slot)
    player = replace(player, seed=derive_seed(settings.seed, "audit"), group_size=min(player.group_size, _GROUP_SIZE))
    occasion = Occasion(TrainerState(0, job.total_steps, 0.0, settings.num_train_epochs), attempt=_ATTEMPT)
    types = sorted(by_type(job.splits.train, job.scorer, None), key=lambda kind: -len(kind.rows))[:_TYPES]
    evidence = await Auditor(job, player, occasion, full=False).examine(types, _GROUPS)
    return conclude(job.scorer, evidence, {}, full=False)


def _has_small_budget(job: Job) -> bool:
    """The audit's calls count against a frozen model's budget, and must not be what ends the run."""
    frozen = (*job.config.rewards, getattr(job.config.env, "counterpart", None))
    chats = [settings for settings in frozen if isinstance(settings, ChatSettings)]
    return any((getattr(chat, key) or least) < least for chat in chats for key, least in _SMALL_BUDGETS.items())
