import asyncio
import json
import signal
import threading
from statistics import fmean

import pytest
import torch
from peft import AutoPeftModelForCausalLM
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig

import pawl
from pawl.training.step import Learner
from tests import tiny
from tests.projects import GATE_OFF, lines, manifest, outcome


def varied(completion_ids, **_):
    return [sum(ids) / 1000 for ids in completion_ids]


@pytest.fixture
def learned_from(monkeypatch):
    """The examples of each step, as they reach the learner."""
    steps, step = [], Learner.step
    monkeypatch.setattr(
        Learner, "step", lambda self, examples, *rest: steps.append(examples) or step(self, examples, *rest)
    )
    return steps


def test_training_raises_the_reward_and_the_gate_promotes_it(trained):
    rewards = [line["reward"] for line in lines(trained.run_dir / "metrics.jsonl")]
    assert fmean(rewards[-2:]) > rewards[0] + 0.2
    assert trained.verdict.promoted
    assert trained.model == trained.run_dir / "model"


def test_the_run_folder_has_the_names_that_scripts_rely_on(trained):
    metrics, rollouts = (lines(trained.run_dir / f"{name}.jsonl") for name in ("metrics", "rollouts"))
    assert [line["step"] for line in metrics] == list(range(1, 9))
    assert metrics[0].keys() >= {
        *("reward", "reward/low_tokens", "loss", "grad_norm", "entropy", "completion_tokens", "logprob_gap"),
        *(
            "tied_groups",
            "unscored",
            "stale_dropped",
            "step_seconds",
            "sample_seconds",
            "train_seconds",
            "peak_memory_gb",
        ),
    }
    assert max(line["logprob_gap"] for line in metrics) < 1e-4
    assert len(rollouts) == 8 * 4 * 8
    assert metrics[0]["completion_tokens"] == sum(line["completion_tokens"] for line in rollouts[:32])
    last = rollouts[-1]
    assert (last["step"], last["policy_version"], last["group"]) == (8, 7, 31)
    assert [message["role"] for message in last["messages"]] == ["system", "user", "assistant"]
    assert last["messages"][1]["content"] == f"Say: {last['row']['text']}"
    assert last["rewards"] == {"low_tokens": last["reward"]}
    assert manifest(trained.run_dir).items() >= {"format": 1, "status": "finished", "steps": 8}.items()
    gate = json.loads((trained.run_dir / "gate.json").read_text())
    assert (gate["verdict"], gate["rows"]) == ("promoted", 40)
    assert gate["metrics"]["reward"].keys() >= {"before", "after", "gain", "low", "high"}


def test_the_saved_config_repeats_the_run(trained, tmp_path):
    again = pawl.train(trained.run_dir / "config.yaml", f"run.dir={tmp_path}", *GATE_OFF)
    assert outcome(again.run_dir) == outcome(trained.run_dir)


def test_plain_peft_and_plain_transformers_give_pawl_s_answers(trained, in_float32):
    answers = pawl.sample(trained.run_dir, "7 birds", device="cpu")
    for loader, folder in ((AutoPeftModelForCausalLM, trained.adapter), (AutoModelForCausalLM, trained.model)):
        tokenizer, model = AutoTokenizer.from_pretrained(folder), loader.from_pretrained(folder, dtype=torch.float32)
        prompt = tokenizer.apply_chat_template(list(answers.messages), add_generation_prompt=True, return_tensors="pt")
        output = model.generate(**prompt, max_new_tokens=4, do_sample=False)[0, prompt["input_ids"].shape[1] :]
        assert tokenizer.decode(output, skip_special_tokens=True) == answers.trained != answers.base


def test_a_sample_that_is_cut_off_says_so_once(trained, caplog):
    pawl.sample(trained.run_dir, "7 birds", max_tokens=2)
    assert caplog.text.count("cut off at 2 tokens") == 1


def test_the_plain_path_trains_and_says_so(project, tmp_path, caplog):
    untested = tiny.save(tmp_path / "untested", "cohere")
    result = pawl.train(project, f"model.name={untested}", "gate.enabled=false", "train.max_steps=2")
    assert "plain path, because cohere" in caplog.text
    assert manifest(result.run_dir)["model"]["path"] == "plain"
    assert any(outcome(result.run_dir)[0]["base_model.model.model.layers.0.self_attn.q_proj.lora_B.weight"][0])


def test_a_hybrid_model_trains_on_the_fast_path_and_the_run_names_its_kernels(project, tmp_path, caplog):
    hybrid = tiny.save(tmp_path / "hybrid", "qwen3_5_text")
    result = pawl.train(project, f"model.name={hybrid}", "gate.enabled=false", "train.max_steps=2")
    assert "fast path, with compiled C kernels" in caplog.text
    assert manifest(result.run_dir)["hardware"]["kernels"] == "compiled C"
    weights = outcome(result.run_dir)[0]
    for layer in ("in_proj_qkv", "in_proj_z", "out_proj"):
        assert any(weights[f"base_model.model.model.layers.0.linear_attn.{layer}.lora_B.weight"][0])
    assert AutoModelForCausalLM.from_pretrained(result.model).config.model_type == "qwen3_5_text"


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_a_run_in_sixteen_bits_learns(project, dtype):
    assert pawl.train(project, f"model.dtype={dtype}", "run.merge=false").verdict.promoted


def test_a_base_model_without_a_chat_template_trains(project, tmp_path):
    raw = tiny.save(tmp_path / "raw", "gpt2", chat_template=None)
    assert pawl.check(project, f"model.name={raw}").first_prompt.startswith("<s>Be brief.\n\nSay: ")
    assert lines(pawl.train(project, f"model.name={raw}", *GATE_OFF).run_dir / "metrics.jsonl")[0]["grad_norm"] > 0


def test_objects_stand_in_for_files_even_inside_a_running_loop(base, tmp_path):
    seen = []

    def needs_the_main_thread(prompts, completions, extra=None, **_):
        signal.signal(signal.SIGALRM, signal.getsignal(signal.SIGALRM))  # as math checkers do
        seen.append((threading.current_thread(), prompts[0], type(completions[0]), extra and extra[0]))
        return [len(completion) for completion in completions]

    async def notebook_cell():
        config = {"model": {"name": str(base)}, "data": {"eval_size": 0}, "run": {"dir": tmp_path}}
        rows = [{"prompt": "a", "extra": {"x": 1}}, {"prompt": "b"}]
        settings = ("train.prompts_per_step=2", "sampling.max_completion_length=4", "train.audit=false")
        return pawl.train(config, *GATE_OFF, *settings, rewards=[needs_the_main_thread], rows=rows)

    assert asyncio.run(notebook_cell()).verdict is None
    main = threading.main_thread()
    assert sorted(seen, key=lambda call: call[1]) == [(main, "a", str, {"x": 1}), (main, "b", str, None)]


def test_the_sampled_ids_are_trained_even_where_the_tokenizer_would_merge_them(project, monkeypatch, learned_from):
    a, b, merged = tiny.tokenizer().convert_tokens_to_ids(["a", "b", "ab"])

    script = iter([[1, a], [b], [1]])
    monkeypatch.setattr("pawl.training.grpo.probe_sampler", lambda *_: asyncio.sleep(0))
    monkeypatch.setattr("pawl.sampling.sample._quantile", lambda *_: torch.tensor(next(script))[:, None])
    run = pawl.train(project, *GATE_OFF, "train.max_steps=1", "train.prompts_per_step=1", "sampling.num_generations=2")
    (short, spelt), (metrics,) = learned_from[0], lines(run.run_dir / "metrics.jsonl")
    assert tiny.tokenizer().encode("ab", add_special_tokens=False) == [merged]
    assert (short.turns[0].sampled_ids, spelt.turns[0].sampled_ids) == ((1,), (a, b, 1))
    assert metrics["trained_tokens"] == 4  # each end token counts, though it is also the pad token


def test_the_model_s_own_sampling_defaults_do_not_apply_but_its_end_tokens_do(project, tmp_path, learned_from):
    folder, ends = tiny.save(tmp_path / "opinionated"), list(range(100, 200))
    GenerationConfig(do_sample=True, top_k=1, eos_token_id=ends).save_pretrained(folder)
    pawl.train(project, f"model.name={folder}", *GATE_OFF, "train.max_steps=1")
    answers = [example.turns[0].sampled_ids for example in learned_from[0]]
    assert len(set(answers[:8])) > 4
    assert not any(token in ends for answer in answers for token in answer[:-1])


def test_unscored_and_masked_episodes_never_reach_the_learner(project, learned_from):
    def failing(completion_ids, **_):
        return [None, float("nan"), *varied(completion_ids[2:])]

    settings = (
        "train.max_steps=1",
        "sampling.num_generations=7",
        "train.prompts_per_step=3",
        "sampling.stop=[a, b, c, d, e]",
    )
    run = pawl.train(
        project,
        *GATE_OFF,
        *settings,
        "sampling.max_completion_length=40",
        "train.mask_truncated_completions=true",
        rewards=[failing],
    )
    rollouts, (metrics,) = lines(run.run_dir / "rollouts.jsonl"), lines(run.run_dir / "metrics.jsonl")
    assert metrics["unscored"] == 6
    assert [(line["reward"], line["advantage"]) for line in rollouts[:2]] == [(None, None)] * 2
    kept = [line["advantage"] for line in rollouts if line["reward"] is not None and line["stop_reason"] != "length"]
    assert [example.advantages[0] for example in learned_from[0]] == kept
    assert 0 < len(kept) < 15


def test_a_step_whose_answers_are_all_masked_has_no_nan(project):
    settings = ("train.max_steps=1", "sampling.min_completion_length=4", "train.mask_truncated_completions=true")
    (metrics,) = lines(pawl.train(project, *GATE_OFF, *settings).run_dir / "metrics.jsonl")
    assert (metrics["loss"], metrics["grad_norm"], metrics["truncated_completions"]) == (0, 0, 32)


def test_groups_of_seven_are_trained_whole_under_any_token_budget(project):
    uneven, norms = ("sampling.num_generations=7", "train.prompts_per_step=3", "train.max_steps=1"), []
    for budget in (50, 10_000):
        settings = (*GATE_OFF, *uneven, f"train.token_budget={budget}", f"run.name=within-{budget}")
        (metrics,) = lines(pawl.train(project, *settings, rewards=[varied]).run_dir / "metrics.jsonl")
        assert (metrics["episodes"], metrics["trained_tokens"]) == (21, metrics["completion_tokens"])
        norms.append(metrics["grad_norm"])
    assert norms[0] == pytest.approx(norms[1], rel=1e-3)


def test_temperature_and_filters_leave_no_gap_to_the_sampler_and_no_kl_at_the_start(project):
    drawing = ("temperature=0.5", "top_p=0.9", "top_k=20", "min_p=0.05", "repetition_penalty=1.3")
    settings = (*GATE_OFF, "train.max_steps=1", "train.beta=0.1", *(f"sampling.{setting}" for setting in drawing))
    (metrics,) = lines(pawl.train(project, *settings).run_dir / "metrics.jsonl")
    assert (metrics["logprob_gap"], metrics["kl"]) == pytest.approx((0, 0), abs=1e-4)


def test_a_run_whose_groups_all_tie_stops_and_says_what_to_try(project):
    with pytest.raises(pawl.RunError, match=r"last 3 steps had nothing to learn from.*partial credit"):
        pawl.train(project, "train.max_tied_steps=3", rewards=[lambda completions, **_: [0.35] * len(completions)])
    run_dir = project.parent / "runs" / "config"
    assert [(line["tied_groups"], line["trained_tokens"]) for line in lines(run_dir / "metrics.jsonl")] == [(4, 0)] * 3
    assert manifest(run_dir)["status"] == "failed"


def test_a_run_that_ties_because_it_has_learnt_everything_finishes_early(project):
    def solved(completion_ids, trainer_state, **_):
        return [9.0] * 8 if trainer_state.global_step else varied(completion_ids)

    run = pawl.train(project, *GATE_OFF, "train.max_tied_steps=2", rewards=[solved])
    assert manifest(run.run_dir).items() >= {"status": "finished", "steps": 3}.items()


def test_a_run_that_ties_at_the_top_of_its_range_has_not_failed(project):
    perfect = {"use": lambda completions, **_: [1.0] * len(completions), "range": [0, 1]}
    assert pawl.train(project, "train.max_tied_steps=1", rewards=[perfect]).verdict.verdict == "inconclusive"


def test_a_template_that_refuses_a_row_does_so_before_anything_starts(project, tmp_path):
    (tmp_path / "t.jinja").write_text("{% if messages[0].role == 'system' %}{{ raise_exception('No') }}{% endif %}x")
    with pytest.raises(pawl.InputError, match=r"rows.jsonl:\d+  The chat template refuses"):
        pawl.train(project, f"model.chat_template={tmp_path}/t.jinja")
    assert not (tmp_path / "runs").exists()


def test_a_reward_that_never_returns_anything_is_pointed_out(project, caplog):
    @pawl.reward
    def forgetful(completion):
        len(completion)

    pawl.train(project, *GATE_OFF, "train.max_steps=1", rewards=[varied, forgetful])
    assert 'reward "forgetful" has returned None for every answer' in caplog.text
    assert '"varied"' not in caplog.text


@pytest.mark.parametrize(
    ("reward", "message"),
    [
        (lambda completions, **_: [c[0]["content"] for c in completions], "Completions are strings"),
        (lambda **_: [1.0], "returned"),
    ],
)
def test_a_run_that_scored_nothing_has_failed_and_can_simply_be_started_again(project, reward, message):
    with pytest.raises(pawl.RunError, match=message):
        pawl.train(project, "train.max_steps=2", rewards=[reward])
    again = pawl.train(project, *GATE_OFF, "train.max_steps=1", "lora.r=2").run_dir
    assert [line["unscored"] for line in lines(again / "metrics.jsonl")] == [0]
    assert [folder.name for folder in again.glob("checkpoints/*")] == ["step-000001"]


def test_tied_groups_can_give_way_to_fresh_prompts(project, learned_from):
    def dogs_tie(completion_ids, kind, **_):
        return varied(completion_ids) if kind[0] == "cats" else [0.0] * 8

    run = pawl.train(project, *GATE_OFF, "train.max_steps=2", "train.replace_tied_groups=20", rewards=[dogs_tie])
    metrics, rollouts = lines(run.run_dir / "metrics.jsonl"), lines(run.run_dir / "rollouts.jsonl")
    assert [line["groups"] - line["tied_groups"] for line in metrics] == [4, 4]
    assert [len(examples) for examples in learned_from] == [32, 32]
    assert len({line["row"]["text"] for line in rollouts}) == len(rollouts) // 8 > 8


def test_an_epoch_takes_each_training_row_once(project):
    run = pawl.train(
        project, *GATE_OFF, "train.max_steps=null", "train.num_train_epochs=2", "train.prompts_per_step=20"
    )
    texts = [line["row"]["text"] for line in lines(run.run_dir / "rollouts.jsonl")[::8]]
    assert (len(texts), len(set(texts[:40]))) == (80, 40)
    assert sorted(texts[:40]) == sorted(texts[40:]) and texts[:40] != texts[40:]


def test_kl_is_against_the_adapter_that_the_run_starts_from(project, trained):
    run = pawl.train(project, *GATE_OFF, f"model.adapter={trained.run_dir}", "train.beta=0.1", "train.max_steps=2")
    first, second = lines(run.run_dir / "metrics.jsonl")
    assert first["reward"] > lines(trained.run_dir / "metrics.jsonl")[0]["reward"] + 0.2
    assert first["kl"] == pytest.approx(0, abs=1e-7)
    assert second["kl"] > 1e-4


def test_long_prompts_are_cut_and_counted_or_dropped_or_refused(project, learned_from):
    limit = f"sampling.max_prompt_length={pawl.check(project).prompt_tokens['min']}"
    cut = "sampling.long_prompts=truncate"
    run = pawl.train(project, *GATE_OFF, limit, cut, "train.max_steps=1", "train.prompts_per_step=40")
    short = pawl.check(project, limit, "sampling.long_prompts=drop").train_rows
    assert lines(run.run_dir / "metrics.jsonl")[0]["truncated_prompts"] == 40 - short > 0
    assert len({len(example.turns[0].prompt_ids) for example in learned_from[0]}) == 1
    with pytest.raises(pawl.InputError, match=r"rows.jsonl:\d+  60 of 80 prompts are over"):
        pawl.check(project, limit)


def test_a_second_run_in_the_same_folder_is_refused_and_changes_nothing(trained):
    before = outcome(trained.run_dir), manifest(trained.run_dir)
    with pytest.raises(pawl.InputError, match="--resume"):
        pawl.train(trained.run_dir / "config.yaml")
    assert (outcome(trained.run_dir), manifest(trained.run_dir)) == before


def test_a_folder_of_other_files_is_not_taken_over(project):
    with pytest.raises(pawl.InputError, match="other files"):
        pawl.train(project, f"run.dir={project.parent}")


@pytest.mark.gpu
@pytest.mark.skipif(not torch.accelerator.is_available(), reason="no GPU")
@pytest.mark.parametrize("dtype", ["auto", "float16", "float32"])
@pytest.mark.parametrize("architecture", ["llama", "gemma2", "qwen3_moe", "qwen3_5_text"])
def test_a_run_on_the_gpu_learns_and_agrees_with_its_sampler(project, tmp_path, architecture, dtype):
    model = tiny.save(tmp_path / "base", architecture)
    settings = (f"model.name={model}", "model.device=auto", f"model.dtype={dtype}", "train.gradient_checkpointing=true")
    run = pawl.train(project, *settings, "train.max_steps=16", "sampling.top_p=0.95")
    assert manifest(run.run_dir)["model"]["path"] == ("fast" if architecture in tiny.FAST else "plain")
    assert run.verdict.promoted


def test_training_begins_with_an_audit_that_warns_and_changes_nothing(project, caplog):
    settings = (*GATE_OFF, "train.max_steps=2", "rewards=[{use: length, min: 200, unit: characters}]")
    audited = pawl.train(project, *settings, "train.audit=true")
    assert "Run `pawl audit`" in caplog.text
    assert not json.loads((audited.run_dir / "audit.json").read_text())["passed"]
    assert outcome(audited.run_dir) == outcome(pawl.train(project, *settings, "run.name=plain").run_dir)


def test_a_run_leaves_its_report_and_both_models_answers(trained):
    answers = lines(trained.run_dir / "answers.jsonl")
    assert fmean(line["after"]["score"] for line in answers) == pytest.approx(trained.verdict.metrics["reward"].after)
    assert trained.verdict.verdict in (trained.run_dir / "report.html").read_text()
