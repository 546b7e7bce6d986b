"""`run.report_to`: copying a run's logs to wandb and TensorBoard. A tracker's error costs the run one warning."""

import json
import logging
import math
import os
import re
import secrets
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from importlib.util import find_spec
from itertools import groupby, islice
from pathlib import Path
from typing import Any

from pawl.config.schema import Config
from pawl.endpoint import shown
from pawl.errors import InputError, WarnOnce
from pawl.files import write_text
from pawl.text import abridged
from pawl.usercode import summary

log = logging.getLogger(__name__)

Line = Mapping[str, Any]

TABLE_STEPS = 10
TABLE_GROUPS = 4
MAX_CELL = 10_000
"""Characters."""


def check_trackers(config: Config) -> None:
    for name in config.run.report_to:
        # A folder called `wandb` in the current directory has a spec too, but no origin.
        spec = find_spec(name)
        if not (spec and spec.origin):
            fix = f"Run `pip install 'pawl-rl[{name}]'`, or take it out of run.report_to."
            raise InputError(f"run.report_to names {name}, which is not installed. {fix}")


@contextmanager
def open_trackers(config: Config, folder: Path, step: int = 0) -> Iterator["Trackers"]:
    """`step` is how many steps the run in `folder` has taken already."""
    trackers, failed = Trackers(config, folder.absolute(), step), True
    try:
        yield trackers
        failed = False
    finally:
        trackers.close(failed)


class Trackers:
    def __init__(self, config: Config, folder: Path, step: int) -> None:
        self._step, self._warn_once = step, WarnOnce(log)
        self._unsent_table: dict[str, Any] | None = None
        self._trackers: dict[str, Wandb | TensorBoard] = {}
        for name in dict.fromkeys(config.run.report_to):
            with self._guarded(name):
                kind = Wandb if name == "wandb" else TensorBoard
                settings = config.model_dump(mode="json", by_alias=True)
                self._trackers[name] = kind(folder / name, str(config.run.name), step, settings)
                log.info("%s: %s", name, self._trackers[name].address)

    def append(self, name: str, lines: Iterable[Line]) -> None:
        """The lines that go into `NAME.jsonl`: `metrics`, `watch`, or one step's `rollouts`."""
        if not self._trackers:
            return
        if name != "rollouts":
            for line in lines:
                self._step = line["step"]
                self._call("scalars", step=self._step, values=scalars(name, line))
            return
        groups = islice(groupby(lines, lambda line: line["group"]), TABLE_GROUPS)
        episodes = [line for _, group in groups for line in group]
        step = episodes[0]["step"]
        self._unsent_table = {"step": step, **completions(episodes)}
        if step == 1 or step % TABLE_STEPS == 0:
            self._send_table()

    def verdict(self, verdict: Line) -> None:
        """What goes into `gate.json`."""
        self._call("verdict", step=self._step, values=verdict_summary(verdict))

    def close(self, failed: bool) -> None:
        self._send_table()
        self._call("finish", failed=failed)

    def _send_table(self) -> None:
        if self._unsent_table:
            self._call("table", **self._unsent_table)
        self._unsent_table = None

    def _call(self, method: str, **arguments: Any) -> None:
        for name, tracker in self._trackers.items():
            with self._guarded(name):
                getattr(tracker, method)(**arguments)

    @contextmanager
    def _guarded(self, name: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            cause = shown(summary(error), os.environ.get("WANDB_API_KEY", "").strip())
            self._warn_once("%s failed (%s). The run and its own logs are not affected.", name, cause, kind=name)


class Wandb:
    def __init__(self, folder: Path, name: str, step: int, config: dict[str, Any]) -> None:
        import wandb

        kept = folder / "run-id"
        if not kept.exists():
            write_text(kept, os.environ.get("WANDB_RUN_ID") or secrets.token_hex(6))
        self._table = wandb.Table
        self._run = wandb.init(
            project=os.environ.get("WANDB_PROJECT") or "pawl",
            name=name,
            id=kept.read_text().strip(),
            resume="allow",
            reinit="create_new" if wandb.run else "default",  # a run that the calling program began stays its own
            dir=os.environ.get("WANDB_DIR") or folder.parent,
            settings=wandb.Settings(console="off", quiet=True, login_timeout=1, finish_timeout=60),
        )
        self._run.config.update(config, allow_val_change=True)
        # wandb drops what is logged behind its own step, where a resume from a checkpoint would be.
        self._run.define_metric("*", step_metric="step")
        self.address = f"offline, in {Path(self._run.dir).parent}" if self._run.offline else self._run.url

    def scalars(self, step: int, values: Mapping[str, float]) -> None:
        self._run.log({"step": step, **values})

    def table(self, step: int, columns: list[str], rows: list[list[Any]]) -> None:
        self._run.log({"step": step, "completions": self._table(columns=list(columns), data=rows)})

    def verdict(self, step: int, values: dict[str, str | float]) -> None:
        self._run.summary.update(values)

    def finish(self, failed: bool) -> None:
        self._run.finish(exit_code=int(failed))


class TensorBoard:
    def __init__(self, folder: Path, name: str, step: int, config: dict[str, Any]) -> None:
        from torch.utils.tensorboard import SummaryWriter

        self.address = f"tensorboard --logdir {folder}"
        own_folder = folder / re.sub(r"[^\w.-]|^\.", "_", name)
        self._writer = SummaryWriter(own_folder, purge_step=step + 1 if step else 0)
        self._text(step, "config", _verbatim(json.dumps(config, indent=2)))

    def scalars(self, step: int, values: Mapping[str, float]) -> None:
        for tag, value in values.items():
            self._writer.add_scalar(tag, value, step)
        self._writer.flush()

    def table(self, step: int, columns: list[str], rows: list[list[Any]]) -> None:
        self._text(step, "completions", [[_verbatim(cell) for cell in row] for row in (columns, *rows)])

    def verdict(self, step: int, values: dict[str, str | float]) -> None:
        self.scalars(step, {key: value for key, value in values.items() if not isinstance(value, str)})
        self._text(step, "gate/verdict", _verbatim(f"{values['gate/verdict']}: {values['gate/reasons']}"))

    def finish(self, failed: bool) -> None:
        self._writer.close()

    def _text(self, step: int, tag: str, content: str | list[list[str]]) -> None:
        """`add_text` takes no table."""
        from tensorboard.plugins.text.summary_v2 import text_pb

        assert self._writer.file_writer is not None
        self._writer.file_writer.add_summary(text_pb(tag, content), step)


def _verbatim(cell: str | float | None) -> str:
    """TensorBoard reads text as Markdown, in which an answer could load an image. An indented block stays text."""
    text = "" if cell is None else f"{cell:.4g}" if isinstance(cell, float) else str(cell)
    return "\n".join(f"    {line}" for line in text.splitlines())


def scalars(log: str, line: Line) -> dict[str, float]:
    """The numbers in a line of `metrics.jsonl` or `watch.jsonl`. One that is missing leaves a gap, not a zero."""
    if log == "watch":
        line = {f"watch/{name}": value for name, value in {"reward": line["reward"], **line["metrics"]}.items()}
    return {key: value for key, value in line.items() if key != "step" and _is_number(value)}


def completions(rollouts: Iterable[Line]) -> dict[str, Any]:
    """A table with a row for each episode."""
    lines = list(rollouts)
    names = list(dict.fromkeys(name for line in lines for name in line["rewards"]))
    rows = []
    for line in lines:
        messages, opening = line["messages"], line["opening"]
        numbers = (line["reward"], line["advantage"], *map(line["rewards"].get, names))
        rows.append(
            [line["step"], line["group"], _transcript(messages[:opening]), _transcript(messages[opening:])]
            + [value if _is_number(value) else None for value in numbers]
            + [_cell("\n".join(f"{key}: {note}" for key, note in line["notes"].items()))]
        )
    columns = ["step", "group", "prompt", "completion", "reward", "advantage"]
    return {"columns": [*columns, *(f"reward/{name}" for name in names), "notes"], "rows": rows}


def verdict_summary(verdict: Line) -> dict[str, str | float]:
    return {"gate/verdict": verdict["verdict"], "gate/reasons": _cell("\n".join(verdict["reasons"]))} | {
        f"gate/{name}/{key}": metric[key]
        for name, metric in verdict["metrics"].items()
        for key in ("before", "after", "gain", "low", "high")
        if _is_number(metric[key])
    }


def _transcript(messages: list[Line]) -> str:
    def said(message: Line) -> str:
        calls = [json.dumps(call, ensure_ascii=False, default=str) for call in message.get("tool_calls") or ()]
        return "\n".join(filter(None, [str(message.get("content") or ""), *calls]))

    if len(messages) == 1:
        return _cell(said(messages[0]))
    return _cell("\n\n".join(f"{message['role']}: {said(message)}" for message in messages))


def _cell(text: str) -> str:
    """Both trackers refuse half a surrogate pair."""
    return abridged(text, MAX_CELL).encode(errors="backslashreplace").decode()


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and math.isfinite(value)
