import html
import json
import os
import re
import struct
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest
import wandb

import pawl
from pawl.config.load import load_config
from pawl.errors import InputError
from pawl.runs import trackers
from pawl.runs.trackers import check_trackers, open_trackers
from tests.projects import GATE_OFF, lines

KEY = "0123456789abcdef" * 2 + "01234567"
HOSTILE = "![x](pixel.png)\n\n<img src=pixel.png>\r```\n| a | b |\n# title \ud800"
VERDICT = {
    "verdict": "promoted",
    "reasons": ["accuracy improved."],
    "metrics": {"accuracy": {"before": 0.25, "after": 0.75, "gain": 0.5, "low": 0.375, "high": 0.625}},
}


@pytest.fixture(scope="module", autouse=True)
def offline(tmp_path_factory):
    """Nothing leaves the machine. wandb's system monitor is off too, as it can ask a cloud's metadata service."""
    home = str(tmp_path_factory.mktemp("wandb"))
    settings = {"MODE": "offline", "ERROR_REPORTING": "false", "PROJECT": "triage"}
    settings |= dict.fromkeys(["X_DISABLE_STATS", "X_DISABLE_META", "X_DISABLE_MACHINE_INFO"], "true")
    settings |= dict.fromkeys(["CACHE_DIR", "CONFIG_DIR", "DATA_DIR", "ARTIFACT_DIR"], home)
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("WANDB_")]:
            patch.delenv(name)
        for name, value in settings.items():
            patch.setenv(f"WANDB_{name}", value)
        yield
        wandb.teardown()


def config_for(*names):
    run = {"name": "v8", "report_to": list(names)}
    return load_config({"model": {"name": "m"}, "rewards": [{"use": "exact_match"}], "run": run}, ())


def log_steps(to, steps, offset=0):
    for step in steps:
        rollouts = (
            {
                "step": step,
                "group": group,
                "messages": ({"role": "user", "content": "Say it."}, {"role": "assistant", "content": HOSTILE}),
                "opening": 1,
                "rewards": {"judge": reward},
                "reward": reward,
                "advantage": reward,
                "notes": {"judge/reasons": "Terse."},
            }
            for group in range(6)
            for reward in (0.5, None)
        )
        to.append("rollouts", rollouts)
        to.append("metrics", [{"step": step, "reward": offset + step / 4, "kl": None, "grad_norm": float("nan")}])


@pytest.fixture(scope="module")
def resumed(tmp_path_factory, offline):
    """A run that fails after step 3, and is resumed from its checkpoint at step 2."""
    folder, config = tmp_path_factory.mktemp("run"), config_for("wandb", "tensorboard")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("WANDB_API_KEY", KEY)
        with pytest.raises(ZeroDivisionError), open_trackers(config, folder) as first:
            first.append("watch", [{"step": 0, "reward": 0.125, "metrics": {"accuracy": 0.25}}])
            log_steps(first, [1, 2, 3])
            raise ZeroDivisionError
        with open_trackers(config, folder, step=2) as second:
            log_steps(second, [3, 4], offset=10)
            second.verdict(VERDICT)
    return folder


@dataclass
class WandbRun:
    """What `wandb sync` would upload: wandb's own records, which it frames as a LevelDB log."""

    folder: Path

    def records(self, kind):
        from wandb.proto.wandb_internal_pb2 import Record

        data, position, pending = next(self.folder.glob("*.wandb")).read_bytes(), 7, b""
        while position + 7 <= len(data):
            if (left := -position % 32768) in range(1, 7):
                position += left
                continue
            _, length, part = struct.unpack_from("<IHB", data, position)
            pending += data[position + 7 : (position := position + 7 + length)]
            if part in (1, 4):  # whole, or the last of several
                if (record := Record.FromString(pending)).HasField(kind):
                    yield getattr(record, kind)
                pending = b""

    def values(self, kind, field):
        return [
            {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in getattr(record, field)}
            for record in self.records(kind)
        ]


@pytest.fixture
def wandb_runs(resumed):
    return [WandbRun(folder) for folder in sorted(resumed.glob("wandb/offline-run-*"))]


@pytest.fixture
def events(resumed):
    from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator

    return EventAccumulator(str(resumed / "tensorboard" / "v8")).Reload()


def test_wandb_gets_the_name_the_project_and_one_id_across_a_resume(wandb_runs):
    first, second = (next(run.records("run")) for run in wandb_runs)
    assert (first.display_name, first.project) == ("v8", "triage")
    assert second.run_id == first.run_id
    assert [next(run.records("exit")).exit_code for run in wandb_runs] == [1, 0]


def test_wandb_leaves_its_key_in_no_file_of_the_run(resumed):
    assert not [file for file in resumed.rglob("*") if file.is_file() and KEY.encode() in file.read_bytes()]


def test_wandb_reads_back_the_metrics_the_settings_and_the_verdict(wandb_runs):
    history = [line for run in wandb_runs for line in run.values("history", "item")]
    rewards = [(line["step"], line["reward"]) for line in history if "reward" in line]
    assert rewards == [(1, 0.25), (2, 0.5), (3, 0.75), (3, 10.75), (4, 11)]
    assert (history[0]["step"], history[0]["watch/accuracy"]) == (0, 0.25)
    assert not any("kl" in line or "grad_norm" in line for line in history)
    assert any(update.get("lora", {}).get("r") == 16 for update in wandb_runs[0].values("config", "update"))
    summary = {key: value for update in wandb_runs[1].values("summary", "update") for key, value in update.items()}
    assert (summary["gate/verdict"], summary["gate/accuracy/low"]) == ("promoted", 0.375)


def test_wandb_reads_back_completions_as_tables_of_the_first_and_last_step(wandb_runs):
    tables = [json.loads(file.read_text()) for file in wandb_runs[0].folder.glob("files/media/table/*.json")]
    first, last = sorted(([dict(zip(t["columns"], row, strict=True)) for row in t["data"]] for t in tables), key=str)
    assert (first[0]["step"], last[0]["step"], len(first)) == (1, 3, 2 * trackers.TABLE_GROUPS)
    assert first[0]["completion"] == HOSTILE.replace("\ud800", "\\ud800")
    assert [row["reward/judge"] for row in first[:2]] == [0.5, None]
    assert (first[0]["prompt"], first[0]["notes"]) == ("Say it.", "judge/reasons: Terse.")


def test_tensorboard_reads_back_one_curve_across_a_resume(events):
    from tensorboard.util.tensor_util import make_ndarray

    def curve(tag):
        return [(event.step, make_ndarray(event.tensor_proto).item()) for event in events.Tensors(tag)]

    assert curve("reward") == [(1, 0.25), (2, 0.5), (3, 10.75), (4, 11)]
    assert curve("watch/accuracy") == [(0, 0.25)]
    assert curve("gate/accuracy/gain") == [(4, 0.5)]
    assert b"promoted: accuracy improved." in curve("gate/verdict")[0][1]


def test_tensorboard_shows_completions_as_a_table_of_plain_text(events):
    from tensorboard.plugins.text.text_plugin import text_array_to_html
    from tensorboard.util.tensor_util import make_ndarray

    tables = events.Tensors("completions")
    page = text_array_to_html(make_ndarray(tables[0].tensor_proto), enable_markdown=True)
    assert [table.step for table in tables] == [1, 4]
    assert set(re.findall(r"<(\w+)", page)) == {"table", "tbody", "tr", "td", "pre", "code"}
    assert "![x](pixel.png)\n\n<img src=pixel.png>" in html.unescape(page)


def test_a_real_run_reaches_both_trackers(project, monkeypatch):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    result = pawl.train(project, "train.max_steps=2", "run.merge=false", "run.report_to=[wandb, tensorboard]")
    rewards = [line["reward"] for line in lines(result.run_dir / "metrics.jsonl")]
    logged = WandbRun(next(result.run_dir.glob("wandb/offline-run-*")))
    events = EventAccumulator(str(result.run_dir / "tensorboard" / "config")).Reload()
    assert [line["reward"] for line in logged.values("history", "item") if "reward" in line] == rewards
    assert [event.value for event in events.Scalars("reward")] == pytest.approx(rewards)
    assert result.verdict.verdict in [update.get("gate/verdict") for update in logged.values("summary", "update")]
    assert "completions" in events.Tags()["tensors"]


def test_a_reward_can_log_to_the_run_s_wandb(project):
    def logging_reward(completions, **_):
        wandb.log({"mine": len(completions)})
        return [len(completion) for completion in completions]

    result = pawl.train(project, "train.max_steps=1", *GATE_OFF, "run.report_to=wandb", rewards=[logging_reward])
    history = WandbRun(next(result.run_dir.glob("wandb/offline-run-*"))).values("history", "item")
    assert [line["mine"] for line in history if "mine" in line] == [8] * 4


def test_a_wandb_run_that_the_caller_began_stays_open(tmp_path):
    with wandb.init(dir=tmp_path) as own:
        with open_trackers(config_for("wandb"), tmp_path / "run") as ours:
            log_steps(ours, [1])
        assert wandb.run is own
        own.log({"later": 1})
    assert len(list(tmp_path.glob("run/wandb/offline-run-*"))) == 1


@pytest.mark.parametrize("broken", ["wandb.init", "wandb.Run.log"])
def test_a_broken_tracker_costs_one_warning_without_the_key_and_the_other_goes_on(
    broken, tmp_path, monkeypatch, caplog
):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    def fail(*_, **__):
        raise RuntimeError(f"bad key {KEY}")

    monkeypatch.setattr(broken, fail)
    monkeypatch.setenv("WANDB_API_KEY", KEY)
    with open_trackers(config_for("wandb", "tensorboard"), tmp_path) as both:
        log_steps(both, [1, 2])
    warnings = [record for record in caplog.records if record.name.startswith("pawl") and record.levelname == "WARNING"]
    (said,) = (record.getMessage() for record in warnings)
    assert "(RuntimeError: bad key ***)" in said
    assert len(EventAccumulator(str(tmp_path / "tensorboard/v8")).Reload().Scalars("reward")) == 2


def test_a_missing_package_is_bad_input_even_beside_a_folder_of_its_name(tmp_path, monkeypatch):
    check_trackers(config := config_for("wandb"))
    (tmp_path / "wandb").mkdir()
    with monkeypatch.context() as patch, pytest.raises(InputError, match=r"pip install 'pawl-rl\[wandb\]'"):
        patch.delitem(sys.modules, "wandb", raising=False)
        patch.setattr(sys, "path", [str(tmp_path)])
        check_trackers(config)


def test_without_trackers_nothing_is_read_or_written(tmp_path):
    unread = iter([{"step": 1}])
    with open_trackers(config_for(), tmp_path) as none:
        none.append("rollouts", unread)
        none.verdict(VERDICT)
    assert list(unread) and not list(tmp_path.iterdir())
