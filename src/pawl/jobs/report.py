"""`pawl report`: one HTML page about a run, or about several."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from pawl.errors import InputError
from pawl.files import user_path
from pawl.runs.report.page import FILE, Findings, write_page
from pawl.runs.report.reading import read_run


@dataclass(frozen=True)
class Report:
    path: Path
    runs: Sequence[Findings]


def report(*runs: str | Path, output: str | Path | None = None) -> Report:
    """Write the page: by default `report.html` in the run folder, or `comparison.html` here for several runs."""
    folders = list({(path := user_path(run)).resolve(): path for run in runs}.values())
    if not folders:
        raise InputError("Name at least one run folder.")
    read = [read_run(folder) for folder in folders]
    path = user_path(output or (read[0].path / FILE if len(read) == 1 else "comparison.html"))
    if path.suffix.lower() not in (".html", ".htm") or path.is_dir():  # so that a slip cannot replace a log
        raise InputError("The report is one HTML file. Give a file name that ends in .html.", str(path))
    try:
        return Report(path.absolute(), write_page(read, path))
    except OSError as error:
        fix = "Check the permissions, or choose another place with --output."
        raise InputError(
            f"The report cannot be written: {error.strerror}. {fix}", str(error.filename or path)
        ) from None
