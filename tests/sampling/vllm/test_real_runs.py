"""A real model, trained for a few steps through the real vLLM. With `-rP`, pytest shows the gaps."""

import json
import subprocess
import sys

import pytest

import pawl
from pawl.config.load import load_config
from pawl.runtime.spec import ModelSpec
from pawl.runtime.vllm import vllm_command
from tests import real_vllm
from tests.projects import lines
from tests.serving import through

pytestmark = [pytest.mark.vllm, pytest.mark.hub]

CONFIG = """
model: {name: HuggingFaceTB/SmolLM2-135M-Instruct, dtype: float32}
data: {train: rows.jsonl, eval_size: 0, watch_size: 0, system: Be brief.}
rewards: [{use: "rewards.py:letters"}]
sampling: {temperature: 0.9, top_p: 0.95, num_generations: 4, max_completion_length: 16}
train: {max_steps: 3, prompts_per_step: 2, learning_rate: 3e-4, audit: false}
gate: {enabled: false}
run: {merge: false}
"""


@pytest.fixture
def config(tmp_path):
    things = ("a fruit", "a river", "a colour", "a bird", "a tool", "a city")
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps({"prompt": f"Name {one}."}) + "\n" for one in things))
    (tmp_path / "rewards.py").write_text("def letters(completions, **_): return [len(text) for text in completions]")
    (tmp_path / "config.yaml").write_text(CONFIG)
    return tmp_path / "config.yaml"


def assert_trains(python, config, *overrides):
    command = [python, "-m", "pawl", "train", config, "--json", *overrides]
    result = subprocess.run(command, env=real_vllm.environment(), capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-8000:]
    metrics = lines(config.parent / "runs" / "config" / "metrics.jsonl")
    print("logprob_gap:", gaps := [line["logprob_gap"] for line in metrics])
    assert len(gaps) == 3 and max(gaps) < 1e-3 and all(line["grad_norm"] for line in metrics)
    assert json.loads(result.stdout)  # vLLM's own output stays out of it


def test_a_run_trains_in_process_on_raw_log_probabilities(config):
    assert_trains(real_vllm.python(), config, "sampling.engine=vllm-colocate")


def test_a_run_trains_through_a_server_on_processed_log_probabilities(config):
    real_vllm.python()
    url, settings = real_vllm.free_url(), load_config(config)
    line = vllm_command(settings, ModelSpec.of(settings.model, settings.sampling), settings.lora.r, url)
    with real_vllm.started(line.replace("raw_logprobs", "processed_logprobs"), url, config.parent / "log"):
        assert_trains(sys.executable, config, *through(url))


@pytest.mark.parametrize("adapter", [False, True])
def test_the_command_that_an_export_prints_serves_the_model_that_was_trained(config, adapter, caplog):
    real_vllm.python()
    run, url = pawl.train(config, "train.learning_rate=3e-3"), real_vllm.free_url()
    exported = pawl.export(
        run.run_dir, config.with_name("out"), adapter=adapter, dtype="auto" if adapter else "float32"
    )

    def answers(model):
        rows = [f"Name {number} trees." for number in range(2, 14)]
        options = {"eval_rows": rows, "output": config.with_name("answers.jsonl"), "overwrite": True}
        return [
            row["eval/answer"] for row in lines(pawl.eval(config, "data.eval_size=12", model=model, **options).output)
        ]

    # Left to itself, vLLM computes in bfloat16, which alone changes some free-form answers.
    line = f" {exported.serve} --port {url.rpartition(':')[2]} --dtype float32"
    with real_vllm.started(line, url, config.with_name("log")):
        served = answers(f"{url}#tuned" if adapter else url)
    same_as = [sum(map(str.__eq__, served, answers(model))) for model in (run.run_dir, None)]
    print("Of 12 answers, as the trained model's and as the base's:", same_as)
    assert same_as[0] >= 11 and same_as[1] < 6 and "other tokens" not in caplog.text
