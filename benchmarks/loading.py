"""Whether the time and memory that rows take to load grow in proportion to the file.

    python -m benchmarks.loading [--rows 1000000] [--formats csv jsonl xlsx]

Each format is loaded with a tenth of the rows and with all of them, each time in a new process. Loading is all that
`pawl train` does before it tokenizes: reading, filling in the template, and splitting.
"""

import argparse
import csv
import json
import multiprocessing
import random
import resource
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from openpyxl import Workbook

from pawl.config.schema import DataConfig
from pawl.data.splits import load_splits

FORMATS = ("csv", "jsonl", "xlsx")
COLUMNS = ("question", "answer")
WORDS = ("how", "many", "apples", "does", "she", "have", "left", "after", "giving", "away", "half", "of", "them")


def rows(count: int) -> Iterator[tuple[str, int]]:
    rng = random.Random(0)
    for number in range(count):
        yield f"{number:08}: {' '.join(rng.choices(WORDS, k=30))}?", rng.randrange(1000)


def write(path: Path, count: int) -> None:
    if path.suffix == ".xlsx":
        book = Workbook(write_only=True)
        sheet = book.create_sheet()
        sheet.append(COLUMNS)
        for row in rows(count):
            sheet.append(row)
        book.save(path)
        return
    with path.open("w", newline="", encoding="utf-8") as file:
        if path.suffix == ".csv":
            csv.writer(file).writerow(COLUMNS)
            csv.writer(file).writerows(rows(count))
        else:
            file.writelines(json.dumps(dict(zip(COLUMNS, row, strict=True))) + "\n" for row in rows(count))


def peak_bytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def load(path: Path) -> tuple[int, float, int]:
    """The rows loaded, the CPU seconds, and how far the process's peak memory rose."""
    memory, start = peak_bytes(), time.process_time()
    splits = load_splits(DataConfig(train=str(path), prompt="Answer this: {{ question }}"), watch=True)
    return len(splits.rows), time.process_time() - start, peak_bytes() - memory


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=FORMATS)
    options = parser.parse_args()

    print("| Format | Rows | File, MB | CPU, s | µs a row | Memory, MB | Bytes a row |\n|---|---|---|---|---|---|---|")
    fresh = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1)
    with tempfile.TemporaryDirectory() as folder, fresh:
        for suffix in options.formats:
            for size in (options.rows // 10, options.rows):
                write(path := Path(folder, f"rows.{suffix}"), size)
                count, seconds, memory = fresh.submit(load, path).result()
                print(
                    f"| {suffix} | {count:,} | {path.stat().st_size / 1e6:.1f} | {seconds:.1f} "
                    f"| {seconds / count * 1e6:.0f} | {memory / 1e6:.0f} | {memory / count:,.0f} |",
                    flush=True,
                )


if __name__ == "__main__":
    main()
