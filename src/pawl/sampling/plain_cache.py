"""The plain path's cache: the model's own, over a left-padded batch. It suits any architecture.

A group's prompt is still computed once. Finished rows leave, but new ones wait until the whole batch is done.
Nothing is kept between turns: these caches cannot in general be cut back to where a template rewrites the history
(a recurrent state has no earlier positions), nor be joined into a new batch.
"""

import inspect
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from pawl.episode import Tokens
from pawl.model.policy import Policy
from pawl.sampling.sequence import Sequence

_KEYWORDS = ("cache", "past_key_values", "cache_params")  # it varies with the architecture and the library's version


class PlainCache:
    def __init__(self, policy: Policy, capacity: int) -> None:
        self._policy, self._capacity = policy, capacity
        parameters = inspect.signature(policy.decoder.forward).parameters
        self._keyword = next(keyword for keyword in _KEYWORDS if keyword in parameters)
        self._rows: dict[Sequence, int] = {}
        self._cache: Any = None
        self._mask = torch.empty(0)

    def admit(self, sequence: Sequence) -> int | None:
        batch = [*self._rows, sequence]
        longest = max(len(row.prompt) for row in batch) + max(row.decoding.max_tokens for row in batch)
        fits = len(batch) * longest <= self._capacity and batch[0].snapshot is sequence.snapshot
        if self._rows and (self._cache is not None or not fits):
            return None
        is_new = all(row.prompt != sequence.prompt for row in self._rows)
        self._rows[sequence] = 0
        return len(sequence.prompt) * is_new

    def advance(self, sequences: list[Sequence]) -> tuple[Tensor, list[int]]:
        if self._cache is None:
            return self._prefill(sequences)
        rows = [self._rows[sequence] for sequence in sequences]
        if rows != list(range(len(self._mask))):
            self._cache.reorder_cache(torch.tensor(rows, device=self._policy.device))
            self._rows = {sequence: row for row, sequence in enumerate(sequences)}
        self._mask = pad(self._mask[rows], (0, 1), value=1)
        return self._run([(sequence.sampled[-1],) for sequence in sequences]), list(range(len(sequences)))

    def release(self, sequence: Sequence) -> None:
        del self._rows[sequence]
        if not self._rows:
            self._cache = None

    def forget(self, conversation: Hashable) -> None:
        """Nothing is kept between turns."""

    def _prefill(self, sequences: list[Sequence]) -> tuple[Tensor, list[int]]:
        prompts = list(dict.fromkeys(sequence.prompt for sequence in sequences))
        self._rows = {sequence: prompts.index(sequence.prompt) for sequence in sequences}
        longest = max(map(len, prompts))
        mask = [[0] * (longest - len(prompt)) + [1] * len(prompt) for prompt in prompts]
        self._mask = torch.tensor(mask, device=self._policy.device)
        return self._run([(0,) * (longest - len(prompt)) + prompt for prompt in prompts]), list(self._rows.values())

    def _run(self, rows: list[Tokens]) -> Tensor:
        tokens = torch.tensor(rows, device=self._policy.device)
        positions = (self._mask.cumsum(dim=1) - 1).clamp(min=0)[:, -tokens.shape[1] :]
        inputs = {"input_ids": tokens, "attention_mask": self._mask, "position_ids": positions}
        output = self._policy.decoder(**inputs, use_cache=True, **{self._keyword: self._cache})
        self._cache = next(output[keyword] for keyword in _KEYWORDS if keyword in output)
        return output.last_hidden_state[:, -1]
