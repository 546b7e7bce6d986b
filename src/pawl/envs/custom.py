"""The user's own environment, which may speak loosely and may be synchronous; and loading it, or an agent."""

import inspect
import math
import reprlib
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from copy import deepcopy
from functools import partial
from typing import Any

from pawl.config.envs import CustomEnv, EnvConfig
from pawl.data.records import as_prompt
from pawl.errors import InputError, RunError, did_you_mean
from pawl.text import as_text
from pawl.threads import DaemonThread
from pawl.types import Env, EnvFailure, Message, Row, Step
from pawl.usercode import layers, load_object, place_of, summary

_STEP_KEYS = ("messages", "reward", "done")


def is_agent(settings: EnvConfig) -> bool:
    return isinstance(settings, CustomEnv) and any(map(inspect.iscoroutinefunction, layers(load_object(settings.use))))


def load_agent(settings: CustomEnv) -> Callable[..., Any]:
    """What takes a client and a row."""
    function = load_object(settings.use)
    try:
        parameters = list(inspect.signature(partial(function, None, None)).parameters.values())
    except ValueError:
        raise InputError("An agent takes a client and a row: async def rollout(client, row).", settings.use) from None
    _check_options(settings.use.rpartition(":")[2], inspect.Signature(parameters), settings.options)
    return lambda client, row: function(client, row, **deepcopy(settings.options))


def load_class(settings: CustomEnv) -> Callable[[], Any]:
    """What makes an instance."""
    kind = load_object(settings.use)
    if not (isinstance(kind, type) and all(callable(getattr(kind, name, None)) for name in ("reset", "step"))):
        raise InputError(
            "An environment is a class with the methods reset(row) and step(message). "
            "An agent is `async def rollout(client, row)`, which can run blocking code through asyncio.to_thread.",
            settings.use,
        )
    _check_options(kind.__name__, inspect.signature(kind), settings.options)
    return lambda: kind(**deepcopy(settings.options))


def _check_options(owner: str, signature: inspect.Signature, options: Mapping[str, Any]) -> None:
    for name, value in options.items():  # before a missing one is blamed, which a misspelling also causes
        try:
            signature.bind_partial(**{name: value})
        except TypeError:
            names = [
                p.name for p in signature.parameters.values() if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)
            ]
            fix = did_you_mean(name, names) or f" It takes {', '.join(names) or 'none'}."
            raise InputError(f'{owner} has no option "{name}".{fix}', "env.options") from None
    try:
        signature.bind(**options)
    except TypeError as error:
        raise InputError(f"{owner} cannot be made from these: {error}.", "env.options") from None


class UserEnv(Env):
    """Each episode's synchronous calls share a thread of their own, so episodes do not wait for each other."""

    def __init__(self, make: Callable[[], Any], group_seed: int) -> None:
        self._make, self._seed, self._open = make, group_seed % 2**31, ExitStack()
        self._thread = self._open.enter_context(DaemonThread())
        self._env: Any = None
        self._is_busy = False

    async def reset(self, row: Row) -> tuple[Message, ...]:
        self._env = await self._call(self._make)
        seed = {"seed": self._seed} if "seed" in inspect.signature(self._env.reset).parameters else {}
        opening = self._messages(await self._call(partial(self._env.reset, deepcopy(dict(row.values)), **seed)))
        if not opening:
            if not row.has_prompt:
                raise self._malformed("reset", None, "the opening messages, as the row has no prompt")
            return row.messages
        system = [message for message in row.messages[:1] if message["role"] == "system"]
        return opening if opening[0]["role"] == "system" else (*system, *opening)

    async def step(self, message: Message) -> Step:
        result = await self._call(partial(self._env.step, dict(message)))
        is_mapping = isinstance(result, Mapping) and result.keys() <= set(_STEP_KEYS)
        try:
            said, reward, done = map(result.get, _STEP_KEYS) if is_mapping else result
            if isinstance(result, str) or isinstance(reward, str) or done not in (None, False, True):
                raise TypeError
            reward = None if reward is None else float(reward)
        except (TypeError, ValueError, OverflowError):
            raise self._malformed("step", result, "(messages, reward, done)") from None
        if reward is not None and not math.isfinite(reward):
            raise EnvFailure(f"step paid {reward}")
        messages = self._messages(said)
        if not (messages or done):
            raise self._malformed("step", result, "a message to answer, unless it is done")
        return Step(messages, reward, bool(done))

    async def close(self) -> None:
        with self._open, suppress(EnvFailure):
            if hasattr(self._env, "close"):
                if self._is_busy and not inspect.iscoroutinefunction(self._env.close):
                    self._thread(self._env.close)  # it gets its turn if the abandoned call ever ends
                else:
                    await self._call(self._env.close)

    async def _call(self, function: Callable[[], Any]) -> Any:
        def guarded() -> Any:
            try:
                return function()
            except (SystemExit, StopIteration) as error:  # neither can pass through a future
                raise _failure(error) from error

        self._is_busy = True
        try:
            result = function() if inspect.iscoroutinefunction(function) else await self._thread(guarded)
            result = await result if inspect.isawaitable(result) else result
        except (Exception, SystemExit) as error:
            self._is_busy = False
            raise error if isinstance(error, EnvFailure) else _failure(error) from None
        self._is_busy = False
        return result

    def _messages(self, said: Any) -> tuple[Message, ...]:
        listed = said if isinstance(said, list | tuple) else [] if said is None else [said]
        try:
            messages = as_prompt([{"role": "user", "content": m} if isinstance(m, str) else m for m in listed], "")
        except InputError as error:
            raise RunError(f"{type(self._env).__name__} gave a message that cannot be used. {error}") from None
        assert not isinstance(messages, str)
        return tuple(message | {"content": as_text(message["content"])} for message in messages)

    def _malformed(self, method: str, result: Any, wanted: str) -> RunError:
        return RunError(f"{type(self._env).__name__}.{method} returned {reprlib.repr(result)}. It must give {wanted}.")


def _failure(error: BaseException) -> EnvFailure:
    place = place_of(error)
    return EnvFailure(f"its environment raised {summary(error)}" + (f" at {place}" if place else ""))
