"""The user's own functions in the training loop: callbacks, an advantage and a loss."""

import inspect
import math
import reprlib
from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from typing import Any

from pawl.config.load import CODE_IN_A_FILE
from pawl.config.schema import Config, TrainConfig
from pawl.errors import InputError, RunError
from pawl.files import user_path
from pawl.threads import on_calling_thread
from pawl.training.losses import UserLoss
from pawl.usercode import IN_MEMORY, explained, find_function, name_for_a_config

Function = Callable[..., Any]
Hook = Function | str


@dataclass(frozen=True)
class GivenHooks:
    """As they were passed from Python, in place of the settings of the same names."""

    callbacks: Sequence[Hook] | Hook | None = None
    advantage: Hook | None = None
    loss: Hook | None = None


@dataclass(frozen=True)
class Hooks:
    callbacks: tuple[tuple[str, Function], ...] = ()
    """Each with its name."""
    advantage: Function | None = None
    loss: UserLoss | None = None

    @classmethod
    def of(cls, settings: TrainConfig, given: Mapping[str, Function]) -> "Hooks":
        def find(use: str, kind: str, argument: str, takes: str | None = None) -> Function:
            function = find_function(use, given, kind, argument)
            if takes and not _takes_one_argument(function):
                raise InputError(f'The {kind} "{_name(use)}" must take one argument: {takes}.')
            return function

        callbacks = [
            (_name(use), find(use, "callback", "callbacks=[...]", "a step's metrics")) for use in settings.callbacks
        ]
        advantage = (
            find(settings.advantage, "advantage", "advantage=", "a group's rewards") if settings.advantage else None
        )
        loss = UserLoss(find(settings.loss, "loss", "loss="), settings) if settings.loss else None
        return cls(tuple(callbacks), advantage, loss)

    async def reason_to_stop(self, line: Mapping[str, Any]) -> str | None:
        """Only `True` stops a run, since many a function for logging returns something."""
        reason = None
        for name, callback in self.callbacks:
            with explained(f'The callback "{name}"'):
                result = await on_calling_thread(partial(callback, deepcopy(dict(line))))
                result = await result if inspect.isawaitable(result) else result
            if getattr(result, "ndim", None) == 0:  # a comparison of NumPy's or torch's
                result = result.item()
            if result is True:
                reason = f'The callback "{name}" asked for it.'
        return reason

    def advantages(self, rewards: Sequence[float]) -> list[float]:
        assert self.advantage is not None
        with explained("train.advantage"):
            result = self.advantage(list(rewards))
        try:
            values = [float(value) for value in result]
        except (TypeError, ValueError):
            values = []
        if len(values) != len(rewards) or not all(map(math.isfinite, values)):
            given = f"train.advantage returned {reprlib.repr(result)} for the rewards {reprlib.repr(rewards)}."
            raise RunError(f"{given} It must return a finite number for each, also when they are all the same.")
        return values


def with_hooks(config: Config, given: GivenHooks) -> tuple[Config, dict[str, Function]]:
    """The config with their names, and the functions among them by those names."""
    functions: dict[str, Function] = {}

    def named(hook: Hook, place: str, is_kept: bool) -> str:
        """One that is not kept is saved under a name that nothing can import."""
        if isinstance(hook, str):
            code = CODE_IN_A_FILE.fullmatch(hook)
            return f"{user_path(code['file']).resolve()}:{code['name']}" if code else hook
        use = name_for_a_config(hook, place, may_import=is_kept)
        functions[use] = hook
        return use

    callbacks = given.callbacks
    if callbacks is None:  # a run can be resumed without those that it was once passed
        callbacks = [use for use in config.train.callbacks if not use.startswith(IN_MEMORY)]
    elif callable(callbacks) or isinstance(callbacks, str):
        callbacks = [callbacks]
    changes: dict[str, Any] = {"callbacks": [named(hook, str(index), False) for index, hook in enumerate(callbacks)]}
    for key, hook in (("advantage", given.advantage), ("loss", given.loss)):
        if hook is not None:
            changes[key] = named(hook, key, True)
    return config.changed(train=changes), functions


def _name(use: str) -> str:
    return use.rpartition(":")[2]


def _takes_one_argument(function: Function) -> bool:
    try:
        inspect.signature(function).bind(None)
    except TypeError:
        return False
    except ValueError:  # compiled code need not say what it takes
        pass
    return True
