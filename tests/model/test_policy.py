import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from peft import PeftModel
from torch.autograd.graph import saved_tensors_hooks

from pawl.config.schema import ModelConfig
from pawl.errors import RunError
from pawl.model import architectures
from pawl.model.kernels.plain import Kernels
from pawl.model.lora import BASE, Lora, save_adapter, tensors
from pawl.model.policy import Policy
from tests import tiny

SYSTEM = list(range(10, 22))
TURNS = [
    tiny.turn([*SYSTEM, 30, 31], [40, 41, 42, 43, 44, 45, 46, 47]),
    tiny.turn([*SYSTEM, 30, 31], [40, 41, 50]),
    tiny.turn([*SYSTEM, 30, 31], [40, 41, 50]),
    tiny.turn([*SYSTEM, 30, 31], [60]),
    tiny.turn([*SYSTEM, 32], [40, 41, 42]),
    tiny.turn([*SYSTEM, 32, 40, 41, 42, 70, 71], [72, 73]),  # a second turn
    tiny.turn([90], list(range(100, 250))),  # longer than a tile
]


def assert_matches_peft(build, folder, checkpointing=False, adapter=None, kernels=None):
    policy, adapter = Policy(build(), kernels), adapter or tiny.adapter(build())
    save_adapter(adapter, folder, policy.model, ModelConfig(name="tiny"))
    peft = PeftModel.from_pretrained(build(), folder, is_trainable=True).eval()
    expected = tiny.own_logprobs(peft, TURNS, temperature=0.7)
    weights = torch.randn(len(expected), generator=torch.Generator().manual_seed(0))
    (expected * weights).sum().backward()

    for tensor in tensors(adapter):
        tensor.requires_grad_()
    with policy.using(adapter, checkpointing=checkpointing):
        logprobs = policy.logprobs(TURNS, temperature=0.7)
        (logprobs * weights).sum().backward()

    torch.testing.assert_close(logprobs, expected, atol=1e-4, rtol=0)
    for path, lora in adapter.items():
        layer = peft.base_model.model.get_submodule(path)
        for ours, theirs in ((lora.down, layer.lora_A), (lora.up, layer.lora_B)):
            assert (ours.grad - theirs.default.weight.grad).norm() < 1e-3 * theirs.default.weight.grad.norm()
    return policy


@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize("architecture", tiny.ARCHITECTURES)
def test_logprobs_and_gradients_match_transformers_with_peft(architecture, checkpointing, tmp_path):
    policy = assert_matches_peft(lambda: tiny.model(architecture), tmp_path, checkpointing)
    assert policy.shares_prefixes == (architecture in tiny.FAST)


def test_every_architecture_on_the_fast_path_is_tested():
    assert set(tiny.FAST) == architectures.ARCHITECTURES


@pytest.mark.parametrize("architecture", ["gemma3", "qwen3_5"])
def test_the_text_decoder_of_a_vision_model_takes_the_fast_path(architecture, tmp_path):
    assert assert_matches_peft(lambda: tiny.with_vision(architecture), tmp_path).shares_prefixes


@pytest.mark.parametrize("architecture", tiny.FAST)
def test_the_plain_kernels_match_too(architecture, tmp_path):
    assert assert_matches_peft(lambda: tiny.model(architecture), tmp_path, kernels=Kernels()).fast


@pytest.mark.parametrize("architecture", ["llama", "gpt2", "gemma3_text", "qwen3_5_text"])
def test_weights_published_in_bfloat16_stay_so_and_still_compute_in_float32(architecture, tmp_path):
    def published():
        model = tiny.model(architecture)
        for parameter in model.parameters():
            parameter.copy_(parameter.bfloat16())
        return model

    policy = assert_matches_peft(published, tmp_path)
    assert {projection.linear.weight.dtype for projection in policy.projections} == {torch.bfloat16}


@pytest.fixture(scope="module", params=["gemma3_text", "qwen3_5_text"])
def windowed(request):
    return Policy(tiny.model(request.param)), tiny.model(request.param)


tokens = st.lists(st.integers(5, 6), min_size=1, max_size=20)


@given(st.lists(st.builds(tiny.turn, tokens, tokens), min_size=1, max_size=24))
def test_any_trie_gives_each_sequence_its_own_logprobs(windowed, turns):
    policy, reference = windowed
    torch.testing.assert_close(policy.logprobs(turns, 1.0), tiny.own_logprobs(reference, turns), atol=1e-4, rtol=0)


@pytest.mark.parametrize("architecture", ["llama", "qwen3_5_text"])
def test_shared_tokens_run_once(architecture):
    policy, seen = Policy(tiny.model(architecture)), []
    policy.decoder.embed_tokens.register_forward_hook(lambda _, inputs, __: seen.append(inputs[0].numel()))
    policy.logprobs(TURNS[:5], 1.0)
    assert seen == [len(SYSTEM) + 2 + 7 + 1 + 2]


def test_checkpointing_runs_each_layer_again_instead_of_keeping_it():
    policy, adapter, runs = Policy(tiny.model()), tiny.adapter(tiny.model()), []
    attend = policy.kernels.attend
    policy.kernels.attend = lambda *inputs: runs.append(1) or attend(*inputs)
    for tensor in tensors(adapter):
        tensor.requires_grad_()
    for checkpointing, expected in ((True, 4), (False, 2)):
        runs.clear()
        with policy.using(adapter, checkpointing=checkpointing):
            policy.logprobs(TURNS, 1.0).sum().backward()
        assert len(runs) == expected


def test_switching_adapters_never_changes_the_base():
    policy = Policy(tiny.model())
    before = policy.logprobs(TURNS[:1], 1.0)
    for seed in range(100):
        with policy.using(tiny.adapter(policy.model, seed=seed)):
            assert not policy.logprobs(TURNS[:1], 1.0).equal(before)
    with policy.using(BASE):
        assert policy.logprobs(TURNS[:1], 1.0).equal(before)
    assert all(weight.equal(policy.model.state_dict()[name]) for name, weight in tiny.model().state_dict().items())


@pytest.mark.parametrize("fault", [lambda q, k, v, batch, scoring: (q.contiguous(), q), lambda: None])
@pytest.mark.parametrize("architecture", ["qwen2", "gpt2"])
def test_a_fast_path_that_disagrees_or_fails_gives_way_to_the_plain_one(architecture, fault, tmp_path):
    kernels = Kernels()
    kernels.attend = fault
    policy = assert_matches_peft(lambda: tiny.model(architecture), tmp_path, kernels=kernels)
    assert "did not match" in policy.why_plain


def test_layers_that_share_a_product_may_have_different_adapters_or_none(tmp_path):
    alphas = {"q_proj": 8, "v_proj": 3, "up_proj": 8}
    adapter = {
        path: Lora(lora.down, lora.up, alphas[name])
        for path, lora in tiny.adapter(tiny.model()).items()
        if (name := path.rpartition(".")[2]) in alphas
    }
    assert assert_matches_peft(tiny.model, tmp_path, adapter=adapter).fast


def test_in_sixteen_bits_the_gradient_is_as_close_to_the_true_one_as_that_of_transformers():
    def gradient(dtype):
        policy, adapter = Policy(tiny.model().bfloat16().to(dtype)), tiny.adapter(tiny.model(), size=0)
        with policy.using({path: Lora(lora.down, lora.up.requires_grad_(), 8) for path, lora in adapter.items()}):
            policy.logprobs(TURNS, 1.0).sum().backward()
        return torch.cat([lora.up.grad.flatten() for lora in adapter.values()])

    true, fast = gradient(torch.float32), gradient(torch.bfloat16)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(architectures, "ARCHITECTURES", ())
        plain = gradient(torch.bfloat16)
    assert 0 < (fast - true).norm() < 1.5 * (plain - true).norm()


def test_what_the_backward_pass_keeps_grows_no_faster_than_the_tokens():
    def kept(length):
        policy, adapter, sizes = Policy(tiny.model()), tiny.adapter(tiny.model()), []
        for tensor in tensors(adapter):
            tensor.requires_grad_()
        with saved_tensors_hooks(lambda t: sizes.append(t.numel()) or t, lambda t: t), policy.using(adapter):
            policy.logprobs([tiny.turn([5] * length, [6])], 1.0)
        return sum(sizes)

    assert kept(2000) <= 10 * kept(200)


def test_a_model_whose_logits_pawl_cannot_reproduce_is_refused():
    model = tiny.model()
    model.lm_head.register_forward_hook(lambda _, __, logits: logits * 2)
    with pytest.raises(RunError, match="compute their logits in a way of their own"):
        Policy(model)
