"""llama.cpp as a peer: a GGUF file in a model's shape, and the time of a decoding pass in `llama-batched-bench`."""

import json
import subprocess
from pathlib import Path

import gguf
import numpy as np

PROGRAM = "llama-batched-bench"
FLAGS = ("-fa on", "-fa off", "-fa on -kvu", "-fa off -kvu")
"""With and without flash attention, and with a cache for each answer or one that holds the prompt once."""


def write_gguf(config, weights: str, file: Path) -> None:
    """Random weights of the type `weights`, such as `bf16`, for a Llama config whose head is its embedding."""
    width, inner = config.hidden_size, config.intermediate_size
    key_width = config.num_key_value_heads * width // config.num_attention_heads
    writer = gguf.GGUFWriter(file, "llama")
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_embedding_length(width)
    writer.add_feed_forward_length(inner)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)

    block = {
        "attn_norm": (width,),
        "attn_q": (width, width),
        "attn_k": (key_width, width),
        "attn_v": (key_width, width),
        "attn_output": (width, width),
        "ffn_norm": (width,),
        "ffn_gate": (inner, width),
        "ffn_up": (inner, width),
        "ffn_down": (width, inner),
    }
    shapes = {"token_embd": (config.vocab_size, width), "output_norm": (width,)}
    for layer in range(config.num_hidden_layers):
        shapes |= {f"blk.{layer}.{name}": shape for name, shape in block.items()}
    generator, kind = np.random.default_rng(0), gguf.GGMLQuantizationType[weights.upper()]
    for name, shape in shapes.items():
        if len(shape) == 1:  # llama.cpp keeps norms in float32
            writer.add_tensor(f"{name}.weight", np.ones(shape, np.float32))
        else:
            values = 0.02 * generator.standard_normal(shape, np.float32)
            writer.add_tensor(f"{name}.weight", gguf.quantize(values, kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def seconds_a_pass(program: Path, file: Path, workload, threads: int, flags: str) -> float:
    """The answers share their prompt, which is not timed. No token is drawn."""
    room = 256 * (1 + (workload.prompt_tokens + workload.answer_tokens) // 256)
    options = {
        "--model": file,
        "--ctx-size": workload.answers * room,
        "-npp": workload.prompt_tokens,
        "-ntg": workload.answer_tokens,
        "-npl": workload.answers,
        "--threads": threads,
        "--output-format": "jsonl",
    }
    command = [str(program), "-pps", *flags.split()]
    for option, value in options.items():
        command += [option, str(value)]
    process = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, errors="replace")
    results = [line for line in process.stdout.splitlines() if line.startswith("{")]
    if process.returncode or not results:
        raise RuntimeError(f"{PROGRAM} gave no result:\n{process.stdout[-3000:]}")
    return json.loads(results[-1])["t_tg"] / workload.answer_tokens
