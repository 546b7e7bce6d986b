"""A tracker's own process. Each line that it reads names a method of the tracker, and gives the arguments."""

import json
import os
import re
import secrets
import signal
import sys
import time
import traceback
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from pawl.files import write_text


class Wandb:
    def __init__(self, folder: Path, name: str, step: int, config: dict[str, Any]) -> None:
        import wandb

        if not (kept := folder / "run-id").exists():
            write_text(kept, os.environ.get("WANDB_RUN_ID") or secrets.token_hex(6))
        self._table = wandb.Table
        self._run = wandb.init(
            project=os.environ.get("WANDB_PROJECT") or "pawl",
            name=name,
            id=kept.read_text().strip(),
            resume="allow",
            dir=os.environ.get("WANDB_DIR") or folder.parent,
            settings=wandb.Settings(console="off"),
        )
        self._run.config.update(config, allow_val_change=True)
        # wandb drops what is logged behind its own step, where a resume from a checkpoint would be.
        self._run.define_metric("*", step_metric="step")
        self.address = f"offline, in {Path(self._run.dir).parent}" if self._run.offline else self._run.url

    def scalars(self, step: int, values: Mapping[str, float]) -> None:
        self._run.log({"step": step, **values})

    def table(self, step: int, columns: list[str], rows: list[list[Any]]) -> None:
        self._run.log({"step": step, "completions": self._table(columns=list(columns), data=rows)})

    def verdict(self, step: int, summary: dict[str, str | float]) -> None:
        self._run.summary.update(summary)

    def finish(self, failed: bool) -> None:
        self._run.finish(exit_code=int(failed))


class TensorBoard:
    """Writes events directly, as the usual `SummaryWriter` would load torch a second time."""

    def __init__(self, folder: Path, name: str, step: int, config: dict[str, Any]) -> None:
        from tensorboard.compat.proto.event_pb2 import SessionLog
        from tensorboard.summary.writer.event_file_writer import EventFileWriter

        self.address = f"tensorboard --logdir {folder}"
        self._writer = EventFileWriter(str(folder / re.sub(r"[^\w.-]|^\.", "_", name)))
        # This tells readers to forget the steps that were logged after the checkpoint.
        self._write(step + 1 if step else 0, session_log={"status": SessionLog.START})
        self._text(step, "config", _verbatim(json.dumps(config, indent=2)))

    def scalars(self, step: int, values: Mapping[str, float]) -> None:
        self._write(step, summary={"value": [{"tag": tag, "simple_value": value} for tag, value in values.items()]})

    def table(self, step: int, columns: list[str], rows: list[list[Any]]) -> None:
        self._text(step, "completions", [[_verbatim(cell) for cell in row] for row in (columns, *rows)])

    def verdict(self, step: int, summary: dict[str, str | float]) -> None:
        self.scalars(step, {key: value for key, value in summary.items() if not isinstance(value, str)})
        self._text(step, "gate/verdict", _verbatim(f"{summary['gate/verdict']}: {summary['gate/reasons']}"))

    def finish(self, failed: bool) -> None:
        self._writer.close()

    def _text(self, step: int, tag: str, content: str | list[list[str]]) -> None:
        from tensorboard.plugins.text.summary_v2 import text_pb

        self._write(step, summary=text_pb(tag, content))

    def _write(self, step: int, **fields: Any) -> None:
        from tensorboard.compat.proto.event_pb2 import Event

        self._writer.add_event(Event(wall_time=time.time(), step=step, **fields))
        self._writer.flush()


TRACKERS: dict[str, type[Wandb | TensorBoard]] = {"wandb": Wandb, "tensorboard": TensorBoard}


def _verbatim(cell: str | float | None) -> str:
    """TensorBoard reads text as Markdown, in which an answer could load an image. An indented block stays text."""
    text = "" if cell is None else f"{cell:.4g}" if isinstance(cell, float) else str(cell)
    return "\n".join(f"    {line}" for line in text.splitlines())


def _messages(lines: Iterable[str]) -> Iterable[tuple[str, dict[str, Any]]]:
    """Up to `finish`, which is made up if the run was killed before it could say so."""
    for line in lines:
        if line.endswith("\n"):
            kind, fields = json.loads(line)
            yield kind, fields
            if kind == "finish":
                return
    yield "finish", {"failed": True}


def _without_key(text: str) -> str:
    key = os.environ.get("WANDB_API_KEY", "").strip()
    return text.replace(key, "***") if key else text


def main(name: str, folder: str) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # a scheduler signals every process, and the run has more to send
    replies = os.dup(1)
    os.dup2(2, 1)  # what a library prints goes to the log file

    def say(kind: str, text: str | None) -> None:
        with suppress(OSError):  # what a killed run had sent is still worth logging
            os.write(replies, f"{json.dumps([kind, text])}\n".encode())

    tracker = None
    for kind, fields in _messages(sys.stdin):
        try:
            if kind == "start":
                tracker = TRACKERS[name](Path(folder), **fields)
                say("address", tracker.address)
            elif tracker:
                getattr(tracker, kind)(**fields)
        except Exception as error:
            print(_without_key(traceback.format_exc()), file=sys.stderr)
            say("failure", _without_key(f"{type(error).__name__}: {error}")[:300])


if __name__ == "__main__":
    main(*sys.argv[1:])
