"""The model is given what the user meant."""

import json

import pytest
from transformers import AutoTokenizer

import pawl
from pawl.runs.folder import RunFolder
from tests.projects import GATE_OFF, lines

ONE_STEP = (*GATE_OFF, "train.max_steps=1")


def test_long_prompts_are_refused_with_their_count_and_a_length_that_fits(project):
    rows = [{"text": f"{n} " + "x" * (100 + n if n % 10 == 3 else 1)} for n in range(80)]
    with pytest.raises(
        pawl.InputError, match=r"rows\[73\]  8 of 80 prompts are over the limit of 60 tokens"
    ) as refusal:
        pawl.train(project, "sampling.max_prompt_length=60", rows=rows)
    length = int(str(refusal.value).partition("max_prompt_length to ")[2].partition(",")[0])
    assert pawl.check(project, f"sampling.max_prompt_length={length}", rows=rows).train_rows == 40
    with pytest.raises(pawl.InputError, match="1 of 80 prompts"):
        pawl.check(project, f"sampling.max_prompt_length={length - 1}", rows=rows)
    dropped = pawl.check(project, "sampling.max_prompt_length=60", "sampling.long_prompts=drop", rows=rows)
    assert dropped.train_rows + dropped.eval_rows == 72


def test_a_run_from_an_adapter_is_prompted_as_that_was(project, tmp_path):
    (template := tmp_path / "t.jinja").write_text("{{ tone }}: {{ messages[-1].content }} >")
    first = pawl.train(project, *ONE_STEP, f"model.chat_template={template}", "model.chat_template_kwargs={tone: Dry}")
    start = f"model.adapter={first.run_dir}/checkpoints/step-000001"
    assert pawl.check(project, start).first_prompt.startswith("Dry: Say: ")
    second = pawl.train(project, *ONE_STEP, start, "run.name=second")
    assert AutoTokenizer.from_pretrained(second.adapter).chat_template == template.read_text()
    assert pawl.check(project, f"model.adapter={second.run_dir}/checkpoints/step-000001").first_prompt.startswith(
        "Dry: "
    )


def test_a_template_s_date_is_that_of_the_run_s_first_day(project, tmp_path):
    (template := tmp_path / "t.jinja").write_text("{{ strftime_now('%Y-%m') }} {{ messages[-1].content }}")
    run = RunFolder(pawl.train(project, *ONE_STEP, f"model.chat_template={template}").run_dir)
    assert pawl.check(run.config).first_prompt.startswith(run.template_time.strftime("%Y-%m"))
    run.record(template_time="2001-02-03T00:00:00")
    pawl.train(project, "train.max_steps=2", resume=True)
    assert pawl.check(run.config).first_prompt.startswith("2001-02 ")


def test_dots_reach_into_nested_columns_wherever_a_column_is_named(project):
    rows = [
        {"text": str(n), "meta": {"kind": "ab"[n % 2], "user": n // 2}, "truth": json.dumps({"texts": ["x"]})}
        for n in range(80)
    ]
    rewards = [{"use": "contains", "column": "truth.texts.0", "when": {"meta.kind": ["a", "b"]}}]
    settings = ("train.max_steps=1", "train.audit=true", "gate.by=meta.kind", "data.split_by=meta.user")
    run = pawl.train(project, *settings, rows=rows, rewards=rewards)
    assert [(name, result.rows) for name, result in run.verdict.types.items()] == [("a", 20), ("b", 20)]
    assert all(
        line["reward"] == ("x" in line["messages"][-1]["content"].lower())
        for line in lines(run.run_dir / "rollouts.jsonl")
    )
    with pytest.raises(pawl.InputError, match=r'needs the column "truth\.text", which is missing'):
        pawl.check(project, rows=rows, rewards=[{"use": "contains", "column": "truth.text"}])


@pytest.mark.parametrize("encoding", ["cp1250", "utf-8"])
def test_data_encoding_names_the_code_page_of_files_that_are_not_utf_8(project, tmp_path, encoding):
    (tmp_path / "rows.csv").write_bytes("text\n\u0141 1\n\u0141 2\n".encode(encoding))
    settings = (f"data.train={tmp_path}/rows.csv", "data.eval_size=1", "data.encoding=cp1250")
    assert "Say: \u0141" in pawl.check(project, *settings).first_prompt


def test_a_reward_too_large_to_sum_is_unscored_and_named(project, caplog):
    def huge(completion_ids, log_metric, **_):
        log_metric("size", 1e308)
        return [1e308 if ids[0] % 4 == 0 else ids[0] / 264 for ids in completion_ids]

    run = pawl.train(project, "train.max_steps=2", "run.merge=false", rewards=[huge])
    assert 0 < lines(run.run_dir / "metrics.jsonl")[0]["unscored"] < 32
    assert "returned 1e+308, and a score must lie within 1e+30 of 0" in caplog.text
