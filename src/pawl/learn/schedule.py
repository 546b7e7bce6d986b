"""The learning rate as a function of the step, so that there is no scheduler state to save."""

import math

from pawl.config.settings import OptimizerSettings


def learning_rate(settings: OptimizerSettings, step: int, total_steps: int) -> float:
    """`step` counts from 1. No step gets a rate of 0, which would waste the batch that it sampled."""
    warmup = settings.warmup_steps or math.ceil(settings.warmup_ratio * total_steps)
    if step <= warmup:
        return settings.learning_rate * step / (warmup + 1)
    progress = (step - 1 - warmup) / (total_steps - warmup)
    shapes = {"constant": 1.0, "linear": 1 - progress, "cosine": (1 + math.cos(math.pi * progress)) / 2}
    return settings.learning_rate * shapes[settings.lr_scheduler_type]
