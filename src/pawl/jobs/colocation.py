"""`vllm-colocate`'s sizes for a job: its share of the device's memory, and the answers that it decodes at once."""

import logging
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from pawl.config.settings import Config
from pawl.jobs.blueprint import Blueprint
from pawl.model.lora import shape_of
from pawl.model.sizing import Footprint
from pawl.model.targets import linear_layers
from pawl.sampling.vllm import memory

log = logging.getLogger(__name__)

_MOST_ANSWERS = 512
_MOST_EXAM_ANSWERS = 256
_BYTES_PER_ADAPTER_NUMBER = 4 * 4
"""Weight, gradient and AdamW's two moments, in float32."""


@dataclass(frozen=True)
class Demand:
    """What a job asks of its sampler, and of the device beside it."""

    answers: int = _MOST_EXAM_ANSWERS
    """The most that are under way at once."""
    runs_ahead: bool = False
    """Whether episodes may be under way during training."""
    other_weights: int = 0
    """In bytes: of the judges and counterparts that load after the sampler has started."""

    @classmethod
    def of(cls, config: Config, exam_rows: int, others: Iterable[Blueprint]) -> "Demand":
        train = config.train
        groups = train.max_inflight or (train.max_staleness + 1) * train.prompts_per_step
        in_training = min(groups * config.sampling.num_generations, _MOST_ANSWERS)
        in_an_exam = min(exam_rows * config.gate.samples_per_prompt, _MOST_EXAM_ANSWERS)
        other_weights = sum(_footprint(other).weights for other in others if _is_beside_vllm(other))
        return cls(max(in_training, in_an_exam), train.max_staleness > 0, other_weights)


def check_room(blueprint: Blueprint, demand: Demand, rank: int) -> None:
    """Before the trainer's weights load. Raises InputError if `auto` will find no share that holds the model."""
    if blueprint.sampling.gpu_memory_utilization == "auto" and _is_beside_vllm(blueprint):
        footprint = _footprint(blueprint)
        memory.require_room(_needs(blueprint, demand, rank), footprint.memory - footprint.weights)


def sizing_options(blueprint: Blueprint, demand: Demand, rank: int) -> dict[str, Any]:
    """Once the trainer's weights have loaded. A number in the settings goes to vLLM as it is."""
    needs = _needs(blueprint, demand, rank)
    found = memory.measure_memory(memory.vllm_device())
    share = blueprint.sampling.gpu_memory_utilization
    if share == "auto":
        share = memory.auto_share(needs, found)
    answers = blueprint.sampling.max_batch_size
    if answers == "auto":
        answers = memory.answers_at_once(demand.answers, needs, found, share)
    log.info("vLLM gets %.2f of the device's memory, and decodes up to %d answers at once.", share, answers)
    return {"gpu_memory_utilization": share, "max_num_seqs": answers}


def _needs(blueprint: Blueprint, demand: Demand, rank: int) -> memory.Needs:
    settings, skeleton, footprint = blueprint.sampling, blueprint.skeleton, _footprint(blueprint)
    weights = footprint.weights
    if blueprint.settings.quantize:  # only the trainer's copy is
        weights = blueprint.dtype.itemsize * sum(parameter.numel() for parameter in skeleton.parameters())

    answers = demand.answers if settings.max_batch_size == "auto" else settings.max_batch_size
    state = memory.state_per_answer(skeleton.config.get_text_config())
    one_turn = (settings.max_prompt_length or 1) + settings.max_completion_length

    trainer = demand.other_weights
    if _is_beside_vllm(blueprint):
        adapter_numbers = rank * sum(sum(shape_of(layer)) for layer in linear_layers(skeleton).values())
        trainer += _BYTES_PER_ADAPTER_NUMBER * adapter_numbers
    never_sleeps = memory.vllm_device().type == "cpu"
    return memory.Needs(
        weights=weights,
        least_cache=state + one_turn * footprint.cache_per_token,
        most_cache=answers * (state + blueprint.prompter.context * footprint.cache_per_token),
        state_per_answer=state,
        trainer=trainer,
        overlaps_training=_is_beside_vllm(blueprint) and (demand.runs_ahead or never_sleeps),
    )


def _footprint(blueprint: Blueprint) -> Footprint:
    return Footprint.of(blueprint.skeleton, blueprint.device, blueprint.dtype)


def _is_beside_vllm(blueprint: Blueprint) -> bool:
    return blueprint.device.type == memory.vllm_device().type and not blueprint.device.index
