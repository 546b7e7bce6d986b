"""The keys that users' programs read: of `--json`, of a run's files and of the objects that the functions return."""

import dataclasses
import json
from unittest.mock import patch

from typer.testing import CliRunner

import pawl
from pawl.cli.main import app
from tests.projects import lines, write_project

_FILES = ("run.json", "gate.json", "adapter/pawl.json", "audit.json")
_LOGS = ("metrics.jsonl", "rollouts.jsonl", "watch.jsonl", "answers.jsonl", "sft/metrics.jsonl", "scored.jsonl")
_USERS_OWN = ("config", "written", "code", "row", "data", "versions", "findings", "junk", "diagnoses")
"""What is under these depends on the project, or on how its run went."""


def outputs(folder, base):
    config = write_project(folder, base)
    (folder / "demos.csv").write_text("text,completion\n1 bird,Z\n2 birds,ZZ\n")
    (folder / "trl.yaml").write_text("model_name_or_path: a/b\nlearning_rate: 1e-5\n")
    config.write_text(config.read_text() + "sft: {data: demos.csv, max_steps: 1}\nrun: {eval_steps: 8}\n")
    run = folder / "runs" / "config"
    commands = [
        ("init", "tickets", folder / "new"),
        ("check", config, "--gpu", "24"),
        ("check", config, "--time"),
        ("audit", config),
        ("sft", config),
        ("train", config, "train.audit=true"),
        ("eval", config, "--output", run / "scored.jsonl"),
        ("gate", config, "--candidate", run),
        ("improve", config, "run.name=loop", "--rounds", "1"),
        ("sample", run, "1 cat"),
        ("predict", run, folder / "demos.csv", "--output", folder / "predicted.jsonl"),
        ("export", run, folder / "out", "--adapter"),
        ("report", run),
        ("convert", folder / "trl.yaml"),
    ]
    for name, *arguments in commands:
        printed, returned = _run(name, arguments)
        yield from _keys(printed, f"pawl {name} --json: ")
        yield from (f"pawl.{name}().{attribute}" for attribute in _attributes(returned))
    for name in _FILES:
        yield from _keys(json.loads((run / name).read_text()), f"{name}: ")
    for name in _LOGS:
        yield from _keys(lines(run / name), f"{name}: ")
    yield from _keys(lines(folder / "runs/loop/ledger.jsonl"), "ledger.jsonl: ")


def _run(name, arguments):
    """What the command printed, and what its function returned."""
    function, returned = getattr(pawl, name), []

    def noted(*given, **named):
        returned.append(function(*given, **named))
        return returned[0]

    with patch.dict(vars(pawl), {name: noted}):
        result = CliRunner().invoke(app, [name, *map(str, arguments), "--json"], catch_exceptions=False)
    assert result.exit_code in (0, 3), result.output
    return json.loads(result.stdout), returned[0]


def _keys(value, path):
    if isinstance(value, list):
        for item in value:
            yield from _keys(item, path)
    elif isinstance(value, dict):
        for key, item in value.items():
            yield path + key
            if key not in _USERS_OWN:
                yield from _keys(item, f"{path}{key}.")


def _attributes(result):
    if not dataclasses.is_dataclass(result):
        return []
    return [name for name in dir(result) if not name.startswith("_")]
