"""The plain path's engine: the model's own cache, over a left-padded batch. It suits any architecture.

A group's prompt is still computed once. Finished rows leave, but new ones wait until the whole batch is done.
Nothing is kept between turns: these caches cannot in general be cut back to where a template rewrites the history,
nor be joined into a new batch.
"""

import inspect
from collections import deque
from collections.abc import Callable, Hashable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from pawl.episode import Tokens
from pawl.model.policy import Policy
from pawl.model.projections import Factors, applying
from pawl.sampling.sample import sample
from pawl.sampling.scheduler import Limits
from pawl.sampling.sequence import Sequence

_KEYWORDS = ("cache", "past_key_values", "cache_params")  # it varies with the architecture and the library's version


class PlainEngine:
    def __init__(self, policy: Policy, limits: Limits, decode: Callable[[list[int]], str]) -> None:
        self._policy, self._limits, self._decode = policy, limits, decode
        parameters = inspect.signature(policy.decoder.forward).parameters
        self._keyword = next(keyword for keyword in _KEYWORDS if keyword in parameters)
        self._cache: Any = None
        self.rest()

    @torch.inference_mode()
    def step(self, arrivals: list[Sequence], forgotten: Iterable[Hashable] = ()) -> list[Sequence]:
        """Returns the sequences that ended."""
        self._waiting += arrivals
        if not self._rows:
            self._admit()
        if not self._rows:
            return []
        with applying(self._policy.projections, self._factors):
            hidden = self._prefill() if self._cache is None else self._extend()
        sample(self._policy.head.logits(hidden), self._rows, self._decode)
        ended = [sequence for sequence in self._rows if sequence.is_over]
        for sequence in ended:
            del self._rows[sequence]
        if not self._rows:
            self._cache = None
        return ended

    def rest(self) -> None:
        """Drop the cache and any sequences."""
        self._waiting: deque[Sequence] = deque()
        self._rows: dict[Sequence, int] = {}
        self._factors: list[Factors | None] = []
        self._cache = None
        self._mask = torch.empty(0)

    def _admit(self) -> None:
        """A batch has one adapter, and room for its longest prompt and answer in every row."""
        limits, prompts, batch = self._limits, dict[Tokens, int](), list[Sequence]()
        while self._waiting and len(batch) < limits.batch_size:
            if not (sequence := self._waiting[0]).abandoned:
                wider = [*batch, sequence]
                longest = max(len(row.prompt) for row in wider) + max(row.decoding.max_tokens for row in wider)
                fits = len(wider) * longest <= limits.cache_tokens and sequence.snapshot is wider[0].snapshot
                can_prefill = sequence.prompt in prompts or sum(map(len, prompts)) < limits.prefill_tokens
                if batch and not (fits and can_prefill):
                    break
                self._rows[sequence] = prompts.setdefault(sequence.prompt, len(prompts))
                batch = wider
            self._waiting.popleft()
        if batch:
            self._factors = self._policy.factors(batch[0].snapshot.adapter)

    def _prefill(self) -> Tensor:
        prompts = list(dict.fromkeys(sequence.prompt for sequence in self._rows))
        longest = max(map(len, prompts))
        mask = [[0] * (longest - len(prompt)) + [1] * len(prompt) for prompt in prompts]
        self._mask = torch.tensor(mask, device=self._policy.device)
        return self._run([(0,) * (longest - len(prompt)) + prompt for prompt in prompts])

    def _extend(self) -> Tensor:
        rows = list(self._rows.values())
        if rows != list(range(len(self._mask))):
            self._cache.reorder_cache(torch.tensor(rows, device=self._policy.device))
            self._rows = {sequence: row for row, sequence in enumerate(self._rows)}
        self._mask = pad(self._mask[rows], (0, 1), value=1)
        return self._run([(sequence.sampled[-1],) for sequence in self._rows])

    def _run(self, rows: list[Tokens]) -> Tensor:
        tokens = torch.tensor(rows, device=self._policy.device)
        positions = (self._mask.cumsum(dim=1) - 1).clamp(min=0)[:, -tokens.shape[1] :]
        inputs = {"input_ids": tokens, "attention_mask": self._mask, "position_ids": positions}
        output = self._policy.decoder(**inputs, use_cache=True, **{self._keyword: self._cache})
        self._cache = next(output[keyword] for keyword in _KEYWORDS if keyword in output)
        return output.last_hidden_state[:, -1]
