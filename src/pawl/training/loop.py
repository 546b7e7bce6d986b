"""The training loop. GRPO and the supervised warm start are two sources of batches for it."""

from collections.abc import Awaitable, Callable, Mapping
from contextlib import aclosing
from typing import Any, Protocol

from pawl.seeds import derive_seed
from pawl.training.checkpointer import Checkpointer, StepBatch
from pawl.training.step_size import step_size


class Algorithm(Protocol):
    async def begin(self) -> None:
        """Before the first step of this command."""

    async def next_batch(self) -> StepBatch: ...

    def costs(self) -> Mapping[str, float]:
        """Right after the update: the step's `step_seconds`, and whatever else it spent."""

    async def review(self, metrics: Mapping[str, Any]) -> None:
        """After each step. It may stop the run early, or raise RunError."""

    async def finish(self) -> None:
        """After the last checkpoint, and before the result is chosen."""

    async def aclose(self) -> None: ...


AfterStep = Callable[[Checkpointer], Awaitable[None]]


async def train_loop(algorithm: Algorithm, run: Checkpointer, after_step: AfterStep | None = None) -> None:
    """Train to the end, and leave the adapter in the run's folder."""
    model_thread = run.runtime.model_thread

    def step(batch: StepBatch) -> dict[str, Any]:
        number = run.state.step + 1
        size = step_size(run.settings, number, run.total_steps, run.state.auto_rate)
        seed = derive_seed(run.config.train.seed, "dropout", number)
        if batch.rollouts:
            run.log("rollouts", batch.rollouts)
        run.history.update(batch.row_keys)
        report = run.learner.step(batch.examples, size.learning_rate, seed, run.state.step, size.target_kl)
        return run.end_step(batch, report, {"learning_rate": size.learning_rate, **algorithm.costs()})

    async with run.saving_on_exit(), aclosing(algorithm):
        await algorithm.begin()
        while not run.is_over:
            batch = await algorithm.next_batch()
            metrics = await model_thread(step, batch)
            await algorithm.review(metrics)
            if after_step:
                await after_step(run)
            await run.checkpoint_if_due()
    await algorithm.finish()
    await model_thread(run.save_result)
