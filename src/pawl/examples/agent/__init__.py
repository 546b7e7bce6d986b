"""An agent with its own loop against OpenAI's API. It has the task and the data of the `tools` example."""

from pawl.examples.tools import data

__all__ = ["data"]
