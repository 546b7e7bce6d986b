"""Episodes without a model: a sampler that reads from a script, behind the real renderer and rollout."""

import asyncio

from pawl.config.schema import ModelConfig, SamplingConfig
from pawl.model.renderer import Renderer
from pawl.rollout import Actor, PromptEncoder, rollout_row
from pawl.types import Row, Turn
from tests import tiny

BOS, EOS, START, END = range(4)
FORGETFUL = tiny.CHAT_TEMPLATE.replace("m.content", "m.content.split('</think>')[-1]").replace(
    "assistant\n", "assistant\n{% if enable_thinking is not false %}<think>{% endif %}"
)
"""Like Qwen3.5's, it opens the reasoning of the next turn and deletes that of earlier ones."""


def row(prompt="Go", system=None, tools=(), **values):
    messages = [{"role": role, "content": text} for role, text in (("system", system), ("user", prompt)) if text]
    return Row(values, "rows.jsonl:1", tuple(messages), True, tools)


def encoder(template=tiny.CHAT_TEMPLATE, max_total_tokens=None, **sampling):
    renderer = Renderer(tiny.tokenizer(template), ModelConfig(name="tiny"))
    return PromptEncoder(renderer, SamplingConfig(**sampling), None, max_total_tokens)


class ScriptedSampler:
    """Says `lines` in order in each episode, and then repeats the last."""

    def __init__(self, tokenizer, lines):
        self._tokenizer, self._lines, self.open = tokenizer, lines, {}

    async def sample(self, request):
        index = self.open.get(request.conversation, 0)
        if request.conversation is not None:
            self.open[request.conversation] = index + 1
        line = self._lines[min(index, len(self._lines) - 1)]
        ids = (*self._tokenizer.encode(line, add_special_tokens=False), END)[: request.params.max_tokens]
        return Turn(request.prompt_ids, ids, (0.0,) * len(ids), 0, "eos" if ids[-1] == END else "length")

    def forget(self, conversation):
        self.open.pop(conversation, None)


def play(env_builder, limits, lines, problem=None, size=1, **settings):
    """The episodes of one group."""
    prompts = encoder(max_total_tokens=limits.max_total_tokens, **settings)
    sampler = ScriptedSampler(prompts.renderer.tokenizer, lines)
    actor = Actor(sampler, prompts, env_builder, limits, "policy", prompts.params, size, seed=0)
    (group,) = asyncio.run(rollout_row([actor], problem or row(), 0))
    assert not sampler.open
    return group.episodes


def said(messages):
    return [(message["role"], message["content"]) for message in messages]


def controls(ids):
    return [token for token in ids if token <= END]
