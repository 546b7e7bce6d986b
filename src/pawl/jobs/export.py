"""`pawl export`: a merged model, or the adapter alone, ready to serve."""

import gc
import logging
import shlex
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import torch
from transformers import GenerationConfig

from pawl.config.settings import ModelConfig
from pawl.errors import InputError
from pawl.files import staged_folder
from pawl.model import hardware, loading, quantized
from pawl.model.adapter_files import load_adapter
from pawl.model.merging import merge
from pawl.model.ordinary_text import passage_tokens
from pawl.model.renderer import Renderer
from pawl.runs.checkpoints import TRAINING_FILES
from pawl.runs.folder import read_json
from pawl.runs.saved_model import NOTE_FILE, base_note, find_model, needs_float32, write_note

log = logging.getLogger(__name__)

Dtype = Literal["auto", "bfloat16", "float16", "float32"]


@dataclass(frozen=True)
class Export:
    path: Path
    serve: str
    """A command that serves it."""


def export(
    model: str | Path,
    directory: str | Path,
    *,
    adapter: bool = False,
    dtype: Dtype = "auto",
    trust_remote_code: bool = False,
) -> Export:
    """Write `model` (a run, checkpoint or adapter) to `directory`, merged unless `adapter` is set.

    The gate has no say here. `auto` keeps the base's 16 bits unless they would lose the update.
    """
    saved, target = find_model(model), Path(directory).expanduser().absolute()
    if target.exists() and (target.is_file() or any(target.iterdir())):
        raise InputError("This is not an empty folder. Name a new one.", str(directory))
    if saved.adapter is None:
        raise InputError("This is a full model already. Give a run folder or an adapter.", str(model))
    base = saved.weights.model_copy(update={"init_kwargs": {"trust_remote_code": trust_remote_code}})
    if not adapter:
        write_merged(saved.adapter, target, base, dtype)
        return Export(target, serve_command(target))
    with staged_folder(target) as staged:
        shutil.copytree(saved.adapter, staged, dirs_exist_ok=True, ignore=shutil.ignore_patterns(*TRAINING_FILES, ".*"))
    return Export(target, serve_command(target))


def write_merged(adapter: Path, target: Path, base: ModelConfig, dtype: Dtype = "auto") -> None:
    gc.collect()  # the training copy of the weights may still be waiting for the collector
    note = read_json(adapter / NOTE_FILE) if (adapter / NOTE_FILE).exists() else {}
    model, stored = _base_as_trained(base, note.get("trained_in", "auto"))
    own_tokenizer = {"name": str(adapter), "revision": None} if (adapter / "tokenizer_config.json").exists() else {}
    tokenizer = loading.load_tokenizer(base.model_copy(update=own_tokenizer))
    sample = sum(passage_tokens(tokenizer, model)[:2], ())[: loading.context_length(model)]
    dtypes = (stored, torch.float32) if dtype == "auto" else (getattr(torch, dtype),)
    merge(model, load_adapter(adapter, model), sample, *dtypes)
    if model.dtype != dtypes[0]:
        log.info("Merged in float32, because %s would round part of the update away.", hardware.dtype_name(stored))

    renderer = Renderer(tokenizer, base, loading.declared_eos_ids(base, model))
    model.generation_config = _generation_config(note.get("sampling", {}), renderer)
    with staged_folder(target) as staged:
        model.save_pretrained(staged)
        tokenizer.save_pretrained(staged)
        for file in loading.processor_files(base) if hasattr(model.config, "vision_config") else ():
            shutil.copyfile(file, staged / file.name)
        write_note(staged, note | {"base": base_note(base)})


def _base_as_trained(base: ModelConfig, trained_in: str) -> tuple[Any, torch.dtype]:
    """The weights that the adapter was trained over, in ordinary layers, and the dtype that the base is stored in.

    Over a quantised base those are the dequantised weights. They differ from the original ones by more than most
    updates do.
    """
    for_cpu = {key: value for key, value in base.init_kwargs.items() if not key.endswith("_implementation")}
    base, cpu = base.model_copy(update={"init_kwargs": for_cpu}), torch.device("cpu")
    config = loading.load_config(base)
    if not (base.quantize or quantized.bits_of(config)):
        model = loading.load_model(base, cpu, "auto")
        return model, model.dtype
    quantized.dequantize(model := loading.load_model(base, cpu, trained_in))
    return model, config.dtype or torch.bfloat16


def _generation_config(sampling: dict[str, Any], renderer: Renderer) -> GenerationConfig:
    """The gate's decoding in place of the base's defaults, so that what is served is what was measured."""
    drawn = ("temperature", "top_p", "top_k", "min_p") if sampling.get("temperature") else ()
    return GenerationConfig(
        bos_token_id=renderer.tokenizer.bos_token_id,
        eos_token_id=sorted(renderer.stop_ids) or None,
        pad_token_id=renderer.tokenizer.pad_token_id,
        do_sample=bool(drawn),
        **{key: sampling[key] for key in (*drawn, "repetition_penalty") if key in sampling},
    )


def serve_command(folder: Path) -> str:
    saved = find_model(folder)
    if saved.adapter is None:
        dtype = ["--dtype", "float32"] if needs_float32(folder) else []
        return shlex.join(["vllm", "serve", str(folder), "--host", "127.0.0.1", *dtype])
    rank = read_json(folder / "adapter_config.json")["r"]
    limit = next((size for size in (8, 16, 32, 64, 128, 256, 320) if size >= rank), 512)  # vLLM takes only these
    options = ["--enable-lora", "--max-lora-rank", str(limit), "--lora-modules", f"tuned={folder}"]
    return shlex.join(["vllm", "serve", saved.weights.name, "--host", "127.0.0.1", *options])
