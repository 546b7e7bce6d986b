"""From vLLM's completions to a Turn that ends where the built-in engine's would."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from pawl.chat.chat import TooLong
from pawl.episode import StopReason, Turn
from pawl.errors import RunError
from pawl.sampling.sampler import BASE_SLOT, Request
from pawl.sampling.sequence import reason_to_stop
from pawl.sampling.vllm.completion import Complete, likeliest, sampling_fields
from pawl.sampling.vllm.modes import Mode, reported
from pawl.seeds import derive_seed


@dataclass(frozen=True)
class Replica:
    """One copy of the model, under one adapter."""

    complete: Complete
    mode: Mode
    context: int


async def draw_turn(replica: Replica, request: Request, version: int, decode: Callable[[list[int]], str]) -> Turn:
    """vLLM's own stops only save work. It takes four stop strings, finds them in text of its own, and counts the
    minimum length differently. So an answer is cut where it ran on, and continued where it ended early.
    """
    decoding = replace(request.decoding, max_tokens=_room(request, replica.context))
    sampled: list[int] = []
    logprobs: list[float] = []
    alternatives: list[dict[int, float]] = []
    reason: StopReason | None = None
    while reason is None:
        left = decoding.max_tokens - len(sampled)
        rest = replace(decoding, max_tokens=left, min_tokens=min(left, max(0, decoding.min_tokens - len(sampled))))
        seed = derive_seed(request.seed, len(sampled)) if sampled else request.seed
        more = await replica.complete((*request.prompt_ids, *sampled), sampling_fields(rest, seed))
        for token, logprob, others in zip(more.tokens, more.logprobs, more.alternatives, strict=True):
            sampled.append(token)
            logprobs.append(logprob)
            if decoding.alternatives:
                alternatives.append(likeliest(others, decoding.alternatives))
            if reason := reason_to_stop(sampled, decoding, decode):
                break
    kind = reported(replica.mode, decoding)
    return Turn(request.prompt_ids, tuple(sampled), tuple(logprobs), version, reason, tuple(alternatives), kind)


def _room(request: Request, context: int) -> int:
    """vLLM would shorten an answer without a word. A frozen model may be cut off, but not the one being measured."""
    prompt, wanted = len(request.prompt_ids), request.decoding.max_tokens
    if prompt + wanted <= context:
        return wanted
    if request.slot != BASE_SLOT:
        raise RunError(
            f"A prompt of {prompt:,} tokens and an answer of {wanted:,} do not fit vLLM's context of {context:,}. "
            f"Give vLLM a longer context, or set env.max_total_tokens: {context}."
        )
    if prompt >= context:
        raise TooLong(f"its prompt has {prompt:,} tokens, and vLLM's context holds {context:,}")
    return context - prompt
