"""At which point of the draw an engine reads its log-probabilities. No request can choose that, or ask for it."""

import math
from typing import Literal

from pawl.episode import Reported
from pawl.sampling.sampler import Decoding
from pawl.sampling.vllm.completion import Complete, likeliest, sampling_fields

Mode = Literal["raw", "tempered", "processed"]
"""Before temperature; after it alone, which is what the trainer computes and `pawl serve` reports; after everything."""

_PROMPT = (11, 12, 13)
_ASKED = 5


async def find_mode(complete: Complete) -> Mode | None:
    """Ask for one token with all others filtered out, at two temperatures. None if the values are logits."""

    async def first_values(temperature: float) -> list[float]:
        decoding = Decoding(max_tokens=1, temperature=temperature, top_k=1, alternatives=_ASKED)
        completion = await complete(_PROMPT, sampling_fields(decoding, seed=0))
        return list(likeliest(completion.alternatives[0], _ASKED).values())

    plain = await first_values(1.0)
    mass = sum(math.exp(min(value, 1.0)) for value in plain)
    if len(plain) < _ASKED:
        return "processed" if math.isclose(mass, 1, abs_tol=0.01) else None
    if mass > 1.01:
        return None
    warm = await first_values(2.0)
    return "tempered" if warm[0] - warm[-1] < 0.75 * (plain[0] - plain[-1]) else "raw"


def reported(mode: Mode, decoding: Decoding) -> Reported:
    """A greedy draw has no temperature and no filter, so there the modes agree."""
    if mode == "processed" and (_is_filtered(decoding) or not is_correctable(mode, decoding)):
        return "filtered"
    return "untempered" if mode == "raw" and decoding.temperature not in (0, 1) else "exact"


def is_correctable(mode: Mode, decoding: Decoding) -> bool:
    """The learner can apply a filter as the sampler did, but not a penalty or a minimum length."""
    return mode != "processed" or (decoding.repetition_penalty == 1 and not decoding.min_tokens)


def best_mode(decoding: Decoding) -> Mode:
    """Of vLLM's two: the one that needs no correction, or else the one that suits every setting."""
    return "processed" if decoding.temperature != 1 and reported("processed", decoding) == "exact" else "raw"


def _is_filtered(decoding: Decoding) -> bool:
    return decoding.temperature > 0 and (decoding.top_k > 0 or decoding.top_p < 1 or decoding.min_p > 0)
