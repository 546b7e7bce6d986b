"""`pawl train`."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

import typer

import pawl
from pawl.cli.arguments import ConfigFile, Json, Overrides, Resume, check_early
from pawl.cli.results import Parts, judged, paths, quoted, short
from pawl.cli.terminal import NEGATIVE_VERDICT, terminal

if TYPE_CHECKING:
    from pawl.jobs.train import Result


def command(config: ConfigFile, overrides: Overrides = None, resume: Resume = False, json: Json = False) -> None:
    """Train with GRPO, gate the result on held-out rows, and merge it if it is promoted."""
    with terminal(json) as show:
        check_early(config, overrides, resume, "train")
        result = pawl.train(config, *overrides or (), resume=resume)
        gate = result.verdict and result.verdict.to_json()
        show(paths(result) | {"candidate": result.candidate, "gate": gate}, _summary(result))
    raise typer.Exit(NEGATIVE_VERDICT if result.verdict and not result.verdict.promoted else 0)


def _summary(result: Result) -> Parts:
    from pawl.jobs.export import serve_command

    yield f"\nadapter  {short(result.adapter)}"
    yield f"report   {short(result.run_dir / 'report.html')}"
    if result.model:
        yield f"model    {short(result.model)}"
    if result.candidate:
        yield "These are the model that was promoted earlier, which stays until a better one is proven."
        yield f"To take the newer one all the same: pawl export {quoted(result.candidate)} DIR"
    elif result.verdict is None or result.verdict.promoted:
        yield f"try it   pawl sample {quoted(result.run_dir)} PROMPT"
        yield f"serve it {serve_command(Path(short(result.model or result.adapter)))}"
    elif result.model:
        yield "It was promoted under the earlier settings, so it stays."
    else:
        yield f"No model was merged. If you disagree with the verdict: pawl export {quoted(result.run_dir)} DIR"
    if result.verdict:
        yield from judged(result.verdict)
