import dataclasses
import json
from contextlib import suppress

import pytest
import yaml
from hypothesis import given
from hypothesis import settings as hypothesis_settings
from hypothesis import strategies as st
from typer.testing import CliRunner

import pawl
from pawl.cli.main import app
from pawl.config.convert.trl import DEFAULTS
from pawl.config.load import load_config, read_raw
from pawl.config.raw import format_yaml
from pawl.data.prompts import RowTemplate
from tests.projects import GATE_OFF, lines

OUMI = {"model": {"model_name": "owner/model"}, "data": {"train": {"datasets": [{"dataset_name": "owner/rows"}]}}}
TRL = {"model_name_or_path": "owner/model", "dataset_name": "owner/rows", "reward_funcs": ["mine.exact"]}


@pytest.fixture
def convert(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def convert(values, **options):
        (tmp_path / "source.yaml").write_text(format_yaml(values))
        return pawl.convert("source.yaml", **options)

    return convert


def oumi(trainer_type="TRL_GRPO", **training):
    return OUMI | {"training": {"trainer_type": trainer_type, **training}}


def flat(values, prefix=""):
    """By dotted key, through mappings and lists of them."""
    if isinstance(values, list) and values and isinstance(values[0], dict):
        values = dict(enumerate(values))
    if not (isinstance(values, dict) and values):
        return {prefix[:-1]: values}
    return {key: value for name, item in values.items() for key, value in flat(item, f"{prefix}{name}.").items()}


def assert_sets(conversion, expected):
    written = flat(conversion.config)
    assert {key: written.get(key) for key in expected} == expected


def test_all_of_oumis_grpo_block_is_carried(convert):
    grpo = {
        "model_init_kwargs": {"torch_dtype": "torch.bfloat16", "revision": "v2", "rope_theta": 5, "token": "hf_secret"},
        **{"max_prompt_length": 100, "max_completion_length": 50, "num_generations": 4, "temperature": 0.7},
        **{"remove_unused_columns": False, "repetition_penalty": 1.1, "epsilon": 0.1, "log_completions": True},
        **{"use_vllm": True, "vllm_mode": "colocate", "vllm_gpu_memory_utilization": 0.5},
    }
    conversion = convert(oumi(grpo=grpo, per_device_train_batch_size=6, gradient_accumulation_steps=2))
    lengths = {"max_prompt_length": 100, "max_completion_length": 50, "num_generations": 4}
    engine = {"engine": "vllm-colocate", "gpu_memory_utilization": 0.5}
    assert conversion.config["sampling"] == {**lengths, **engine, "temperature": 0.7, "repetition_penalty": 1.1}
    assert_sets(conversion, {"train.epsilon": 0.1, "train.prompts_per_step": 3, "run.log_completions": True})
    assert_sets(conversion, {"model.dtype": "bfloat16", "model.revision": "v2", "model.init_kwargs.rope_theta": 5})
    assert list(conversion.lost) == ["training.grpo.model_init_kwargs.token"]
    assert "training.grpo.remove_unused_columns" in conversion.unneeded
    assert "hf_secret" not in repr(conversion)


def test_what_oumi_leaves_unset_is_written_out_as_its_default(convert):
    conversion = convert(oumi(grpo={"use_vllm": True, "vllm_mode": None}, use_peft=True))
    assert conversion.config["sampling"] == {
        **{"max_prompt_length": 512, "max_completion_length": 256, "num_generations": 8, "temperature": 0.9},
        **{"repetition_penalty": 1, "engine": "vllm-server", "urls": ["http://127.0.0.1:8000"]},
    }
    assert conversion.config["lora"] == {"r": 8, "alpha": 8, "dropout": 0, "target_modules": ["q_proj", "v_proj"]}
    schedule = {"learning_rate": 5e-5, "lr_scheduler_type": "linear", "num_train_epochs": 3, "seed": 42}
    assert schedule.items() <= conversion.config["train"].items()
    assert "temperature: 0.9  # Oumi's default" in conversion.text


def test_oumis_peft_and_data_keys_are_carried(convert):
    peft = {"lora_r": 4, "lora_target_modules": ["all-linear"], "q_lora": True, "lora_modules_to_save": ["lm_head"]}
    held_out = {"validation": {"datasets": [{"dataset_name": "owner/rows", "split": "dev"}]}}
    conversion = convert(oumi(use_peft=True, max_grad_norm=None) | {"peft": peft, "data": OUMI["data"] | held_out})
    assert conversion.config["data"] == {"train": "hf://owner/rows", "eval": "hf://owner/rows", "eval_split": "dev"}
    assert_sets(conversion, {"lora.r": 4, "lora.target_modules": "all-linear", "model.quantize": "4bit"})
    assert conversion.config["train"]["max_grad_norm"] == 0
    assert list(conversion.lost) == ["peft.lora_modules_to_save"]


def test_verls_keys_override_oumis_and_what_it_never_sees_is_left(convert):
    actor = {"kl_loss_coef": 0.5, "loss_agg_mode": "seq-mean-token-mean", "ppo_epochs": 2}
    verl = {"data": {"max_response_length": 64}, "actor_rollout_ref": {"actor": actor, "model": {"lora_rank": 4}}}
    training = {"grpo": {"max_completion_length": 32}, "lr_scheduler_type": "cosine", "max_steps": 10}
    conversion = convert(oumi("VERL_GRPO", verl_config_overrides=verl, **training))
    assert_sets(conversion, {"sampling.max_completion_length": 64, "train.lr_scheduler_type": "constant", "lora.r": 4})
    assert_sets(
        conversion, {"train.beta": 0, "train.loss_type": "grpo", "train.num_iterations": 2, "train.max_steps": 10}
    )
    assert "overrides it" in conversion.unneeded["training.grpo.max_completion_length"]


@pytest.mark.parametrize(
    ("prompt", "rendered"),
    [
        ("Two and two?", "<s>Two and two?"),
        ([{"role": "user", "content": "Hi"}], "<s><|start|>user\nHi<|end|><|start|>assistant\n"),
    ],
)
def test_text_prompts_stay_raw_and_messages_get_the_template(convert, base, tmp_path, prompt, rendered):
    (tmp_path / "rows.jsonl").write_text(json.dumps({"prompt": prompt, "answer": "4"}))
    data = {"train": {"datasets": [{"dataset_name": "mine", "dataset_path": "rows.jsonl"}]}}
    (tmp_path / "new.yaml").write_text(convert(oumi() | {"data": data}).text)
    assert pawl.check("new.yaml", f"model.name={base}", "rewards.0.use=exact_match", *GATE_OFF).first_prompt == rendered


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({"per_device_train_batch_size": 16, "gradient_accumulation_steps": 4}, {"train.prompts_per_step": 8}),
        ({"per_device_train_batch_size": 4, "num_generations": 6}, {"train.prompts_per_step": 2}),
        ({"torch_dtype": "float16", "top_k": -1}, {"model.dtype": "float16", "sampling.top_k": 0}),
        ({"dtype": "float32", "bf16": "yes"}, {"model.dtype": "bfloat16"}),
        (
            {"warmup_steps": 0.1, "max_steps": 200, "save_steps": 0.25},
            {"train.warmup_ratio": 0.1, "run.save_steps": 50},
        ),
        ({"lr_scheduler_type": "constant", "warmup_steps": 9}, {"train.warmup_steps": None}),
        ({"num_iterations": 4, "max_steps": 100}, {"train.max_steps": 25, "train.num_iterations": 4}),
        ({"importance_sampling_level": "sequence", "loss_type": "grpo"}, {"train.loss_type": "gspo"}),
        (
            {"scale_rewards": False, "learning_rate": "5e-7"},
            {"train.scale_rewards": "none", "train.learning_rate": 5e-7},
        ),
        ({"evaluation_strategy": "steps", "eval_steps": 7}, {"run.eval_steps": 7, "data.eval": "hf://owner/rows"}),
        ({"save_strategy": False, "report_to": "none"}, {"run.save_steps": 0, "run.report_to": []}),
        ({"use_vllm": True}, {"sampling.engine": "vllm-colocate", "sampling.gpu_memory_utilization": 0.3}),
        ({"use_vllm": True, "vllm_server_port": 8001}, {"sampling.urls": ["http://127.0.0.1:8001"]}),
        ({"use_peft": True, "load_in_4bit": True}, {"lora.r": 16, "lora.dropout": 0.05, "model.quantize": "4bit"}),
        ({"push_to_hub": True, "hub_model_id": "me/model"}, {"run.push_to_hub": "me/model"}),
        ({"datasets": [{"path": "json", "data_files": "rows.jsonl"}]}, {"data.train": "rows.jsonl"}),
        (
            {"reward_funcs": ["accuracy_reward", "mine.exact"], "reward_weights": [1, 0.5]},
            {"rewards.0.use": "trl.rewards:accuracy_reward", "rewards.1.use": "mine:exact", "rewards.1.weight": 0.5},
        ),
    ],
)
def test_trls_keys_old_and_new_keep_their_meaning(convert, keys, expected):
    assert_sets(conversion := convert(TRL | keys), expected)
    assert not conversion.lost


@pytest.mark.parametrize(
    "keys",
    [
        {"loss_type": "sapo"},
        {"optim": "adafactor"},
        {"adam_beta2": 0.99},
        {"report_to": ["mlflow"]},
        {"lerning_rate": 1},
    ],
)
def test_what_cannot_be_carried_is_listed_as_mattering(convert, keys):
    conversion = convert(TRL | keys)
    assert list(conversion.lost) == list(keys)
    assert f"#     {next(iter(keys))}\n" in conversion.text.partition("Not carried")[2]


@pytest.mark.parametrize(
    ("values", "meant"),
    [
        (TRL | {"lerning_rate": 1}, "learning_rate"),
        (TRL | {"use_peft": True, "lora_alpa": 8}, "lora_alpha"),
        (TRL | {"logging_step": 5}, "logging_steps"),
        (oumi(grpo={"num_generation": 4}), "num_generations"),
        (oumi(trainer_kwargs={"epsilon_hig": 0.3}), "epsilon_high"),
        (oumi("VERL_GRPO", verl_config_overrides={"trainner": {"total_epochs": 1}}), "trainer"),
    ],
)
def test_a_misspelt_key_is_offered_the_right_one(convert, values, meant):
    assert list(convert(values).lost.values()) == [f"pawl has no such setting. Did you mean {meant}?"]


@given(st.text("{}%# ab\n\\'", max_size=12))
def test_a_system_prompt_stays_the_text_that_it_was(tmp_path_factory, text):
    (file := tmp_path_factory.getbasetemp() / "system.yaml").write_text(format_yaml(TRL | {"system_prompt": text}))
    template = RowTemplate(pawl.convert(file).config["data"]["system"], "data.system")
    assert template.render({"a": 1, "b": 2, "ab": 3}, "row") == text


@pytest.mark.parametrize(
    ("values", "options", "message"),
    [
        (TRL | {"learning_rate": "fast"}, {}, "source.yaml:5  learning_rate must be a number"),
        (TRL | {"temperature": 0}, {}, "source.yaml:5  temperature cannot be carried: sampling.temperature must be"),
        (TRL | {"reward_weights": [1, 2]}, {}, "2 weights for 1 rewards"),
        (oumi("TRL_SFT"), {}, "only GRPO jobs"),
        (oumi(), {"from_": "trl"}, "Use --from oumi"),
        (oumi(), {"to": "trl"}, "pawl convert .* --from oumi"),
        ({"model": {"name": "a/b"}}, {"from_": "trl"}, "use --to trl"),
        ({"other": 1}, {}, "Give --from"),
        (TRL, {"from_": "trl", "to": "trl"}, "Give one of"),
    ],
)
def test_a_file_that_cannot_be_converted_is_refused_with_the_fix(convert, values, options, message):
    with pytest.raises(pawl.InputError, match=message):
        convert(values, **options)


NAMES = [*DEFAULTS, *TRL, *OUMI, "training", "trainer_type", "grpo", "datasets", "model_init_kwargs", "reward_weights"]
NAMES += ["max_steps", "use_peft", "use_vllm", "report_to", "output_dir", "train", "verl_config_overrides", "a\nb: 1"]
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-1, 9) | st.floats() | st.sampled_from(["", "VERL_GRPO", "no", "# a\n"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(NAMES), inner, max_size=3),
    max_leaves=3,
)


@hypothesis_settings(max_examples=100)
@given(st.sampled_from([TRL, OUMI]), st.dictionaries(st.sampled_from(NAMES), VALUES, max_size=3))
def test_any_file_is_refused_or_gives_text_that_reads_back(tmp_path_factory, start, keys):
    values = TRL | keys if start is TRL else OUMI | {"training": {"grpo": keys} | keys}
    (file := tmp_path_factory.getbasetemp() / "any.yaml").write_text(format_yaml(values))
    conversion = None
    with suppress(pawl.InputError):
        conversion = pawl.convert(file)
    if conversion:
        file.write_text(conversion.text)
        assert repr(read_raw(file).values) == repr(conversion.config)


def test_train_points_at_convert_and_then_at_the_places_to_fill_in(convert, tmp_path):
    def run(*arguments):
        return CliRunner().invoke(app, arguments, catch_exceptions=False)

    for tool, values in (("trl", TRL | {"reward_funcs": ["accuracy"]}), ("oumi", oumi(reward_functions=["accuracy"]))):
        convert(values)
        refused = run("train", "source.yaml")
        assert (refused.exit_code, f"pawl convert source.yaml --from {tool}" in refused.stderr) == (2, True)
        converted = run("convert", "source.yaml", "--from", tool)
        assert "To fill in: rewards.0.use" in converted.stderr
        (tmp_path / "new.yaml").write_text(converted.stdout)
        assert "rewards.0.use is still to be filled in: the reward accuracy" in run("train", "new.yaml").stderr
        assert load_config("new.yaml", ["rewards.0.use=mine.py:accuracy_reward"]).rewards[0].name == "accuracy"
        assert json.loads(run("convert", "source.yaml", "--json").stdout)["text"] == converted.stdout


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("oumi/letter_counting", (4, 1, 256, 0.9, 5e-7, 0)),
        ("oumi/grpo_verl_gsm8k", (16, 256, 256, 1, 1e-6, 0.001)),
        ("oumi/grpo_verl_geometry3k", (5, 512, 2048, 0.6, 1e-6, 0.01)),
        ("open-r1/qwen2.5-1.5b_config_demo", (16, 4, 1024, 1, 2e-5, 0)),
        ("open-r1/qwen2.5-1.5b_config_demo_code", (14, 32, 2048, 1, 5e-6, 0.01)),
    ],
)
def test_published_configs_convert_with_every_key_accounted_for_and_train(public_data, project, base, name, expected):
    conversion = pawl.convert(source := public_data / "configs" / f"{name}.yaml")
    accounted = [*conversion.carried, *conversion.lost, *conversion.unneeded]
    assert sorted(accounted) == sorted(flat(yaml.safe_load(source.read_text())))
    assert not any("no such setting" in reason for reason in conversion.lost.values())
    sampling, train = conversion.config["sampling"], conversion.config["train"]
    sizes = sampling["num_generations"], train["prompts_per_step"], sampling["max_completion_length"]
    assert (*sizes, sampling["temperature"], train["learning_rate"], train["beta"]) == expected

    project.write_text(conversion.text)
    folder = project.parent
    own = [f"model.name={base}", f"data.train={folder}/rows.jsonl", "data.prompt={{ text }}!", "data.eval_size=4"]
    own += [f"{place}={folder}/rewards.py:low_tokens" for place in conversion.to_fill_in if "rewards" in place]
    here = ["sampling.engine=builtin", "run.report_to=[]", "model.dtype=float32", "data.watch_size=2"]
    small = ["train.max_steps=1", "train.prompts_per_step=2", "sampling.max_completion_length=4", "train.audit=false"]
    (step,) = lines(pawl.train(project, *own, *here, *small, *GATE_OFF).run_dir / "metrics.jsonl")
    assert (step["episodes"], step["grad_norm"] > 0) == (2 * expected[0], True)


def test_no_key_of_the_installed_trl_is_taken_for_a_misspelling(convert):
    trl = pytest.importorskip("trl")
    kinds = (trl.GRPOConfig, trl.ModelConfig, trl.ScriptArguments)
    for name in {field.name for kind in kinds for field in dataclasses.fields(kind)}:
        with suppress(pawl.InputError):
            assert "Did you mean" not in convert(TRL | {name: 1}).lost.get(name, ""), name


def test_the_defaults_are_those_of_the_installed_trl():
    trl = pytest.importorskip("trl")
    theirs = {f.name: f.default for kind in (trl.GRPOConfig, trl.ModelConfig) for f in dataclasses.fields(kind)}
    assert {name: theirs[name] for name in DEFAULTS} == DEFAULTS


PAWL = {
    "model": {"name": "owner/model", "dtype": "bfloat16", "revision": "v2", "chat_template_kwargs": {"think": False}},
    "rewards": [{"use": "exact_match"}, {"use": "length", "max": 9, "weight": 0.5}],
    "lora": {"r": 4, "alpha": 8, "dropout": 0.1, "target_modules": ["q_proj"]},
    "sampling": {"num_generations": 6, "max_completion_length": 64, "top_p": 0.9, "min_completion_length": 2},
    "train": {"prompts_per_step": 5, "max_steps": 30, "num_iterations": 2, "loss_type": "gspo", "warmup_ratio": 0.1},
    "run": {"save_steps": 0, "push_to_hub": "me/model"},
    "gate": {"alpha": 0.01},
}


@pytest.mark.parametrize(
    "engine",
    [
        {},
        {"engine": "vllm-colocate"},
        {"engine": "vllm-colocate", "gpu_memory_utilization": "auto"},
        {"engine": "vllm-colocate", "gpu_memory_utilization": 0.45},
        {"engine": "vllm-server", "urls": ["http://127.0.0.1:8001"]},
    ],
)
def test_the_arguments_for_trl_build_its_real_configs_and_translate_back(convert, engine):
    trl, peft = pytest.importorskip("trl"), pytest.importorskip("peft")
    conversion = convert(source := PAWL | {"sampling": PAWL["sampling"] | engine}, to="trl")
    arguments = yaml.safe_load(conversion.text)
    assert arguments == conversion.config
    grpo, lora = trl.GRPOConfig(**arguments["GRPOConfig"]), peft.LoraConfig(**arguments["LoraConfig"])
    assert (grpo.generation_batch_size, grpo.learning_rate, grpo.get_warmup_steps(grpo.max_steps)) == (30, 2e-4, 6)
    assert (grpo.reward_weights, lora.r, lora.lora_alpha, lora.target_modules) == ([1, 0.5], 4, 8, {"q_proj"})
    assert grpo.vllm_gpu_memory_utilization == (0.45 if 0.45 in engine.values() else 0.3)
    assert set(conversion.lost) == {"model.name", "rewards.0.use", "rewards.1.use", "rewards.1.max", "gate.alpha"}

    adapter = {f"lora_{name.removeprefix('lora_')}": value for name, value in arguments["LoraConfig"].items()}
    back = convert(arguments["GRPOConfig"] | adapter | {"use_peft": True})
    assert_sets(back, {key: value for key, value in flat(source).items() if key in conversion.carried})
