import pytest

from pawl.errors import InputError
from pawl.model.lora import choose_targets
from tests import tiny

ATTENTION = {"q_proj", "k_proj", "v_proj", "o_proj"}


def names(architecture, targets):
    return {path.rpartition(".")[2] for path in choose_targets(tiny.model(architecture), targets)}


def test_all_linear_leaves_out_the_head_routers_and_experts():
    assert names("qwen3_moe", "all-linear") == ATTENTION
    assert names("qwen2_moe", "all-linear") == ATTENTION | {"gate_proj", "up_proj", "down_proj"}  # the shared expert


def test_linear_attention_layers_get_lora():
    assert names("qwen3_5_text", "all-linear") >= {"in_proj_qkv", "in_proj_z", "out_proj"}


def test_names_of_another_architecture_are_reported_and_skipped(caplog):
    assert names("llama", ["q_proj", "in_proj_qkv"]) == {"q_proj"}
    assert "skipping in_proj_qkv" in caplog.text


@pytest.mark.parametrize(
    ("targets", "message"),
    [
        (["v_proj", "qproj"], "Did you mean q_proj?"),
        (["c_attn"], "matches no layer"),
        (["lm_head"], "not a layer that"),
    ],
)
def test_a_typo_or_a_list_that_matches_nothing_is_an_error(targets, message):
    with pytest.raises(InputError, match=message):
        names("llama", targets)
