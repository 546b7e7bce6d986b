"""Scores on the watch rows during training. These rows never take part in the gate."""

import logging
from collections.abc import Callable
from typing import Any

from pawl.jobs.exam import Sheet, Sitter
from pawl.jobs.job import Job
from pawl.jobs.progress import number
from pawl.jobs.stage import Stage
from pawl.model.lora import Adapter
from pawl.runs.logs import mean
from pawl.verdict.collapse import collapsed

log = logging.getLogger(__name__)


class Watch:
    def __init__(self, job: Job, stage: Stage, start: Adapter, write: Callable[[str, list[Any]], None]) -> None:
        self._exam, self._stage, self._start, self._write = job.watch, stage, start, write
        self._first: Sheet | None = None
        self.latest: str | None = None

    async def look(self, adapter: Adapter, step: int) -> str | None:
        """Returns how it has collapsed since the start, if it has."""
        exam, stage = self._exam, self._stage
        start, current = Sitter(stage, "start"), Sitter(stage, "watched")
        await stage.sampler.update(current.slot, adapter, step)
        if self._first is None:
            await stage.sampler.update(start.slot, self._start)
        if step and not exam.world.is_repeatable:
            self._first, now = await exam.sit([start, current])
        else:
            self._first = self._first or (await exam.sit([start]))[0]
            (now,) = await exam.sit([current]) if step else [self._first]
        await exam.compare(first := self._first, now)

        means = {measure: mean(scores) for measure, scores in now.scores.items()}
        metrics = {measure.name: means[measure] for measure in exam.measures}
        self._write("watch", [{"step": step, "reward": means[exam.training], "metrics": metrics}])
        scores = ", ".join(
            f"{measure.name} {number(value)}" + (f" (from {number(mean(first.scores[measure]))})" if step else "")
            for measure, value in means.items()
        )
        self.latest = f"{scores} at step {step}"
        log.info("watch: %s, on %d rows", self.latest, len(exam.rows))
        return collapsed(exam.metrics(first, now), exam.answers(first), exam.answers(now), exam.settings.guards)
