"""The kernels' interface, and their definition in plain PyTorch, which runs on any device.

Activations are in the model's dtype, and sums are taken in float32. An argument of shape [tokens, heads, width], or
[tokens, channels], may be a view with any strides but the last, which is 1. Results are new and contiguous.
No kernel records gradients: `autograd.py` pairs each with its `_backward`, whose `outer` is the result's gradient.
"""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional
from transformers.activations import ACT2FN

from pawl.model.kernels import plain_attention
from pawl.model.kernels.operands import Gates, Norm, PackedBatch, PagedBatch, Pass, Rotation, Scoring, Update
from pawl.model.kernels.plain_attention import activated, convolve, convolve_paged, delta_rule, delta_rule_paged, scan


class Kernels:
    name = "plain PyTorch"
    can_capture = False

    def capture(self, run: Pass) -> Pass:
        """A replay of what `run` asks of the device, on the same memory. Each overwrites the result of the last.

        `run` may be called, or only traced, so it must be harmless.
        """
        return run

    def bucket(self, rows: int) -> int:
        """The batch size whose graph serves `rows`."""
        return rows

    def stored(self, weight: Tensor) -> Tensor:
        """A frozen weight as these kernels would keep it, with the same shape and values."""
        return weight

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None = None, update: Update | None = None) -> Tensor:
        """[tokens, inputs] to [tokens, outputs]. `weight` is [outputs, inputs] and may be `stored`."""
        output = functional.linear(x, weight.to(x.dtype), bias)
        return output if update is None else output.addmm_(update.low, update.up.T)

    def linear_int8(self, x: Tensor, weight: Tensor, scales: Tensor) -> Tensor:
        """`linear` with the weight that `dequantize_int8` gives."""
        return functional.linear(x, self.dequantize_int8(weight, scales, x.dtype))

    def dequantize_int8(self, weight: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
        """Each row times its float32 scale, rounded once. A GPU does that with no float32 copy."""
        return torch.mul(weight, scales[:, None], out=torch.empty_like(weight, dtype=dtype))

    def matmul(self, a: Tensor, b: Tensor, into: Tensor | None = None) -> Tensor:
        """`a @ b`, added to `into` if that is given. Either may be transposed, and `b` may be `stored`."""
        return a @ b.to(a.dtype) if into is None else into.addmm_(a, b.to(a.dtype))

    def add(self, x: Tensor, other: Tensor, scale: float) -> Tensor:
        return torch.add(x, other, alpha=scale)

    def norm(self, x: Tensor, norm: Norm | None, rotation: Rotation | None = None) -> Tensor:
        """Normalise each head of [tokens, heads, width], then turn it. One of the two is given, or both."""
        y = x.float()
        if norm is not None:
            if norm.bias is not None:
                y = y - y.mean(dim=-1, keepdim=True)
            y = torch.rms_norm(y, y.shape[-1:], norm.weight.float() + norm.offset, norm.epsilon)
            if norm.bias is not None:
                y = y + norm.bias
        if rotation is not None:
            cos, sin, half = rotation.cos[:, None], rotation.sin[:, None], rotation.cos.shape[1]
            first, second, rest = y.split([half, half, y.shape[-1] - 2 * half], dim=-1)
            y = torch.cat([first * cos - second * sin, second * cos + first * sin, rest], dim=-1)
        return y.to(x.dtype).contiguous()

    def norm_backward(self, x: Tensor, norm: Norm | None, rotation: Rotation | None, outer: Tensor) -> Tensor:
        """Without a `norm`, only the shape of `x` matters."""
        return _gradients(partial(Kernels.norm, self, norm=norm, rotation=rotation), [x], outer)[0]

    def gate(self, gates: Tensor, x: Tensor | None, activation: str) -> Tensor:
        """`activation(gates) * x`, or with no `x` the activation alone. Both are [tokens, heads, width]."""
        active = ACT2FN[activation](gates)
        return (active if x is None else active * x).contiguous()

    def gate_backward(self, gates: Tensor, x: Tensor | None, activation: str, outer: Tensor) -> Tensor:
        """[tokens, 2, heads, width]: the gradients of `gates` and of `x`. With no `x`, that axis has only the first."""
        if x is None:
            return _gradients(ACT2FN[activation], [gates], outer)[0][:, None].contiguous()
        return torch.stack(_gradients(partial(Kernels.gate, self, activation=activation), [gates, x], outer), dim=1)

    def softmax_(self, logits: Tensor, scoring: Scoring, temperature: float) -> tuple[Tensor, Tensor, Tensor]:
        """The log-probability head's pass over [positions, vocabulary], for `softmax(score(logits) / temperature)`.

        Returns each row's log-sum-exp and highest score, in float32, and its likeliest token. `logits` become the
        probabilities, less 1 at the likeliest token, times the soft cap's slope `1 - (score / softcap)²`.
        """
        scores = score(logits.float(), scoring)
        top, likeliest = scores.max(dim=-1, keepdim=True)
        excess = (scores - top).div_(temperature).exp_()
        others = excess.scatter_(1, likeliest, 0.0).sum(dim=-1, keepdim=True)
        excess.scatter_(1, likeliest, -others).div_(1 + others)
        logits.copy_(excess.mul_(slope(scores, scoring)) if scoring.softcap else excess)
        return (top / temperature + others.log1p())[:, 0], top[:, 0], likeliest[:, 0]

    def attend(self, q: Tensor, k: Tensor, v: Tensor, batch: PackedBatch, scoring: Scoring) -> tuple[Tensor, Tensor]:
        """All are [tokens, heads, width]; query head `h` reads key head `h // (query heads / key heads)`.

        Returns the output, and whatever these kernels want back as `kept`.
        """
        return plain_attention.attend(q, k, v, batch, scoring), q.new_empty(0)

    def attend_backward(
        self, inputs: list[Tensor], output: Tensor, kept: Tensor, batch: PackedBatch, scoring: Scoring, outer: Tensor
    ) -> list[Tensor]:
        """The gradients of `inputs`, which are the queries, keys and values."""
        return plain_attention.attend_backward(inputs, batch, scoring, outer)

    def attend_paged(self, q: Tensor, k: Tensor, v: Tensor, batch: PagedBatch, layer: int, scoring: Scoring) -> Tensor:
        """Store `k` and `v`, then attend over the cache. `layer` counts the attention layers only."""
        return plain_attention.attend_paged(q, k, v, batch, layer, scoring)

    def convolve(self, x: Tensor, weight: Tensor, batch: PackedBatch) -> Tensor:
        """SiLU of a causal convolution of each of [tokens, channels]. `weight` is [taps, channels], oldest first."""
        return convolve(x, weight, batch)

    def convolve_backward(self, x: Tensor, weight: Tensor, batch: PackedBatch, outer: Tensor) -> Tensor:
        return _gradients(partial(convolve, weight=weight, batch=batch), [x], outer)[0]

    def convolve_paged(self, x: Tensor, weight: Tensor, batch: PagedBatch, layer: int) -> Tensor:
        """The same, from each chunk's source state to its target. `layer` counts the recurrent layers only."""
        return convolve_paged(x, weight, batch, layer)

    def delta_rule(self, inputs: list[Tensor], batch: PackedBatch) -> Tensor:
        """The gated delta rule, with the state forked wherever the trie is. Returns [tokens, value heads, width].

        `inputs` are q, k and v as [tokens, heads, width], then log-decay and beta as [tokens, value heads] in float32.
        Value head `h` reads key head `h // (value heads / key heads)`. For each token, with `S` as [key, value]:
        `S *= exp(log_decay)`, then `S += outer(k, beta * (v - k @ S))`, and the output is `q @ S`.
        """
        return delta_rule(inputs, batch, self.scan)

    def delta_rule_backward(self, inputs: list[Tensor], batch: PackedBatch, outer: Tensor) -> list[Tensor]:
        return _gradients(lambda *leaves: delta_rule(list(leaves), batch, self.scan), inputs, outer)

    def delta_rule_paged(self, q: Tensor, k: Tensor, v: Tensor, gates: Gates, batch: PagedBatch, layer: int) -> Tensor:
        return delta_rule_paged([q, k, v, *activated(gates)], batch, layer)

    def scan(self, inputs: list[Tensor], state: Tensor) -> tuple[Tensor, Tensor]:
        """The delta rule over padded rows, [rows, tokens, value heads, ...], with gradients: outputs and last state."""
        return scan(inputs, state)


def score(x: Tensor, scoring: Scoring) -> Tensor:
    if scoring.softcap:
        return torch.tanh(x * (scoring.scale / scoring.softcap)) * scoring.softcap
    return x if scoring.scale == 1 else x * scoring.scale


def slope(scores: Tensor, scoring: Scoring) -> Tensor:
    """Of the soft cap, where it gave `scores`."""
    return 1 - (scores / scoring.softcap).square()


def _gradients(function: Callable[..., Tensor], inputs: list[Tensor], outer: Tensor) -> list[Tensor]:
    """By running `function` again, so that nothing but its inputs had to be kept."""
    leaves = [tensor.detach().requires_grad_() for tensor in inputs]
    with torch.enable_grad():
        output = function(*leaves)
    return [gradient.contiguous() for gradient in torch.autograd.grad(output, leaves, outer)]
