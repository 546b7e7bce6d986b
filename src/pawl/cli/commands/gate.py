"""`pawl gate`."""

from __future__ import annotations

import shlex
from typing import TYPE_CHECKING, Annotated

import typer

import pawl
from pawl.cli.arguments import MODEL_HELP, ConfigFile, Json, Overrides, load
from pawl.cli.results import Parts, judged
from pawl.cli.terminal import NEGATIVE_VERDICT, terminal

if TYPE_CHECKING:
    from pawl.verdict.record import Verdict


def command(
    config: ConfigFile,
    candidate: Annotated[str, typer.Option(metavar="MODEL", help=MODEL_HELP)],
    overrides: Overrides = None,
    incumbent: Annotated[str | None, typer.Option(metavar="MODEL", help="Default: the config's model.")] = None,
    json: Json = False,
) -> None:
    """Decide whether the candidate is better than the incumbent. Exits 3 unless it is promoted."""
    with terminal(json) as show:
        settings = load(config, overrides)
        verdict = pawl.gate(settings, candidate=candidate, incumbent=incumbent)
        show(verdict.to_json(), _summary(verdict, candidate))
    raise typer.Exit(0 if verdict.promoted else NEGATIVE_VERDICT)


def _summary(verdict: Verdict, candidate: str) -> Parts:
    if not verdict.promoted:
        yield f"If you disagree with the verdict, you can still merge it: pawl export {shlex.quote(candidate)} DIR"
    yield from judged(verdict)
