"""What the commands' summaries have in common."""

from __future__ import annotations

import shlex
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rich.console import RenderableType
from rich.table import Table
from rich.text import Text

from pawl.jobs.progress import excerpt, number, printable

if TYPE_CHECKING:
    from pawl.verdict.paired import Comparison
    from pawl.verdict.record import Verdict

Parts = Iterator[RenderableType]

_COLOURS = {"promoted": "bold green", "inconclusive": "bold yellow", "rejected": "bold red"}


def judged(verdict: Verdict) -> Parts:
    first, *others = verdict.metrics.items()
    rows = [first, *((f"  {name}", result) for name, result in verdict.types.items()), *others]
    rows += [("(training reward)", verdict.training_reward)] if verdict.training_reward else []
    yield ""
    yield table(
        ["held out", "before", "after", "gain", "bounds", "prompts"],
        ([name, *comparison_cells(result)] for name, result in rows),
    )
    for row in verdict.hacking.rows if verdict.hacking else ():
        yield f"\n{row.place}  reward {row.reward_gain:+.2f}, metric {row.metric_gain:+.2f}"
        yield f"  prompt  {excerpt(row.prompt, ending=True)}"
        yield f"  before  {excerpt(row.before)}"
        yield f"  after   {excerpt(row.after)}"
    yield ""
    yield from verdict.notes
    yield Text.assemble((f"{verdict.verdict}: ", _COLOURS[verdict.verdict]), printable("\n".join(verdict.reasons)))


def comparison_cells(result: Comparison) -> list[str]:
    gain = "-" if result.gain is None else f"{result.gain:+.3f}"
    return [
        number(result.before),
        number(result.after),
        gain,
        f"{result.low:+.3f} to {result.high:+.3f}",
        f"{result.rows:,}",
    ]


def table(headers: Sequence[str], rows: Iterable[Sequence[str]]) -> Table:
    table = Table(box=None, pad_edge=False)
    for header in headers:
        table.add_column(header, overflow="fold")
    for row in rows:
        table.add_row(*(Text(printable(cell)) for cell in row))
    return table


def short(path: Path) -> str:
    return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)


def quoted(path: Path) -> str:
    return shlex.quote(short(path))


def paths(result: Any) -> dict[str, Any]:
    return {"run_dir": result.run_dir, "adapter": result.adapter, "model": result.model}
