import json
import logging
import shutil

import pytest
import torch
from peft import AutoPeftModelForCausalLM
from transformers import AutoTokenizer
from typer.testing import CliRunner

import pawl
from pawl.cli.main import app
from pawl.commands import predict
from pawl.data.readers import read_records
from tests.projects import lines

pytestmark = pytest.mark.usefixtures("in_float32")

ROWS = [{"id": f"{number:03}", "Text": f"{number} {'owls ' * (number % 4)}"} for number in range(12)]


@pytest.fixture
def requests(tmp_path):
    (tmp_path / "in.jsonl").write_text("".join(json.dumps(row) + "\n" for row in ROWS))
    return tmp_path / "in.jsonl"


@pytest.fixture(scope="module")
def expected(promoted_run):
    """By PEFT, one prompt at a time, with the run's templates written out."""
    model = AutoPeftModelForCausalLM.from_pretrained(promoted_run.adapter, dtype=torch.float32)
    tokenizer, answers = AutoTokenizer.from_pretrained(promoted_run.adapter), []
    for row in ROWS:
        messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": f"Say: {row['Text']}"}]
        prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
        tokens = model.generate(**prompt, max_new_tokens=4, do_sample=False)[0, prompt["input_ids"].shape[1] :]
        answers.append(tokenizer.decode(tokens, skip_special_tokens=True))
    assert len(set(answers)) > 1
    return answers


@pytest.mark.parametrize("suffix", ["jsonl", "parquet"])
def test_each_row_comes_back_as_written_and_in_order_with_peft_s_answer(
    trained, requests, expected, suffix, monkeypatch
):
    monkeypatch.setattr("pawl.commands.loaded._BATCHES_AHEAD", 1)
    monkeypatch.setattr("pawl.model.memory.MemoryEstimate.max_batch_size", 5)
    result = pawl.predict(trained.run_dir, requests, output=requests.with_name(f"out.{suffix}"))
    rows = [record.values for record in read_records(result.output)]
    assert rows == [row | {"completion": answer} for row, answer in zip(ROWS, expected, strict=True)]
    assert {file.name for file in requests.parent.iterdir()} == {"in.jsonl", f"out.{suffix}"}


def test_a_loaded_model_answers_again_and_again_until_it_is_closed(trained, expected, caplog):
    caplog.set_level(logging.INFO, "pawl")
    with pawl.load(trained.run_dir) as model:
        assert model.generate(ROWS) == model.generate([row["Text"] for row in ROWS]) == expected
        assert model.generate([]) == [] and len(model.generate(["a"], max_tokens=1)[0]) <= 2
        drawn = [model.generate(ROWS, temperature=2, seed=seed) for seed in (0, 0, 1)]
        assert drawn[0] == drawn[1] != drawn[2]
        with pytest.raises(pawl.InputError, match="Pass a list"):
            model.generate("one prompt")
    assert caplog.text.count("on the fast path") == 1
    with pytest.raises(pawl.InputError, match="closed"):
        model.generate(ROWS)


def test_plain_lines_fill_the_template_and_a_row_s_own_completion_is_kept(trained, expected, tmp_path):
    (tmp_path / "lines.txt").write_text(f"{ROWS[0]['Text']}\n\n=1+1\n")
    result = CliRunner().invoke(app, f"predict {trained.model} {tmp_path}/lines.txt --output {tmp_path}/a.csv")
    assert "Wrote 2 rows" in result.stdout and '"\'=1+1"' in (tmp_path / "a.csv").read_text()
    (tmp_path / "gold.csv").write_text(f"text;Completion\n{ROWS[1]['Text']};right\n")
    second = pawl.predict(trained.run_dir, tmp_path / "gold.csv", output=tmp_path / "b.jsonl")
    assert lines(second.output) == [{"text": ROWS[1]["Text"], "Completion": "right", second.column: expected[1]}]


def test_a_stopped_command_resumes_to_the_same_file_and_only_with_the_same_question(trained, requests, monkeypatch):
    model = shutil.copytree(trained.adapter, requests.with_name("adapter"))
    options = {"output": requests.with_name("out.jsonl"), "temperature": 2}
    whole = pawl.predict(model, requests, **options | {"output": requests.with_name("whole.jsonl")})
    append, appended = predict._Answers.append, []

    def until_the_disk_is_full(answers, answer):
        appended.append(answer)
        if len(appended) == 6:
            raise OSError(28, "No space left on device")
        append(answers, answer)

    monkeypatch.setattr(predict._Answers, "append", until_the_disk_is_full)
    with pytest.raises(OSError, match="No space"):
        pawl.predict(model, requests, **options)
    with requests.with_name("out.jsonl.partial").open("ab") as partial:
        partial.write(b'{"text": "tor')
    assert not options["output"].exists()
    with pytest.raises(pawl.InputError, match="Add --resume"):
        pawl.predict(model, requests, **options)
    for other in ({"model": trained.model}, {"seed": 1}, {"max_tokens": 2}):
        with pytest.raises(pawl.InputError, match="another model or other options"):
            pawl.predict(**{"model": model} | other, file=requests, resume=True, **options)
    assert pawl.predict(model, requests, resume=True, **options).output.read_text() == whole.output.read_text()
    assert len(appended) == len(ROWS) + 1


@pytest.mark.parametrize(
    ("last", "message"),
    [
        ({"txt": "a"}, 'in.jsonl:13  data.prompt needs the column "text"'),
        ({"text": " "}, 'in.jsonl:13  The column "text" is empty'),
        ({"text": "x" * 3000}, "in.jsonl:13  This prompt has 3,0.. tokens, and the model's context holds 2,048"),
    ],
)
def test_a_bad_row_is_named_before_the_weights_load(trained, requests, monkeypatch, last, message):
    monkeypatch.setattr("pawl.commands.loaded.load_policy", None)
    requests.write_text(requests.read_text() + json.dumps(last))
    with pytest.raises(pawl.InputError, match=message):
        pawl.predict(trained.run_dir, requests, output=requests.with_name("out.csv"))
    assert list(requests.parent.iterdir()) == [requests]


def test_progress_is_a_bar_in_a_terminal_and_a_line_in_a_log(trained, requests, monkeypatch):
    arguments = f"predict {trained.run_dir} {requests} --output {requests}.csv --overwrite"
    drawn = CliRunner().invoke(app, arguments, env={"TTY_COMPATIBLE": "1", "TTY_INTERACTIVE": "1", "TERM": "xterm"})
    assert "━" in drawn.stdout and "12/12 rows" in drawn.stdout
    monkeypatch.setattr("pawl.runs.logs._LINE_SECONDS", 0)
    logged = CliRunner().invoke(app, arguments).stdout
    assert "\n12/12 rows" in logged and "━" not in logged


def test_a_wrong_name_is_answered_with_the_runs_beside_it(trained):
    with pytest.raises(pawl.InputError, match=f"runs beside it: .*{trained.run_dir.name}"):
        pawl.load(trained.run_dir.with_name("slip"))
