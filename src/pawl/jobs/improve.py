"""`pawl improve`: train, gate, promote or roll back, and go again."""

import logging
import shutil
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from pawl import threads
from pawl.config.load import ConfigSource
from pawl.errors import InputError
from pawl.files import remove_folder, staged_folder
from pawl.jobs.course import begin_run, claimed_and_reported
from pawl.jobs.export import write_merged
from pawl.jobs.gate import Entrant, Evidence, examine, judge
from pawl.jobs.job import Job, Rewards, Rows, open_job
from pawl.jobs.launch import on_first_rank
from pawl.jobs.push import push_run
from pawl.jobs.stage import Stage
from pawl.jobs.train import Start, begun, prepare, resume_point, run_training
from pawl.model.lora import Adapter, highest_rank
from pawl.ranks.calls import Followers
from pawl.runs.checkpoints import Position
from pawl.runs.folder import RunFolder
from pawl.runs.ledger import Round, champion, next_parent, read_ledger, write_ledger
from pawl.runs.looks import count_looks
from pawl.runs.resume import check_resume
from pawl.verdict.budget import round_alpha
from pawl.verdict.record import Outcome, Verdict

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

    def run(followers: Followers | None) -> Improvement:
        with open_job(config, overrides, rewards, metrics, rows, eval_rows, trains=True, resume=resume) as job:
            if not job.config.gate.enabled:
                raise InputError("`pawl improve` needs the gate to choose between rounds. Remove gate.enabled: false.")
            job.require_held_out_rows()
            job, folder = replace(job, followers=followers), RunFolder(job.config.run_dir)
            start = prepare(job)
            with claimed_and_reported(folder, "improve", resume):
                if folder.manifest:
                    # The ledger shares out one error rate over one held-out set, so both stay as they were.
                    held_out = {name: one for name, one in job.splits.hashes().items() if name in ("confirm", "suite")}
                    check_resume(folder, job.config, held_out, job.blueprint.base.revision, also_fixed=["gate.*"])
                result = threads.run(_improve(job, folder, start, rounds, patience or rounds))
        push_run(job.config)
        return result

    return on_first_rank(run)


async def _improve(job: Job, folder: RunFolder, start: Start, rounds: int, patience: int) -> Improvement:
    async with job.staged(rank=highest_rank(start.first)) as stage:
        original = await start.adapter(stage)
        begin_run(job.settings, stage, folder, "improve", job.splits.hashes(), original)
        ladder = _Ladder(job, stage, folder, original)
        await ladder.publish()  # a kill may have come between the ledger and the merge
        while len(ladder.rounds) < rounds and len(ladder.rounds) - champion(ladder.rounds) < patience:
            log.info("Round %d of %d.", len(ladder.rounds) + 1, rounds)
            await ladder.play_round()
            await ladder.publish()
        if not (best := champion(ladder.rounds)):
            return Improvement(folder.path, None, None, ladder.rounds, 0, None)
        overall = await ladder.compare(0, best, job.config.gate.alpha)
        model = folder.model if folder.model.exists() else None
        return Improvement(folder.path, folder.adapter, model, ladder.rounds, best, overall)


class _Ladder:
    """The ledger is the record. The champion's `adapter/` and `model/` are copies, brought up to date from it."""

    def __init__(self, job: Job, stage: Stage, folder: RunFolder, original: Adapter) -> None:
        self._job, self._stage, self._folder, self._original = job, stage, folder, original
        self.rounds = read_ledger(folder.ledger)
        self._evidence: dict[int, Evidence] = {}

    async def play_round(self) -> None:
        number, parent, incumbent = len(self.rounds) + 1, next_parent(self.rounds), champion(self.rounds)
        job, folder = self._job_for(number, parent), self._folder.round(number)
        with folder.claimed("train", resume=True):
            if (verdict := folder.read_verdict()) is None:
                beginning = (
                    Position(next_draw=self.rounds[-1].next_draw, is_later_round=True) if self.rounds else Position()
                )
                point, start = resume_point(job, folder, beginning), await self._adapter_of(parent)
                with begun(job, self._stage, folder, start, point) as trackers:
                    await run_training(job, self._stage, folder, trackers, start, point)
                    verdict = await self.compare(incumbent, number, job.config.gate.alpha)
                    sheets = self._evidence[incumbent].sheet, self._evidence[number].sheet
                    folder.write_verdict(verdict, job.confirm.transcripts(*sheets))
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
        with staged_folder(folder.adapter) as staged:
            shutil.copytree(source, staged, dirs_exist_ok=True)
        if self._job.config.run.merge:
            await self._stage.worker(write_merged, source, folder.model, self._job.blueprint.base)
        else:
            remove_folder(folder.model)
        folder.record(champion=best)

    async def compare(self, incumbent: int, candidate: int, alpha: float) -> Verdict:
        exam = self._job.confirm
        unseen = [n for n in (incumbent, candidate) if n not in self._evidence or not exam.world.is_repeatable]
        entrants = [
            Entrant(f"round {n}'s model" if n else "the original model", self._stage, await self._adapter_of(n))
            for n in unseen
        ]
        if entrants:
            self._evidence |= zip(unseen, await examine(self._job, entrants), strict=True)
        return await judge(self._job, self._evidence[incumbent], self._evidence[candidate], self._folder, alpha)

    async def _adapter_of(self, number: int) -> Adapter:
        return await self._stage.read_adapter(self._folder.round(number).adapter) if number else self._original

    def _job_for(self, number: int, parent: int) -> Job:
        config = self._job.config
        source = self._folder.round(parent) if parent else self._folder.warm_start()
        gates: list[Outcome] = ["inconclusive"] * count_looks(self._folder)  # each `pawl gate` took a round's share
        changes = {
            "model": {"adapter": str(source.adapter)} if parent or config.sft else {},
            "gate": {"alpha": round_alpha(config.gate.alpha, gates + [round.verdict.verdict for round in self.rounds])},
            "run": {"name": f"{config.run.name}-{number:03d}", "dir": self._folder.round(number).path, "merge": False},
        }
        sections = {name: getattr(config, name).model_copy(update=update) for name, update in changes.items()}
        return replace(self._job, config=config.model_copy(update={**sections, "sft": None}), written=None)
