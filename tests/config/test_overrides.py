from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pawl.config.load import load_config
from pawl.errors import InputError


def test_values_are_read_as_yaml_and_the_last_override_wins(load):
    overrides = ["train.seed=1", "train.seed=2", "train.max_steps=null", "lora.target_modules=[q_proj, v_proj]"]
    config = load("train: {max_steps: 5, beta: 0.1}", *overrides)
    assert (config.train.seed, config.train.max_steps, config.train.beta) == (2, None, 0.1)
    assert config.lora.target_modules == ["q_proj", "v_proj"]


@pytest.mark.parametrize(
    "text", ["007", "1e3", "Classify: {{ text }}", "{{ text }}", "Q:", "a=b", "1 # one", "[INST] hi", "- x", "a\nb "]
)
def test_a_text_setting_stays_the_text_typed(load, text):
    config = load("", f"data.prompt={text}", f"sampling.stop={text}")
    assert (config.data.prompt, config.sampling.stop) == (text, [text])


def test_quotes_give_escapes_their_meaning(load):
    assert load("", r'sampling.stop="\n"').sampling.stop == ["\n"]


def test_a_position_reaches_into_a_list_and_the_next_one_appends(load):
    config = load("rewards: [{use: 'a:f'}, {use: 'a:g'}]", "rewards.1.use=b:g", "rewards.2.use=b:h")
    assert [reward.use for reward in config.rewards] == ["a:f", "b:g", "b:h"]


def test_an_override_changes_only_one_use_of_an_alias(load):
    config = load("model: {name: a/b, init_kwargs: &k {a: 1}, chat_template_kwargs: *k}", "model.init_kwargs.a=2")
    assert (config.model.init_kwargs, config.model.chat_template_kwargs) == ({"a": 2}, {"a": 1})


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("train.seed", "This is not an override"),
        ("rewards.2.use=a:f", "rewards.1 adds an entry"),
        ("rewards.weight=2", "rewards is a list of 1"),
        ("model.name.x=1", "model.name is a single value"),
        ("trian.seed=1", "Did you mean train?"),
        ("train.seed=many", "must be a whole number"),
    ],
)
def test_a_bad_override_is_the_place_of_its_error(refusal, override, message):
    shown = refusal("rewards: [{use: 'a:f'}]", override)
    assert shown.startswith(f"{override}  ")
    assert message in shown


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("data.train=~user\0", r"data.train=~user\x00  data.train holds a NUL"),
        ("rewards.0.use=\udc80", r"rewards.0.use=\udc80  This holds half of a character"),
        ("model.init_kwargs" + ".a" * 20 + "=" + "[" * 20 + "]" * 20, "more than 32 levels"),
    ],
)
def test_an_override_that_could_not_be_saved_is_refused(refusal, override, message):
    assert message in refusal("", override)


@given(
    key=st.sampled_from(
        ["data.prompt", "sampling.stop", "run", "run.dir", "rewards", "rewards.0", "rewards.0.use", "model.name", "x.0"]
    ),
    text=st.lists(st.sampled_from("[]{}:,&*!|>'\"#%?-~< \n\ta0.\0\udc80")).map("".join) | st.text(),
)
def test_any_override_is_applied_or_explained(key, text):
    with suppress(InputError):
        load_config({"model": {"name": "a/b"}}, [f"{key}={text}"])
