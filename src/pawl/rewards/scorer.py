"""All of a run's rewards together: built, routed to their rows, and summed over each episode."""

import itertools
import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any, Self

from pawl.config.rewards import (
    EnvReward,
    FunctionReward,
    JudgeReward,
    PythonTestsReward,
    Range,
    RewardConfig,
    RewardSettings,
    Scalar,
    VerifierSettings,
    When,
)
from pawl.data.records import column_value, find_column, has_column
from pawl.errors import InputError, did_you_mean
from pawl.rewards.decorator import mark_of
from pawl.rewards.execution.python_tests import PythonTests
from pawl.rewards.functions import AnswerFunction, GroupFunction, VerlFunction, parameters_of
from pawl.rewards.judge import Judge
from pawl.rewards.runner import Function, Runner
from pawl.rewards.verifiers import Verifier
from pawl.threads import all_of
from pawl.types import MAX_SCORE, Episode, Group, OpenChat, Reward, RewardContext, Row, Scores
from pawl.usercode import find_function, load_object

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class RewardResources:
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


def build_rewards(specs: Sequence[RewardConfig], resources: RewardResources) -> list[Reward]:
    names = [spec.name for spec in specs if spec.name]
    if repeated := [name for name in names if names.count(name) > 1]:
        raise InputError(f'Two rewards are named "{repeated[0]}". Give each its own `name`.')
    rewards: list[Reward] = []
    for spec in specs:
        rewards.append(_build(spec, resources, {*names, *(reward.name for reward in rewards)}))
    return rewards


def _build(spec: RewardConfig, resources: RewardResources, taken: set[str]) -> Reward:
    """A new kind of reward is one more case here, or for a rule in `verifiers._rules`."""
    if isinstance(spec, FunctionReward):
        function = find_function(spec.use, resources.functions)
        mark = mark_of(function)
        name = spec.name or _unique((mark and mark.name) or spec.use.rpartition(":")[2], taken)
        runner = Runner(spec, function, None if spec.use in resources.functions else partial(load_object, spec.use))
        if mark:
            return AnswerFunction(name, spec, function, runner, mark.range)
        if "solution_str" in parameters_of(function, name).named:
            return VerlFunction(name, spec, function, runner)
        return GroupFunction(name, spec, function, runner)
    name = spec.name or _unique(spec.use, taken)
    if isinstance(spec, JudgeReward):
        assert resources.open_chat is not None
        cache = resources.cache if spec.url else resources.shared_cache
        return Judge(name, spec, resources.open_chat(name, spec), cache, resources.constants)
    if isinstance(spec, PythonTestsReward):
        return PythonTests(name, spec)
    return EnvTotal(name, spec) if isinstance(spec, EnvReward) else Verifier(name, spec)


def _unique(name: str, taken: set[str]) -> str:
    candidates = [name, *(f"{name}_{number}" for number in range(2, len(taken) + 2))]
    return next(candidate for candidate in candidates if candidate not in taken)


class EnvTotal:
    """An episode that was paid nothing earns 0. Were it unscored, failing would be better than a low reward."""

    range = None

    def __init__(self, name: str, spec: EnvReward) -> None:
        self.name, self.spec = name, spec

    def check(self, rows: Sequence[Row]) -> None:
        pass

    def close(self) -> None:
        pass

    async def score(self, group: Group, context: RewardContext) -> Scores:
        totals = [
            sum(filter(None, episode.turn_rewards), 0.0) if episode.has_env_reward else None
            for episode in group.episodes
        ]
        return Scores(
            totals, [{} for _ in totals], abstains=[index for index, total in enumerate(totals) if total is None]
        )


class Scorer:
    """Building one imports the user's files, so build it on the thread that called pawl, where their code will run."""

    def __init__(self, specs: Sequence[RewardConfig], resources: RewardResources) -> None:
        self.rewards = build_rewards(specs, resources)
        self.ranges = {reward.name: score_range(reward.spec, reward.range) for reward in self.rewards}
        self.names = list(self.ranges)
        self.range = total_range(specs, list(self.ranges.values()))
        self.compares = any(isinstance(spec, JudgeReward) and spec.mode == "rank" for spec in specs)
        """Whether a score means something only beside the others in its group."""
        self.last_failure: tuple[str, str] | None = None
        """The reward, or `env`, that last left an episode unscored, and its error."""

    def check(self, rows: Iterable[Row]) -> None:
        """Raise InputError for a row that could not be scored."""
        routed: dict[Reward, list[Row]] = {reward: [] for reward in self.rewards}
        columns: dict[str, None] = {}
        for row in rows:
            columns |= dict.fromkeys(row.values)
            rewards = self.rewards_for(row)
            if not rewards:
                raise InputError(self._why_uncovered(row), row.place)
            for reward in rewards:
                routed[reward].append(row)
        for reward, its_rows in routed.items():
            if its_rows:
                reward.check(its_rows)
            elif any(routed.values()):
                _report_idle(reward, columns)

    async def score(self, group: Group, context: RewardContext) -> Group:
        rewards = self.rewards_for(group.row)
        episodes = [replace(episode, rewards={}) for episode in group.episodes]  # they may have been scored before
        whole = [index for index, episode in enumerate(episodes) if not (episode.has_failed or episode.is_forfeited)]
        logged: dict[str, list[float]] = {}
        for wave in _waves(rewards):
            unmet = {index: _unmet(episodes[index], rewards) for index in whole}
            for index, name in unmet.items():
                if name and episodes[index].rewards[name] is not None:
                    for reward in wave:
                        episodes[index] = _with(episodes[index], reward.name, 0.0, {"skipped_after": name})
            live = [index for index, name in unmet.items() if name is None]
            if not live:
                continue
            part = replace(group, episodes=tuple(episodes[index] for index in live))
            results = await all_of(reward.score(part, context) for reward in wave)
            for reward, scores in zip(wave, results, strict=True):
                for place, (index, value, notes) in enumerate(zip(live, scores.values, scores.notes, strict=True)):
                    episodes[index] = _with(episodes[index], reward.name, value, notes, place not in scores.abstains)
                for name, value in scores.metrics:
                    logged.setdefault(name, []).append(value)
        scored = replace(
            group,
            episodes=tuple(replace(episode, reward=_total(episode, rewards)) for episode in episodes),
            metrics={**group.metrics, **{name: fmean(values) for name, values in logged.items()}},
        )
        scored = self.with_forfeits(scored, context)
        for episode in scored.episodes:
            if episode.reward is None:
                self.last_failure = next(errors_in(episode.notes), self.last_failure)
        return scored

    def with_forfeits(self, group: Group, context: RewardContext) -> Group:
        """A forfeited episode earns as much as the worst of the others.

        If those tie, that would make failing as good as succeeding. It then earns the bottom of the range, or else 0.
        """
        others = {e.reward: e.rewards for e in group.episodes if e.reward is not None and not e.is_forfeited}
        lowest = self.range[0] if self.range else 0.0
        if others and not context.is_held_out and (len(others) > 1 or min(others) <= lowest):
            lowest, parts = min(others), others[min(others)]
        else:
            parts = {reward.name: self._worst(reward) for reward in self.rewards_for(group.row)}
        episodes = (replace(e, reward=lowest, rewards=parts) if e.is_forfeited else e for e in group.episodes)
        return replace(group, episodes=tuple(episodes))

    def _worst(self, reward: Reward) -> float:
        low, high = self.ranges[reward.name] or (0.0, 0.0)
        return high if reward.spec.weight < 0 else low

    def rewards_for(self, row: Row) -> list[Reward]:
        return [reward for reward in self.rewards if applies(reward.spec.when, row.values)]

    def close(self) -> None:
        for reward in self.rewards:
            reward.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _why_uncovered(self, row: Row) -> str:
        if not self.rewards:
            return "no reward is set. Add one under `rewards`, such as {use: exact_match}."
        columns = dict.fromkeys(column for reward in self.rewards for column in reward.spec.when)
        facts = ", ".join(
            f"{name} is {repr(column_value(row.values, name)) if has_column(row.values, name) else 'missing'}"
            for name in columns
        )
        return f"no reward applies to this row, where {facts}. Add a reward for it, or widen a `when`."


def errors_in(notes: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    """Each reward that failed on an episode, or `env`, with its error."""
    return ((key.removesuffix("/error"), str(note)) for key, note in notes.items() if key.endswith("/error"))


def _report_idle(reward: Reward, columns: dict[str, None]) -> None:
    """Where another reward covers every row, a slip in `when` would otherwise only switch this one off."""
    for column in reward.spec.when:
        is_known = find_column(columns, column) or find_column(columns, column.partition(".")[0])
        if not is_known and (hint := did_you_mean(column, columns)):
            raise InputError(
                f'The `when` of reward "{reward.name}" names the column "{column}", which no row has.{hint}'
            )
    log.warning('reward "%s" applies to none of the rows: none has %s.', reward.name, reward.spec.when)


def _waves(rewards: Sequence[Reward]) -> Iterator[Sequence[Reward]]:
    """Rewards run side by side, except that those after a precondition wait for it."""
    start = 0
    for end, reward in enumerate(rewards, 1):
        if reward.spec.required or end == len(rewards):
            yield rewards[start:end]
            start = end


def _unmet(episode: Episode, rewards: Sequence[Reward]) -> str | None:
    """The first precondition that the episode has failed, or could not be scored on."""
    required = (reward.name for reward in rewards if reward.spec.required and reward.name in episode.rewards)
    return next((name for name in required if (episode.rewards[name] or 0) <= 0), None)


def _with(episode: Episode, name: str, score: float | None, notes: Mapping[str, Any], applies: bool = True) -> Episode:
    own = {key if episode.notes.get(key, note) == note else f"{name}/{key}": note for key, note in notes.items()}
    if score is not None and not abs(score) <= MAX_SCORE:
        own[f"{name}/error"] = f"its score of {score:g} is beyond the limit of {MAX_SCORE:g}"
        score = None
    scored = {name: score} if applies else {}
    return replace(episode, rewards={**episode.rewards, **scored}, notes={**episode.notes, **own})


def _total(episode: Episode, rewards: Sequence[Reward]) -> float | None:
    terms = []
    for reward in rewards:
        if reward.name in episode.rewards:
            score = episode.rewards[reward.name]
            if score is None:
                return None
            terms.append(reward.spec.weight * score)
    return sum(terms) if terms and abs(sum(terms)) <= MAX_SCORE else None


def applies(when: When, values: Mapping[str, Any]) -> bool:
    return all(
        any(_matches(column_value(values, column), choice) for choice in _choices(wanted))
        for column, wanted in when.items()
    )


def overlaps(whens: Sequence[When]) -> Iterator[list[int]]:
    """Sets of rewards, by index, that can apply to one row. Whatever applies to any row is within one of them."""
    candidates: dict[str, dict[Scalar, None]] = {}
    for when in whens:
        for column, wanted in when.items():
            candidates.setdefault(column, {}).update(dict.fromkeys(_choices(wanted)))
    for values in itertools.product(*candidates.values()):
        row = dict(zip(candidates, values, strict=True))
        yield [index for index, when in enumerate(whens) if applies(when, row)]


def _choices(wanted: Scalar | list[Scalar]) -> list[Scalar]:
    return wanted if isinstance(wanted, list) else [wanted]


def _matches(value: Any, wanted: Scalar) -> bool:
    if isinstance(value, str) and not isinstance(wanted, str):
        return bool(_typed(value) == wanted)
    if isinstance(value, int | float) and isinstance(wanted, str):
        return str(value).lower() == wanted.lower()
    return bool(value == wanted)


def _typed(cell: str) -> Scalar:
    """What a CSV cell, which is always text, would have been in YAML."""
    for number in (int, float):
        try:
            return number(cell)
        except ValueError:
            continue
    return {"true": True, "false": False, "": None}.get(cell.strip().lower(), cell)


def score_range(spec: RewardSettings, known: Range | None) -> Range | None:
    """Of one reward before weighting. `known` is what the reward says of itself."""
    bounds = spec.range or known
    if bounds is None or spec.on_error == "unscored":
        return bounds
    return min(bounds[0], spec.on_error), max(bounds[1], spec.on_error)


def total_range(specs: Sequence[RewardSettings], ranges: Sequence[Range | None]) -> Range | None:
    """Of the weighted sum."""
    terms = []
    for index, (spec, bounds) in enumerate(zip(specs, ranges, strict=True)):
        if bounds is None:
            return None
        # A function may return None. A lone reward that does not apply leaves no total, rather than 0.
        may_not_apply = len(specs) > 1 and (spec.when or not isinstance(spec, VerifierSettings | JudgeReward))
        may_add_nothing = may_not_apply or any(earlier.required for earlier in specs[:index])
        terms.append([spec.weight * bound for bound in bounds] + ([0.0] if may_add_nothing else []))
    cases = list(overlaps([spec.when for spec in specs]))
    return (
        min(sum(min(terms[index]) for index in case) for case in cases),
        max(sum(max(terms[index]) for index in case) for case in cases),
    )
