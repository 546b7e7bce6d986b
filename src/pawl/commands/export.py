"""`pawl export`: a merged model, or the adapter alone, ready to serve."""

import gc
import json
import logging
import re
import shlex
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import torch
from transformers import GenerationConfig

from pawl.config.schema import ModelConfig
from pawl.errors import InputError
from pawl.files import staged_folder, user_path
from pawl.model import hardware, loading, quantized
from pawl.model.gguf import why_no_gguf, write_gguf
from pawl.model.loading import NOTE_FILE
from pawl.model.lora import CONFIG_FILE, load_adapter
from pawl.model.merge import merge
from pawl.model.policy import passage_tokens
from pawl.model.renderer import Renderer
from pawl.runs.checkpoint import TRAINING_FILES
from pawl.runs.folder import RunFolder, read_json
from pawl.runs.hub import Destination, check_access, push_folder, verdict_on
from pawl.runs.ollama import GGUF_FILE, modelfile
from pawl.runs.saved_model import (
    SavedModel,
    base_note,
    find_model,
    needs_float32,
    read_history,
    read_note,
    write_history,
    write_note,
)
from pawl.runtime.vllm import room_for
from pawl.text import whole_characters

log = logging.getLogger(__name__)


Dtype = Literal["auto", "bfloat16", "float16", "float32"]


@dataclass(frozen=True)
class Export:
    path: Path
    serve: str
    """A command that serves it."""
    url: str | None
    """Where it was pushed."""


def export(
    model: str | Path,
    directory: str | Path | None = None,
    *,
    adapter: bool = False,
    ollama: bool = False,
    dtype: Dtype = "auto",
    push: str | None = None,
    public: bool = False,
    trust_remote_code: bool = False,
) -> Export:
    """Write `model` (a run, checkpoint or adapter) to `directory`, merged unless `adapter` is set.

    The gate has no say here. `auto` keeps the base's 16 bits unless they would lose the update. `push` names a
    repository on the Hub, and needs no `directory` for what is on disk already.
    `ollama` adds a Modelfile and a GGUF file.
    """
    if ollama and (adapter or directory is None):
        raise InputError("--ollama writes a merged model, so it needs DIR and goes without --adapter.")
    if push is None and (public or directory is None):
        raise InputError("--public needs --push." if public else "Give a folder to write to, or --push OWNER/NAME.")
    saved, destination = find_model(model), None if push is None else Destination(push, private=not public)
    folder = _as_it_stands(model, saved, adapter, dtype) if directory is None else _free_folder(directory, model, saved)
    if destination:
        check_access(destination, "--push")
    if directory is not None and saved.adapter:
        if adapter:
            _write_adapter(saved.adapter, folder)
        else:
            saved.require_base()
            base = saved.weights.model_copy(update={"init_kwargs": {"trust_remote_code": trust_remote_code}})
            write_merged(saved.adapter, folder, base, dtype, ollama)
    serve = ollama_command(folder) if ollama else serve_command(folder)
    return Export(folder, serve, push_folder(folder, destination) if destination else None)


def _free_folder(directory: str | Path, model: str | Path, saved: SavedModel) -> Path:
    target = user_path(directory).absolute()
    if target.exists() and (target.is_file() or any(target.iterdir())):
        raise InputError("This is not an empty folder. Name a new one.", str(directory))
    if saved.adapter is None:
        fix = "Give a run folder or an adapter; or, to push it as it is, leave out DIR."
        raise InputError(f"This is a full model already. {fix}", str(model))
    return target


def _as_it_stands(model: str | Path, saved: SavedModel, adapter: bool, dtype: Dtype) -> Path:
    """The folder that holds what was asked for."""
    if adapter and saved.adapter:
        return saved.adapter
    path = user_path(model).absolute()
    merged = RunFolder(path).model if saved.adapter else path
    if adapter or dtype != "auto" or not (merged / NOTE_FILE).exists():
        fix = "Give DIR to merge into, or add --adapter." if saved.adapter else "Give a run folder or an adapter."
        raise InputError(
            f"Without DIR, only an adapter or a model that pawl merged is pushed, as it is. {fix}", str(model)
        )
    return merged


def _write_adapter(adapter: Path, target: Path) -> None:
    with staged_folder(target) as staged:
        shutil.copytree(adapter, staged, dirs_exist_ok=True, ignore=shutil.ignore_patterns(*TRAINING_FILES, ".*"))
        write_history(staged, read_history(adapter))
        if note := _note_with_verdict(adapter):
            write_note(staged, note)


def _note_with_verdict(adapter: Path) -> dict[str, Any]:
    """So that a card written later can still say what the gate said."""
    verdict = verdict_on(adapter)
    return read_note(adapter) | ({"gate": verdict.to_json()} if verdict else {})


def write_merged(adapter: Path, target: Path, base: ModelConfig, dtype: Dtype = "auto", ollama: bool = False) -> None:
    gc.collect()  # the training copy of the weights may still be waiting for the collector
    note = _note_with_verdict(adapter)
    model, stored = _base_as_trained(base, note.get("trained_in", "auto"))
    own_tokenizer = {"name": str(adapter), "revision": None} if (adapter / "tokenizer_config.json").exists() else {}
    tokenizer = loading.load_tokenizer(base.model_copy(update=own_tokenizer))
    # The adapter's tokenizer has the template already, and may have further ones by name, such as `tool_use`.
    rendering = {"chat_template": "auto"} if own_tokenizer and base.chat_template != "none" else {}
    renderer = Renderer(tokenizer, base.model_copy(update=rendering), loading.declared_eos_ids(base, model))
    for_ollama = modelfile(note, renderer, loading.context_length(model)) if ollama else None

    sample = sum(passage_tokens(tokenizer, model)[:2], ())[: loading.context_length(model)]
    dtypes = (stored, torch.float32) if dtype == "auto" else (getattr(torch, dtype),)
    merge(model, load_adapter(adapter, model), sample, *dtypes)
    if model.dtype != dtypes[0]:
        log.info("Merged in float32, because %s would round part of the update away.", hardware.dtype_name(stored))

    model.generation_config = _generation_config(note, renderer)
    with staged_folder(target) as staged:
        model.save_pretrained(staged)
        tokenizer.save_pretrained(staged)
        if hasattr(model.config, "vision_config"):
            for file in loading.processor_files(base):
                shutil.copyfile(file, staged / file.name)
        write_note(staged, note | {"base": base_note(base)})
        write_history(staged, read_history(adapter, base.name))
        if for_ollama:
            (staged / "Modelfile").write_bytes(for_ollama.encode())
            if obstacle := why_no_gguf(model, tokenizer):
                log.warning("pawl writes no GGUF file for %s, so that takes llama.cpp's converter.", obstacle)
            else:
                run = RunFolder.holding(adapter.resolve())
                write_gguf(model, renderer, staged / GGUF_FILE, whole_characters(run.owner.path.name) if run else None)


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
    model = loading.load_model(base, cpu, trained_in)
    quantized.dequantize(model)
    return model, config.dtype or torch.bfloat16


def _gated_decoding(note: dict[str, Any]) -> dict[str, Any]:
    """To stand in for the base's defaults, so that what is served is what was measured. Greedy has no temperature."""
    sampling = note.get("sampling", {})
    drawn = ("temperature", "top_p", "top_k", "min_p") if sampling.get("temperature") else ()
    return {key: sampling[key] for key in (*drawn, "repetition_penalty") if key in sampling}


def _generation_config(note: dict[str, Any], renderer: Renderer) -> GenerationConfig:
    decoding = _gated_decoding(note)
    return GenerationConfig(
        bos_token_id=renderer.tokenizer.bos_token_id,
        eos_token_id=sorted(renderer.stop_ids) or None,
        pad_token_id=renderer.tokenizer.pad_token_id,
        do_sample="temperature" in decoding,
        **decoding,
    )


def ollama_name(folder: Path) -> str:
    return re.sub(r"[^a-z0-9_.-]+", "-", folder.resolve().name.lower())[:60].strip("-.") or "model"


def ollama_command(folder: Path) -> str:
    create = shlex.join(["ollama", "create", ollama_name(folder), "-f", str(folder / "Modelfile")])
    if (folder / GGUF_FILE).exists():
        return create
    kind = "f32" if needs_float32(folder) else "bf16"
    convert = ["python", "convert_hf_to_gguf.py", str(folder), "--outfile", str(folder / GGUF_FILE), "--outtype", kind]
    return f"{shlex.join(convert)} && {create}"


def serve_command(folder: Path) -> str:
    saved = find_model(folder)
    if saved.adapter is None:
        name, options = str(folder), ["--dtype", "float32"] if needs_float32(folder) else []
    else:
        config = read_json(folder / CONFIG_FILE)
        rank = room_for(max([config["r"], *(config.get("rank_pattern") or {}).values()]))
        name = saved.weights.name or "BASE"
        options = ["--enable-lora", "--max-lora-rank", str(rank), "--lora-modules", f"tuned={folder}"]
        options += ["--revision", saved.weights.revision] if saved.weights.revision else []
        options += ["--quantization", "bitsandbytes"] if saved.weights.quantize == "4bit" else []
    if "sampling" in saved.note:  # vLLM ignores `do_sample`, and an adapter's base has defaults of its own
        decoding = json.dumps({"temperature": 0} | _gated_decoding(saved.note))
        options += ["--generation-config", "vllm", "--override-generation-config", decoding]
    return shlex.join(["vllm", "serve", name, "--host", "127.0.0.1", *options])
