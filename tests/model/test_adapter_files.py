import json

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

from pawl.config.schema import ModelConfig
from pawl.errors import InputError
from pawl.model.lora import WEIGHTS_FILE, Lora, load_adapter, save_adapter
from pawl.model.policy import Policy
from tests import tiny

TURNS = [tiny.turn(range(5, 10), range(20, 25))]


def saved_by_peft(folder, **settings):
    model = get_peft_model(tiny.model(), LoraConfig(r=4, target_modules=["q_proj", "up_proj"], **settings)).eval()
    model.save_pretrained(folder)
    return model


@pytest.mark.parametrize(
    "settings", [{}, {"use_rslora": True}, {"rank_pattern": {"q_proj": 2}, "alpha_pattern": {"0.mlp.up_proj": 3}}]
)
def test_peft_s_adapters_load_and_go_back_unchanged(settings, tmp_path):
    expected = tiny.own_logprobs(saved_by_peft(tmp_path, init_lora_weights=False, **settings), TURNS)
    policy = Policy(tiny.model())
    adapter = load_adapter(tmp_path, policy.model)
    with policy.using(adapter):
        torch.testing.assert_close(policy.logprobs(TURNS, 1.0), expected)
    save_adapter(adapter, tmp_path, policy.model, ModelConfig(name="tiny"))
    torch.testing.assert_close(tiny.own_logprobs(PeftModel.from_pretrained(tiny.model(), tmp_path), TURNS), expected)


@pytest.mark.parametrize(
    "settings", [{"use_dora": True}, {"modules_to_save": ["lm_head"]}, {"init_lora_weights": "pissa"}]
)
def test_more_than_plain_lora_is_refused(settings, tmp_path):
    saved_by_peft(tmp_path, **settings)
    with pytest.raises(InputError, match="more than plain LoRA"):
        load_adapter(tmp_path, tiny.model())


@pytest.mark.parametrize("start", ["astra", "OLoRA", "pissa_niter_4"])
def test_every_start_that_changes_the_base_is_refused(start, tmp_path):
    saved_by_peft(tmp_path)
    config = tmp_path / "adapter_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"init_lora_weights": start}))
    with pytest.raises(InputError, match="more than plain LoRA"):
        load_adapter(tmp_path, tiny.model())


def test_a_pickled_adapter_is_refused(tmp_path):
    get_peft_model(tiny.model(), LoraConfig()).save_pretrained(tmp_path, safe_serialization=False)
    with pytest.raises(InputError, match="are a pickle"):
        load_adapter(tmp_path, tiny.model())


@pytest.mark.parametrize("changes", [{"hidden_size": 16}, {"num_hidden_layers": 1}])
def test_an_adapter_for_another_model_is_refused(changes, tmp_path):
    saved_by_peft(tmp_path)
    with pytest.raises(InputError, match="does not fit"):
        load_adapter(tmp_path, tiny.model(**changes))


def test_an_adapter_made_beside_a_vision_tower_fits_the_text_model(tmp_path):
    alphas = {"model.language_model.layers.0.linear_attn.in_proj_z": 3}
    settings = LoraConfig(target_modules=["in_proj_z"], alpha_pattern=alphas)
    get_peft_model(tiny.with_vision("qwen3_5"), settings).save_pretrained(tmp_path)
    adapter = load_adapter(tmp_path, tiny.model("qwen3_5_text"))
    assert {path: lora.alpha for path, lora in adapter.items()} == {"model.layers.0.linear_attn.in_proj_z": 3}


@pytest.mark.filterwarnings("ignore:Found unexpected adapter keys")
@pytest.mark.parametrize("loader", [AutoModelForCausalLM, AutoModelForImageTextToText])
@pytest.mark.parametrize("is_partial", [False, True])
def test_a_qwen3_5_adapter_has_vllm_s_names_and_loads_in_peft_with_or_without_vision(loader, is_partial, tmp_path):
    tiny.with_vision("qwen3_5").save_pretrained(tmp_path / "base")
    policy = Policy(AutoModelForCausalLM.from_pretrained(tmp_path / "base").requires_grad_(False))
    adapter = tiny.adapter(policy.model)
    if is_partial:
        del adapter["model.layers.0.mlp.up_proj"]
        lora = adapter["model.layers.1.mlp.up_proj"]
        adapter["model.layers.1.mlp.up_proj"] = Lora(lora.down[:2].clone(), lora.up[:, :2].clone(), 3)
    save_adapter(adapter, tmp_path, policy.model, ModelConfig(name="tiny"))
    assert "base_model.model.model.language_model.layers.0.linear_attn.in_proj_z.lora_A.weight" in load_file(
        tmp_path / WEIGHTS_FILE
    )
    with policy.using(adapter):
        expected = policy.logprobs(TURNS, 1.0)
    in_peft = PeftModel.from_pretrained(loader.from_pretrained(tmp_path / "base"), tmp_path)
    torch.testing.assert_close(tiny.own_logprobs(in_peft, TURNS), expected, atol=1e-4, rtol=0)
    with policy.using(load_adapter(tmp_path, policy.model)):
        assert policy.logprobs(TURNS, 1.0).equal(expected)


@pytest.mark.parametrize(
    "config",
    ["[]", "{}", '{"lora_alpha": NaN}', '{"lora_alpha": "high"}', '{"lora_alpha": 8, "alpha_pattern": {"(": 1}}'],
)
def test_a_malformed_config_is_refused(config, tmp_path):
    saved_by_peft(tmp_path)
    (tmp_path / "adapter_config.json").write_text(config)
    with pytest.raises(InputError, match="lora_alpha or alpha_pattern"):
        load_adapter(tmp_path, tiny.model())


@pytest.mark.parametrize("shapes", [((4, 32), (32, 2)), ((128,), (32, 4)), ((0, 32), (32, 0))])
def test_halves_that_do_not_make_a_layer_are_refused(shapes, tmp_path):
    saved_by_peft(tmp_path)
    keys = (f"base_model.model.model.layers.0.self_attn.q_proj.lora_{letter}.weight" for letter in "AB")
    save_file(dict(zip(keys, map(torch.ones, shapes), strict=True)), tmp_path / WEIGHTS_FILE)
    with pytest.raises(InputError, match="does not fit"):
        load_adapter(tmp_path, tiny.model())


@pytest.mark.parametrize(("architecture", "tower"), [("gemma3", "q_proj"), ("qwen3_5", "qkv")])
def test_an_adapter_that_also_has_a_vision_tower_s_layers_gives_its_text_model(architecture, tower, tmp_path):
    settings = LoraConfig(r=2, target_modules=["q_proj", tower], init_lora_weights=False)
    (model := get_peft_model(tiny.with_vision(architecture), settings).eval()).save_pretrained(tmp_path)
    assert any("language_model" not in key for key in load_file(tmp_path / WEIGHTS_FILE))
    for base in (tiny.with_vision(architecture), tiny.model(f"{architecture}_text")):
        downs = [lora.down for lora in load_adapter(tmp_path, base).values()]
        expected = [
            weight for name, weight in model.named_parameters() if "language_model" in name and "lora_A" in name
        ]
        assert len(downs) == len(expected) > 0 and all(map(torch.equal, downs, expected))
