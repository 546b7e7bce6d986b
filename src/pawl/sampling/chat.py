"""A frozen model in this process, as a Chat."""

import math
from collections.abc import Awaitable, Callable

from pawl.chat.chat import Ask, Reply, TooLong
from pawl.model.renderer import Renderer
from pawl.sampling.sampler import BASE_SLOT, Decoding, Request, Sampler
from pawl.seeds import derive_seed

_SHORTEST_REPLY = 64


class SamplerChat:
    def __init__(
        self, identity: str, renderer: Renderer, context: int, sampler: Callable[[], Awaitable[Sampler]]
    ) -> None:
        """`sampler` may load the weights, so it is called only once there is a question."""
        self.identity, self._renderer, self._context, self._sampler = identity, renderer, context, sampler

    async def reply(self, ask: Ask) -> Reply:
        renderer = self._renderer
        prompt = renderer.encode(ask.messages)
        if (room := self._context - len(prompt)) < min(ask.max_tokens, _SHORTEST_REPLY):
            raise TooLong(f"its prompt has {len(prompt):,} tokens, and its context holds {self._context:,}")
        decoding = Decoding(
            max_tokens=min(ask.max_tokens, room),
            temperature=0.0 if ask.alternatives else ask.temperature,
            top_p=ask.top_p,
            stop_ids=renderer.stop_ids,
            alternatives=ask.alternatives,
        )
        turn = await (await self._sampler()).sample(Request(prompt, decoding, BASE_SLOT, ask.seed, _group(ask)))
        first_tokens: dict[str, float] = {}
        for token, logprob in turn.alternatives[0].items() if turn.alternatives else ():
            text = renderer.decode([token])
            first_tokens[text] = first_tokens.get(text, 0.0) + math.exp(logprob)
        spent = len(prompt) + len(turn.sampled_ids)
        return Reply(
            renderer.answer(prompt, turn.sampled_ids), turn.stop_reason == "length", spent, first_tokens or None
        )


def _group(ask: Ask) -> int:
    """A conversation is known by its opening, so its turns go to the copy of the model that holds its history."""
    if ask.group is not None:
        return ask.group
    first_said = next((index for index, message in enumerate(ask.messages) if message["role"] == "user"), 0)
    return derive_seed(*(message["content"] for message in ask.messages[: first_said + 1]))
