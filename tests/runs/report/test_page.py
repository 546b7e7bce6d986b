"""The page in a real browser."""

import json
import re

import pytest
from playwright.sync_api import expect

from pawl.config.raw import format_yaml
from pawl.evaluation.verdict import Exchange, PairedScores, TrainingReward, decide
from pawl.runs.folder import Round, RunFolder, write_ledger
from pawl.runs.gates import GateRecord, record_gate
from tests.projects import lines
from tests.runs.report import folders
from tests.runs.report.browsing import chart, drawn

HOSTILE = (
    "<b>b</b></script><script>window.ran=1</script><img src=x.png onerror='window.ran=1'>"
    '<a href="x.html">a</a><!-- &amp; %{y} {{ 7*7 }} $x$'
)


def test_a_real_run_shows_its_verdict_its_curves_and_its_rollouts(opened, trained):
    metrics, rollouts = (lines(trained.run_dir / name) for name in ("metrics.jsonl", "rollouts.jsonl"))
    result = trained.verdict.metrics["reward"]
    with opened(trained.run_dir) as page:
        expect(page.locator("h1")).to_have_text("Promoted")
        expect(page.locator(".sentence")).to_contain_text(f"bounds of {result.low:+.3f} to {result.high:+.3f}")
        training, *_, gate = drawn(page, "Reward")
        assert training["y"] == pytest.approx([line["reward"] for line in metrics], abs=1e-4)
        assert gate["y"] == pytest.approx([result.before, result.after], abs=1e-4)
        for title in ("Tied groups", "Answer length", "Entropy", "Log-probability gap", "Seconds per step"):
            expect(chart(page, title).locator(".js-line").first).to_be_attached()

        page.select_option("#rollouts [name=step]", "2")
        expect(page.locator(".groups button")).to_have_count(metrics[1]["groups"])
        page.locator(".groups button").first.click()
        page.keyboard.press("ArrowDown")
        second = sorted({line["group"] for line in rollouts if line["step"] == 2})[1]
        group = sorted((line for line in rollouts if line["group"] == second), key=lambda line: -line["reward"])
        answers = {line["messages"][-1]["content"] or "(empty)" for line in group}
        assert set(page.locator(".group .episode .trained pre").all_text_contents()) == answers
        expect(page.locator(".group .episode").first).to_contain_text(f"{group[0]['advantage']:.3f}")

        pairs = lines(trained.run_dir / "answers.jsonl")
        better = sum(pair["after"]["score"] > pair["before"]["score"] for pair in pairs)
        expect(page.locator("#answers")).to_contain_text(f"{len(pairs)} held-out prompts: {better} better")


def test_groups_and_answers_can_be_filtered_on_a_phone_in_the_dark(opened, tmp_path):
    run = folders.write_run(tmp_path / "run", 5, verdict=folders.verdict_of(30, 70))
    scores = [(0, 1)] * 5 + [(1, 0), (1, 1), (None, 1)]
    folders.write_lines(run / "answers.jsonl", (folders.answer_line(n, *pair) for n, pair in enumerate(scores)))
    with opened(run, viewport={"width": 360, "height": 700}, color_scheme="dark") as page:
        rows = page.locator(".groups button")
        expect(rows).to_have_count(10)
        page.select_option("#rollouts [name=type]", "math")
        expect(rows).to_have_count(5)
        expect(page.locator(".group .trained")).to_have_count(4)
        expect(page.locator(".group .episode").first).to_contain_text("Scored 0.75.")
        page.fill("[name=least]", "0.9")
        expect(page.locator(".groups")).to_have_text("No group matches.")
        page.select_option("#rollouts [name=type]", "")
        page.select_option("[name=kind]", "Tied")
        page.fill("#rollouts [name=search]", "STEP 2")
        expect(rows).to_have_text([re.compile("A code question for step 2")])
        expect(page.locator(".group .trained")).to_have_count(0)
        expect(page.locator(".group .episode")).to_have_text([re.compile("4 alike")])

        expect(page.locator("#answers")).to_contain_text("5 better, 1 worse, 1 same score, 1 unscored")
        page.click("#answers .more")
        expect(page.locator("#answers .pair")).to_have_count(8)
        page.select_option("[name=change]", "worse")
        expect(page.locator("#answers .pair")).to_have_text([re.compile(r"Question 5.*Unsure.*An answer")])


def test_runs_are_overlaid_and_an_improvement_shows_its_lineage(opened, tmp_path):
    loop, single = folders.write_improvement(tmp_path / "loop"), folders.write_run(tmp_path / "single", 12)
    with opened(loop, single) as page:
        assert [(curve["name"], curve["x"][-1]) for curve in drawn(page, "Entropy")] == [("loop", 30), ("v1", 12)]
        expect(page.locator(".differences tbody tr")).to_have_text([re.compile(r"train.max_steps\s*0\s*12")])
        expect(page.locator("h1:visible")).to_have_text("Round 1 is the champion")
        expect(page.locator(".lineage g")).to_contain_text(["original", "champion", "rejected"])
        expect(page.locator(".group")).to_contain_text("Step 30, round 3")
        chart(page, "Entropy").get_by_role("button", name="loop").click()
        assert [curve["name"] for curve in drawn(page, "Entropy")] == ["v1"]
        page.select_option("#run", "1")
        expect(page.locator("h1:visible")).to_have_text("Not gated")
        expect(page.locator(".group")).to_contain_text("Step 12")


def test_hostile_text_stays_text_wherever_it_appears(opened, tmp_path):
    paid = TrainingReward(PairedScores("reward", [0] * 50, [1] * 50, (0, 1)), [Exchange(*[HOSTILE] * 4)] * 50)
    verdict = decide([PairedScores(HOSTILE, [1] * 50, [0] * 50, (0, 1), types=[HOSTILE] * 50)], training=paid)
    names = {f"{prefix}/{HOSTILE}": 0 for prefix in ("reward", "task")} | {f"calls/{HOSTILE}": 1, "reward/other": 1}
    run = folders.write_run(tmp_path / "run", 6, verdict=verdict, **names)
    everywhere = dict.fromkeys(["place", "task", "stop_reason"], HOSTILE)
    everywhere |= {"row": {HOSTILE: HOSTILE}, "notes": {HOSTILE: HOSTILE}, "rewards": {HOSTILE: 1, "other": 0}}
    folders.write_lines(run / "rollouts.jsonl", folders.rollout_lines(6, HOSTILE, **everywhere))
    folders.write_lines(run / "answers.jsonl", [folders.answer_line(1, 1, 0, HOSTILE, HOSTILE)])
    example = {"place": HOSTILE, "prompt": HOSTILE, "answers": [{"label": HOSTILE, "text": HOSTILE, "score": None}]}
    finding = dict.fromkeys(["check", "reward", "type", "message", "fix"], HOSTILE) | {"level": "fault"}
    audit = {"groups": 4, "finished": HOSTILE, "findings": [finding | {"example": example}]}
    (run / "audit.json").write_text(json.dumps(audit))
    (run / "config.yaml").write_text(format_yaml({"run": {"name": HOSTILE}, "model": {"name": HOSTILE}}))
    write_ledger(run / "ledger.jsonl", [Round(1, 0, 0, 0, verdict)])
    RunFolder(run).record(status="failed", reason=f"{HOSTILE} \ud800")
    record_gate(RunFolder(run), GateRecord(HOSTILE, HOSTILE, HOSTILE, verdict))

    with opened(run, folders.write_run(tmp_path / "other", 6), viewport={"width": 390, "height": 800}) as page:
        expect(page.locator(".group .episode pre").first).to_have_text(HOSTILE)
        for place in (
            "#runs",
            "#stopped",
            ".gates",
            ".verdict .sentence",
            "#rounds",
            "#diagnoses",
            ".totals",
            "#answers",
            "#audit",
            ".legend",
        ):
            expect(page.locator(place).first).to_contain_text(HOSTILE)
        chart(page, "Reward").locator(".nsewdrag").hover(force=True)
        expect(chart(page, "Reward").locator(".hoverlayer")).to_contain_text(HOSTILE[:30])
        page.fill("#rollouts [name=search]", HOSTILE)
        expect(page.locator(".group mark").first).to_have_text(HOSTILE)
        assert page.evaluate("window.ran") is None
        expect(page.locator("img, main script, main a:not([href^='#']), tspan[style*=bold]")).to_have_count(0)
