"""One copy of the base weights, run under whichever adapter each call names."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.pytorch_utils import Conv1D

from pawl.episode import Tokens, Turn
from pawl.errors import RunError
from pawl.model import attention, quantized
from pawl.model.frozen import FrozenLinear, PackedLinear, can_pack
from pawl.model.head import Head
from pawl.model.lora import Adapter, Folded, Switch, weight_of
from pawl.model.norms import fuse_norms
from pawl.model.sizing import Footprint
from pawl.model.targets import linear_layers
from pawl.model.trie import Indices, build_trie, covering_rows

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
        self.is_quantized = quantized.bits_of(model.config) is not None
        quantized.take_over(model)
        self.footprint = Footprint.of(model, self.device, self.dtype)
        expected = model(input_ids=torch.tensor(_TRIAL, device=self.device), use_cache=False).logits.float()
        # Only tested architectures are packed: others may read a layer's weight without calling the layer.
        # Nor is a sharded base, whose weights are there only while their layer runs.
        is_whole = not any(hasattr(parameter, "device_mesh") for parameter in model.parameters())
        packs = is_whole and not self.is_quantized and is_tested(model) and can_pack(self.device, self.dtype)
        self.head = Head.of(model, PackedLinear if packs else FrozenLinear)
        self._switch = Switch()
        self._packed: dict[str, PackedLinear] = {}
        for path, layer in linear_layers(model).items():
            if packs and type(layer) in (nn.Linear, Conv1D):
                self._packed[path] = PackedLinear.replacing(weight_of(layer), layer)
            layer.forward = self._switch.wire(path, self._packed.get(path, layer.forward))
        if is_whole and self.dtype == torch.float32 and self.device.type == "cpu":
            fuse_norms(self.decoder)
        self.shares_prefixes = False
        self.why_plain = self._choose_path(expected)
        """Why the plain path is in use; None on the fast path."""

    @contextmanager
    def using(self, adapter: Adapter | Folded, *, dropout: float = 0.0, checkpointing: bool = False) -> Iterator[None]:
        """Apply `adapter` inside the block. A backward pass belongs inside too, as it may run layers again."""
        modules = self.decoder.modules() if checkpointing else ()
        layers = [module for module in modules if isinstance(module, GradientCheckpointingLayer)]
        self._switch.adapter, self._switch.dropout = adapter, dropout
        for layer in layers:  # `transformers` checkpoints only in training mode, which would also turn dropout on
            layer.__dict__["forward"] = partial(checkpoint, layer.forward, use_reentrant=False)
        try:
            yield
        finally:
            self._switch.adapter, self._switch.dropout = {}, 0.0
            for layer in layers:
                del layer.forward

    def for_decoding(self, adapter: Adapter) -> Adapter | Folded:
        """`adapter` in the form that is fastest over many small passes.

        There LoRA's two small products cost a third of the large one. So where float32 makes it exact and memory
        allows, the adapter is folded into a passing copy of the weights.
        """
        has_room = 4 * self.footprint.weights < self.footprint.room
        if self.dtype != torch.float32 or not has_room or not adapter.keys() <= self._packed.keys():
            return adapter
        return {path: self._packed[path].plus(lora.up, lora.down, lora.scale) for path, lora in adapter.items()}

    def logprobs(self, turns: Sequence[Turn], temperature: float) -> Tensor:
        """The log-probability of every sampled token, turn after turn, from one forward pass."""
        return self.head.logprobs(*self.states(turns), temperature)

    def states(self, turns: Sequence[Turn]) -> tuple[Tensor, Tensor, Tensor]:
        """Final hidden states; for every sampled token, which of them predicts it; and those tokens."""
        hidden, paths = self._hidden([turn.prompt_ids + turn.sampled_ids[:-1] for turn in turns])
        positions = np.concatenate([path[len(turn.prompt_ids) - 1 :] for path, turn in zip(paths, turns, strict=True)])
        targets = torch.tensor([token for turn in turns for token in turn.sampled_ids], device=self.device)
        return hidden, torch.as_tensor(positions, device=self.device), targets

    def run(self, layout: attention.Layout) -> Tensor:
        """The fast path: final hidden states of the layout's tokens, [tokens, width]."""
        inputs = {"input_ids": layout.tokens[None], "position_ids": layout.positions[None]}
        return self.decoder(**inputs, use_cache=False, layout=layout).last_hidden_state.squeeze(0)

    def _hidden(self, sequences: Sequence[Tokens]) -> tuple[Tensor, list[Indices]]:
        """Final hidden states as [slots, width], and the slots of each sequence."""
        if self.shares_prefixes:
            branches, paths = build_trie(sequences)
            return self.run(attention.Layout(branches, self.device)), paths
        rows, owners = covering_rows(sequences)
        longest = max(map(len, rows))
        # Padding on the right needs no mask: no token looks ahead.
        padded = torch.tensor([row + (0,) * (longest - len(row)) for row in rows])
        hidden = self.decoder(input_ids=padded.to(self.device), use_cache=False).last_hidden_state
        slots = [row * longest + np.arange(len(tokens)) for row, tokens in zip(owners, sequences, strict=True)]
        return hidden.flatten(0, 1), slots

    def _choose_path(self, expected: Tensor) -> str | None:
        """Keep the fastest path whose logits on a small trie match those of the model's own forward pass."""

        def agrees() -> bool:
            hidden, paths = self._hidden(_TRIAL)
            error = self.head.logits(hidden[np.concatenate(paths)]) - expected.flatten(0, 1)
            return bool(error.abs().mean() <= expected.std() * (2e-3 if self.dtype == torch.float32 else 0.15))

        architecture, own_attention = self.decoder.config.model_type, self.decoder.config._attn_implementation
        reason = f"{architecture} is not among the architectures tested on the fast path"
        if is_tested(self.model):
            self.decoder.set_attn_implementation(attention.NAME)
            self.shares_prefixes = True
            if agrees():
                return None
            self.decoder.set_attn_implementation(own_attention)
            self.shares_prefixes = False
            reason = "the fast path did not match the model's own forward pass"
        if not expected.isfinite().all():
            raise RunError("The model's logits are not finite. If it runs in float16, set model.dtype: float32.")
        if not agrees():
            raise RunError(f"pawl cannot train {architecture} models: they compute their logits in a way of their own.")
        return reason
