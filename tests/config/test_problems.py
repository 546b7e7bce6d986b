import pytest


def test_all_errors_come_together_each_with_its_line(refusal):
    assert refusal("lora:\n  r: 0\ntrain:\n  learning_rat: 1").splitlines() == [
        "job.yaml:2  lora.r must be greater than 0, not 0.",
        "job.yaml:4  train.learning_rat is not a setting. Did you mean train.learning_rate?",
    ]


@pytest.mark.parametrize(
    ("text", "meant"),
    [
        ("train: {num_generations: 4}", "sampling.num_generations"),
        ("train: {temperature: 1}", "sampling.temperature"),
        ("train: {per_device_train_batch_size: 4}", "train.prompts_per_step"),
        ("lora: {lora_alpha: 4}", "lora.alpha"),
        ("learning_rate: 1", "train.learning_rate"),
        ("Train: {}", "train"),
        ("rewards: [{use: 'a:f', wieght: 2}]", "rewards.0.weight"),
        ("rewards: [{use: exact_match, colum: a}]", "rewards.0.column"),
        ("rewards: [{use: json, shema: {}}]", "rewards.0.schema"),
    ],
)
def test_an_unknown_key_suggests_the_right_one(refusal, text, meant):
    assert f"is not a setting. Did you mean {meant}?" in refusal(text)


@pytest.mark.parametrize(
    ("text", "sentence"),
    [
        ("train: {token_budget: lots}", "train.token_budget must be a whole number or auto, not 'lots'."),
        ("train: {token_budget: 0}", "train.token_budget must be greater than 0 or auto, not 0."),
        ("lora: {target_modules: [q_proj, [k]]}", "lora.target_modules.1 must be text, not ['k']."),
        ("sampling: {top_p: 95}", "sampling.top_p must be at most 1, not 95."),
        ("train: {seed: }", "train.seed must be a whole number, not empty."),
        ("model: owner/tiny", "model must be a mapping (key: value), not 'owner/tiny'."),
        ("model: {}", "model.name is required. Add it."),
        ("data: {prompt: [{role: user}]}", "data.prompt needs a role and a content in each message, and nothing else."),
        ("lora: {zzz: 1}", "lora.zzz is not a setting. The settings here are r, alpha, dropout, target_modules."),
        ("train.seed: 1", "train.seed must be nested in a config file: `train: {seed: ...}`."),
    ],
)
def test_a_bad_setting_gets_one_plain_sentence(refusal, text, sentence):
    assert refusal(text) == f"job.yaml:1  {sentence}"


def test_a_misspelt_choice_suggests_the_right_one(refusal):
    assert refusal("train: {loss_type: dr-grpo}").endswith("Did you mean dr_grpo?")


@pytest.mark.parametrize(
    ("setting", "reason"),
    [
        ("num_generations: 1", "learns by comparing answers"),
        ("temperature: 0", "all the same"),
        ("max_completion_length: 256, min_completion_length: 300", "above max_completion_length (256)"),
        ("stop: ''", "end every answer at once"),
    ],
)
def test_settings_that_cannot_learn_are_refused_with_the_reason(refusal, setting, reason):
    assert reason in refusal(f"sampling: {{{setting}}}")


def test_a_temperature_above_one_is_fine(load):
    assert load("sampling: {temperature: 1.2}").sampling.temperature == 1.2


@pytest.mark.parametrize("override", ["model.init_kwargs.token=hf_abc", "model.init_kwargs={a: {api_key: hf_abc}}"])
def test_a_secret_is_refused_without_being_shown(refusal, override):
    message = refusal("", override)
    assert "HF_TOKEN" in message
    assert "hf_abc" not in message


def test_a_special_token_is_not_taken_for_a_secret(load):
    assert load("", "model.init_kwargs.pad_token=<pad>").model.init_kwargs == {"pad_token": "<pad>"}
