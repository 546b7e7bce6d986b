"""The options that vLLM is started with, for a command line or for its library."""

import shlex
from collections.abc import Mapping
from typing import Any

from pawl.config.settings import ModelConfig
from pawl.errors import InputError
from pawl.sampling.sampler import Decoding
from pawl.sampling.vllm.modes import best_mode

_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)


def room_for(rank: int) -> int:
    """The least `max_lora_rank` that holds `rank`, or else the highest that vLLM takes."""
    return next((allowed for allowed in _RANKS if allowed >= rank), _RANKS[-1])


def engine_options(model: ModelConfig, decoding: Decoding, rank: int, staleness: int) -> dict[str, Any]:
    if rank > _RANKS[-1]:
        raise InputError(f"vLLM takes no rank above {_RANKS[-1]}. Lower it, or use sampling.engine: builtin.", "lora.r")
    return {
        "revision": model.revision,
        "trust_remote_code": bool(model.init_kwargs.get("trust_remote_code")),
        "enable_lora": True,
        "max_lora_rank": room_for(rank),
        "max_loras": staleness + 2,  # each version that can still be trained on, and one that it is compared with
        "logprobs_mode": f"{best_mode(decoding)}_logprobs",
        "generation_config": "vllm",
    }


def command_line(name: str, options: Mapping[str, Any]) -> str:
    words = ["vllm", "serve", name]
    for option, value in options.items():
        if value is not None and value is not False:
            words += [f"--{option.replace('_', '-')}", *([] if value is True else [str(value)])]
    return f"VLLM_ALLOW_RUNTIME_LORA_UPDATING=1 {shlex.join(words)}"
