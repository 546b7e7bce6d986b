"""The input of a training pass: a trie of tokens, laid out as one row.

Tokens stand in depth-first order, so a token's descendants are the ones that follow it, up to its `end`. Token `i`
therefore attends to token `j` exactly if `j <= i < ends[j]`. One number for each token says all that a mask would.
"""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from pawl.episode import Tokens
from pawl.model.trie import Indices, build_trie


class PackedBatch:
    """Every tensor is int64, and on `device`."""

    def __init__(self, sequences: Sequence[Tokens], device: torch.device) -> None:
        self.device = device
        self._branches, self.paths = build_trie(sequences)
        self.tokens = self._tensor(np.concatenate([branch.tokens for branch in self._branches]))
        self.host_positions = np.concatenate([np.arange(branch.start, len(branch.path)) for branch in self._branches])
        self.positions = self._tensor(self.host_positions)
        self.host_ends = np.empty(len(self.tokens), np.int64)
        for branch in self._branches:
            self.host_ends[branch.path] = branch.path[-1] + 1
        self.ends = self._tensor(self.host_ends)

    @cached_property
    def parents(self) -> Tensor:
        """[tokens] The token before each, or -1."""
        return self._tensor(self._parents)

    @cached_property
    def segments(self) -> Indices:
        """[segments, 3] The runs of tokens between forks: first token, count, and the segment before, or -1."""
        parents, tokens = self._parents, np.arange(len(self._parents))
        is_first = (parents != tokens - 1) | (parents < 0)
        is_first[parents[is_first] + 1] = True
        firsts = tokens[is_first]
        owners = np.cumsum(is_first) - 1
        before = np.where(parents[firsts] < 0, -1, owners[parents[firsts]])
        return np.stack([firsts, np.diff(firsts, append=len(tokens)), before], axis=1)

    @cached_property
    def _parents(self) -> Indices:
        return np.concatenate([np.append(-1, branch.path)[branch.start : -1] for branch in self._branches])

    def _tensor(self, array: Indices) -> Tensor:
        return torch.as_tensor(array, dtype=torch.long, device=self.device)
