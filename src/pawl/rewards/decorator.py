"""`@pawl.reward`. Reward files import it, and so does every worker that loads them: keep it light."""

import functools
from collections.abc import Callable
from types import FunctionType
from typing import Any, NamedTuple, TypeVar, overload

from pawl.usercode import layers

F = TypeVar("F", bound=Callable[..., Any])


class Mark(NamedTuple):
    name: str | None
    range: tuple[float, float] | None


@overload
def reward(function: F, /, *, name: str | None = None, range: tuple[float, float] | None = None) -> F: ...
@overload
def reward(*, name: str | None = None, range: tuple[float, float] | None = None) -> Callable[[F], F]: ...
def reward(function: Any = None, /, *, name: str | None = None, range: tuple[float, float] | None = None) -> Any:
    """Mark `f(completion: str, ...) -> float`, sync or async, as a reward that scores one answer at a time.

    `prompt` is the last message before the answer, and `messages` the whole conversation. Any other argument is
    filled from the column of that name. The function can still be called directly.
    """
    if function is None:
        return functools.partial(reward, name=name, range=range)
    if not callable(function):
        raise TypeError(f"@pawl.reward takes its options by keyword, as in @pawl.reward(name={function!r}).")
    if range is not None and not (len(range) == 2 and range[0] < range[1]):
        raise ValueError(f"range must be (low, high), with low below high, not {range!r}.")
    # Bound methods and the like take no attributes.
    marked: Any = function if isinstance(function, FunctionType) else functools.partial(function)
    marked.pawl_reward = Mark(name, range and (float(range[0]), float(range[1])))
    return marked


def mark_of(function: Callable[..., Any]) -> Mark | None:
    marks = (getattr(layer, "pawl_reward", None) for layer in layers(function))
    return next((mark for mark in marks if isinstance(mark, Mark)), None)
