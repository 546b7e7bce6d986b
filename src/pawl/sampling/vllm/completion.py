"""One request to vLLM and its answer, in the terms that its server and its library share."""

from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from typing import Any

from pawl.episode import Tokens
from pawl.sampling.sampler import Decoding

_FILTERED_OUT = -9999.0
_MOST_STOP_STRINGS = 4


@dataclass(frozen=True)
class Completion:
    tokens: list[int]
    logprobs: list[float]
    alternatives: list[Mapping[int, float]]
    """For each token. They include the token itself, and are padded with tokens that could not be drawn."""


Complete = Callable[[Tokens, dict[str, Any]], Awaitable[Completion]]
"""Given a prompt and `sampling_fields`. The completion has at least one token."""


def sampling_fields(decoding: Decoding, seed: int) -> dict[str, Any]:
    """Every field is sent, because one that is left out takes its value from the model's `generation_config.json`."""
    is_greedy = decoding.temperature == 0
    return {
        "n": 1,
        "seed": seed,
        "max_tokens": decoding.max_tokens,
        "min_tokens": decoding.min_tokens,
        "temperature": decoding.temperature,
        # A filter cannot change the likeliest token, but it could change what is reported of the others.
        "top_p": 1.0 if is_greedy else decoding.top_p,
        "top_k": 0 if is_greedy else decoding.top_k,
        "min_p": 0.0 if is_greedy else decoding.min_p,
        "repetition_penalty": decoding.repetition_penalty,
        "presence_penalty": 0.0,
        "frequency_penalty": 0.0,
        "ignore_eos": True,
        "stop_token_ids": sorted(decoding.stop_ids),
        "stop": list(decoding.stop_strings[:_MOST_STOP_STRINGS]),
        "logprobs": decoding.alternatives,
    }


def likeliest(alternatives: Mapping[int, float], count: int) -> dict[int, float]:
    ranked = sorted(alternatives.items(), key=lambda entry: -entry[1])
    return {token: logprob for token, logprob in ranked[:count] if logprob > _FILTERED_OUT}
