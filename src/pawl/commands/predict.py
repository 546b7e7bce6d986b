"""`pawl predict`: a file of rows in, and the same rows with a model's answers out. Neither is held in memory."""

import hashlib
import json
import logging
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from itertools import islice
from pathlib import Path
from typing import IO, Any

from filelock import FileLock, Timeout

from pawl.commands.loaded import Answer, Model, Prepared, warn_of_cuts
from pawl.data.readers import stream_records
from pawl.data.records import Record, find_column
from pawl.data.writers import json_line, output_path, write_rows
from pawl.errors import InputError
from pawl.files import naming, user_path
from pawl.runs.logs import RowCounter
from pawl.text import count
from pawl.types import SamplingParams

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Prediction:
    output: Path
    rows: int
    column: str
    """Where the answers are: `completion`, unless the rows have one of their own."""
    cut_off: int
    """The answers that reached the limit."""


def predict(
    model: str | Path,
    file: str | Path,
    *,
    output: str | Path,
    resume: bool = False,
    overwrite: bool = False,
    task: str | None = None,
    temperature: float | None = None,
    max_tokens: int | None = None,
    seed: int = 0,
    encoding: str | None = None,
    device: str = "auto",
    trust_remote_code: bool = False,
) -> Prediction:
    """Write each row of `file`, with the model's answer, to `output`."""
    path = output_path(output, overwrite, [file])
    prepared = Prepared(model, task, device, trust_remote_code)
    params = prepared.params(temperature, max_tokens)
    source = str(file) if "://" in str(file) else user_path(file)
    with tempfile.TemporaryFile(dir=path.parent) as copy:
        rows = _Input(copy, stream_records(source, columns=prepared.prompts.columns, encoding=encoding), prepared)
        with _kept_answers(path, _fingerprint(prepared, rows.digest, params, seed), resume) as answers:
            if answers.count < rows.count:
                _answer_the_rest(prepared, rows, answers, params, seed)

            def answered() -> Iterator[dict[str, Any]]:
                for record, answer in zip(rows.records(), answers.read(), strict=True):
                    yield {**record.values, column: answer.text}

            column = "completion"
            while find_column(rows.columns, column):
                column = f"model_{column}"
            write_rows(path, answered)
            cut_off = sum(answer.is_cut_off for answer in answers.read())
    warn_of_cuts(cut_off, params, "--max-tokens")
    return Prediction(path, rows.count, column, cut_off)


def _answer_the_rest(
    prepared: Prepared, rows: "_Input", answers: "_Answers", params: SamplingParams, seed: int
) -> None:
    with Model(prepared) as model:
        kept = f", after the {answers.count:,} that were kept" if answers.count else ""
        log.info("Answering %s%s.", count(rows.count - answers.count, "row"), kept)
        counter = RowCounter(log, rows.count, answers.count)

        def take(answer: Answer) -> None:
            answers.append(answer)
            counter.add()

        left = islice(enumerate(rows.records()), answers.count, None)
        model.stream(((number, prepared.prompts.row(record)) for number, record in left), params, seed, take)


class _Input:
    """Every row is read and checked once, before the weights load, and then kept in a temporary file."""

    def __init__(self, file: IO[bytes], records: Iterable[Record], prepared: Prepared) -> None:
        self._file, self.count, self.columns = file, 0, dict[str, None]()
        hashed = hashlib.sha256()

        def copied() -> Iterator[Record]:
            for record in records:
                self.count += 1
                self.columns |= dict.fromkeys(record.values)
                file.write(json_line({"values": record.values, "place": record.place}).encode())
                yield record

        for row in prepared.checked(copied()):
            hashed.update(json.dumps(row.messages).encode())
        self.digest = hashed.hexdigest()

    def records(self) -> Iterator[Record]:
        self._file.seek(0)
        return (Record(**json.loads(line)) for line in self._file)


def _fingerprint(prepared: Prepared, prompts: str, params: SamplingParams, seed: int) -> str:
    """Of all that decides the answers. A model that has been trained again has other files under the same name."""
    base = prepared.spec.base
    files = sorted(
        file for folder in (prepared.saved.adapter, Path(base.name)) if folder for file in folder.glob("*.*")
    )
    written = [(file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in files]
    decoding = asdict(params) | {"stop_ids": sorted(params.stop_ids)}
    return hashlib.sha256(ascii((base.name, base.revision, written, prompts, decoding, seed)).encode()).hexdigest()


class _Answers:
    """A fingerprint, and then a line for each answer. A kill tears at most the last."""

    def __init__(self, path: Path, file: IO[bytes]) -> None:
        self._path, self._file, self.count = path, file, 0
        end = file.tell()
        for line in iter(file.readline, b""):
            if not line.endswith(b"}\n") or b"\0" in line:
                break
            end, self.count = end + len(line), self.count + 1
        file.truncate(end)

    def append(self, answer: Answer) -> None:
        with naming(self._path):
            self._file.write(json_line(asdict(answer)).encode())
            self._file.flush()
        self.count += 1

    def read(self) -> Iterator[Answer]:
        with self._path.open("rb") as lines:
            yield from (Answer(**json.loads(line)) for line in islice(lines, 1, None))


@contextmanager
def _kept_answers(output: Path, fingerprint: str, resume: bool) -> Iterator[_Answers]:
    """They stay beside the output until that is whole."""
    path, header = output.with_name(f"{output.name}.partial"), f"{fingerprint}\n".encode()
    lock = output.with_name(f".{output.name}.lock")
    try:
        held = FileLock(lock, blocking=False).acquire()
    except Timeout:
        raise InputError("Another process is writing this. Wait, or name another file.", str(output)) from None
    with held:
        try:
            _refuse_other_answers(path, header, resume)
            with path.open("a+b") as file:
                if file.tell() <= len(header):
                    file.truncate(0)
                    file.write(header)
                file.seek(len(header))
                answers = _Answers(path, file)
                try:
                    yield answers
                except BaseException:
                    if answers.count:
                        log.warning("Kept %s. Go on from there with --resume.", count(answers.count, "answer"))
                    raise
            path.unlink()
        finally:
            lock.unlink(missing_ok=True)


def _refuse_other_answers(path: Path, header: bytes, resume: bool) -> None:
    if not path.exists() or path.stat().st_size <= len(header):
        return
    with path.open("rb") as file:
        if file.read(len(header)) != header:
            cause = "This holds answers to other rows, or from another model or other options."
            raise InputError(f"{cause} Repeat the command as it was, or delete this to start again.", str(path))
    if not resume:
        raise InputError(
            "An earlier command left answers here. Add --resume, or delete this to start again.", str(path)
        )
