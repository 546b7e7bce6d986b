"""Where a run's memory goes, worked out from the model's shape, on this device or on one that is not at hand."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from pawl.commands.setup import Job
from pawl.config.schema import TrainConfig
from pawl.model.architectures import is_tested
from pawl.model.lora import Adapter, highest_rank, tensors
from pawl.model.memory import BYTES_PER_ADAPTER_NUMBER, MemoryEstimate
from pawl.runtime.spec import ModelSpec
from pawl.runtime.vllm import VllmPlan, plan_vllm
from pawl.sampling.engine import CUDA_SHARE
from pawl.training.sft import WarmStart
from pawl.training.step import is_checkpointed, token_budget


@dataclass(frozen=True)
class MemoryPlan:
    """With the longest prompts and answers. The cache and the activations take turns."""

    fits: bool
    weights_gb: float
    other_models_gb: float
    """Judges and counterparts that load beside the policy."""
    adapter_gb: float
    """With its gradient and the optimiser's state."""
    libraries_gb: float
    activations_gb: float
    packed_tokens: int
    is_checkpointed: bool
    cache_gb: float = 0.0
    episode_tokens: int = 0
    answers_a_step: int = 0
    answers_at_once: int = 0
    """On the built-in engine."""
    vllm: VllmPlan | None = None
    """On a GPU, whichever engine is set."""

    @property
    def held_gb(self) -> float:
        return self.weights_gb + self.other_models_gb + self.adapter_gb + self.libraries_gb

    @property
    def peak_gb(self) -> float:
        return self.held_gb + max(self.cache_gb, self.activations_gb)


def size_of(adapter: Adapter) -> int:
    return sum(tensor.numel() for tensor in tensors(adapter))


def plan_run(job: Job, spec: ModelSpec, others: Sequence[ModelSpec], adapter: Adapter, prompt: int) -> MemoryPlan:
    """`spec` is the job's model on the device in question, and `prompt` the longest, in tokens."""
    sampling, train, estimate = job.config.sampling, job.config.train, spec.estimate
    size, shared = sampling.num_generations, prompt if is_tested(spec.meta_model) else 0
    # The environment is taken to say as much as the policy may.
    said = (2 * job.config.env.max_turns - 1) * sampling.completion_limit
    episode = min(prompt + said, spec.encoder.context)
    group = size * episode - (size - 1) * shared
    packed = max(episode, min(token_budget(train, estimate, shared), train.prompts_per_step * group))
    other_weights = sum(other.estimate.weights for other in others)
    plan = _for_training(estimate, train, adapter, packed, other_weights)

    limits, answers = spec.limits(estimate), train.prompts_per_step * size
    capacity = limits.cache_tokens * estimate.cache_per_token
    if limits.is_measured and shared:  # the engine then takes what it finds free
        workspace = estimate.activations(limits.prefill_tokens, checkpointing=True)
        capacity = max(0, int(CUDA_SHARE * (estimate.memory - plan.held_gb * 1e9)) - workspace)
    per_answer = (group * estimate.cache_per_token + (size + 1) * estimate.cache_per_sequence) / size
    at_once = max(1, min(answers, limits.batch_size, int(capacity / max(1, per_answer))))
    plan = replace(plan, cache_gb=at_once * per_answer / 1e9, episode_tokens=episode)
    plan = replace(plan, answers_a_step=answers, answers_at_once=at_once, fits=plan.peak_gb * 1e9 <= estimate.memory)
    if spec.device.type != "cuda":
        return plan
    demand = replace(job.demand, other_weights=other_weights)
    return replace(plan, vllm=plan_vllm(spec, demand, highest_rank(adapter), episode))


def plan_warm_start_alone(spec: ModelSpec, warm_start: WarmStart, adapter: Adapter) -> MemoryPlan:
    train, estimate = warm_start.config.train, spec.estimate
    longest = max(len(turn.prompt_ids) + len(turn.sampled_ids) for one in warm_start.examples for turn in one.turns)
    packed = max(longest, min(token_budget(train, estimate), warm_start.settings.rows_per_step * longest))
    return _for_training(estimate, train, adapter, packed, 0)


def _for_training(
    estimate: MemoryEstimate, train: TrainConfig, adapter: Adapter, packed: int, other_weights: int
) -> MemoryPlan:
    checkpointed, parameters = is_checkpointed(train, estimate, packed), size_of(adapter)
    return MemoryPlan(
        fits=estimate.peak(parameters, 0, packed, checkpointed) + other_weights <= estimate.memory,
        weights_gb=estimate.weights / 1e9,
        other_models_gb=other_weights / 1e9,
        adapter_gb=BYTES_PER_ADAPTER_NUMBER * parameters / 1e9,
        libraries_gb=estimate.libraries / 1e9,
        activations_gb=estimate.activations(packed, checkpointed) / 1e9,
        packed_tokens=packed,
        is_checkpointed=checkpointed,
    )
