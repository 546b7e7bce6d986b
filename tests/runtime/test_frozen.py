"""Judges in whole jobs: behind a server, as a local model, and as the policy's own base."""

import json
import re
import string
import zlib

import pytest
import torch
from transformers import AutoModelForCausalLM
from typer.testing import CliRunner

import pawl
from pawl.cli.main import app
from pawl.commands.setup import open_job
from pawl.config.section import ChatSettings
from pawl.types import ChatRequest, ContextTooLong
from tests import tiny
from tests.projects import GATE_OFF, lines
from tests.rewards.llm.servers import FaultyProxy, Response, in_turn, refusal, serving

KEY = "sk-never-to-be-written-down"
SHORT = (*GATE_OFF, "train.max_steps=2", "train.prompts_per_step=2", "sampling.num_generations=4", "train.audit=false")


def judge(server, **settings):
    return {"use": "judge", "url": server.url, "model": "large", "rubric": "Is it good?"} | settings


def grade_of(answer):
    """From 2 to 10. The proxy's faults all say 1."""
    return 2 + zlib.crc32(answer.strip().encode()) % 9


def grading(request):
    found = re.search(r"<answer>\n(.*)\n</answer>", request.prompt, re.DOTALL)
    return f"Because.\nGrade: {grade_of(found[1])}" if found else "Yes"


def test_no_fault_of_a_judges_server_becomes_a_reward(project, no_pauses):
    with serving(grading) as real:
        proxy = FaultyProxy(real.url, spares=lambda request: "<answer>" not in request.prompt)
        with serving(proxy) as server:
            entry = judge(server, retries=1, timeout=1.5, on_error=0)
            run = pawl.train(
                project,
                *SHORT,
                "train.prompts_per_step=8",
                "train.max_steps=1",
                "train.max_unscored=1",
                rewards=[entry],
            )
    rollouts = lines(run.run_dir / "rollouts.jsonl")
    unscored = [line for line in rollouts if line["reward"] is None]
    assert set(proxy.faults) == {"429", "time-out", "garbage"}
    assert 0 < len(unscored) == lines(run.run_dir / "metrics.jsonl")[0]["unscored"] < len(rollouts)
    for line in rollouts:
        if line in unscored:
            assert line["advantage"] is None
            assert line["notes"]["judge/error"]
        else:
            grade = grade_of(line["messages"][-1]["content"])
            assert line["reward"] == pytest.approx((grade - 1) / 9)
            assert line["notes"]["judge/reasons"] == f"Because.\nGrade: {grade}"


def test_a_spent_budget_stops_the_run_with_a_checkpoint_to_go_on_from(project):
    with serving(grading) as server:
        entry = judge(server, max_calls=12)
        with pytest.raises(pawl.RunError, match=r"judge has used its budget \(max_calls: 12\)"):
            pawl.train(project, *SHORT, rewards=[entry])
        assert len(server.requests) <= 1 + 12
        assert len(list((project.parent / "runs" / "config" / "checkpoints").iterdir())) == 1
        run = pawl.train(project, *SHORT, rewards=[entry], resume=True)
    assert [line["step"] for line in lines(run.run_dir / "metrics.jsonl")] == [1, 2]


def guarded(request):
    if request.headers.get("Authorization") != f"Bearer {KEY}":
        return refusal(401, f"Incorrect key: {request.headers.get('Authorization')}")
    if request.path.endswith("/models"):
        return Response({"data": [{"id": "large"}]})
    return "Yes" if request.body["model"] == "large" else refusal(404, "No such model.")


@pytest.mark.parametrize(
    ("key", "settings", "message"),
    [
        (f"{KEY}-old", {}, "Check the key in JUDGE_KEY"),
        ("", {}, "JUDGE_KEY holds no key"),
        (KEY, {"api_key_env": None}, "Name the variable that holds its key"),
        (KEY, {"api_key_env": KEY}, "not the key itself"),
        (KEY, {"model": "larg"}, "Did you mean large?"),
    ],
)
@pytest.mark.parametrize("setting", ["rewards", "gate.metrics"])
def test_a_bad_key_or_model_name_fails_the_check(project, monkeypatch, key, settings, message, setting):
    monkeypatch.setenv("JUDGE_KEY", key)
    with serving(guarded) as server:
        entries = json.dumps([judge(server, api_key_env="JUDGE_KEY") | settings])
        result = CliRunner().invoke(app, ["check", str(project), f"{setting}={entries}"])
    assert result.exit_code == 2
    assert message in result.output
    assert KEY not in result.output


def test_a_server_that_does_not_answer_or_a_missing_local_judge_fails_the_check(project, tmp_path):
    with serving(in_turn(refusal(503, "Loading."))) as server, pytest.raises(pawl.InputError, match="does not answer"):
        pawl.check(project, rewards=[judge(server, retries=0)])
    with pytest.raises(pawl.InputError, match=r"^judge  .* has no config\.json"):
        pawl.check(project, rewards=[{"use": "judge", "model": str(tmp_path), "rubric": "?"}])


def test_the_key_reaches_no_file_and_no_message_though_the_server_repeats_it(project, monkeypatch, caplog):
    def leaky(request):
        said, kind = request.headers["Authorization"], zlib.crc32(request.prompt.encode()) % 4
        return [f"{said}\n{grading(request)}", said, refusal(500, said), Response(said)][kind * ("<" in request.prompt)]

    monkeypatch.setenv("JUDGE_KEY", KEY)
    caplog.set_level("DEBUG")
    with serving(leaky) as server:
        entry = judge(server, api_key_env="JUDGE_KEY", retries=0)
        run = pawl.train(project, *SHORT, "train.max_unscored=1", rewards=[entry])
    assert "Bearer ***" in (run.run_dir / "rollouts.jsonl").read_text()
    assert list(run.run_dir.glob(".judge-cache/*/*.json"))
    assert not [file for file in project.parent.rglob("*") if file.is_file() and KEY.encode() in file.read_bytes()]
    assert KEY not in caplog.text


def test_the_held_out_answers_are_saved_with_a_comparing_judge_s_scores(project):
    with serving(in_turn("Ranking: 1 > 2")) as server:
        run = pawl.train(project, "train.max_steps=1", "data.eval_size=3", metrics=[judge(server, mode="rank")])
    pairs = lines(run.run_dir / "answers.jsonl")
    assert [(pair["before"]["score"], pair["after"]["score"]) for pair in pairs] == [(0.5, 0.5)] * 3


def test_a_judge_may_move_between_rounds_but_not_change(project):
    settings = ("train.max_steps=1", "data.eval_size=3", "run.merge=false")
    with serving(grading) as first, serving(grading) as second:
        pawl.improve(project, *settings, rounds=1, metrics=[judge(first)])
        with pytest.raises(pawl.InputError, match=r"gate\.metrics\.0\.model was 'large' and is now 'small', and"):
            pawl.improve(project, *settings, rounds=2, resume=True, metrics=[judge(second, model="small")])
        assert len(pawl.improve(project, *settings, rounds=2, resume=True, metrics=[judge(second)]).rounds) == 2


def test_at_the_gate_a_comparing_judge_sees_both_orders(project, trained):
    with serving(in_turn("Ranking: 1 > 2")) as server:
        verdict = pawl.gate(project, candidate=trained.adapter, metrics=[judge(server, mode="rank")])
    shown = [tuple(re.findall(r"<answer>\n(.*?)\n</answer>", r.prompt, re.DOTALL)) for r in server.requests[1:]]
    assert shown
    assert sorted(shown) == sorted(pair[::-1] for pair in shown)
    assert (verdict.verdict, verdict.metrics["judge"].before, verdict.metrics["judge"].gain) == ("inconclusive", 0.5, 0)


@pytest.mark.parametrize("is_base", [True, False])
def test_a_local_chat_answers_as_transformers_does_without_the_adapter(project, base, trained, tmp_path, is_base):
    folder = base if is_base else tiny.save(tmp_path / "other", "qwen3")
    messages = ({"role": "user", "content": "Is it good?"},)

    async def replies():
        async with job.load_model(4) as runtime:
            await runtime.sampler.update("policy", await runtime.read_adapter(trained.adapter))
            with pytest.raises(ContextTooLong, match="its context holds 2,048"):
                await chat.reply(ChatRequest(({"role": "user", "content": "x" * 2000},), 100))
            return await chat.reply(ChatRequest(messages, 5)), await chat.reply(
                ChatRequest(messages, 1, top_logprobs=20)
            )

    with open_job(project, [f"model.adapter={trained.adapter}"], None, None, None, None) as job:
        chat = job.frozen.open_chat("judge", ChatSettings(model=None if is_base else str(folder)))
        written, likely = job.loop.run(replies())

    model, tokenizer = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32), tiny.tokenizer()
    prompt = tokenizer.apply_chat_template(list(messages), add_generation_prompt=True, return_tensors="pt")["input_ids"]
    answer = model.generate(prompt, max_new_tokens=5, do_sample=False)[0, prompt.shape[1] :]
    assert written.text == tokenizer.decode(answer, skip_special_tokens=True)
    assert sum(likely.first_tokens.values()) == pytest.approx(
        model(prompt).logits[0, -1].softmax(-1).topk(20).values.sum().item(), rel=1e-4
    )
    assert job.frozen.usage() == {"calls/judge": 3, "tokens/judge": 2 * prompt.shape[1] + 6}
    assert list(job.frozen.local) == ([] if is_base else [str(folder)])


@pytest.mark.parametrize("is_base", [True, False])
def test_a_run_trains_against_a_local_judge(project, tmp_path, is_base):
    model = {} if is_base else {"model": str(tiny.save(tmp_path / "other", "qwen3"))}
    labels = {letter: ord(letter) for letter in string.ascii_lowercase}  # a random model is sure to offer some
    entry = {"use": "judge", "mode": "probability", "labels": labels, "rubric": "Is it good?"} | model
    run = pawl.train(project, *SHORT, "train.max_unscored=1", rewards=[entry])
    assert all(line["grad_norm"] > 0 for line in lines(run.run_dir / "metrics.jsonl"))
    scored = [line for line in lines(run.run_dir / "rollouts.jsonl") if line["reward"] is not None]
    assert all("%" in line["notes"]["judge/reasons"] for line in scored)


def test_no_command_is_graded_by_a_model_that_the_server_had_before(project):
    """Like Ollama and vLLM, this server says nothing that tells the two apart."""
    served = {"grade": 10}
    with serving(lambda _: f"Grade: {served['grade']}") as server:

        def scores(name):
            run = pawl.train(project, *SHORT, f"run.name={name}", rewards=[judge(server)])
            evaluated = pawl.eval(project, "data.eval_size=3", rewards=[judge(server)]).metrics["reward"].mean
            return {evaluated, *(line["reward"] for line in lines(run.run_dir / "rollouts.jsonl"))}

        assert scores("first") == {1}
        served["grade"] = 1
        assert scores("second") == {0}
