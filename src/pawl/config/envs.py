"""The `env` section. Its `use` decides which other keys it takes."""

import json
from collections import Counter
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal

from pydantic import (
    Discriminator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    Tag,
    field_validator,
    model_validator,
)

from pawl.config.rewards import Range, ascending
from pawl.config.section import ChatSettings, Options, Section, Url, Variable
from pawl.errors import did_you_mean


class SingleEnv(Section):
    """One answer to each prompt."""

    use: Literal["single"] = "single"
    max_turns: ClassVar[int] = 1
    max_total_tokens: ClassVar[None] = None
    max_seconds: ClassVar[None] = None


class EpisodeLimits(Section):
    """What every environment but `single` takes."""

    use: str
    """`single`, `dialogue`, `tools`, `openenv`, `http`, `file.py:Class`, or `file.py:function` for an agent."""
    max_turns: PositiveInt = 8
    """The policy's turns in an episode. Templates can use it as `{{ max_turns }}`."""
    max_total_tokens: PositiveInt | None = None
    """The tokens of an episode, its prompt included. Default: the model's context."""
    max_seconds: PositiveFloat | None = None
    """The time that an episode may wait for its environment, queues included. One that runs out is unscored."""


class Counterpart(ChatSettings):
    system: str | None = None
    """A template for its system message, which the policy never sees."""
    prompt: str = "Begin the conversation."
    """A template for what it is told if it opens."""
    temperature: NonNegativeFloat = 0.7
    """0 takes the likeliest token."""


class DialogueEnv(EpisodeLimits):
    """The policy talks to a frozen model."""

    use: Literal["dialogue"] = "dialogue"
    opens: Literal["policy", "counterpart"] = "policy"
    """Who speaks first."""
    counterpart: Counterpart = Counterpart()
    """The other side."""
    stop_when: str | None = None
    """A template over the row, `reply` and `message`. The episode ends once it gives `True`."""


class ToolsEnv(EpisodeLimits):
    """The policy calls Python functions until it gives an answer."""

    use: Literal["tools"] = "tools"
    tools: list[str] = Field(min_length=1)
    """Each is `file.py:function` or `package.module:function`, with type hints."""
    timeout: PositiveFloat | None = 30
    """Seconds for one call."""
    max_result_characters: PositiveInt = 4000
    """A longer result is cut, and says so."""


class PayingEnv(EpisodeLimits):
    """What an environment takes that gives rewards of its own."""

    range: Range | None = None
    """The lowest and highest total of an episode, for the gate."""

    _ascends = field_validator("range")(ascending)


class CustomEnv(PayingEnv):
    """The user's own class, or an agent: an async function that calls the policy through OpenAI's API."""

    options: Options = Field({})
    """Keyword arguments for the class or the function."""

    @model_validator(mode="before")
    @classmethod
    def _blame_only_use(cls, section: Any) -> Any:
        # The options of a misspelt built-in are not further mistakes.
        return section if ":" in str(section["use"]) else {"use": section["use"]}

    @field_validator("use")
    @classmethod
    def _names_code(cls, use: str) -> str:
        if not all(use.rpartition(":")):
            raise ValueError(
                f'"{use}" is not an environment.{did_you_mean(use, KINDS)} Choose from {", ".join(KINDS)}, '
                "or write your own as file.py:Class, or an agent as file.py:function."
            )
        return use


class Task(Section):
    """One kind of problem on a server."""

    reset: Options = Field({})
    """What the server is sent to start an episode."""
    name: str | None = None
    """Its name in metrics. Default: the values in `reset`."""
    weight: PositiveFloat = 1.0
    """Its share of the prompts."""
    system: str | None = None
    """A template for the system message, over `observation` and the keys of `reset`. Default: `data.system`."""
    prompt: str | None = None
    """The same for each observation, or `file.py:function`. Default: the observation as JSON."""

    @field_validator("reset")
    @classmethod
    def _can_be_sent(cls, reset: dict[str, Any]) -> dict[str, Any]:
        try:
            json.dumps(reset, allow_nan=False)
        except (TypeError, ValueError) as error:
            raise ValueError(f"is sent as JSON, so it must hold only plain values ({error}).") from None
        return reset

    @property
    def label(self) -> str:
        plain = (str(value) for value in self.reset.values() if isinstance(value, str | int | float))
        return self.name or "/".join(plain) or "default"


class ServerEnv(PayingEnv):
    """Problems and rewards come from a server."""

    use: Literal["openenv", "http"]
    url: Url
    """Where it listens."""
    api_key_env: Variable | None = None
    """The environment variable that holds its bearer token."""
    tasks: list[Task] = Field([Task()], min_length=1)
    """The mix of problems."""
    num_prompts: PositiveInt = 200
    """The problems in an epoch. The held-out ones are further to these."""
    invalid_action_reward: float = -0.1
    """What a turn earns if it holds no action that the server accepts. It ends the episode."""
    timeout: PositiveFloat = 30
    """Seconds for one request."""
    retries: NonNegativeInt = 3
    """Further tries after a failed request or a lost connection."""
    concurrency: PositiveInt = 64
    """Sessions at once, for `openenv`. It falls to the server's own limit."""

    @field_validator("tasks")
    @classmethod
    def _named_apart(cls, tasks: list[Task]) -> list[Task]:
        label, count = Counter(task.label for task in tasks).most_common(1)[0]
        if count > 1:
            raise ValueError(f'has {count} tasks called "{label}". Give each its own `name`.')
        return tasks


KINDS = ("single", "dialogue", "tools", "openenv", "http")


def _kind(section: Any) -> str:
    use = section.get("use", "single") if isinstance(section, Mapping) else getattr(section, "use", "single")
    return "server" if use in ("openenv", "http") else use if use in KINDS else "custom"


EnvConfig = Annotated[
    Annotated[SingleEnv, Tag("single")]
    | Annotated[DialogueEnv, Tag("dialogue")]
    | Annotated[ToolsEnv, Tag("tools")]
    | Annotated[ServerEnv, Tag("server")]
    | Annotated[CustomEnv, Tag("custom")],
    Discriminator(_kind),
]
