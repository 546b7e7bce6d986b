"""Reading a `transformers` model into the fast path's decoder. All that tells architectures apart is here."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from pawl.model import decoder
from pawl.model.kernels.autograd import Activate, Normalise, Prologue
from pawl.model.kernels.check import Sizes
from pawl.model.kernels.operands import COMPILED_ACTIVATIONS, CacheShape, Norm, Rotation, Scoring
from pawl.model.kernels.plain import Kernels
from pawl.model.linear import Dense, FusedProjection, Joined, Linear, SideBySide
from pawl.model.lora import linear_layers, shape_of
from pawl.model.quantized import QuantizedLinear, is_quantized

ARCHITECTURES = frozenset(
    {"llama", "mistral", "phi3", "granite", "gemma2", "gemma3_text", "gpt2"}
    | {"qwen2", "qwen3", "qwen3_moe", "qwen3_5_text"}
)
"""Each is tested against its own forward pass. Others can be wrong in silence: a short trial shows no window."""

_ZERO_CENTRED_NORMS = ("Gemma2RMSNorm", "Gemma3RMSNorm", "Qwen3_5RMSNorm")


def is_tested(model: Any) -> bool:
    """Whether `model`, which may be a meta model, is one that the fast path is known to suit."""
    module = model.get_decoder()
    return module.config.model_type in ARCHITECTURES and type(module).__module__.startswith("transformers.")


def cache_shape(config: Any) -> CacheShape:
    """From any text model's config. It is an estimate for one that is not among `ARCHITECTURES`."""
    heads, kinds = getattr(config, "num_attention_heads", 1), getattr(config, "layer_types", None) or []
    key_heads = getattr(config, "num_key_value_heads", 0) or heads
    width = getattr(config, "head_dim", 0) or config.hidden_size // heads
    recurrent = _recurrent_sizes(config)
    if not recurrent:
        return CacheShape(config.num_hidden_layers, key_heads, width)
    state_heads, value_heads, key_width, value_width, taps = recurrent
    channels = 2 * state_heads * key_width + value_heads * value_width
    state = (taps - 1) * channels + value_heads * key_width * value_width
    layers = kinds.count("linear_attention")
    return CacheShape(config.num_hidden_layers - layers, key_heads, width, layers, state)


def kernel_sizes(config: Any) -> Sizes:
    shape, rope = cache_shape(config), getattr(config, "rope_parameters", None) or {}
    rotary_width = int(shape.head_width * rope.get("partial_rotary_factor", 1.0)) if rope else 0
    scoring = Scoring(shape.head_width**-0.5, _softcap(config))
    heads = config.num_attention_heads, shape.key_heads, shape.head_width
    return Sizes(config.hidden_size, *heads, rotary_width, scoring, _activation(config), _recurrent_sizes(config))


def _recurrent_sizes(config: Any) -> tuple[int, int, int, int, int] | None:
    if not hasattr(config, "linear_num_value_heads") or "linear_attention" not in config.layer_types:
        return None
    heads = config.linear_num_key_heads, config.linear_num_value_heads
    return *heads, config.linear_key_head_dim, config.linear_value_head_dim, config.linear_conv_kernel_dim


def _softcap(config: Any) -> float:
    return (config.attn_logit_softcapping or 0.0) if config.model_type == "gemma2" else 0.0


def _activation(config: Any) -> str:
    keys = ("hidden_activation", "activation_function", "hidden_act")
    name = next(getattr(config, key) for key in keys if getattr(config, key, None))
    return "gelu_pytorch_tanh" if name == "gelu_new" else name


class DecoderBuilder:
    """The model's modules stay in place, with their parameters, so that FSDP's hooks on them still run."""

    def __init__(self, model: Any, kernels: Kernels) -> None:
        self._module, self._kernels, self._dtype = model.get_decoder(), kernels, model.dtype
        self._config = self._module.config
        self._paths = {layer: path for path, layer in linear_layers(model).items()}
        self._is_gpt2 = self._config.model_type == "gpt2"
        self._is_sharded = any(hasattr(parameter, "device_mesh") for parameter in model.parameters())
        self._shape = cache_shape(self._config)
        self._rope_kinds = sorted(set(self._config.layer_types)) if self._config.model_type == "gemma3_text" else []
        self._blocks: list[decoder.Block] = []
        self.projections: list[FusedProjection] = []

        layers = list(self._module.h if self._is_gpt2 else self._module.layers)
        final_norm = self._normalise(self._module.ln_f if self._is_gpt2 else self._module.norm)
        self.forwards: dict[nn.Module, Callable[..., Tensor]] = {layer: self._layer(layer) for layer in layers}
        """To replace these modules' own."""
        self.forwards[self._module] = partial(_run_layers, layers, final_norm)
        self.decoder = decoder.Decoder(self._embed, self._module, self._shape, self._can_capture(model.device))

    def _can_capture(self, device: torch.device) -> bool:
        """Routing to experts and gathering shards involve the host. A CPU's graph holds only its own kernels."""
        if self._is_sharded or any(isinstance(block, decoder.Experts) for block in self._blocks):
            return False
        is_dense = all(isinstance(projection.linear, Joined) for projection in self.projections)
        is_compiled = is_dense and _activation(self._config) in COMPILED_ACTIVATIONS
        return self._kernels.can_capture and (is_compiled or device.type == "cuda")

    def _embed(self, tokens: Tensor, positions: Tensor) -> tuple[Tensor, list[Rotation]]:
        module = self._module
        hidden = module.get_input_embeddings()(tokens).to(self._dtype)
        if self._is_gpt2:
            return hidden + module.wpe(positions), []
        multiplier = getattr(self._config, "embedding_multiplier", 1.0)
        if multiplier != 1:
            hidden = hidden * multiplier
        tables = [module.rotary_emb(hidden, positions[None], kind) for kind in self._rope_kinds]
        tables = tables or [module.rotary_emb(hidden, positions[None])]
        return hidden, [Rotation(*(both[0].chunk(2, dim=1)[0].contiguous() for both in table)) for table in tables]

    def _layer(self, layer: Any) -> decoder.Layer:
        after: Sequence[Any] = None, None
        if self._is_gpt2:
            before = layer.ln_1, layer.ln_2
        elif hasattr(layer, "pre_feedforward_layernorm"):  # Gemma
            before = layer.input_layernorm, layer.pre_feedforward_layernorm
            after = layer.post_attention_layernorm, layer.post_feedforward_layernorm
        else:
            before = layer.input_layernorm, layer.post_attention_layernorm
        first, second = map(self._normalise, before)
        if hasattr(layer, "linear_attn"):
            self._blocks.append(self._delta_net(layer.linear_attn, first))
        else:
            self._blocks.append(self._attention(layer.attn if self._is_gpt2 else layer.self_attn, first))
        self._blocks.append(self._feed_forward(layer.mlp, second))
        norms = [None if norm is None else self._normalise(norm) for norm in after]
        blocks = list(zip(self._blocks[-2:], norms, strict=True))
        return decoder.Layer(self._kernels, blocks, getattr(layer, "residual_multiplier", 1.0))

    def _attention(self, block: Any, norm: Normalise) -> decoder.Attention:
        config, kind = self._config, self._config.model_type
        names = {"gpt2": ["c_attn"], "phi3": ["qkv_proj"]}.get(kind, ["q_proj", "k_proj", "v_proj"])
        window = getattr(config if kind in ("mistral", "phi3") else block, "sliding_window", None)
        rotation = self._rope_kinds.index(config.layer_types[block.layer_idx]) if self._rope_kinds else 0
        return decoder.Attention(
            self._kernels,
            index=self._count(decoder.Attention),
            inputs=self._projection(block, names, norm),
            output=self._projection(block, ["c_proj" if self._is_gpt2 else "o_proj"]),
            query_heads=config.num_attention_heads,
            key_heads=self._shape.key_heads,
            width=self._shape.head_width,
            scoring=Scoring(block.scaling, _softcap(config), window or 0),
            rotation=None if self._is_gpt2 else rotation,
            query_norm=self._norm(block.q_norm) if hasattr(block, "q_norm") else None,
            key_norm=self._norm(block.k_norm) if hasattr(block, "k_norm") else None,
            is_gated=kind == "qwen3_5_text",
        )

    def _delta_net(self, block: Any, norm: Normalise) -> decoder.GatedDeltaNet:
        width = block.head_k_dim

        def to_length(length: float) -> Norm:
            """`length * x / sqrt(sum(x²) + 1e-6)`. The factor is the offset, which stays in float32."""
            return Norm(block.dt_bias.new_zeros(width, dtype=self._dtype), 1e-6 / width, length * width**-0.5)

        return decoder.GatedDeltaNet(
            self._kernels,
            index=self._count(decoder.GatedDeltaNet),
            inputs=self._projection(block, ["in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a"], norm),
            output=self._projection(block, ["out_proj"]),
            key_heads=block.num_k_heads,
            value_heads=block.num_v_heads,
            key_width=width,
            value_width=block.head_v_dim,
            taps=block.conv1d.weight[:, 0].T.to(self._dtype).contiguous(),
            log_rate=block.A_log.float(),
            decay_bias=block.dt_bias.float(),
            query_norm=to_length(width**-0.5),
            key_norm=to_length(1.0),
            output_norm=self._norm(block.norm),
        )

    def _feed_forward(self, block: Any, norm: Normalise) -> decoder.Block:
        if hasattr(block, "experts"):
            return decoder.Experts(norm, block)
        names = {"gpt2": ["c_fc"], "phi3": ["gate_up_proj"]}.get(self._config.model_type, ["gate_proj", "up_proj"])
        activate = Activate(self._kernels, _activation(self._config), is_gated=not self._is_gpt2)
        up = self._projection(block, names, norm)
        return decoder.FeedForward(up, self._projection(block, ["c_proj" if self._is_gpt2 else "down_proj"], activate))

    def _projection(self, block: Any, names: list[str], before: Prologue | None = None) -> FusedProjection:
        layers, kernels = [getattr(block, name) for name in names], self._kernels
        linear: Linear
        if self._is_sharded or any(map(is_quantized, layers)):
            parts: list[Linear] = [
                QuantizedLinear(layer, self._dtype, kernels) if is_quantized(layer) else Dense(layer, kernels)
                for layer in layers
            ]
            linear = SideBySide(parts, [shape_of(layer)[0] for layer in layers]) if parts[1:] else parts[0]
        else:
            linear = Joined(layers, kernels)
        self.projections.append(FusedProjection({self._paths[x]: x for x in layers}, linear, kernels, before))
        return self.projections[-1]

    def _normalise(self, module: Any) -> Normalise:
        return Normalise(self._kernels, self._norm(module))

    def _norm(self, module: Any) -> Norm:
        epsilon = module.eps if hasattr(module, "eps") else module.variance_epsilon
        offset = float(type(module).__name__ in _ZERO_CENTRED_NORMS)
        return Norm(module.weight.to(self._dtype), epsilon, offset, getattr(module, "bias", None))

    def _count(self, kind: type) -> int:
        return sum(isinstance(block, kind) for block in self._blocks)


def _run_layers(layers: list[Any], final_norm: Normalise, hidden: Tensor, context: decoder.Context) -> Tensor:
    for layer in layers:
        hidden = layer(hidden, context)
    return final_norm(hidden)
