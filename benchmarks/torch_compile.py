"""`torch.compile` as a peer: a decoding pass of the model's own forward, as one graph with frozen, packed weights."""

import time

import torch
from torch._inductor import config as inductor
from transformers import AutoModelForCausalLM, StaticCache


class CompiledSide:
    """It has no adapter and draws no token. Each answer has a cache of its own, at its full length."""

    @torch.no_grad()
    def __init__(self, workload, dtype: str) -> None:
        self._workload = workload
        self._model = AutoModelForCausalLM.from_pretrained(workload.model, dtype=getattr(torch, dtype)).eval()
        self._cache = StaticCache(self._model.config, max_cache_len=workload.prompt_tokens + workload.answer_tokens)
        self._tokens = torch.ones(workload.answers, 1, dtype=torch.long)
        self._model(self._tokens, past_key_values=self._cache)  # makes the cache's tensors
        self._forward = torch.compile(self._model.forward, fullgraph=True, dynamic=False)
        started = time.perf_counter()
        with inductor.patch(freezing=True, cpp_wrapper=True):
            self._forward(self._tokens, past_key_values=self._cache)
        self.compile_seconds = time.perf_counter() - started

    @torch.no_grad()
    def seconds_a_pass(self) -> float:
        """A pass reads the whole cache however full it is, so a few of them stand for all."""
        passes = min(16, self._workload.answer_tokens)
        self._cache.reset()
        started = time.perf_counter()
        for _ in range(passes):
            self._forward(self._tokens, past_key_values=self._cache)
        return (time.perf_counter() - started) / passes
