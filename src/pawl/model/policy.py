"""One copy of the base weights, run under whichever adapter each call names."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, Protocol
from weakref import WeakSet

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.utils import logging

from pawl.episode import Tokens, Turn
from pawl.errors import RunError
from pawl.model import quantized
from pawl.model.architectures import Conversion, is_tested, kernel_sizes
from pawl.model.decoder import Decoder
from pawl.model.kernels.choice import choose_kernels
from pawl.model.kernels.plain import Kernels
from pawl.model.linear import Joined
from pawl.model.logprobs import Head
from pawl.model.lora import Adapter
from pawl.model.packed import PackedBatch
from pawl.model.projections import Factors, PlainProjection, Projection, applying
from pawl.model.sizing import Footprint
from pawl.model.targets import linear_layers
from pawl.model.trie import Indices, covering_rows

_TRIAL = [(11, 12, 13, 14, 15, 16), (11, 12, 13, 17, 18, 19)]


class CacheOwner(Protocol):
    def free_cache(self) -> bool:
        """Whether there was any. What it held is computed again when it is needed."""


class Policy:
    """Takes over `model`, which must be frozen and in `eval()` mode: the model's own dropout stays off for good."""

    def __init__(self, model: Any, kernels: Kernels | None = None) -> None:
        """By default the kernels are the fastest that work here."""
        self.model, self.decoder = model, model.get_decoder()
        self.device: torch.device = model.device
        self.dtype: torch.dtype = model.dtype
        if self.device.type == "cuda":  # cuDNN's attention plans anew for each shape, and few shapes here come twice
            torch.backends.cuda.enable_cudnn_sdp(False)
        self.is_quantized = quantized.bits_of(model.config) is not None
        quantized.take_over(model)
        self.footprint = Footprint.of(model, self.device, self.dtype)
        self.cache_owners: WeakSet[CacheOwner] = WeakSet()
        expected = _own_logits(model)
        if not expected.isfinite().all():
            raise RunError("The model's logits are not finite. If it runs in float16, set model.dtype: float32.")

        self.fast: Decoder | None = None
        self.projections: Sequence[Projection] = []
        architecture = self.decoder.config.model_type
        self.why_plain: str | None = f"{architecture} is not among the architectures tested on the fast path"
        if is_tested(model):
            self.kernels = kernels or choose_kernels(kernel_sizes(self.decoder.config), self.device, self.dtype)
            self.head = Head.of(model, self.kernels)
            self.why_plain = self._take_fast_path(expected)
        if self.why_plain:
            self.kernels = Kernels()
            self.head = Head.of(model, self.kernels)
            self.projections = [PlainProjection(*item) for item in linear_layers(model).items()]
            if not self._agrees(expected):
                cause = "they compute their logits in a way of their own"
                raise RunError(f"pawl cannot train {architecture} models: {cause}.")

    @property
    def shares_prefixes(self) -> bool:
        return self.fast is not None

    def factors(self, adapter: Adapter) -> list[Factors | None]:
        """For each of the projections."""
        return [projection.factors_of(adapter, self.dtype) for projection in self.projections]

    @contextmanager
    def using(self, adapter: Adapter, *, dropout: float = 0.0, checkpointing: bool = False) -> Iterator[None]:
        """Apply `adapter` inside the block. A backward pass belongs inside too, as it may run layers again."""
        modules = self.decoder.modules() if checkpointing else ()
        forwards = {module: module.forward for module in modules if isinstance(module, GradientCheckpointingLayer)}
        # `transformers` checkpoints only in training mode, which would also turn dropout on.
        _replace({layer: partial(checkpoint, forward, use_reentrant=False) for layer, forward in forwards.items()})
        try:
            with applying(self.projections, self.factors(adapter), dropout):
                yield
        finally:
            _replace(forwards)

    def logprobs(self, turns: Sequence[Turn], temperature: float) -> Tensor:
        """The log-probability of every sampled token, turn after turn, from one forward pass."""
        return self.head.logprobs(*self.states(turns), temperature)

    def states(self, turns: Sequence[Turn]) -> tuple[Tensor, Tensor, Tensor]:
        """Final hidden states; for every sampled token, which of them predicts it; and those tokens."""
        hidden, paths = self._hidden([turn.prompt_ids + turn.sampled_ids[:-1] for turn in turns])
        positions = np.concatenate([path[len(turn.prompt_ids) - 1 :] for path, turn in zip(paths, turns, strict=True)])
        targets = torch.tensor([token for turn in turns for token in turn.sampled_ids], device=self.device)
        return hidden, torch.as_tensor(positions, device=self.device), targets

    def free_caches(self) -> bool:
        """Leave the trainer the memory of answers that are still being sampled. Returns whether there was any."""
        return sum(owner.free_cache() for owner in self.cache_owners) > 0

    def _hidden(self, sequences: Sequence[Tokens]) -> tuple[Tensor, list[Indices]]:
        """Final hidden states as [slots, width], and the slots of each sequence."""
        if self.fast:
            batch = PackedBatch(sequences, self.device)
            return self.fast(batch), batch.paths
        rows, owners = covering_rows(sequences)
        longest = max(map(len, rows))
        # Padding on the right needs no mask: no token looks ahead.
        padded = torch.tensor([row + (0,) * (longest - len(row)) for row in rows])
        hidden = self.decoder(input_ids=padded.to(self.device), use_cache=False).last_hidden_state
        slots = [row * longest + np.arange(len(tokens)) for row, tokens in zip(owners, sequences, strict=True)]
        return hidden.flatten(0, 1), slots

    def _agrees(self, expected: Tensor) -> bool:
        """Whether the logits of a small trie match those of the model's own forward pass."""
        hidden, paths = self._hidden(_TRIAL)
        error = self.head.logits(hidden[np.concatenate(paths)]) - expected.flatten(0, 1)
        return bool(error.abs().mean() <= expected.std() * (2e-3 if self.dtype == torch.float32 else 0.15))

    def _take_fast_path(self, expected: Tensor) -> str | None:
        """Returns why not, if it cannot."""
        own: dict[nn.Module, Callable[..., Any]] = {}
        with suppress(AttributeError, TypeError):  # a later `transformers` may build a model differently
            conversion = Conversion(self.model, self.kernels)
            own = {module: module.forward for module in conversion.forwards}
            _replace(conversion.forwards)
            self.fast, self.projections = conversion.decoder, conversion.projections
            if self._agrees(expected):
                self._compact([one.linear for one in conversion.projections if isinstance(one.linear, Joined)])
                return None
        _replace(own)
        self.fast = None
        return "the fast path did not match the model's own forward pass"

    def _compact(self, linears: list[Joined]) -> None:
        for linear in linears:
            linear.compact()
        head, embedding = self.model.get_output_embeddings(), self.model.get_input_embeddings()
        if type(embedding) is nn.Embedding or head.weight is not embedding.weight:  # Gemma's rounds to its dtype
            head.weight.data = self.kernels.stored(head.weight)
        if linears and self.device.type == "cpu":  # a weight left in the model's mapped file keeps all of it resident
            joined = {linear.weight.untyped_storage().data_ptr() for linear in linears}
            for parameter in self.model.parameters():
                if parameter.untyped_storage().data_ptr() not in joined:
                    parameter.data = parameter.data.clone()


def _own_logits(model: Any) -> Tensor:
    """`transformers` would advise installing faster kernels, which the fast path has no use for."""
    verbosity = logging.get_verbosity()
    if is_tested(model):
        logging.set_verbosity_error()
    try:
        return model(input_ids=torch.tensor(_TRIAL, device=model.device), use_cache=False).logits.float()
    finally:
        logging.set_verbosity(verbosity)


def _replace(forwards: Mapping[Any, Callable[..., Any]]) -> None:
    for module, forward in forwards.items():
        vars(module)["forward"] = forward
