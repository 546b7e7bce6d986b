"""`pawl improve`: train, gate, promote or roll back, and go again."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from pawl.commands.evidence import GateEvidence, gate_verdict, gate_warm_start, gather_evidence
from pawl.commands.export import write_merged
from pawl.commands.pilot import with_sized_answers
from pawl.commands.setup import Job, Rewards, Rows, open_job
from pawl.commands.train import Start, begun, prepare, resume_point, run_grpo
from pawl.config.load import ConfigSource
from pawl.errors import InputError
from pawl.evaluation.evaluate import EvalModel
from pawl.evaluation.verdict import Outcome, Verdict, round_alpha
from pawl.files import copy_folder, remove_folder
from pawl.model.lora import Adapter, highest_rank
from pawl.runs.checkpoint import TrainState
from pawl.runs.folder import Round, RunFolder, champion, count_looks, next_parent, read_ledger, write_ledger
from pawl.runs.hub import push_run
from pawl.runs.resume import check_resume
from pawl.runtime.model import ModelRuntime, on_first_rank
from pawl.training.checkpointer import begin_run, claimed_and_reported
from pawl.training.distributed.rpc import Workers

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Improvement:
    run_dir: Path
    adapter: Path | None
    """The champion's. None if no round was promoted."""
    model: Path | None
    rounds: Sequence[Round]
    champion: int
    """The round that trained it; 0 for the original model."""
    verdict: Verdict | None
    """The champion against the original. These rows chose the champion, so this flatters it."""
    warm_start: Verdict | None = None
    """If no round was promoted: the warm start against the model before it."""


def improve(
    config: ConfigSource,
    *overrides: str,
    rounds: int,
    patience: int | None = None,
    resume: bool = False,
    rewards: Rewards = None,
    metrics: Rewards = None,
    rows: Rows = None,
    eval_rows: Rows = None,
) -> Improvement:
    """Run up to `rounds` rounds in all, stopping sooner after `patience` in a row without a promotion."""
    if rounds < 1 or (patience is not None and patience < 1):
        raise InputError("--rounds and --patience must each be 1 or more.")

    def run(workers: Workers | None) -> Improvement:
        with open_job(config, overrides, rewards, metrics, rows, eval_rows, trains=True, resume=resume) as job:
            if not job.config.gate.enabled:
                raise InputError("`pawl improve` needs the gate to choose between rounds. Remove gate.enabled: false.")
            job.require_held_out_rows()
            job, folder = replace(job, workers=workers), RunFolder(job.config.run_dir)
            start = prepare(job)
            arguments = ["--rounds", str(rounds), *(["--patience", str(patience)] if patience else [])]
            with claimed_and_reported(folder, "improve", resume, arguments):
                if folder.manifest:
                    # The ledger shares out one error rate over one held-out set, so both stay as they were.
                    held_out = {name: one for name, one in job.splits.hashes().items() if name in ("confirm", "suite")}
                    check_resume(folder, job.config, held_out, job.spec.base.revision, also_fixed=["gate.*"])
                result = job.loop.run(_improve(job, folder, start, rounds, patience or rounds))
        push_run(job.config)
        return result

    return on_first_rank(run)


async def _improve(job: Job, folder: RunFolder, start: Start, rounds: int, patience: int) -> Improvement:
    async with job.load_model(highest_rank(start.first)) as runtime:
        original = await start.adapter(runtime)
        job, runtime = await with_sized_answers(job, runtime, [original])
        begin_run(job.settings, runtime, folder, "improve", job.splits.hashes(), original)
        series = _Series(job, runtime, folder, original)
        await series.publish()  # a kill may have come between the ledger and the merge
        while len(series.rounds) < rounds and len(series.rounds) - champion(series.rounds) < patience:
            log.info("Round %d of %d.", len(series.rounds) + 1, rounds)
            await series.play_round()
            await series.publish()
        best = champion(series.rounds)
        if not best:
            return Improvement(folder.path, None, None, series.rounds, 0, None, await series.warm_start_verdict())
        overall = await series.compare(0, best, job.config.gate.alpha)
        model = folder.model if folder.model.exists() else None
        return Improvement(folder.path, folder.adapter, model, series.rounds, best, overall)


class _Series:
    """The ledger is the record. The champion's `adapter/` and `model/` are copies, brought up to date from it."""

    def __init__(self, job: Job, runtime: ModelRuntime, folder: RunFolder, original: Adapter) -> None:
        self._job, self._runtime, self._folder, self._original = job, runtime, folder, original
        self.rounds = read_ledger(folder.ledger)
        self._evidence: dict[int, GateEvidence] = {}

    async def play_round(self) -> None:
        number, parent, incumbent = len(self.rounds) + 1, next_parent(self.rounds), champion(self.rounds)
        job, folder = self._job_for(number, parent), self._folder.round(number)
        with folder.claimed("train", resume=True):
            verdict = folder.read_verdict()
            if verdict is None:
                beginning = (
                    TrainState(next_draw=self.rounds[-1].next_draw, is_later_round=True)
                    if self.rounds
                    else TrainState()
                )
                point, start = resume_point(job, folder, beginning), await self._adapter_of(parent)
                with begun(job, self._runtime, folder, start, point) as trackers:
                    await run_grpo(job, self._runtime, folder, trackers, start, point)
                    verdict = await self.compare(incumbent, number, job.config.gate.alpha)
                    results = self._evidence[incumbent].result, self._evidence[number].result
                    folder.write_verdict(verdict, job.confirm.transcripts(*results))
                    trackers.verdict(verdict.to_json())
        self.rounds.append(Round(number, parent, incumbent, folder.manifest["next_draw"], verdict))
        write_ledger(self._folder.ledger, self.rounds)
        self._evidence = {key: kept for key, kept in self._evidence.items() if key in (0, champion(self.rounds))}
        log.info("Round %d is %s. %s", number, verdict.verdict, " ".join(verdict.reasons))

    async def publish(self) -> None:
        best, folder = champion(self.rounds), self._folder
        if best == folder.manifest.get("champion", 0):
            return
        source = folder.round(best).adapter
        copy_folder(source, folder.adapter)
        if self._job.config.run.merge:
            await self._runtime.model_thread(write_merged, source, folder.model, self._job.spec.base)
        else:
            remove_folder(folder.model)
        folder.record(champion=best)

    async def compare(self, incumbent: int, candidate: int, alpha: float) -> Verdict:
        models: list[EvalModel | GateEvidence] = []
        for number in (incumbent, candidate):
            if number in self._evidence and self._job.confirm.is_repeatable:
                models.append(self._evidence[number])
            else:
                name = f"round {number}'s model" if number else "the original model"
                models.append(EvalModel(self._runtime, await self._adapter_of(number), name))
        before, after = await gather_evidence(self._job, models)
        self._evidence |= {incumbent: before, candidate: after}
        return gate_verdict(self._job, before, after, self._folder, alpha)

    async def warm_start_verdict(self) -> Verdict | None:
        warm_start = self._folder.warm_start()
        if warm_start.read_verdict() is None:
            await gate_warm_start(self._job, self._runtime, self._folder, self._evidence.get(0))
        return warm_start.read_verdict()

    async def _adapter_of(self, number: int) -> Adapter:
        return await self._runtime.read_adapter(self._folder.round(number).adapter) if number else self._original

    def _job_for(self, number: int, parent: int) -> Job:
        config = self._job.config
        source = self._folder.round(parent) if parent else self._folder.warm_start()
        gates: list[Outcome] = ["inconclusive"] * count_looks(self._folder)  # each `pawl gate` took a round's share
        changes: dict[str, dict[str, Any]] = {
            "model": {"adapter": str(source.adapter)} if parent or config.sft else {},
            "gate": {"alpha": round_alpha(config.gate.alpha, gates + [round.verdict.verdict for round in self.rounds])},
            "run": {"name": f"{config.run.name}-{number:03d}", "dir": self._folder.round(number).path, "merge": False},
        }
        return replace(self._job, config=config.changed(**changes).model_copy(update={"sft": None}), written=None)
