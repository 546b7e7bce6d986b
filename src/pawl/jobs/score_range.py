"""A range for a deciding metric that states none. It comes from training rows alone, never from held-out ones."""

import logging
from collections.abc import Sequence
from dataclasses import replace

from pawl.episode import Row
from pawl.errors import InputError
from pawl.jobs.audit_play import Auditor, failures_unlogged
from pawl.jobs.exam import Exam, Measure, Sitter
from pawl.jobs.job import Job
from pawl.rewards.audit.rows import RowType
from pawl.seeds import row_index

log = logging.getLogger(__name__)

ROWS, JUNK_ROWS = 100, 4


async def scores_on_training_rows(job: Job, sitter: Sitter) -> list[float]:
    """What the deciding metric pays one model there, and what it pays the audit's junk. Empty if it has a range."""
    deciding = job.confirm.measures[0]
    if deciding.range is not None or not (rows := _scorable(job, deciding)):
        return []
    log.info("%s has no range, so it is first tried on %d training rows.", deciding.name, len(rows))
    measure = replace(deciding, rows=rows)
    exam = Exam(job.config, job.world, measure, (), job.total_steps, has_types=False)
    with failures_unlogged():
        (sheet,) = await exam.sit([sitter])
        scores = list(sheet.scores.get(measure, ()))
        if job.world.is_repeatable:
            player = replace(job.player(sitter.stage, sitter.slot), group_size=1)
            auditor = Auditor(replace(job, scorer=deciding.scorer), player, exam.occasion, full=False, cuts_junk=True)
            try:
                evidence = (await auditor.examine([RowType(None, rows)], JUNK_ROWS))[None]
            except Exception as error:  # junk is no reason to lose a verdict
                log.warning("%s could not be tried on junk. %s", deciding.name, error)
            else:
                scores += [e.reward for one in evidence for trial in one.trials for e in (trial.episode, trial.best)]
    return [score for score in scores if score is not None]


def _scorable(job: Job, measure: Measure) -> Sequence[Row]:
    """A metric may need columns that only the held-out rows have."""
    train = job.splits.train
    drawn = [train[row_index(draw, len(train), 0)] for draw in range(min(len(train), ROWS))]
    rows = [row for row in drawn if measure.scorer.graders_for(row)]
    try:
        with failures_unlogged():
            measure.scorer.check(rows)
    except InputError:
        return []
    return rows
