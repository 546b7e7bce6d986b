"""`kill -9` at random moments, each followed by a resume. CI takes a few; for more: `python -m tests.kills 100`."""

import itertools
import logging
import os
import random
import signal
import sys
import tempfile
import threading
import time
from pathlib import Path

from safetensors.torch import load_file

import pawl
from tests import tiny
from tests.processes import forks
from tests.projects import outcome, write_project

COMMANDS = {"train": {}, "sft": {}, "improve": {"rounds": 2}}
SETTINGS = (
    "train.max_steps=4",
    "train.learning_rate=3e-2",
    "run.save_steps=2",
    "run.save_total_limit=1",
    "run.eval_steps=2",
)
_CHANGES = ("open", "os.rename", "os.remove", "os.rmdir", "os.mkdir", "os.truncate", "os.chmod")


def _run(command, config, folder, measured, at_file_event, after_seconds):
    logging.disable()
    events, started = itertools.count(1), time.perf_counter()

    def die():
        os.kill(os.getpid(), signal.SIGKILL)

    def on_event(name, arguments):
        if name in _CHANGES and str(folder) in str(arguments[0]) and next(events) == at_file_event:
            die()

    sys.addaudithook(on_event)
    if after_seconds:
        (timer := threading.Timer(after_seconds, die)).daemon = True
        timer.start()
    getattr(pawl, command)(config, *SETTINGS, f"run.dir={folder}", resume=True, **COMMANDS[command])
    measured[:] = next(events) - 1, time.perf_counter() - started


def run(command, config, folder, at_file_event=None, after_seconds=None):
    """Returns how often it touched the run folder and how long it took, or None if it was killed."""
    arguments = command, config, folder, (measured := forks.Array("d", 2)), at_file_event, after_seconds
    (process := forks.Process(target=_run, args=arguments)).start()
    process.join()
    assert process.exitcode in (0, -signal.SIGKILL), f"{command} failed in {folder}"
    return None if process.exitcode else measured[:]


def everything(folder):
    """Every adapter, log, verdict and merged model under `folder`."""
    adapters = [path.parent for path in folder.rglob("adapter") if path.is_dir()]
    found = {str(run.relative_to(folder)): outcome(run) for run in adapters}
    found |= {str(path.relative_to(folder)): path.read_text() for path in folder.rglob("gate.json")}
    merged = folder / "model/model.safetensors"
    return found | ({name: tensor.tolist() for name, tensor in load_file(merged).items()} if merged.exists() else {})


def kills(command, config, seed, timed=False):
    """Yields, for each kill, its moment and whether the resumed run ended as the unbroken one did."""
    (config.parent / "demos.csv").write_text("text,completion\n1 bird,Z\n2 birds,ZZ\n")
    config = config.with_name(f"{command}.yaml")
    config.write_text(config.with_name("config.yaml").read_text() + "sft: {data: demos.csv, max_steps: 4}")
    unbroken, chance = config.with_name(f"{command}-unbroken"), random.Random(seed)
    events, seconds = run(command, config, unbroken)
    assert command == "sft" or (unbroken / "model").exists(), "there has to be a promotion and a merge to interrupt"
    for number in itertools.count():
        moment = (None, chance.uniform(0, seconds)) if timed and number % 2 else (chance.randint(1, int(events)), None)
        folder = config.with_name(f"{command}-{number}")
        if run(command, config, folder, *moment) is None:
            run(command, config, folder)
            yield moment, everything(folder) == everything(unbroken)


if __name__ == "__main__":
    from tests.kills import kills  # under its own name, so that child processes find it

    with tempfile.TemporaryDirectory() as name:
        project = write_project(Path(name), tiny.save(Path(name) / "base"))
        series = itertools.cycle([(command, kills(command, project, seed=1, timed=True)) for command in COMMANDS])
        results = [(command, *next(one)) for command, one in itertools.islice(series, int(sys.argv[1]))]
    print(f"{sum(same for *_, same in results)} of {len(results)} killed runs ended as the unbroken one.")
    sys.exit(str(differing) if (differing := [result for result in results if not result[-1]]) else 0)
