"""A start-up proof that the sampler applies the adapter that it is given.

A real adapter can move log-probabilities less than 16-bit rounding does, so no limit on their gap would notice a
sampler that ignores it. This adapter is made large enough to leave no doubt.
"""

import torch

from pawl.episode import Tokens, Turn
from pawl.errors import RunError
from pawl.model.lora import BASE, Adapter, Lora, copy_adapter, fresh_adapter, highest_rank
from pawl.model.policy import Policy
from pawl.sampling.sampler import Decoding, Request, Sampler
from pawl.threads import Worker, all_of

_SLOT = "probe"


async def probe(sampler: Sampler, policy: Policy, worker: Worker, like: Adapter, prompt: Tokens) -> None:
    """The probe covers the same layers as `like`."""
    adapter = await worker(_large_adapter, policy, like)
    await sampler.update(_SLOT, adapter)
    requests = (Request(prompt, Decoding(max_tokens=8), _SLOT, seed=0, group=n) for n in range(sampler.replicas))
    turns = await all_of(map(sampler.sample, requests))
    await sampler.update(_SLOT, BASE)
    for number, turn in enumerate(turns, start=1):
        with_probe, without = await worker(_gap, policy, adapter, turn), await worker(_gap, policy, BASE, turn)
        if with_probe > max(without, 1e-3):
            who = f"Server {number} in sampling.urls" if len(turns) > 1 else "The sampler"
            raise RunError(
                f"{who} does not apply adapters as the trainer does. Under a test adapter its log-probabilities are "
                f"{with_probe:.3g} a token from the trainer's, and only {without:.3g} from the base model's."
            )


def _large_adapter(policy: Policy, like: Adapter) -> Adapter:
    """It adds to each layer's output about a third of the size of the input."""
    layers = {path: policy.model.get_submodule(path) for path in like}
    generator, adapter = torch.Generator().manual_seed(0), {}
    rank = min(4, highest_rank(like))  # a server may take no more than the run needs
    for path, lora in fresh_adapter(layers, rank, alpha=rank**0.5 / 2, seed=0).items():
        adapter[path] = Lora(lora.down, torch.randn(lora.up.shape, generator=generator), lora.alpha)
    return copy_adapter(adapter, policy.device, policy.dtype)


@torch.no_grad()
def _gap(policy: Policy, adapter: Adapter, turn: Turn) -> float:
    with policy.using(adapter):
        return (policy.logprobs([turn], 1.0).cpu() - torch.tensor(turn.logprobs)).abs().mean().item()
