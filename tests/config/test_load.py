import pytest
from hypothesis import given
from hypothesis import strategies as st

from pawl.config.load import dump_config, load_config
from pawl.config.schema import LoraConfig
from pawl.errors import InputError


def test_a_rate_without_a_decimal_point_is_a_number(load):
    config = load("train: {learning_rate: 5e-7}", "model.init_kwargs.eps=5e-7")
    assert config.train.learning_rate == config.model.init_kwargs["eps"] == 5e-7


def test_an_empty_section_means_its_defaults(load):
    config = load("lora:\nrewards:")
    assert (config.lora, config.rewards) == (LoraConfig(), [])


def test_familiar_spellings_are_accepted(load):
    config = load("model: {name: a/b, dtype: bf16}\ntrain: {scale_rewards: false}\nsampling: {stop: </answer>}")
    assert (config.model.dtype, config.train.scale_rewards, config.sampling.stop) == ("bfloat16", "none", ["</answer>"])
    assert load("train: {scale_rewards: true}").train.scale_rewards == "group"


def test_no_switches_a_keyword_argument_off(load):
    config = load("model: {name: a/b, init_kwargs: {trust_remote_code: no}}")
    assert config.model.init_kwargs == {"trust_remote_code": False}


@pytest.mark.parametrize("text", ["007", "1.10", "12e45", "2025-01-31", "true"])
def test_a_text_setting_keeps_what_was_typed(load, text):
    config = load(f"run: {{name: {text}}}\nsampling: {{stop: [{text}]}}")
    assert (config.run.name, config.run_dir.name, config.sampling.stop) == (text, text, [text])


def test_a_mapping_may_replace_what_it_merges_in(load):
    config = load("model: {name: a/b, init_kwargs: &k {a: 1, b: 2}, chat_template_kwargs: {b: 3, <<: *k}}")
    assert config.model.chat_template_kwargs == {"a": 1, "b": 3}


def test_a_dumped_config_is_complete_and_loads_the_same_from_elsewhere(load, tmp_path):
    config = load("data: {train: a.csv}\nrewards: [{use: 'score.py:exact'}]", "run.name=007")
    (tmp_path / "copy.yaml").write_text(dump_config(config))
    assert "  num_generations: 8\n" in dump_config(config)
    assert load_config("copy.yaml") == config == load_config(config)


@given(text=st.text() | st.text(" \n\r\t\x85\u2028:#'\"0e.=<-~{"))
def test_any_text_survives_a_dump(tmp_path_factory, text):
    config = load_config({"model": {"name": "a/b"}, "data": {"system": text}})
    path = tmp_path_factory.getbasetemp() / "dumped.yaml"
    path.write_bytes(dump_config(config).encode())
    assert load_config(path).data.system == text


def test_the_callers_mapping_is_left_alone():
    source = {"model": {"name": "a/b"}, "data": {"train": "a.csv"}}
    load_config(source, ["model.name=c/d"])
    assert source == {"model": {"name": "a/b"}, "data": {"train": "a.csv"}}


@pytest.mark.parametrize(
    ("text", "place", "advice"),
    [
        ("train:\n  seed: 1\n  seed: 2", 3, "train.seed is also set on line 2"),
        ("train:\n\tseed: 1", 2, "Use spaces"),
        ("data:\n  prompt: Classify: {{ text }}", 2, "in quotes"),
        ("data:\n  prompt: {{ text }}", 2, "in quotes"),
        ('data:\n  prompt: "\\d"', 2, "single quotes"),
        ("train:\n  seed:\xa01", 2, "no-break space"),
        ('rewards:\n  - use: "\\ud800"', 2, "half of a character"),
        ('data:\n  train: "~a\\0"', 2, "NUL"),
        ('a: "\\U99999999"', 1, "not valid YAML"),
        ("a: &a [*a]", 1, "aliases"),
        ("a: " + "[" * 600, 1, "levels"),
        ("a: !!python/name:os.getcwd", 1, "not valid YAML"),
    ],
)
def test_broken_yaml_is_refused_with_its_line_and_a_fix(refusal, text, place, advice):
    message = refusal(text)
    assert message.startswith(f"job.yaml:{place}  ")
    assert advice in message


def test_aliases_that_multiply_are_refused(refusal):
    levels = [f"a{n}: &a{n} [{', '.join([f'*a{n - 1}'] * 9)}]" for n in range(1, 12)]
    assert "over 20,000 values" in refusal("\n".join(["a0: &a0 x", *levels]))


def test_aliases_that_multiply_a_long_text_are_refused(refusal):
    assert "1,000,000 characters" in refusal(f"a: &a {'x' * 2000}\nb: [{'*a, ' * 501}]")


def test_a_large_file_is_refused_before_it_is_parsed_to_its_end(refusal, monkeypatch):
    assert "cannot be a config" in refusal("[" + "1, " * 400_000)
    monkeypatch.setattr("pawl.config.raw.MAX_VALUES", 10)
    assert "Simplify it" in refusal("a: [" + "1, " * 30 + "\n`")


def test_an_emoji_that_json_escaped_is_one_character(load):
    assert load(r'data: {system: "\ud83d\ude00"}').data.system == "\N{GRINNING FACE}"


def test_half_a_character_in_a_mapping_is_refused():
    with pytest.raises(InputError, match=r"rewards\.0\.use holds half of a character"):
        load_config({"model": {"name": "a/b"}, "rewards": [{"use": "\udc80"}]})


def test_an_empty_file_is_refused(tmp_path):
    (tmp_path / "job.yaml").touch()
    with pytest.raises(InputError, match="holds no settings"):
        load_config(tmp_path / "job.yaml")


@pytest.mark.parametrize(
    "env",
    [
        {"use": "mine.py:Game", "options": {"client": {"openai_api_key": "sk-hidden"}}},
        {"use": "http", "url": "http://127.0.0.1:1", "tasks": [{"reset": {"token": "sk-hidden"}}]},
    ],
)
def test_an_environment_s_options_cannot_hold_a_key(env):
    with pytest.raises(InputError, match="saved with the run") as refusal:
        load_config({"model": {"name": "a/b"}, "env": env})
    assert "sk-hidden" not in str(refusal.value)


def test_a_colon_with_no_space_after_it_is_named(load):
    with pytest.raises(InputError, match="space after the colon"):
        load("train: {prompts_per_step: 2, max_steps:4}")
