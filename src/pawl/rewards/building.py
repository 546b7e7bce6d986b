"""From an entry in `rewards` to the grader that it describes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from pawl.chat.chat import OpenChat
from pawl.config.judge import JudgeReward
from pawl.config.rewards import EnvReward, FunctionReward, RewardConfig
from pawl.config.verifiers import PythonTestsReward
from pawl.episode import Group, Row
from pawl.errors import InputError
from pawl.rewards.calls import Function
from pawl.rewards.decorator import mark_of
from pawl.rewards.execution.grader import PythonTests
from pawl.rewards.functions import AnswerFunction, GroupFunction, parameters_of
from pawl.rewards.grading import FunctionGrader, Grader, Occasion, Scores
from pawl.rewards.judge.judge import Judge
from pawl.rewards.objects import find_function
from pawl.rewards.runners import Runner
from pawl.rewards.verifiers import verifier_grader
from pawl.usercode import load_object


@dataclass(frozen=True)
class Means:
    """What rewards are handed by their job."""

    functions: Mapping[str, Function] = field(default_factory=dict)
    """Those passed from Python, by their `use`."""
    open_chat: OpenChat | None = None
    cache: Path | None = None
    """Where judges keep replies. Any model may come to have a server's name, so no other run shares it."""
    constants: Mapping[str, Any] = field(default_factory=dict)
    """What templates can use beside the row's columns."""
    shared_cache: Path | None = None
    """The same for local judges, whose weights are known."""


def build_graders(specs: Sequence[RewardConfig], means: Means) -> list[Grader]:
    names = [spec.name for spec in specs if spec.name]
    if repeated := [name for name in names if names.count(name) > 1]:
        raise InputError(f'Two rewards are named "{repeated[0]}". Give each its own `name`.')
    graders: list[Grader] = []
    for spec in specs:
        graders.append(_build(spec, means, {*names, *(grader.name for grader in graders)}))
    return graders


def _build(spec: RewardConfig, means: Means, taken: set[str]) -> Grader:
    if isinstance(spec, FunctionReward):
        function = find_function(spec.use, means.functions)
        mark = mark_of(function)
        name = spec.name or _unique((mark and mark.name) or spec.use.rpartition(":")[2], taken)
        form = (AnswerFunction if mark else GroupFunction)(name, parameters_of(function, name))
        runner = Runner(spec, function, None if spec.use in means.functions else partial(load_object, spec.use))
        return FunctionGrader(name, spec, mark.range if mark else None, form, runner)
    name = spec.name or _unique(spec.use, taken)
    if isinstance(spec, JudgeReward):
        assert means.open_chat is not None
        cache = means.cache if spec.url else means.shared_cache
        return Judge(name, spec, means.open_chat(name, spec), cache, means.constants)
    if isinstance(spec, PythonTestsReward):
        return PythonTests(name, spec)
    return _EnvPay(name, spec) if isinstance(spec, EnvReward) else verifier_grader(name, spec)


def _unique(name: str, taken: set[str]) -> str:
    candidates = [name, *(f"{name}_{number}" for number in range(2, len(taken) + 2))]
    return next(candidate for candidate in candidates if candidate not in taken)


class _EnvPay:
    """An episode that was paid nothing earns 0. Were it unscored, failing would be better than a low reward."""

    range = None

    def __init__(self, name: str, spec: EnvReward) -> None:
        self.name, self.spec = name, spec

    def check(self, rows: Sequence[Row]) -> None:
        pass

    def close(self) -> None:
        pass

    async def grade(self, group: Group, occasion: Occasion) -> Scores:
        totals = [sum(filter(None, episode.turn_rewards), 0.0) for episode in group.episodes]
        return Scores(totals, [{} for _ in totals], [])
