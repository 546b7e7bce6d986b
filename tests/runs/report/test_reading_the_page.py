"""What the page says of answers, verdicts and comparisons, and how a reader finds their way in it."""

import re
import shutil
from pathlib import Path

import pytest
from playwright.sync_api import expect

from pawl.evaluation.guards import Guard
from pawl.runs.folder import Round, RunFolder, write_ledger
from pawl.runs.gates import GateRecord, record_gate
from tests.runs.report import folders
from tests.runs.report.browsing import PHONE

pytestmark = pytest.mark.usefixtures("no_charts")

LABELS = "Answer with one word: payment, delivery or login."


def ticket_lines(steps):
    """Twenty groups a step. Every prompt lists the labels three times, and one ticket is about a payment."""
    for step in range(1, steps + 1):
        for group in range(20):
            ticket = "A payment (twice!) failed." if (step, group) == (steps, 19) else f"{step} lost boxes, {group}"
            messages = [("system", LABELS), ("user", f"{LABELS} Ticket: {ticket} {LABELS}"), ("assistant", "delivery")]
            line = next(folders.rollout_lines(1)) | {"step": step, "group": 20 * step + group, "opening": 2}
            line |= {"place": f"tickets.csv:{step}{group:02}", "notes": {"judge/reasons": "Rude." * (group == 7)}}
            yield line | {"messages": [{"role": role, "content": text} for role, text in messages]}


def test_search_skips_what_all_prompts_share_and_the_last_step_is_whole(opened, tmp_path, monkeypatch):
    monkeypatch.setattr("pawl.runs.report.page.ROLLOUT_BYTES", 6000)
    run = folders.write_run(tmp_path / "run", 30, groups=20)
    folders.write_lines(run / "rollouts.jsonl", ticket_lines(30))
    with opened(run) as page:
        rows, tally, marks = (page.locator(name) for name in (".groups button", "#rollouts .tally", ".group mark"))
        expect(page.locator("#rollouts .lead")).to_contain_text("of 600 groups: the whole of the last step")
        page.select_option("#rollouts [name=step]", "30")
        expect(rows).to_have_count(20)

        page.locator("#rollouts [name=search]").press("Tab")
        expect(rows.first).to_be_focused()
        page.keyboard.press("End")
        page.keyboard.press("ArrowUp")
        expect(page.locator(".group")).to_contain_text("tickets.csv:3018")
        page.keyboard.press("Shift+Tab")
        expect(page.locator("#rollouts [name=search]")).to_be_focused()
        page.keyboard.press("Tab")
        page.keyboard.press("Tab")
        expect(page.locator(".group summary").first).to_be_focused()
        expect(page.locator("nav [tabindex='0']")).to_have_count(1)

        page.select_option("#rollouts [name=step]", "")
        for query, text in (("PAYMENT", "payment"), ("(twice!", "(twice!"), ("rude", "Rude"), ("csv:3004", "csv:3004")):
            page.fill("#rollouts [name=search]", query)
            expect(tally).to_contain_text("1 match in 1 of")
            expect(marks).to_have_text([text])
        page.fill("#rollouts [name=search]", "login")
        expect(tally).to_have_text(re.compile(r"^0 matches in 0 of \d+ groups. The text that all prompts share"))


def test_a_later_round_s_promotion_names_its_models_and_lists_further_verdicts(opened, tmp_path):
    run = folders.write_run(tmp_path / "loop", 0, command="improve")
    verdicts = [folders.verdict_of(30, 60), folders.verdict_of(60, 61), folders.verdict_of(60, 90)]
    for number, verdict in enumerate(verdicts, 1):
        RunFolder(folders.write_run(run / "rounds" / f"{number:03}", 4, verdict=verdict)).record(kept_step=number)
    write_ledger(run / "ledger.jsonl", [Round(n, n - 1, min(n - 1, 1), 0, v) for n, v in enumerate(verdicts, 1)])
    answer = folders.answer_line(1, 0, 1) | {"metric": "accuracy", "reference": "Forty-two."}
    answer["after"]["model"] = "round 3's model"
    folders.write_lines(run / "rounds" / "003" / "answers.jsonl", [answer])
    served = folders.verdict_of(90, 40)
    record_gate(RunFolder(run), GateRecord("2026-01-01T10:00:00+00:00", "runs/loop/sft", "org/model", verdicts[0]))
    record_gate(RunFolder(run), GateRecord("2026-01-02T10:00:00+00:00", "q4 at http://localhost/v1", "loop", served))
    with opened(run, **PHONE) as page:
        expect(page.locator("h1")).to_have_text("Round 3 is the champion")
        expect(page.locator(".models")).to_have_text(
            "Scored by accuracy. Before is round 1 (step 1 of round 1), "
            "and after is round 3's model (step 3 of round 3)."
        )
        expect(page.locator("#answers .reference pre")).to_have_text("Forty-two.")
        expect(page.locator("#answers .episode").last).to_contain_text("round 3's modelaccuracy 1.000")
        page.fill("#answers [name=search]", "forty")
        expect(page.locator("#answers mark")).to_have_text(["Forty"])
        expect(page.locator(".gates summary")).to_contain_text(
            ["rejected q4 at http://localhost/v1 against loop accuracy: 0.900 to 0.400", "promoted runs/loop/sft"]
        )


def test_a_rejection_shows_where_answers_differ_and_its_guards_figures_and_no_advice_against_it(opened, tmp_path):
    opening, guards = "Let me think. " * 1000, {"length": Guard(False, 12, 96.5, 3, "They grew.")}
    guards["empty"] = Guard(True, 0.01, 0.02, 0.05, None)
    verdict = folders.gamed_verdict(f"{opening}It is 41. {opening}", f"{opening}It is 42. {opening}", guards)
    with opened(folders.write_run(tmp_path / "run", verdict=verdict, reward=0.4), **PHONE) as page:
        expect(page.locator(".examples .pair").first.locator("mark")).to_have_text(["41", "42"])
        assert page.locator(".guards > div").all_inner_texts() == [
            "✗ length\n12.0 → 96.5\nlimit: 3 times the tokens",
            "✓ empty\n1.0% → 2.0%\nlimit: a rise of 5 points",
        ]
        expect(page.locator("#diagnoses h3")).to_have_text(["The reward may be gamed", "A guard vetoed the model"])


def test_a_comparison_opens_with_its_conclusion_and_back_keeps_the_menu_with_the_details(opened, tmp_path):
    runs = [folders.write_gated(tmp_path / name, range(right)) for name, right in (("v1", 60), ("v2", 62), ("v3", 40))]
    (runs[2] / "gate.json").write_text("{")
    with opened(*runs) as page:
        expect(page.locator(".conclusion h2")).to_have_text("No winner")
        expect(page.locator(".conclusion .command")).to_contain_text(f"--candidate {runs[1]} --incumbent {runs[0]}")
        page.locator("[data-choose]").first.press("End")
        page.keyboard.press("Enter")
        page.goto("about:blank")
        page.go_back()
        expect(page.locator("#run")).to_have_value("2")
        expect(page.locator("#verdict .whose")).to_have_text("v3")
        expect(page.locator("h1:visible")).to_have_text("Verdict unreadable")


def test_a_stored_run_opens_whole_and_counts_its_warm_start_s_time(opened, tmp_path):
    run = shutil.copytree(Path(__file__).parents[2] / "promises" / "format-1" / "run", tmp_path / "run")
    RunFolder(run / "sft").record(started="2026-01-01T10:00:00+00:00", finished="2026-01-01T10:01:30+00:00")
    RunFolder(run).record(started="2026-01-01T10:01:30+00:00", finished="2026-01-01T10:08:00+00:00")
    with opened(run) as page:
        expect(page.locator(".facts")).to_contain_text("8.0 min")
        expect(page.locator(".models")).to_have_text(
            "Scored by reward. Before is the starting model (/project/base after the warm start), "
            "and after is the trained model (step 2)."
        )
        expect(page.locator("#answers .pair")).to_have_count(3)
        expect(page.locator(".caution, .reference")).to_have_count(0)
