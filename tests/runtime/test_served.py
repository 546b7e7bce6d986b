"""`pawl eval` and `pawl gate` on a model at a URL: a real `pawl serve`, and scripted servers for what others do."""

import shutil
from contextlib import contextmanager

import pytest

import pawl
from tests import tiny
from tests.projects import lines
from tests.rewards.llm.servers import Response, completion, refusal, serving
from tests.serving import served

FEW = "data.eval_size=2"


@contextmanager
def scripted(reply, models=("only",)):
    """Yields its URL, and the requests for rows."""
    asked = []

    def respond(request):
        if request.path.endswith("/models"):
            return Response({"data": [{"id": name} for name in models]})
        if not request.path.endswith("/completions"):
            return refusal(404, "Not found")
        if request.prompt == "Say yes.":
            return "Yes"
        asked.append(request)
        return reply(request)

    with serving(respond) as server:
        yield server.url, asked


def answers(project, url, *overrides, **options):
    output = project.with_name("answers.jsonl")
    pawl.eval(project, FEW, *overrides, model=url, output=output, overwrite=True, **options)
    return lines(output)


def test_a_served_model_gets_a_verdict_which_its_run_keeps(project, trained):
    run = shutil.copytree(trained.run_dir, project.parent / "runs/config")
    with served(trained.adapter) as address:
        url = f"{address}#{trained.adapter}"
        verdict = pawl.gate(project, "gate.guards.general_ability=0.5", candidate=url)
        assert pawl.gate(project, candidate=run, incumbent=url).metrics["reward"].gain == 0
        with pytest.raises(pawl.InputError, match="trained on 32 of the"):
            pawl.gate(
                project,
                "data.eval_size=null",
                candidate=url,
                eval_rows=lines(project.parent / "rows.jsonl"),
                rows=[{"text": "a"}],
            )
    assert verdict.promoted and verdict.metrics["reward"].after == trained.verdict.metrics["reward"].after
    notes = " ".join(verdict.notes)
    assert "answers 40 of 40 prompts exactly" in notes and "general_ability did not run" in notes
    assert "look 2" in notes and "other tokens" not in notes
    assert lines(run / "gates.jsonl")[0]["candidate"] == f"{trained.adapter} at {address}/v1"


def test_a_server_with_another_chat_template_is_found_out(project, tmp_path):
    other = tiny.save(tmp_path / "other", chat_template="Note. " + tiny.CHAT_TEMPLATE)
    with served(other) as url:
        assert "read 2 of 2 prompts as other tokens" in " ".join(pawl.gate(project, FEW, candidate=url).notes)


def test_it_is_sent_the_prompt_and_the_gate_s_decoding_and_no_key_that_was_not_named(project, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-not-for-this-server")
    monkeypatch.setenv("SERVER_KEY", "the-server's-own-key")
    monkeypatch.setattr("pawl.runtime.model.load_policy", None)

    def strict(request):
        return refusal(400, "Unrecognized request argument: top_k") if "top_k" in request.body else "ok</a> more"

    with scripted(strict) as (url, asked):
        assert answers(project, url, "sampling.stop=</a>")[0]["eval/answer"] == "ok</a>"
        body = asked[0].body
        assert (body["model"], body["temperature"], body["max_tokens"], "stop" in body) == ("only", 0, 4, False)
        assert body["messages"][0] == {"role": "system", "content": "Be brief."} and asked[0].prompt.startswith("Say: ")
        assert "Authorization" not in asked[0].headers
        assert len(answers(project, url, "gate.temperature=0.7", api_key_env="SERVER_KEY")) == 8
        assert asked[-1].headers["Authorization"] == "Bearer the-server's-own-key" and asked[-1].body["min_p"] == 0


def test_each_key_goes_only_to_its_own_server(project, monkeypatch):
    monkeypatch.setenv("THEIRS", "the-incumbent's-key")
    with scripted(lambda _: "a") as (ours, to_ours), scripted(lambda _: "b") as (theirs, to_theirs):
        pawl.gate(project, FEW, candidate=ours, incumbent=theirs, incumbent_api_key_env="THEIRS")
    assert ["Authorization" in asked[0].headers for asked in (to_ours, to_theirs)] == [False, True]


THINKS = tiny.CHAT_TEMPLATE.replace("assistant\n{% endif", "assistant\n<think>\n{% endif")


@pytest.mark.parametrize("template", [tiny.CHAT_TEMPLATE, THINKS])
@pytest.mark.parametrize(
    ("message", "ending", "spoken"),
    [
        ({"reasoning_content": "7?", "content": "5"}, "stop", 1),
        ({"reasoning": "5", "content": None}, "length", 0),
        ({"content": "<think>7?</think>5"}, "stop", 1),
        ({"content": "5"}, "stop", 1),
    ],
)
def test_reasoning_is_known_for_what_it_is_however_a_server_sends_it(project, template, message, ending, spoken):
    project.with_name("template.jinja").write_text(template)
    rows = {"eval_rows": [{"text": "a", "answer": "5"}], "metrics": ["number"]}
    with scripted(lambda _: Response({"choices": [{"message": message, "finish_reason": ending}]})) as (url, _):
        (row,) = answers(project, url, f"model.chat_template={project.with_name('template.jinja')}", **rows)
    assert row["eval/score/number"] == spoken and row["eval/answer"].count("<think>") <= 1


@pytest.mark.parametrize("reply", [" there", "Well there"])
def test_a_prefill_is_continued_whether_or_not_the_server_repeats_it(project, reply):
    prompt = "data.prompt=[{role: user, content: '{{ text }}'}, {role: assistant, content: Well}]"
    with scripted(lambda _: reply) as (url, asked):
        assert answers(project, url, prompt, "data.prefill=true")[0]["eval/answer"] == "Well there"
    assert asked[0].body["continue_final_message"] and asked[0].prompt == "Well"


CODE = """
def double(number: int):
    "Doubles it."
    return 2 * number

async def agent(client, row):
    tools = [{"type": "function", "function": {"name": "double", "parameters": {"type": "object"}}}]
    messages = [{"role": "user", "content": row["text"]}]
    said = (await client.chat.completions.create(model="m", messages=messages, tools=tools)).choices[0].message
    result = {"role": "tool", "tool_call_id": said.tool_calls[0].id, "content": "42"}
    messages += [said.model_dump(exclude_none=True), result]
    await client.chat.completions.create(model="m", messages=messages, tools=tools)
"""


@pytest.mark.parametrize("env", ["{use: tools, tools: [mine.py:double]}", "{use: mine.py:agent}"])
def test_tools_are_offered_and_their_results_follow_the_call_by_its_id(project, monkeypatch, env):
    monkeypatch.chdir(project.parent)
    project.with_name("mine.py").write_text(CODE)

    def reply(request):
        *_, earlier, last = None, *request.body["messages"]
        if last["role"] == "tool":
            assert last["tool_call_id"] == earlier["tool_calls"][0]["id"] and not earlier["content"]
            return f"It is {last['content']}."
        call = {
            "id": "1",
            "function": {"name": request.body["tools"][0]["function"]["name"], "arguments": '{"number": 21}'},
        }
        return Response(
            {"choices": [{"message": {"content": None, "tool_calls": [call]}, "finish_reason": "tool_calls"}]}
        )

    own_prompts = ["data.prompt=null", "data.system=null"] if "agent" in env else []
    with scripted(reply) as (url, _):
        assert answers(project, url, f"env={env}", *own_prompts)[0]["eval/answer"] == "It is 42."


def test_a_judge_that_is_the_config_s_own_base_is_loaded_for_it(project):
    judge = {"use": "judge", "rubric": "Is it good?", "mode": "probability"}
    with scripted(lambda _: "fine") as (url, _):
        assert 0 < answers(project, url, metrics=[judge])[0]["eval/score/judge"] < 1


def test_a_row_that_the_server_fails_is_unscored_and_a_server_that_has_gone_stops_the_command(project, no_pauses):
    with scripted(lambda request: refusal(400, "too long") if " 7 " in request.prompt else completion("a")) as (url, _):
        rows = [{"text": f"{number} cats"} for number in range(10)]
        assert pawl.eval(project, model=url, eval_rows=rows).metrics["reward"].unscored == 1
    with scripted(lambda _: refusal(503, "overloaded")) as (url, _), pytest.raises(pawl.RunError, match="HTTP 503"):
        pawl.eval(project, "sampling.retries=0", model=url)
    with pytest.raises(pawl.InputError, match="Start the server"):
        pawl.eval(project, model=url)


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("{}", "Name the model. Write URL#NAME, with one of: tickets:latest, other"),
        ("{}#tikets:latest", "Did you mean tickets:latest"),
        ("{}?api_key=abc#other", "must not hold a password or key"),
    ],
)
def test_a_model_that_the_server_does_not_have_is_refused(project, argument, message):
    with scripted(None, ["tickets:latest", "other"]) as (url, _), pytest.raises(pawl.InputError, match=message):
        pawl.eval(project, model=argument.format(url))


def test_a_server_without_models_and_a_name_without_a_server_are_explained(project):
    def empty(request):
        return Response({"data": None}) if request.path.endswith("/models") else refusal(404, "model not found")

    with serving(empty) as server, pytest.raises(pawl.InputError, match="no models yet"):
        pawl.eval(project, model=f"{server.url}#tickets")
    with pytest.raises(pawl.InputError, match="11434#tickets:latest"):
        pawl.gate(project, candidate="tickets:latest")


@pytest.mark.parametrize(("named", "keeper"), [("second", "second"), ("../runs/second", "config"), (None, "config")])
def test_the_verdict_goes_to_the_run_that_the_served_model_names(project, trained, named, keeper):
    runs = [shutil.copytree(trained.run_dir, project.parent / "runs" / name) for name in ("config", "second")]

    def respond(request):
        if request.path.endswith("/models"):
            return Response({"data": [{"id": "only"}]})
        if request.path == "/api/show":
            return Response({"template": "", "model_info": {"general.finetune": named}})
        return "Yes"

    with serving(respond) as server:
        pawl.gate(project, FEW, candidate=server.url)
    assert [run.name for run in runs if (run / "gates.jsonl").exists()] == [keeper]
