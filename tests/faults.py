"""Shows that the tests can fail: `python -m tests.faults [NAME...]`.

Each edit in `faults.toml` brings a known fault back into a copy of `src/`, and its test must then fail.
"""

import argparse
import gc
import importlib
import multiprocessing
import os
import shutil
import sys
import tempfile
import tomllib
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
SOURCE = ROOT / "src/pawl"
FAULTS = tomllib.loads((ROOT / "tests/faults.toml").read_text(encoding="utf-8"))
SECONDS_A_TEST = 60

_SLOW_IMPORTS = ("torch", "transformers.models.llama.modeling_llama", "peft")
_NO_RESULT = (ImportError, SyntaxError, NameError, AttributeError, TypeError, pytest.skip.Exception)
"""But for a skip, these show that an edit no longer fits the code around it."""


def edited(edit):
    """The text of the edit's file, with the fault in it."""
    text = (SOURCE / edit["file"]).read_text(encoding="utf-8")
    if (count := text.count(edit["old"])) != 1:
        raise ValueError(f"{edit['file']} holds {edit['old']!r} {count} times, not once. Update tests/faults.toml.")
    return text.replace(edit["old"], edit["new"])


class _Recorder:
    """A pytest plugin. Each outcome is "passed", "failed" or "no result", with the test and the reason."""

    def __init__(self):
        self.outcomes = []

    def pytest_runtest_makereport(self, item, call):
        if error := call.excinfo:
            state = "failed" if call.when == "call" and not error.errisinstance(_NO_RESULT) else "no result"
            self.outcomes.append((state, item.name, error.exconly().splitlines()[0][:150]))
        elif call.when == "call":
            self.outcomes.append(("passed", item.name, "the test passes"))


def _pytest(tests, folder, results):
    os.chdir(ROOT)
    sys.path.insert(0, str(folder / "src"))
    os.environ["PYTHONPATH"] = sys.path[0]  # for the tests that start a process
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    options = ["--tb=no", "-p", "no:cacheprovider", f"--basetemp={folder / 'tmp'}"]
    code = pytest.main([*tests, *options], plugins=[recorder := _Recorder()])
    has_run = code in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED)
    results.send(recorder.outcomes if has_run else [("no result", "pytest", f"it could not run the tests ({code!r})")])


def run(tests, edit=None):
    """The outcomes of `tests` on a copy of `src/`. This process never imports pawl, so each fork imports its copy."""
    with tempfile.TemporaryDirectory() as name:
        source = shutil.copytree(ROOT / "src", Path(name) / "src")
        if edit:
            (source / "pawl" / edit["file"]).write_text(edited(edit), encoding="utf-8")
        results, sender = multiprocessing.Pipe(duplex=False)
        process = multiprocessing.get_context("fork").Process(target=_pytest, args=(tests, Path(name), sender))
        with sender:
            process.start()
        try:
            return results.recv() if results.poll(SECONDS_A_TEST * len(tests)) else [("no result", "pytest", "it hung")]
        except EOFError:
            return [("no result", "pytest", "it crashed")]
        finally:
            process.kill()
            process.join()


def is_caught(edit):
    outcomes = run([edit["test"]], edit)
    failures = [outcome for outcome in outcomes if outcome[0] == "failed"]
    _, test, reason = (failures or [outcome for outcome in outcomes if outcome[0] != "passed"] or outcomes)[0]
    print(f"  {'caught' if failures else 'NOT CAUGHT'}  {edit['file']}  {test}\n      {reason}", flush=True)
    return bool(failures)


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.faults", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"by default, all of: {', '.join(FAULTS)}")
    names = parser.parse_args().names or list(FAULTS)
    if unknown := [name for name in names if name not in FAULTS]:
        parser.error(f"faults.toml has no {', '.join(unknown)}. --help lists the names.")
    for module in _SLOW_IMPORTS:  # once, and with no computation: torch's threads would not survive a fork
        importlib.import_module(module)
    gc.freeze()

    tests = sorted({edit["test"] for name in names for edit in FAULTS[name]["edits"]})
    if unsound := [f"\n  {test}: {reason}" for state, test, reason in run(tests) if state != "passed"]:
        sys.exit(f"These must pass before any edit:{''.join(unsound)}")
    caught = []
    for name in names:
        print(f"{name}: {FAULTS[name]['about']}", flush=True)
        caught += map(is_caught, FAULTS[name]["edits"])
    print(f"{sum(caught)} of {len(caught)} edits caught, for {len(names)} of {len(FAULTS)} faults.")
    sys.exit(not all(caught))


if __name__ == "__main__":
    main()
