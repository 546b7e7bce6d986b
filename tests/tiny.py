"""Tiny random-weight models of real architectures, and a tokenizer to go with them."""

from contextlib import contextmanager

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from torch.optim.optimizer import register_optimizer_step_pre_hook
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, PreTrainedTokenizerFast

from pawl.model.lora import Lora, fresh_adapter, linear_layers
from pawl.types import Turn

VOCABULARY = 264
CHAT_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)

_SHAPE = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "max_position_embeddings": 2048,
    "initializer_range": 0.2,  # large enough that a wrong mask shows
    "attention_dropout": 0.3,
    "bos_token_id": 0,
    "eos_token_id": 1,
    "pad_token_id": 1,
}
_MIXED = {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
FAST = {
    "llama": {},
    "qwen2": {"use_sliding_window": True, **_MIXED},
    "qwen3": {},
    "qwen3_moe": _EXPERTS,
    "mistral": {"sliding_window": 5},
    "gemma2": {"attn_logit_softcapping": 1.5, "final_logit_softcapping": 3.0, "query_pre_attn_scalar": 4, **_MIXED},
    "gemma3_text": {"query_pre_attn_scalar": 4, **_MIXED},
    "phi3": {"sliding_window": 7, "resid_pdrop": 0.3},
    "granite": {"logits_scaling": 4.0, "attention_multiplier": 0.5, "residual_multiplier": 0.7},
    "gpt2": {"scale_attn_by_inverse_layer_idx": True, "num_key_value_heads": 4},
    "qwen3_5_text": {
        "layer_types": ["linear_attention", "full_attention"],
        "linear_key_head_dim": 8,
        "linear_value_head_dim": 8,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
    },
}
PLAIN = {
    "qwen2_moe": {"use_sliding_window": True, "shared_expert_intermediate_size": 16, **_MIXED, **_EXPERTS},
    "cohere": {"logit_scale": 0.5},
}
ARCHITECTURES = FAST | PLAIN


def model(architecture="llama", **changes):
    """The same weights every time. Attention is `eager`, the reference that the others are written against."""
    torch.manual_seed(0)
    config = AutoConfig.for_model(architecture, **(_SHAPE | ARCHITECTURES.get(architecture, {}) | changes))
    built = AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval().requires_grad_(False)
    for parameter in built.parameters():
        if parameter.ndim == 1:  # norms start at 1 and biases at 0, which would hide a kernel that ignores them
            parameter += 0.1 * torch.randn_like(parameter)
    return built


def with_vision(architecture):
    """As Gemma 3 and Qwen3.5 are published."""
    sizes = (
        {"num_hidden_layers": 1, "num_attention_heads": 2} if architecture == "gemma3" else {"depth": 1, "num_heads": 2}
    )
    vision = {"hidden_size": 16, "intermediate_size": 16, **sizes}
    config = AutoConfig.for_model(
        architecture, text_config=model(f"{architecture}_text").config.to_dict(), vision_config=vision
    )
    return AutoModelForImageTextToText.from_config(config, attn_implementation="eager").eval().requires_grad_(False)


def tokenizer(chat_template=CHAT_TEMPLATE):
    """A token for each byte, and one merge: `ab`. Raw text gets a BOS. Only the template knows of `<|end|>`."""
    special = ["<s>", "</s>", "<|start|>", "<|end|>"]
    vocabulary = [*special, *sorted(pre_tokenizers.ByteLevel.alphabet()), "ab"]
    core = Tokenizer(models.BPE({token: index for index, token in enumerate(vocabulary)}, merges=[("a", "b")]))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    core.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    core.add_special_tokens(special)
    return PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<s>", eos_token="</s>", pad_token="</s>", chat_template=chat_template
    )


def save(folder, architecture="llama", chat_template=CHAT_TEMPLATE, **changes):
    """The low tokens share a direction in the head, so that a few steps can teach the model to prefer them."""
    saved = model(architecture, **changes)
    saved.get_output_embeddings().weight[4:90, :16] -= 0.15
    saved.to(torch.bfloat16).save_pretrained(folder)
    tokenizer(chat_template).save_pretrained(folder)
    return folder


def adapter(base, size=0.1, seed=0):
    """An adapter on every layer that, unlike a fresh one, changes the model."""
    generator = torch.Generator().manual_seed(seed)
    return {
        path: Lora(lora.down, size * torch.randn(lora.up.shape, generator=generator), lora.alpha)
        for path, lora in fresh_adapter(linear_layers(base), rank=4, alpha=8, seed=seed).items()
    }


def turn(prompt, sampled, logprobs=None):
    return Turn(tuple(prompt), tuple(sampled), tuple(logprobs or [0.0] * len(sampled)), 0, "length")


def own_logprobs(reference, turns, temperature=1.0):
    """By the model's own forward pass, one sequence at a time."""
    parts = []
    for one in turns:
        tokens = torch.tensor([one.prompt_ids + one.sampled_ids], device=reference.device)
        logits = reference(input_ids=tokens, use_cache=False).logits[0, len(one.prompt_ids) - 1 : -1].float()
        parts.append((logits / temperature).log_softmax(-1).gather(1, tokens[0, len(one.prompt_ids) :, None])[:, 0])
    return torch.cat(parts)


@contextmanager
def gradients():
    """Yields a list, which gets the whole gradient of each optimiser step, flat and after clipping."""
    seen = []

    def note(optimizer, *_):
        parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        seen.append(torch.cat([parameter.grad.flatten() for parameter in parameters]))

    with register_optimizer_step_pre_hook(note):
        yield seen
