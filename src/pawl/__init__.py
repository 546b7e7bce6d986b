"""Fast GRPO + LoRA fine-tuning that hands over a model only when held-out evidence says it is better.

Each command is a function of the same name. They load on first use, so that importing pawl does not import torch.
"""

import importlib
from typing import TYPE_CHECKING, Any

from pawl.errors import InputError, PawlError, RunError
from pawl.version import __version__

if TYPE_CHECKING:
    from pawl.commands.audit import audit
    from pawl.commands.check import check
    from pawl.commands.evaluate import eval
    from pawl.commands.export import export
    from pawl.commands.gate import gate
    from pawl.commands.improve import improve
    from pawl.commands.loaded import load
    from pawl.commands.predict import predict
    from pawl.commands.project import convert, init, report, schema
    from pawl.commands.sample import sample, serve
    from pawl.commands.sweep import sweep
    from pawl.commands.train import sft, train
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
    "load",
    "predict",
    "report",
    "reward",
    "sample",
    "schema",
    "serve",
    "sft",
    "sweep",
    "train",
]


_MODULES = {
    "audit": "commands.audit",
    "check": "commands.check",
    "convert": "commands.project",
    "eval": "commands.evaluate",
    "export": "commands.export",
    "gate": "commands.gate",
    "improve": "commands.improve",
    "init": "commands.project",
    "load": "commands.loaded",
    "predict": "commands.predict",
    "report": "commands.project",
    "reward": "rewards.decorator",
    "sample": "commands.sample",
    "schema": "commands.project",
    "serve": "commands.sample",
    "sft": "commands.train",
    "sweep": "commands.sweep",
    "train": "commands.train",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'pawl' has no attribute {name!r}")
    if name != "reward":
        importlib.import_module("pawl.runs.logs").print_unless_configured()
    return getattr(importlib.import_module(f"pawl.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
