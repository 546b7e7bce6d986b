"""A model folder with random weights in a real model's shape, for machines that cannot download one."""

from pathlib import Path

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerBase, PreTrainedTokenizerFast

from pawl.model.policy import PASSAGES


def _shape(architecture: str, vocabulary: int, width: int, inner: int, layers: int, heads: int, keys: int, **more):
    return {
        "model_type": architecture,
        "vocab_size": vocabulary,
        "hidden_size": width,
        "intermediate_size": inner,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": keys,
        "tie_word_embeddings": True,
        "max_position_embeddings": 32768,
        **more,
    }


def _linear_attention(key_heads: int, value_heads: int, head_width: int) -> dict:
    """Qwen3.5's config lays out three such layers, then one of full attention."""
    return {
        "linear_num_key_heads": key_heads,
        "linear_num_value_heads": value_heads,
        "linear_key_head_dim": head_width,
        "linear_value_head_dim": head_width,
    }


SHAPES = {
    # Qwen2.5's sizes in a Llama, since `transformers` gives any Qwen2 its own tokenizer in place of the folder's.
    "1.5b": _shape("llama", 151_936, 1536, 8960, 28, 12, 2),
    "3b": _shape("llama", 151_936, 2048, 11008, 36, 16, 2),
    "8b": _shape("llama", 128_256, 4096, 14336, 32, 32, 8, tie_word_embeddings=False),  # Llama-3.1-8B's
    "qwen3-4b": _shape("qwen3", 151_936, 2560, 9728, 36, 32, 8, head_dim=128),
    "qwen3.5-4b": _shape(
        "qwen3_5_text", 248_320, 2560, 9216, 32, 16, 4, head_dim=256, **_linear_attention(16, 32, 128)
    ),
    "hybrid": _shape("qwen3_5_text", 49_152, 512, 1536, 16, 8, 2, head_dim=64, **_linear_attention(8, 8, 64)),
    "shallow": _shape("llama", 1024, 512, 1536, 4, 8, 8),  # much cache for little arithmetic
    # To test the benchmarks themselves.
    "tiny": _shape("llama", 1024, 64, 128, 2, 4, 2),
    "tiny-qwen3": _shape("qwen3", 1024, 64, 128, 2, 2, 1, head_dim=32),
    "tiny-qwen3.5": _shape("qwen3_5_text", 1024, 64, 128, 4, 2, 1, head_dim=32, **_linear_attention(1, 2, 32)),
}
_TEMPLATE = (
    "{% for m in messages %}<start> {{ m.role }} {{ m.content }} <end> {% endfor %}"
    "{% if add_generation_prompt %}<start> assistant {% endif %}"
)


def write_random_model(
    shape: str,
    folder: Path,
    layers: int | None = None,
    tokenizer: PreTrainedTokenizerBase | None = None,
    device: torch.device | str = "cpu",
) -> None:
    """The default tokenizer has a word for each token. The weights are drawn on `device`."""
    settings = SHAPES[shape] | ({"num_hidden_layers": layers} if layers else {})
    if tokenizer is None:
        tokenizer = _word_tokenizer(settings["vocab_size"])
    config = AutoConfig.for_model(**settings, bos_token_id=0, eos_token_id=tokenizer.eos_token_id)
    torch.manual_seed(0)
    with torch.device(device):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def _word_tokenizer(size: int) -> PreTrainedTokenizerBase:
    words = list(dict.fromkeys(["<start>", "<end>", "<unknown>", "user", "assistant", *" ".join(PASSAGES).split()]))
    words += [f"word{index}" for index in range(len(words), size)]
    core = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, "<unknown>"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<end>", pad_token="<end>", chat_template=_TEMPLATE)
