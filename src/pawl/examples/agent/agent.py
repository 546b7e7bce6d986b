"""A support agent that looks orders up. It runs against any OpenAI-compatible server, and knows nothing of pawl.

After training, start `pawl serve runs/agent`, and try: python agent.py "Where is order 494 going?"
"""

import asyncio
import json
import sys
from pathlib import Path
from typing import Any

from openai import AsyncOpenAI

LINES = Path(__file__).with_name("orders.jsonl").read_text(encoding="utf-8").splitlines()
ORDERS = {order["number"]: order for order in map(json.loads, LINES)}

PARAMETERS = {
    "properties": {
        "number": {"type": "integer"},
        "field": {"enum": ["item", "buyer", "city", "day"], "type": "string"},
    },
    "required": ["number", "field"],
    "type": "object",
}
TOOLS: list[Any] = [
    {"type": "function", "function": {"name": "order", "description": "Look up an order.", "parameters": PARAMETERS}}
]


def order(number: int, field: str) -> str:
    return ORDERS[number][field] if number in ORDERS else f"Error: there is no order {number}."


def worked_example(question: str, number: int, field: str, answer: str) -> list[Any]:
    call = {"name": "order", "arguments": json.dumps({"number": number, "field": field})}
    return [
        {"role": "user", "content": question},
        {"role": "assistant", "tool_calls": [{"id": f"example{number}", "type": "function", "function": call}]},
        {"role": "tool", "tool_call_id": f"example{number}", "content": answer},
        {"role": "assistant", "content": answer},
    ]


# A model this small has to be shown how, or it never succeeds and so has nothing to learn from.
OPENING: list[Any] = [
    {"role": "system", "content": "Look the order up, then answer with one word."},
    *worked_example("Who made order 87?", 87, "buyer", "Emma"),
    *worked_example("Where is order 52 headed?", 52, "city", "Madrid"),
    *worked_example("What does order 31 contain?", 31, "item", "sofa"),
    *worked_example("When is order 64 due?", 64, "day", "Sunday"),
]


async def ask(client: AsyncOpenAI, question: str) -> str:
    messages: list[Any] = [*OPENING, {"role": "user", "content": question}]
    while True:
        reply = await client.chat.completions.create(model="any", messages=messages, tools=TOOLS, temperature=0)
        message = reply.choices[0].message
        if not message.tool_calls:
            return message.content or ""
        messages.append(message)
        for call in message.tool_calls:
            assert call.type == "function"
            result = order(**json.loads(call.function.arguments))
            messages.append({"role": "tool", "tool_call_id": call.id, "content": result})


async def rollout(client: AsyncOpenAI, row: dict[str, str]) -> float:
    """All that training adds: run the agent on a row, and say how well it did."""
    answer = await ask(client, row["question"])
    return float(answer.strip().casefold() == row["answer"].casefold())


if __name__ == "__main__":
    print(asyncio.run(ask(AsyncOpenAI(base_url="http://127.0.0.1:8000/v1", api_key="unused"), sys.argv[1])))
