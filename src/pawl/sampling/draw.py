"""From logits to the next token of each sequence."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from pawl.errors import RunError
from pawl.model.filters import keep_likeliest
from pawl.sampling.sequence import Sequence, grouped


class Draw:
    """The next `steps` tokens of a batch. They stay on the device, and only `deliver` waits for it."""

    def __init__(self, sequences: list[Sequence], steps: int, device: torch.device) -> None:
        kinds = grouped(sequences, lambda sequence: sequence.decoding).values()
        self._kinds = [_Alike(alike, steps, device) for alike in kinds]
        rows = {sequence: row for row, sequence in enumerate(sequences)}
        self._rows = [torch.tensor([rows[sequence] for sequence in alike], device=device) for alike in kinds]

    def __call__(self, logits: Tensor) -> Tensor:
        """`logits` is [sequences, vocabulary] in float32, and is overwritten."""
        if len(self._kinds) == 1:
            return self._kinds[0].draw(logits)
        tokens = torch.empty(len(logits), dtype=torch.long, device=logits.device)
        for kind, rows in zip(self._kinds, self._rows, strict=True):
            tokens.index_copy_(0, rows, kind.draw(logits.index_select(0, rows)))
        return tokens

    def deliver(self, decode: Callable[[list[int]], str]) -> None:
        """Give each sequence its new tokens, as far as the one that ends it."""
        for kind in self._kinds:
            kind.deliver(decode)


class _Alike:
    """Sequences with the same settings."""

    def __init__(self, sequences: list[Sequence], steps: int, device: torch.device) -> None:
        self._sequences, self._decoding, self._step = sequences, sequences[0].decoding, 0
        self._points = torch.tensor([sequence.points(steps) for sequence in sequences], device=device)
        self._drawn: list[tuple[Tensor, ...]] = []
        missing = [self._decoding.min_tokens - len(sequence.sampled) for sequence in sequences]
        self._barred_steps = max(missing)
        if self._barred_steps > 0:
            self._missing = torch.tensor(missing, device=device)[:, None]
            self._stop_ids = torch.tensor(sorted(self._decoding.stop_ids), dtype=torch.long, device=device)
        if self._decoding.repetition_penalty != 1:
            seen = [[*sequence.prompt, *sequence.sampled] for sequence in sequences]
            width = max(map(len, seen)) + steps
            self._seen = torch.tensor([row[:1] * (width - len(row)) + row for row in seen], device=device)

    def draw(self, logits: Tensor) -> Tensor:
        """The log-probabilities are after temperature and before everything else, as the trainer computes them."""
        decoding = self._decoding
        if decoding.temperature not in (0, 1):
            logits /= decoding.temperature
        logprobs = logits.log_softmax(dim=-1)
        if (penalty := decoding.repetition_penalty) != 1:
            scores = logits.gather(1, self._seen)
            logits.scatter_(1, self._seen, torch.where(scores < 0, scores * penalty, scores / penalty))
        if self._step < self._barred_steps:
            stops = logits.index_select(1, self._stop_ids).masked_fill_(self._missing > self._step, -torch.inf)
            logits.index_copy_(1, self._stop_ids, stops)
        if decoding.temperature == 0:
            tokens = logits.argmax(dim=-1, keepdim=True)
        else:
            kept = keep_likeliest(logits.softmax(dim=-1), decoding.top_k, decoding.top_p, decoding.min_p)
            cumulative = kept.cumsum_(dim=-1)
            points = self._points[:, self._step, None] * cumulative[:, -1:]
            tokens = torch.searchsorted(cumulative, points).clamp_(max=logits.shape[1] - 1)
        if penalty != 1:
            self._seen[:, self._step] = tokens[:, 0]
        likeliest = logprobs.topk(min(decoding.alternatives, logits.shape[1])) if decoding.alternatives else ()
        self._drawn.append((tokens[:, 0], logprobs.gather(1, tokens)[:, 0], *likeliest))
        self._step += 1
        return tokens[:, 0]

    def deliver(self, decode: Callable[[list[int]], str]) -> None:
        columns = [torch.stack(column, dim=1).tolist() for column in zip(*self._drawn, strict=True)]
        self._drawn = []
        for sequence, *row in zip(self._sequences, *columns, strict=True):
            for token, logprob, *likeliest in zip(*row, strict=True):
                if sequence.stop_reason:
                    break
                if math.isnan(logprob):
                    raise RunError("The logits are not finite. Lower train.learning_rate, or set model.dtype: float32.")
                if likeliest:
                    sequence.alternatives.append(dict(zip(likeliest[1], likeliest[0], strict=True)))
                sequence.append(token, logprob, decode)
