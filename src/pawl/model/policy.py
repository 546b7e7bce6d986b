"""One copy of the base weights, run under whichever adapter each call names."""

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

from pawl.episode import Tokens, Turn
from pawl.errors import RunError
from pawl.model import attention, blocks, quantized
from pawl.model.frozen import FrozenLinear, PackedLinear, can_pack
from pawl.model.graphs import Graphs
from pawl.model.head import Head
from pawl.model.layout import Layout
from pawl.model.lora import Adapter
from pawl.model.norms import fused_norms
from pawl.model.projections import Adapted, Projection
from pawl.model.sizing import Footprint
from pawl.model.targets import linear_layers
from pawl.model.trie import Indices, build_trie, covering_rows

log = logging.getLogger(__name__)

_Forwards = dict[nn.Module, Callable[..., Any]]

_TRIAL = [(11, 12, 13, 14, 15, 16), (11, 12, 13, 17, 18, 19)]


def is_tested(model: Any) -> bool:
    """Whether `model`, which may be a skeleton, is one that the fast path is known to suit."""
    decoder = model.get_decoder()
    return decoder.config.model_type in attention.ARCHITECTURES and type(decoder).__module__.startswith("transformers.")


class Policy:
    """Takes over `model`, which must be frozen and in `eval()` mode: the model's own dropout stays off for good."""

    def __init__(self, model: Any) -> None:
        self.model, self.decoder = model, model.get_decoder()
        self.device: torch.device = model.device
        self.dtype: torch.dtype = model.dtype
        if self.device.type == "cuda":  # cuDNN's attention plans anew for each shape, and few shapes here come twice
            torch.backends.cuda.enable_cudnn_sdp(False)
        self.is_quantized = quantized.bits_of(model.config) is not None
        quantized.take_over(model)
        self.footprint = Footprint.of(model, self.device, self.dtype)
        expected = model(input_ids=torch.tensor(_TRIAL, device=self.device), use_cache=False).logits.float()
        # Only tested architectures hand over their weights: others may read one without calling its layer.
        # Nor does a sharded base, whose weights are there only while their layer runs.
        is_whole = not any(hasattr(parameter, "device_mesh") for parameter in model.parameters())
        kind = None
        if is_whole and not self.is_quantized and is_tested(model):
            kind = PackedLinear if can_pack(self.device, self.dtype) else FrozenLinear
        if kind is PackedLinear:  # any weight that is left in the model's mapped file would keep all of it resident
            taken = {layer.weight for layer in linear_layers(model).values()}
            for parameter in (parameter for parameter in model.parameters() if parameter not in taken):
                parameter.data = parameter.data.clone()
        self.head = Head.of(model, kind or FrozenLinear)
        self._projections: list[Projection] = []
        self.shares_prefixes = self.is_fused = False
        self.why_plain = self._choose_path(expected, self._take_layers(kind))
        """Why the plain path is in use; None on the fast path."""
        self.graphs = Graphs.for_model(self.decoder.config, self.device)

    def adapted(self, adapter: Adapter, *, fold: bool = False) -> Adapted:
        """For many passes without a gradient: `using` would prepare the adapter for each.

        In a CPU's small passes, LoRA's products cost half as much as the base's. Folding saves most of that.
        """
        return Adapted(self._projections, adapter, self.dtype, fold=fold)

    @contextmanager
    def using(self, adapter: Adapter, *, dropout: float = 0.0, checkpointing: bool = False) -> Iterator[None]:
        """Apply `adapter` inside the block. A backward pass belongs inside too, as it may run layers again."""
        modules = self.decoder.modules() if checkpointing else ()
        layers = [module for module in modules if isinstance(module, GradientCheckpointingLayer)]
        # `transformers` checkpoints only in training mode, which would also turn dropout on.
        _replace({layer: partial(checkpoint, layer.forward, use_reentrant=False) for layer in layers})
        try:
            with Adapted(self._projections, adapter, self.dtype, dropout):
                yield
        finally:
            _restore(layers)

    def logprobs(self, turns: Sequence[Turn], temperature: float) -> Tensor:
        """The log-probability of every sampled token, turn after turn, from one forward pass."""
        return self.head.logprobs(*self.states(turns), temperature)

    def states(self, turns: Sequence[Turn]) -> tuple[Tensor, Tensor, Tensor]:
        """Final hidden states; for every sampled token, which of them predicts it; and those tokens."""
        hidden, paths = self._hidden([turn.prompt_ids + turn.sampled_ids[:-1] for turn in turns])
        positions = np.concatenate([path[len(turn.prompt_ids) - 1 :] for path, turn in zip(paths, turns, strict=True)])
        targets = torch.tensor([token for turn in turns for token in turn.sampled_ids], device=self.device)
        return hidden, torch.as_tensor(positions, device=self.device), targets

    def run(self, layout: Layout) -> Tensor:
        """The fast path: final hidden states of the layout's tokens, [tokens, width]."""
        inputs = {"input_ids": layout.tokens[None], "position_ids": layout.positions[None]}
        return self.decoder(**inputs, use_cache=False, layout=layout).last_hidden_state.squeeze(0)

    def _hidden(self, sequences: Sequence[Tokens]) -> tuple[Tensor, list[Indices]]:
        """Final hidden states as [slots, width], and the slots of each sequence."""
        if self.shares_prefixes:
            branches, paths = build_trie(sequences)
            return self.run(Layout(branches, self.device)), paths
        rows, owners = covering_rows(sequences)
        longest = max(map(len, rows))
        # Padding on the right needs no mask: no token looks ahead.
        padded = torch.tensor([row + (0,) * (longest - len(row)) for row in rows])
        hidden = self.decoder(input_ids=padded.to(self.device), use_cache=False).last_hidden_state
        slots = [row * longest + np.arange(len(tokens)) for row, tokens in zip(owners, sequences, strict=True)]
        return hidden.flatten(0, 1), slots

    def _take_layers(self, kind: type[FrozenLinear] | None) -> _Forwards:
        """Make a projection of every linear layer. Returns a fused `forward` for the modules that have one."""
        layers, fused = dict(linear_layers(self.model)), _Forwards(fused_norms(self.decoder))
        for path, block in self.model.named_modules() if is_tested(self.model) else ():
            if (first := [f"{path}.{name}" for name in blocks.first_layers(block)]) and layers.keys() >= set(first):
                self._projections.append(Projection({name: layers.pop(name) for name in first}, kind))
                fused[block] = blocks.fused_forward(block, self._projections[-1])
        self._projections += [Projection({path: layer}, kind) for path, layer in layers.items()]
        return fused

    def _choose_path(self, expected: Tensor, fused: _Forwards) -> str | None:
        """Keep the fastest path whose logits on a small trie match those of the model's own forward pass."""

        def agrees() -> bool:
            hidden, paths = self._hidden(_TRIAL)
            error = self.head.logits(hidden[np.concatenate(paths)]) - expected.flatten(0, 1)
            return bool(error.abs().mean() <= expected.std() * (2e-3 if self.dtype == torch.float32 else 0.15))

        architecture, own_attention = self.decoder.config.model_type, self.decoder.config._attn_implementation
        reason = f"{architecture} is not among the architectures tested on the fast path"
        if is_tested(self.model):
            self.decoder.set_attn_implementation(attention.NAME)
            self.decoder.warn_if_padding_and_no_attention_mask = lambda *_: None  # it would wait for the device
            self.shares_prefixes = True
            _replace(fused)
            with suppress(AttributeError, TypeError):  # a later `transformers` may build or call a block differently
                self.is_fused = agrees()
            if self.is_fused:
                return None
            _restore(fused)
            if agrees():
                log.warning("pawl's fused blocks do not match this model's own, so those are used, which is slower.")
                return None
            self.decoder.set_attn_implementation(own_attention)
            self.shares_prefixes = False
            reason = "the fast path did not match the model's own forward pass"
        if not expected.isfinite().all():
            raise RunError("The model's logits are not finite. If it runs in float16, set model.dtype: float32.")
        if not agrees():
            raise RunError(f"pawl cannot train {architecture} models: they compute their logits in a way of their own.")
        return reason


def _replace(forwards: _Forwards) -> None:
    for module, forward in forwards.items():
        vars(module)["forward"] = forward


def _restore(modules: Iterable[nn.Module]) -> None:
    for module in modules:
        del module.forward
