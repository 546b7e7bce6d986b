"""A model folder with random weights in a real model's shape, for machines that cannot download one."""

from pathlib import Path

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoModelForCausalLM, LlamaConfig, PreTrainedTokenizerFast

from pawl.model.ordinary_text import PASSAGES

_KEYS = (
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
)
SHAPES = {
    "1.5b": (151_936, 1536, 8960, 28, 12, 2),  # Qwen2.5-1.5B's
    "3b": (151_936, 2048, 11008, 36, 16, 2),  # Qwen2.5-3B's
    "8b": (128_256, 4096, 14336, 32, 32, 8),  # Llama-3.1-8B's, whose head is not its embedding
    "tiny": (1024, 64, 128, 2, 4, 2),  # to test the benchmark itself
}
_TEMPLATE = (
    "{% for m in messages %}<start> {{ m.role }} {{ m.content }} <end> {% endfor %}"
    "{% if add_generation_prompt %}<start> assistant {% endif %}"
)


def write_random_model(shape: str, folder: Path, layers: int | None = None) -> None:
    sizes = dict(zip(_KEYS, SHAPES[shape], strict=True)) | ({"num_hidden_layers": layers} if layers else {})
    config = LlamaConfig(
        **sizes, tie_word_embeddings=shape != "8b", max_position_embeddings=32768, bos_token_id=0, eos_token_id=1
    )
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)

    words = list(dict.fromkeys(["<start>", "<end>", "<unknown>", "user", "assistant", *" ".join(PASSAGES).split()]))
    words += [f"word{index}" for index in range(len(words), config.vocab_size)]
    core = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, "<unknown>"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=core, eos_token="<end>", pad_token="<end>", chat_template=_TEMPLATE
    )
    tokenizer.save_pretrained(folder)
