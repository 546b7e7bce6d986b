"""CUDA graphs. A decoding step is a thousand small kernels, and Python takes longer to launch them than they run."""

import logging
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

log = logging.getLogger(__name__)

Pass = Callable[[], Tensor]
"""Reads only tensors that stay in place, and does no harm if it runs twice on the same ones."""


class Graphs:
    """Replays passes, if the first replay gives what the pass itself does."""

    def __init__(self, capture: Callable[[Pass], Pass] | None) -> None:
        self._capture, self._is_proven = capture, False

    @classmethod
    def for_model(cls, config: Any, device: torch.device) -> "Graphs":
        return cls(_CudaCapture(device) if device.type == "cuda" and is_static(config) else None)

    @property
    def is_on(self) -> bool:
        return self._capture is not None

    def replaying(self, run: Pass) -> Pass:
        """`run` must have run once. Each replay overwrites the result of the last."""
        try:
            replay = self._capture(run) if self._capture else run
        except torch.OutOfMemoryError:  # a capture cannot reclaim cached blocks, so free them for the next one
            torch.cuda.empty_cache()
            return run
        except RuntimeError as error:
            self._give_up(str(error).partition("\n")[0])
            return run
        calls = 0

        def checked() -> Tensor:
            """The second call is the first whose inputs differ from those that were recorded."""
            nonlocal calls
            calls += 1
            if self._is_proven:
                return replay()
            expected = run()
            if calls > 1 and self.is_on:
                self._is_proven = bool((replay() - expected).abs().mean() <= 0.02 * expected.std())
                if not self._is_proven:
                    self._give_up("a replay gave other logits than the model")
            return expected

        return checked

    def rest(self) -> None:
        """Give up the graphs' memory, until the next is recorded."""
        if isinstance(self._capture, _CudaCapture):
            self._capture.first = None

    def _give_up(self, reason: str) -> None:
        self._capture, self._is_proven = None, False
        log.warning("Decoding without CUDA graphs, which is slower: %s.", reason.rstrip("."))


def is_static(config: Any) -> bool:
    """Routing to experts, and a rotary embedding that follows the length, make the host look at values."""
    rope = getattr(config, "rope_parameters", None) or {}
    kinds = [part.get("rope_type", "") for part in (rope, *rope.values()) if isinstance(part, dict)]
    return not getattr(config, "num_experts_per_tok", 0) and not {"dynamic", "longrope"} & set(kinds)


class _CudaCapture:
    """`torch.cuda.graph` would empty the allocator's cache each time, and there is a capture every few dozen tokens."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._stream = device, torch.cuda.Stream(device)
        self.first: torch.cuda.CUDAGraph | None = None
        """Keeps the pool of memory that the graphs share."""

    def __call__(self, run: Pass) -> Pass:
        graph, main = torch.cuda.CUDAGraph(), torch.cuda.current_stream(self._device)
        self._stream.wait_stream(main)
        with torch.cuda.stream(self._stream):
            if self.first is None:
                run()  # libraries set up a workspace for each stream, which must not be part of a graph
            # Other threads may be using the device, for a reward model say.
            graph.capture_begin(self.first.pool() if self.first else None, capture_error_mode="thread_local")
            try:
                output = run()
            finally:
                graph.capture_end()
        main.wait_stream(self._stream)
        self.first = self.first or graph

        def replay() -> Tensor:
            graph.replay()
            return output

        return replay
