"""Agents as their frameworks' users write them. Each has a paint shop's tool, and is paid for asking it for red."""

from typing import Literal

import agents
import pydantic_ai
from pydantic import BaseModel
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider

agents.set_tracing_disabled(True)


def stock(colour: Literal["red", "green", "blue"]) -> str:
    """How many tins there are."""
    return f"3 tins of {colour}"


class Verdict(BaseModel):
    enough: bool


def agents_sdk(client):
    asked = []

    @agents.function_tool(is_enabled=lambda *_: not asked)
    def stock_once(colour: Literal["red", "green", "blue"]) -> str:
        asked.append(colour)
        return stock(colour)

    return agents.Agent(
        name="Clerk",
        instructions="Check the stock.",
        model=agents.OpenAIResponsesModel("gpt-5", client),
        model_settings=agents.ModelSettings(tool_choice="stock_once", temperature=0.0),
        tools=[stock_once],
        output_type=Verdict,
    )


async def with_agents_sdk(client, row):
    result = await agents.Runner.run(agents_sdk(client), row["text"], max_turns=3)
    assert isinstance(result.final_output, Verdict)
    return float("red" in next(item.output for item in result.new_items if item.type == "tool_call_output_item"))


async def with_pydantic_ai(client, row):
    model = OpenAIChatModel("gpt-4o", provider=OpenAIProvider(base_url=str(client.base_url), api_key=client.api_key))
    settings = {"parallel_tool_calls": False, "seed": sum(row["text"].encode())}
    agent = pydantic_ai.Agent(model, tools=[stock], output_type=Verdict, model_settings=settings)
    agent.instrument = False
    result = await agent.run(row["text"], usage_limits=pydantic_ai.UsageLimits(request_limit=3))
    assert isinstance(result.output, Verdict)
    return float("tins of red" in result.all_messages_json().decode())
