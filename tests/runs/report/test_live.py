"""A report that follows its run, and says how to go on when the run has stopped."""

import itertools
import json
import queue
import re
import shlex
import signal
import threading
import time

import pytest
from playwright.sync_api import expect
from typer.testing import CliRunner

import pawl
from pawl.cli.main import app
from pawl.files import write_text
from pawl.runs.folder import RunFolder
from pawl.runs.report import activity, live
from pawl.runs.report.costs import duration
from pawl.threads import on_calling_thread
from pawl.training.checkpointer import Checkpointer, claimed_and_reported
from pawl.training.step import Learner
from tests.projects import GATE_OFF, lines, manifest, write_project
from tests.rewards.llm.servers import refusal, serving
from tests.runs.report import folders
from tests.runs.report.browsing import PHONE, chart, drawn, steps_in_view, zoom_in

BRIEF = ("train.max_steps=2", "train.prompts_per_step=2", "data.eval_size=4", "run.merge=false")


@pytest.fixture
def eager(monkeypatch):
    monkeypatch.setattr(live, "BEAT", 0.02)
    monkeypatch.setattr(live, "interval_after", lambda *_: 0.2)


@pytest.fixture
def awkward(base, tmp_path):
    """A project with demonstrations, in a folder whose name a shell would split."""
    (folder := tmp_path / "it's a $folder").mkdir()
    (folder / "demos.csv").write_text("text,completion\n1 bird,Z\n2 birds,ZZ\n")
    config = write_project(folder, base)
    config.write_text(config.read_text() + "sft: {data: demos.csv, max_steps: 2}\n")
    return config


def give(command):
    program, *arguments = shlex.split(command)
    result = CliRunner().invoke(app, arguments, catch_exceptions=False)
    assert program == "pawl" and result.exit_code in (0, 3), result.output


def until(condition):
    for _ in range(6000):
        if condition():
            return
        time.sleep(0.01)
    pytest.fail("it never happened")


def test_an_open_page_follows_a_run_to_its_judge_s_failure_and_the_command_there_resumes_it(
    awkward, visited, eager, no_charts, no_pauses, monkeypatch
):
    run_dir, is_down, step = awkward.parent / "runs" / "config", threading.Event(), Learner.step
    permits, failures = threading.Semaphore(1), queue.SimpleQueue()
    monkeypatch.setattr(Learner, "step", lambda *given: permits.acquire(timeout=60) and step(*given))

    def judge(request):
        return refusal(503, "Overloaded") if is_down.is_set() else f"Grade: {1 + len(request.prompt) % 5}"

    def train(url):
        reward = f"rewards.1={{use: judge, name: tone, url: '{url}', model: m, rubric: Good, retries: 0}}"
        try:
            pawl.train(awkward, *BRIEF, reward, "train.max_steps=6", "run.eval_steps=0")
        except pawl.RunError as error:
            failures.put(str(error))

    with serving(judge) as server:
        (training := threading.Thread(target=train, args=(server.url,), daemon=True)).start()
        until((run_dir / "report.html").exists)
        with visited(run_dir / "report.html", **PHONE) as page:
            expect(page.locator(".sentence")).to_have_text(re.compile("The warm start had not ended.*taken 1 step"))
            expect(page.locator("#state")).to_have_text("live")
            permits.release(2)
            expect(page.locator(".sentence")).to_have_text(re.compile("The run had not ended.*taken 1 step"))
            is_down.set()
            permits.release(100)
            expect(page.locator("h1")).to_have_text("Failed")
            training.join()

            error = page.locator(".error")
            expect(error).to_have_text(
                re.compile(f'Reward "tone" at {server.url} failed on .*HTTP 503: Overloaded', re.S)
            )
            assert error.bounding_box()["y"] < 350
            assert 'reward "tone": HTTP 503' in failures.get_nowait()
            (checkpoint,) = (run_dir / "checkpoints").iterdir()
            expect(page.locator(".stop")).to_contain_text(str(checkpoint))
            expect(page.locator("iframe")).to_have_count(0)

            RunFolder(run_dir).record(started="2020-01-01T00:00:00+00:00", seconds=480)
            is_down.clear()
            began = time.monotonic()
            give(page.locator(".command").inner_text())
            assert 480 < manifest(run_dir)["seconds"] < 480.01 + time.monotonic() - began
            assert [line["step"] for line in lines(run_dir / "metrics.jsonl")] == [1, 2, 3, 4, 5, 6]
            page.reload()
            expect(page.locator(".facts")).to_contain_text(f"6 steps{duration(manifest(run_dir)['seconds'])}")
            expect(page.locator(".stop, #state")).to_have_count(0)
            expect(page.locator(".models")).to_contain_text("after the warm start")


def test_a_page_keeps_the_reader_s_place_from_one_edition_to_the_next(visited, one_chart, tmp_path, monkeypatch):
    monkeypatch.setattr("pawl.runs.report.page.ROLLOUT_BYTES", 12_000)
    run = folders.write_run(tmp_path, 40, status="running")
    folders.write_lines(run / "watch.jsonl", [{"step": n, "reward": 0.5, "metrics": {}} for n in (0, 40)])
    with visited(pawl.report(run).path) as page:
        page.click("nav [href='#learning']")
        zoom = zoom_in(page, "Reward")
        chart(page, "Reward").get_by_role("button", name="watch rows").click()
        assert steps_in_view(page, "Reward") == zoom
        page.select_option("#rollouts [name=step]", "40")
        page.fill("#rollouts [name=search]", "question")
        page.locator(".groups button").last.click()
        page.click("text=the row's columns")
        top = page.locator("#rollouts").bounding_box()["y"]

        folders.write_run(run, 70, verdict=folders.verdict_of(30, 70))
        pawl.report(run)
        expect(page.locator("h1")).to_have_text("Promoted")
        expect(page.locator("body")).to_have_attribute("aria-busy", "false")
        assert page.locator("#rollouts").bounding_box()["y"] == pytest.approx(top, abs=2)
        assert steps_in_view(page, "Reward") == zoom
        assert {curve["name"]: curve["x"][-1] for curve in drawn(page, "Reward")} == {"training": 70}
        expect(page.locator("#rollouts [name=search]")).to_have_value("question")
        expect(page.locator(".groups button")).to_have_count(2)
        expect(page.locator(".group")).to_contain_text("A code question for step 40")
        expect(page.locator(".group details[open]")).to_have_count(1)
        expect(page.locator("iframe, #state")).to_have_count(0)

        chart(page, "Reward").locator(".nsewdrag").dblclick(force=True)
        until(lambda: steps_in_view(page, "Reward")[1] >= 70)


def test_a_killed_run_s_page_stops_claiming_to_be_live(visited, no_charts, tmp_path):
    run = folders.write_run(tmp_path, 3, status="running")
    activity.write_heartbeat(RunFolder(run), activity.Invocation("train", (), ""), 480, 15)
    assert folders.page_data(pawl.report(run, output=tmp_path / "copy.html").path)["live"] is None
    with visited(pawl.report(run).path) as page:
        expect(page.locator("#overdue")).to_be_hidden()
        page.evaluate("{ const now = Date.now; Date.now = () => now() + 3600e3; }")
        expect(page.locator("#state")).to_have_text("no updates")
        expect(page.locator("#overdue .command")).to_contain_text("--resume")

        beat = json.loads(RunFolder(run).heartbeat.read_text())
        RunFolder(run).heartbeat.write_text(json.dumps(beat | {"host": "another", "time": beat["time"] - 600}))
        assert pawl.report(run).stops[0].status == "killed"
        expect(page.locator("h1")).to_have_text("Killed")
        expect(page.locator(".facts")).to_contain_text("8.0 min")
        expect(page.locator("iframe")).to_have_count(0)

    RunFolder(run).heartbeat.write_text(json.dumps(beat | {"pid": 2**30}))
    assert pawl.report(run).stops[0].status == "killed"
    with RunFolder(run).claimed("train", resume=True):
        pass
    assert manifest(run)["seconds"] >= 480


@pytest.mark.parametrize(
    ("command", "arguments", "updates", "where", "checkpoint"),
    [
        ("sft", (), 1, "its warm start", "sft/checkpoints/step-000001"),
        ("train", (), 1, "its warm start", "sft/checkpoints/step-000001"),
        ("improve", (), 5, "round 2", "rounds/002/checkpoints/step-000001"),
        ("sweep", ("train.target_kl=0.03,0.1", "data.watch_size=4", *GATE_OFF), 4, "arm ", "step-000001"),
    ],
)
def test_an_interrupted_command_is_resumed_by_the_one_in_its_report(
    command, arguments, updates, where, checkpoint, awkward, no_charts, monkeypatch
):
    save, steps = Checkpointer.checkpoint_if_due, itertools.count(1)
    options = {"rounds": 2} if command == "improve" else {}

    async def interrupted(run):
        if next(steps) == updates:
            await on_calling_thread(lambda: signal.default_int_handler(signal.SIGINT, None))
        await save(run)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Checkpointer, "checkpoint_if_due", interrupted)
        getattr(pawl, command)(awkward, *BRIEF, *arguments, **options)
    moved = (awkward.parent / "runs" / "config").rename(awkward.parent / "moved") if command == "train" else None
    run_dir = moved or awkward.parent / "runs" / "config"
    report = pawl.report(run_dir)
    (stop,) = report.stops
    assert stop.title.startswith(f"The run was interrupted in {where}") and str(stop.checkpoint).endswith(checkpoint)
    assert stop.command in CliRunner().invoke(app, ["report", str(run_dir)]).output
    give(stop.command)
    finished = manifest(run_dir / "sft" if command == "sft" else run_dir)
    assert (finished["command"], finished["status"]) == (command, "finished")
    assert finished["seconds"] >= manifest(run_dir / "sft")["seconds"]
    assert pawl.report(run_dir).stops == []
    if command == "sweep":
        assert pawl.report(run_dir).conclusion.title.endswith("won the sweep")


def test_a_resume_repeats_the_arguments_that_the_settings_do_not_hold(tmp_path, no_charts):
    run = RunFolder(folders.write_run(tmp_path, 1, status="running", command="improve"))
    with pytest.raises(pawl.RunError), claimed_and_reported(run, "improve", True, ["--rounds", "7"]):
        raise pawl.RunError("The server is down.")
    assert pawl.report(tmp_path).stops[0].command.endswith(" --rounds 7 --resume")

    run.config.write_text("rewards: [{use: '<object 0>:mine'}]")
    (stop,) = pawl.report(tmp_path).stops
    assert stop.command is None and "pawl.improve as before, with resume=True" in stop.advice


def test_a_page_that_is_being_written_as_the_run_ends_does_not_replace_the_last(
    tmp_path, eager, no_charts, monkeypatch
):
    run, is_writing = RunFolder(folders.write_run(tmp_path, 1, status="running")), threading.Event()

    def slowly(path, text):
        if threading.current_thread() is not threading.main_thread():
            is_writing.set()
            time.sleep(0.2)
        write_text(path, text)

    monkeypatch.setattr("pawl.runs.report.page.write_text", slowly)
    with claimed_and_reported(run, "train", True):
        assert is_writing.wait(60)
    assert not [thread for thread in threading.enumerate() if thread.name in ("pawl-report", "pawl-heartbeat")]
    assert folders.page_data(run.report)["live"] is None and not run.heartbeat.exists()

    run.record(status="running")
    is_writing.clear()
    monkeypatch.setattr(live, "BEAT", 3600)
    with claimed_and_reported(run, "train", True):
        (by_hand := threading.Thread(target=pawl.report, args=(tmp_path,))).start()
        assert is_writing.wait(60)
    by_hand.join()
    assert folders.page_data(run.report)["live"] is None


def test_the_pages_of_rounds_and_of_a_sweep_are_live_while_no_round_or_arm_is(tmp_path, eager, no_charts):
    loop = RunFolder(folders.write_improvement(tmp_path / "loop"))
    loop.round(3).record(status="finished")
    sweep = RunFolder(folders.write_run(tmp_path / "sweep", 0, status="running", command="sweep"))
    for name in ("1-r=4", "2-r=8"):
        folders.write_run(sweep.arms / name, 2, name)
    for run, command, title in ((loop, "improve", "Round 1 is the champion"), (sweep, "sweep", "No verdict yet")):
        with claimed_and_reported(run, command, True):
            until(run.report.exists)
            assert folders.page_data(run.report)["live"] and f">{title}</h1>" in run.report.read_text()
        assert folders.page_data(run.report)["live"] is None


def test_a_page_that_cannot_be_updated_costs_one_warning(tmp_path, eager, monkeypatch, caplog):
    run, tries = RunFolder(folders.write_run(tmp_path, 1, status="running")), []
    monkeypatch.setattr(live, "rewrite_page", lambda *_: tries.append(1) or 1 / 0)
    with claimed_and_reported(run, "train", True):
        until(lambda: len(tries) > 1)
    assert caplog.text.count("could not be updated") == 1 and manifest(tmp_path)["status"] == "finished"


@pytest.mark.parametrize("cost", [0.01, 0.4, 30])
def test_pages_take_at_most_a_hundredth_of_a_run(cost):
    assert cost / live.interval_after(cost, cost, 0) <= 0.01
