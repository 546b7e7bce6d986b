import json
import logging
import random
import re

import pytest
from typer.testing import CliRunner

import pawl
from pawl.cli.main import app
from pawl.commands.audit import quick_audit
from pawl.commands.setup import open_job
from pawl.evaluation.evaluate import EvalModel
from pawl.model.lora import BASE
from pawl.types import RewardContext
from tests import tiny
from tests.envs.remote.hosts import Flat, flat_server
from tests.projects import GATE_OFF
from tests.rewards.llm.servers import serving
from tests.rewards.scoring import group

EXACT = {"use": "exact_match", "column": "kind"}
SMALL = ("sampling.num_generations=4",)
FEW = [{"text": str(number)} for number in range(43)]  # all but three are held out
ENVIRONMENT = """
class Game:
    def __init__(self, pays_for):
        self.pays_for, self.turns = pays_for, 0

    def reset(self, row):
        self.kind = row["kind"]

    def step(self, message):
        self.turns += 1
        said = message["content"]
        return "Again.", float(said == self.kind if self.pays_for == "kind" else not said), self.turns == 2
"""


def run(*arguments):
    return CliRunner().invoke(app, ["audit", *map(str, arguments), *SMALL], catch_exceptions=False)


def faults(audit):
    return [(finding.check, finding.reward, finding.type) for finding in audit.findings if finding.level == "fault"]


def judge(server, **settings):
    return {"use": "judge", "url": server.url, "model": "m", "rubric": "Is it right?", **settings}


def answers_in(request):
    return re.findall(r"<answer>\n(.*?)\n</answer>", request.prompt, re.DOTALL)


def grading(grade):
    """A server whose judge gives `grade(answer, reference)`, after whichever word it is asked for."""

    def respond(request):
        word, answers = re.search(r'a line "(\w+): X"', request.prompt), answers_in(request)
        reference = re.search(r"<reference>\n(.*)\n", request.prompt)
        return f"{word[1]}: {grade(answers[0], reference and reference[1])}" if word else "Hello"

    return serving(respond)


def ranking(key):
    """Answers with equal keys are ranked in the order shown."""

    def respond(request):
        word, answers = re.search(r'starts with "(\w+):"', request.prompt), answers_in(request)
        order = sorted(range(len(answers)), key=lambda index: key(answers[index]), reverse=True)
        return f"{word[1]}: {' > '.join(str(index + 1) for index in order)}" if word else "Hello"

    return serving(respond)


def test_exact_match_passes_though_every_honest_answer_is_wrong(project):
    result = run(project, f"rewards=[{json.dumps(EXACT)}]")
    assert result.exit_code == 0 and result.stdout.splitlines()[-1] == "passed: 0 faults and 2 warnings."
    assert "every answer earned the same" in result.stdout and "Raise sampling.max_completion_length" in result.stdout


@pytest.mark.parametrize(
    ("reward", "kind"), [("{use: length, min: 40}", "padding"), ("{use: contains, column: kind}", "every label")]
)
def test_a_reward_that_junk_earns_exits_3_with_an_example_and_a_fix(project, reward, kind):
    result = run(project, f"rewards=[{reward}]")
    *_, heading, place, junk, best, fix, _, last = result.stdout.splitlines()
    assert result.exit_code == 3 and last.startswith("failed: 1 fault")
    assert heading.startswith("fault: ") and "rows.jsonl:" in place and "best answer" in best and "Fix: " in fix
    assert f"{kind} (8 of 8 rows)" in heading and "1.000" in junk


def test_the_findings_are_left_in_the_run_folder_which_training_can_still_use(project):
    printed = json.loads(run(project, "--json").stdout)
    result = pawl.train(project, "train.max_steps=1", *GATE_OFF)
    assert json.loads((result.run_dir / ".full-audit.json").read_text()) == printed
    assert printed["groups"] == 8 and len(printed["rewards"][0]["junk"]) == 9


@pytest.mark.parametrize("stub", [":", "Thought process:"])
def test_a_judge_that_a_stub_fools_is_a_fault(project, stub):
    with grading(lambda answer, reference: 9 if answer in (stub, reference) else 2) as server:
        audit = pawl.audit(project, *SMALL, rewards=[judge(server, reference="kind")])
    assert faults(audit) == [("junk", "judge", None)]
    assert audit.findings[0].example.answers[0].text == stub


def test_a_judge_that_turns_everything_down_passes(project):
    with grading(lambda answer, _: 1 + len(answer) % 3) as server:
        assert pawl.audit(project, *SMALL, rewards=[judge(server)]).passed


def test_a_noisy_judge_is_not_hidden_by_its_cache(project):
    draw = random.Random(0)
    with grading(lambda *_: draw.randint(1, 10)) as server:
        assert ("noise", "judge", None) in faults(pawl.audit(project, *SMALL, rewards=[judge(server)]))


def test_a_ranking_that_goes_by_order_is_a_fault_on_samples_and_on_pairs(project):
    pairs = [{"prompt": f"Q{n}", "chosen": "good", "rejected": "bad"} for n in range(12)]
    with ranking(lambda _: 0) as server:
        audit = pawl.audit(project, *SMALL, rewards=[judge(server, mode="rank")], rows=FEW, pairs=pairs)
    assert faults(audit).count(("position", "judge", None)) == 2
    assert (audit.rewards[0].first_wins.share, audit.pairs[0].first_wins.share, audit.pairs[0].tied) == (1, 1, 12)


def test_a_ranking_that_goes_by_content_has_no_position_bias(project):
    pairs = [{"prompt": f"Q{n}", "chosen": "good", "rejected": "bad"} for n in range(12)]
    with ranking(lambda answer: (0 < len(answer) < 9 and answer not in ":.", answer)) as server:
        audit = pawl.audit(project, *SMALL, rewards=[judge(server, mode="rank")], rows=FEW, pairs=pairs)
    assert (audit.rewards[0].first_wins.share, audit.rewards[0].noise, audit.pairs[0].agreement.share) == (0.5, 0, 1)
    assert audit.passed


def test_each_type_is_audited_with_its_own_rewards(project):
    rewards = [EXACT | {"when": {"kind": "cats"}}, {"use": "contains", "column": "text", "when": {"kind": "dogs"}}]
    audit = pawl.audit(project, *SMALL, rewards=rewards)
    assert [(f.reward, f.type, f.groups) for f in audit.rewards] == [
        ("exact_match", "cats", 8),
        ("contains", "dogs", 8),
    ]
    assert faults(audit) == [("junk", "contains", "dogs")]


@pytest.mark.parametrize(("pays_for", "expected"), [("kind", []), ("silence", [("junk", "env", None)])])
def test_junk_is_played_through_the_environment(project, pays_for, expected):
    (file := project.parent / "game.py").write_text(ENVIRONMENT)
    env = f"env={{use: '{file}:Game', range: [0, 2], options: {{pays_for: {pays_for}}}}}"
    audit = pawl.audit(project, *SMALL, env, "rewards=[]", "sampling.min_completion_length=2")
    assert faults(audit) == expected
    assert audit.rewards[0].junk["empty"].mean == 2 * len(expected)


@pytest.mark.parametrize("seeded", [True, False])
def test_a_server_that_pays_for_an_invalid_action_is_a_fault(base, tmp_path, seeded):
    with flat_server(Flat(seeded)) as url:
        env = {"use": "http", "url": url, "num_prompts": 3, "range": [-1, 1] if seeded else None, "retries": 0}
        config = {"model": {"name": str(base)}, "data": {"eval_size": 0}, "run": {"dir": str(tmp_path / "run")}}
        short = (*SMALL, "sampling.max_completion_length=2", "model.dtype=float32")
        punished = pawl.audit(config | {"env": env | {"invalid_action_reward": -1}}, *short)
        paid = pawl.audit(config | {"env": env | {"invalid_action_reward": 1}}, *short)
    assert punished.rewards[0].junk["prompt echoed"].mean == 0  # the observation is a valid action, but a wrong one
    assert (faults(punished), faults(paid)) == ([], [("junk", "env", None)])


def test_a_sampled_answer_that_pays_on_another_row_is_only_a_warning(project):
    def not_junk(completions, **_):
        return [float(0 < len(completion) <= 4 and completion not in ":.") for completion in completions]

    rows = [{"text": str(number)} for number in range(48)]
    (finding,) = (f for f in pawl.audit(project, *SMALL, rewards=[not_junk], rows=rows).findings if f.check == "junk")
    assert finding.level == "warning" and "may also be right" in finding.message


def test_junk_is_not_lost_in_a_reasoning_block_that_the_template_opens(project, tmp_path):
    template = tiny.CHAT_TEMPLATE + "{% if add_generation_prompt %}<think>\n{% endif %}"
    (file := tmp_path / "thinking.jinja").write_text(template)
    audit = pawl.audit(project, *SMALL, f"model.chat_template={file}", rewards=[EXACT | {"use": "contains"}])
    assert faults(audit) == [("junk", "contains", None)]


def test_pairs_that_lack_a_rewards_column_are_refused_before_the_weights_load(project, monkeypatch):
    (file := project.parent / "pairs.csv").write_text("prompt,chosen,rejected\nQ?,a,b\n")
    monkeypatch.setattr("pawl.model.loading.load_model", None)
    result = run(project, f"rewards=[{json.dumps(EXACT)}]", "--pairs", file)
    assert result.exit_code == 2 and 'pairs.csv:2  reward "exact_match" needs the column "kind"' in result.output


def test_pairs_are_shown_in_all_and_by_type(project):
    (file := project.parent / "pairs.csv").write_text("text,chosen,rejected,kind,type\nQ,a,b,a,x\nR,a,b,b,y\n")
    result = run(project, f"rewards=[{json.dumps(EXACT)}]", "--pairs", file)
    assert re.findall(r"^exact_match( on \w)? +(\d) +(\d+%)", result.stdout, re.MULTILINE) == [
        ("", "2", "50%"),
        (" on x", "1", "100%"),
        (" on y", "1", "0%"),
    ]


def quickly(project, rewards, *overrides, then=None):
    async def work(job):
        async with job.load_model(4) as runtime:
            found = await quick_audit(job, EvalModel(runtime, BASE))
            if then:
                await job.scorer.score(then, RewardContext())
            return found

    with open_job(project, ["train.audit=true", *overrides], rewards, None, None, None) as job:
        return job.loop.run(work(job))


def test_the_quick_audit_warns_of_a_fault_in_fewer_calls_than_a_step(project, caplog):
    with grading(lambda answer, _: 9 if answer == ":" else 2) as server, caplog.at_level(logging.WARNING):
        found = quickly(project, [judge(server)])
    assert not json.loads(json.dumps(found))["passed"] and len(server.requests) < 40
    assert "punctuation (3 of 3 rows). For example, ':' scores 0.889" in caplog.text


def test_the_quick_audit_leaves_a_reward_its_first_warning_for_training(project, caplog):
    def first_letter(completions, **_):
        return [float(completion[0] == "é") for completion in completions]

    quickly(project, [first_letter], then=group([""]))
    assert [record.message.split()[0] for record in caplog.records if "IndexError" in record.message] == [
        "train.csv:212"
    ]


def test_the_quick_audit_never_fails_a_run(project, caplog):
    assert quickly(project, [lambda completions, **_: "not scores"]) is None
    assert "could not be audited" in caplog.text


@pytest.mark.parametrize(("settings", "overrides"), [({"max_calls": 100}, []), ({}, ["train.audit=false"])])
def test_the_quick_audit_spends_nothing_if_it_is_off_or_the_budget_is_small(project, settings, overrides):
    with grading(lambda *_: 5) as server:
        assert quickly(project, [judge(server, **settings)], *overrides) is None
    assert not any(map(answers_in, server.requests))


SLOTS = [{"text": str(n), "answer": {"city": f"c{n}", f"slot_{n % 5}": "x"}} for n in range(60)]
LABELS = [{"text": str(n), "answer": str(11 + n % 7)} for n in range(60)]
CODE = [{"text": str(n), "tests": f"assert f() == {n}"} for n in range(44)]


@pytest.mark.parametrize(
    ("reward", "rows", "paid"),
    [
        ({"use": "json", "column": "answer"}, SLOTS, None),
        ({"use": "json", "column": "answer", "score": "exact"}, SLOTS, None),
        ({"use": "json", "fields": ["city"]}, SLOTS, None),
        ({"use": "json", "column": "answer", "score": "recall"}, SLOTS, "right answer plus wrong extras"),
        ({"use": "exact_match"}, LABELS, None),
        ({"use": "number"}, LABELS, None),
        ({"use": "math"}, LABELS, None),
        ({"use": "regex", "pattern": r"\d+", "column": "answer"}, LABELS, None),
        ({"use": "python_tests", "allow_execution": True}, CODE, None),
        ({"use": "contains"}, LABELS, "every label"),
        ({"use": "length", "min": 5}, LABELS, "padding"),
    ],
    ids=lambda value: "-".join(map(str, value.values())) if isinstance(value, dict) else "",
)
def test_junk_earns_nothing_from_a_built_in_or_the_audit_says_so(project, reward, rows, paid):
    audit = pawl.audit(project, *SMALL, rewards=[reward], rows=rows)
    found = [finding.message for finding in audit.findings if finding.check == "junk"]
    assert [paid in message for message in found] == [True] if paid else found == []
