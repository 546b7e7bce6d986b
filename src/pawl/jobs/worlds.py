"""`env.use`: the world that a job plays in, and the rows that go with it."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from pawl import threads
from pawl.chat.chat import OpenChat
from pawl.config.envs import ClassEnv, DialogueEnv, ServerEnv, SingleEnv, ToolsEnv
from pawl.config.settings import Config, DataConfig
from pawl.data.prompts import Templating
from pawl.data.splits import Splits, load_splits
from pawl.envs.dialogue import Dialogue, Script
from pawl.envs.env import RowWorld, World
from pawl.envs.servers.world import explore, wordings
from pawl.envs.single import Single
from pawl.envs.tools import Toolbox, ToolUse
from pawl.envs.user_class import UserEnv, load_class
from pawl.errors import InputError
from pawl.runs.folder import RunFolder


@dataclass(frozen=True)
class Sources:
    """The rows that are not in `data`."""

    rows: Iterable[Any] | None
    eval_rows: Iterable[Any] | None
    suites: Sequence[str]


def open_world(config: Config, sources: Sources, open_chat: OpenChat) -> tuple[World, Splits]:
    env, exact = config.env, RunFolder(config.run_dir).has_exact_splits
    # A stored run with exact splits also withheld `data.watch_size` rows that nothing watched.
    watch = config.run.eval_steps > 0 or (exact and bool(config.data.watch_size))

    def load(**changes: Any) -> Splits:
        templating = Templating(config.constants, **changes)
        return load_splits(config.data, watch=watch, templating=templating, exact=exact, **vars(sources))

    match env:
        case SingleEnv():
            return RowWorld(lambda *_: Single()), load()
        case DialogueEnv():
            script = Script(env, open_chat("counterpart", env.counterpart), config.constants)
            splits = load(needs_prompt=env.opens == "policy", also_posed_by=script.variables)
            for row in splits.rows:
                script.check(row)
            return RowWorld(partial(Dialogue, script)), splits
        case ToolsEnv():
            toolbox = Toolbox(env)
            return RowWorld(lambda *_: ToolUse(toolbox)), load(tools=[tool.offer for tool in toolbox.tools.values()])
        case ClassEnv():
            make = load_class(env)
            return RowWorld(lambda seed, _: UserEnv(make, seed)), load(needs_prompt=False, also_posed_by=None)
        case ServerEnv():
            return _open_server(config, env, sources, watch)


def _open_server(config: Config, env: ServerEnv, sources: Sources, watch: bool) -> tuple[World, Splits]:
    data = config.data
    given = {"data.train": data.train, "data.eval": data.eval, "rows": sources.rows, "eval_rows": sources.eval_rows}
    given |= {"data.split_by": data.split_by, "data.prompt": None if config.sft else data.prompt}
    if unused := next((key for key, value in given.items() if value is not None), None):
        raise InputError(f"With env.use: {env.use}, problems come from the server as env.tasks says. Remove {unused}.")
    world, splits = threads.run(explore(config, env, wordings(config, env), watch))
    suites = {
        source: load_splits(
            DataConfig(train=source, split=data.eval_split, encoding=data.encoding, eval_size=0), watch=False
        ).train
        for source in sources.suites
    }
    return world, replace(splits, suites=suites)
