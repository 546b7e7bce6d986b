"""Fast GRPO + LoRA fine-tuning that hands over a model only when held-out evidence says it is better.

Each command is a function of the same name. They load on first use, so that importing pawl does not import torch.
"""

import importlib
from typing import TYPE_CHECKING, Any

from pawl.errors import InputError, PawlError, RunError
from pawl.version import __version__

if TYPE_CHECKING:
    from pawl.jobs.audit import audit
    from pawl.jobs.check import check
    from pawl.jobs.convert import convert
    from pawl.jobs.eval import eval
    from pawl.jobs.export import export
    from pawl.jobs.gate import gate
    from pawl.jobs.improve import improve
    from pawl.jobs.init import init
    from pawl.jobs.report import report
    from pawl.jobs.sample import sample
    from pawl.jobs.schema import schema
    from pawl.jobs.serve import serve
    from pawl.jobs.sft import sft
    from pawl.jobs.train import train
    from pawl.rewards.decorator import reward

__all__ = [
    "InputError",
    "PawlError",
    "RunError",
    "__version__",
    "audit",
    "check",
    "convert",
    "eval",
    "export",
    "gate",
    "improve",
    "init",
    "report",
    "reward",
    "sample",
    "schema",
    "serve",
    "sft",
    "train",
]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'pawl' has no attribute {name!r}")
    if name == "reward":
        return importlib.import_module("pawl.rewards.decorator").reward
    importlib.import_module("pawl.jobs.progress").print_unless_configured()
    return getattr(importlib.import_module(f"pawl.jobs.{name}"), name)


def __dir__() -> list[str]:
    return __all__
