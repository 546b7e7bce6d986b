"""A merged model as a GGUF file, for Ollama and llama.cpp.

Ollama's own importer (0.24) takes no Qwen3, and misses the RoPE base where `transformers` 5 writes it, which gives a
different model with no error. llama.cpp's converter comes only with its source tree.
"""

import json
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pawl.model.renderer import Renderer

_ARCHITECTURES = ("llama", "qwen2", "qwen3")
_WORDS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|"
_MARKS = r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
_PRE_TOKENIZERS: dict[tuple[str, ...], str] = {
    (_WORDS + r"\p{N}{1,3}" + _MARKS,): "llama-bpe",
    (_WORDS + r"\p{N}" + _MARKS,): "qwen2",
    ("Digits", "ByteLevel"): "smollm",
    ("ByteLevel",): "gpt-2",
}
"""llama.cpp's names for the ways in which text is cut into words."""


def why_no_gguf(model: Any, tokenizer: Any) -> str | None:
    """What it is about the model that `write_gguf` does not cover."""
    config = model.config
    if config.model_type not in _ARCHITECTURES or config.hidden_act != "silu":
        return f"the architecture {config.model_type}"
    if getattr(config, "use_sliding_window", False):
        return "a sliding window"
    if config.model_type == "qwen3" and config.attention_bias:
        return "attention with a bias"
    if (rope := config.rope_parameters["rope_type"]) not in ("default", "llama3"):
        return f"RoPE of the type {rope}"
    return None if tokenizer.is_fast and _pre_tokenizer(_described(tokenizer)) else "this tokenizer"


def write_gguf(model: Any, renderer: Renderer, path: Path, run: str | None = None) -> None:
    """The weights keep their type. The name of their `run` outlasts quantising, and Ollama shows it."""
    import gguf  # slow to import

    config = model.config
    head_width = model.model.layers[0].self_attn.head_dim
    matrices, file_type = {
        # The file's type is only a label. That of float32 is 0, which Ollama takes for none, and will not quantise.
        torch.float32: (gguf.GGMLQuantizationType.F32, gguf.LlamaFileType.MOSTLY_F16),
        torch.float16: (gguf.GGMLQuantizationType.F16, gguf.LlamaFileType.MOSTLY_F16),
        torch.bfloat16: (gguf.GGMLQuantizationType.BF16, gguf.LlamaFileType.MOSTLY_BF16),
    }[model.dtype]
    writer = gguf.GGUFWriter(path, config.model_type)
    writer.add_file_type(file_type)
    if run:
        writer.add_finetune(run)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(head_width)
    writer.add_value_length(head_width)
    writer.add_rope_dimension_count(head_width)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    _add_tokenizer(writer, renderer, model.get_input_embeddings().num_embeddings)

    if config.rope_parameters["rope_type"] == "llama3":  # as a divisor for each frequency
        plain = config.rope_parameters["rope_theta"] ** -(torch.arange(0, head_width, 2) / head_width)
        writer.add_tensor("rope_freqs.weight", (plain / model.model.rotary_emb.inv_freq).float().numpy())
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[config.model_type.upper()], config.num_hidden_layers)
    for name, parameter in model.named_parameters():  # which leaves out a head that is tied
        tensor, known_as = parameter.detach(), names.get_name(name, (".weight", ".bias"))
        assert known_as is not None, name
        if config.model_type == "llama" and (".q_proj." in name or ".k_proj." in name):
            tensor = _with_pairs_adjacent(tensor, head_width)
        if tensor.ndim == 1:
            writer.add_tensor(known_as, tensor.float().numpy())
        else:
            writer.add_tensor(known_as, np.asarray(tensor.contiguous().view(torch.uint8)), raw_dtype=matrices)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _with_pairs_adjacent(tensor: Tensor, head_width: int) -> Tensor:
    """RoPE pairs a head's two halves in `transformers`, and neighbouring dimensions in llama.cpp's Llama."""
    return tensor.unflatten(0, (-1, 2, head_width // 2)).transpose(1, 2).flatten(0, 2)


def _add_tokenizer(writer: Any, renderer: Renderer, size: int) -> None:
    from gguf import TokenType

    tokenizer = renderer.tokenizer
    described = _described(tokenizer)
    tokens, kinds = [f"[PAD{index}]" for index in range(size)], [TokenType.UNUSED] * size
    added = {token["id"] for token in described["added_tokens"]}
    for token, index in tokenizer.get_vocab().items():
        if index < size:
            tokens[index], kinds[index] = token, TokenType.NORMAL
            if index in added:  # a server leaves control tokens out of its replies, as `decode` does
                kinds[index] = TokenType.USER_DEFINED if renderer.decode([index]) else TokenType.CONTROL
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(_pre_tokenizer(described))
    writer.add_token_list(tokens)
    writer.add_token_types(kinds)
    writer.add_token_merges([" ".join(pair) for pair in described["model"]["merges"]])
    writer.add_add_bos_token(renderer.adds_bos)
    ends = sorted(renderer.stop_ids, key=lambda token: token != tokenizer.eos_token_id)
    for add, token in zip(
        (writer.add_eos_token_id, writer.add_eot_token_id, writer.add_eom_token_id), ends, strict=False
    ):
        add(token)
    writer.add_bos_token_id(ends[0] if tokenizer.bos_token_id is None else tokenizer.bos_token_id)
    if renderer.has_template:
        writer.add_chat_template(tokenizer.get_chat_template())


def _described(tokenizer: Any) -> dict[str, Any]:
    return json.loads(tokenizer.backend_tokenizer.to_str())


def _pre_tokenizer(described: dict[str, Any]) -> str | None:
    whole = described["pre_tokenizer"] or {"type": None}
    steps = whole.get("pretokenizers", [whole])
    if described["model"]["type"] != "BPE" or steps[-1]["type"] != "ByteLevel" or steps[-1]["add_prefix_space"]:
        return None
    cutting = [step for step in steps if step.get("use_regex", True)]
    return _PRE_TOKENIZERS.get(tuple(step.get("pattern", {}).get("Regex", step["type"]) for step in cutting))
