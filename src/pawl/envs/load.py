"""`env.use`: the environments of a job, and the rows that go with them. A new kind is one more case here."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from pawl.config.envs import CustomEnv, DialogueEnv, ServerEnv, SingleEnv, ToolsEnv
from pawl.config.schema import Config, DataConfig
from pawl.data.prompts import Templating
from pawl.data.splits import Splits, Watch, is_watched, load_splits
from pawl.envs.custom import UserEnv, is_agent, load_agent, load_class
from pawl.envs.dialogue import Dialogue, UserSimulator
from pawl.envs.remote.probe import open_remote, task_templates
from pawl.envs.single import RowEnvBuilder, Single
from pawl.envs.tools import Toolbox, ToolUse
from pawl.errors import InputError
from pawl.threads import EventLoop
from pawl.types import EnvGroupBuilder, OpenChat

OpenAgent = Callable[[Callable[..., Any]], EnvGroupBuilder]


@dataclass(frozen=True)
class Sources:
    """The rows that are not in `data`."""

    rows: Iterable[Any] | None
    eval_rows: Iterable[Any] | None
    suites: Sequence[str]


def load_envs(
    config: Config, sources: Sources, open_chat: OpenChat, open_agent: OpenAgent, loop: EventLoop, exact: bool
) -> tuple[EnvGroupBuilder, Splits]:
    """`exact` is for a stored run whose splits told rows apart by their punctuation."""
    env = config.env
    if config.data.prefill and not isinstance(env, SingleEnv | ToolsEnv):
        raise InputError("A prefill goes with env.use: single or tools.", "data.prefill")
    # A stored run with exact splits also withheld `data.watch_size` rows that nothing watched.
    every = config.run.eval_steps
    watch: Watch = "auto" if every == "auto" else every > 0 or (exact and bool(config.data.watch_size))

    def load(**changes: Any) -> Splits:
        templating = Templating(config.constants, prefill=config.data.prefill, **changes)
        return load_splits(config.data, watch=watch, templating=templating, exact=exact, **vars(sources))

    match env:
        case SingleEnv():
            return RowEnvBuilder(lambda *_: Single()), load()
        case DialogueEnv():
            user = UserSimulator(env, open_chat("counterpart", env.counterpart), config.constants)
            splits = load(needs_prompt=env.opens == "policy", also_posed_by=user.variables)
            for row in splits.rows:
                user.check(row)
            return RowEnvBuilder(partial(Dialogue, user)), splits
        case ToolsEnv():
            toolbox = Toolbox(env)
            splits = load(tools=[tool.offer for tool in toolbox.tools.values()])
            return RowEnvBuilder(lambda *_: ToolUse(toolbox)), splits
        case CustomEnv() if is_agent(env):
            if not config.sft and (config.data.prompt or config.data.system):
                raise InputError("An agent writes its own prompts. Remove data.prompt and data.system.")
            return open_agent(load_agent(env)), load(needs_prompt=False, also_posed_by=None)
        case CustomEnv():
            make = load_class(env)
            return RowEnvBuilder(lambda seed, _: UserEnv(make, seed)), load(needs_prompt=False, also_posed_by=None)
        case ServerEnv():
            return _open_server(config, env, sources, is_watched(watch, config.data, env.num_prompts), loop)


def _open_server(
    config: Config, env: ServerEnv, sources: Sources, watch: bool, loop: EventLoop
) -> tuple[EnvGroupBuilder, Splits]:
    data = config.data
    given = {"data.train": data.train, "data.eval": data.eval, "rows": sources.rows, "eval_rows": sources.eval_rows}
    given |= {"data.split_by": data.split_by, "data.prompt": None if config.sft else data.prompt}
    if unused := next((key for key, value in given.items() if value is not None), None):
        raise InputError(f"With env.use: {env.use}, problems come from the server as env.tasks says. Remove {unused}.")
    env_builder, splits = loop.run(open_remote(config, env, task_templates(config, env), watch))
    suites = {
        source: load_splits(
            DataConfig(train=source, split=data.eval_split, encoding=data.encoding, eval_size=0), watch=False
        ).train
        for source in sources.suites
    }
    return env_builder, replace(splits, suites=suites)
