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

from pawl.errors import RunError
from pawl.model import quantized
from pawl.model.architectures import DecoderBuilder, is_tested, kernel_sizes
from pawl.model.decoder import Decoder
from pawl.model.kernels.check import choose_kernels
from pawl.model.kernels.operands import PackedBatch
from pawl.model.kernels.plain import Kernels
from pawl.model.linear import Factors, Joined, PlainProjection, Projection, applying
from pawl.model.loading import context_length
from pawl.model.logprobs import Head, masks_of
from pawl.model.lora import Adapter, copy_adapter, linear_layers
from pawl.model.memory import MemoryEstimate
from pawl.model.trie import Indices, covering_rows
from pawl.types import Tokens, Turn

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
        self.estimate = MemoryEstimate.of(model, self.device, self.dtype)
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
        return self.head.logprobs(*self.states(turns), temperature, masks_of(turns))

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
            builder = DecoderBuilder(self.model, self.kernels)
            own = {module: module.forward for module in builder.forwards}
            _replace(builder.forwards)
            self.fast, self.projections = builder.decoder, builder.projections
            if self._agrees(expected):
                self._compact([one.linear for one in builder.projections if isinstance(one.linear, Joined)])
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


PASSAGES = (
    "The ferry left a little after seven, when the fog had lifted enough for the pilot to see the far bank. Most of "
    "the passengers stayed in their cars. A few climbed to the upper deck and stood with their hands around paper "
    "cups of coffee, watching the gulls follow the boat across the river.",
    "Bread rises because yeast feeds on the sugars in flour and gives off carbon dioxide. Kneading links the proteins "
    "in the dough into a stretchy net that traps the gas. In the oven the bubbles grow once more, the yeast dies, and "
    "the starch sets, so that the loaf keeps its shape after it has cooled.",
    "Thank you for your letter of last week. I am sorry to hear that the parcel arrived damaged. We have sent a "
    "replacement, which should reach you by Friday, and you do not need to return the first one. Please let me know "
    "if there is anything else that we can do.",
    "A bank lends out most of the money that its customers deposit, and keeps only a small part in reserve. This "
    "works as long as they do not all ask for it on the same day. To prevent such a panic, many governments insure "
    "deposits up to a limit, and let the central bank lend in an emergency.",
    "To find the area of a triangle, multiply the base by the height and divide by two. For example, if the base is "
    "12 cm and the height is 5 cm, the area is 30 square centimetres. The height must be measured at a right angle "
    "to the base, even when that line falls outside the triangle.",
    '"Did you lock the back door?" she asked. He thought about it for a moment, and admitted that he could not '
    "remember. They were already twenty minutes from home. She sighed, looked at the clock, and told him to turn "
    "around at the next exit, because otherwise neither of them would sleep.",
    "def count_words(path):\n    counts = {}\n    with open(path) as file:\n        for line in file:\n"
    "            for word in line.lower().split():\n                counts[word] = counts.get(word, 0) + 1\n"
    "    return counts\n",
)


def passage_tokens(tokenizer: Any, model: Any) -> list[Tokens]:
    return [tuple(tokenizer.encode(passage)[: context_length(model)]) for passage in PASSAGES]


@torch.no_grad()
def ordinary_text_likelihood(policy: Policy, adapter: Adapter, tokenizer: Any) -> tuple[float, int]:
    """The passages' total log-probability, and how many tokens that covers."""
    turns = [Turn(tokens[:1], tokens[1:], (), 0, "length") for tokens in passage_tokens(tokenizer, policy.model)]
    with policy.using(copy_adapter(adapter, policy.device, policy.dtype)):
        logprobs = policy.logprobs(turns, temperature=1.0)
    return logprobs.sum().item(), len(logprobs)
