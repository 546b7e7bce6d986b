"""What an episode of eight turns costs, beside one turn of as many tokens and beside eight separate prefixes."""

import argparse
import asyncio
import time
from collections.abc import Sequence
from dataclasses import dataclass

from pawl.config.envs import EpisodeLimits
from pawl.config.schema import Config
from pawl.envs.single import RowEnvBuilder
from pawl.model import hardware
from pawl.model.lora import BASE, fresh_adapter, linear_layers
from pawl.model.policy import PASSAGES
from pawl.rollout import Actor, rollout_row
from pawl.runtime.model import ModelRuntime, open_runtime
from pawl.runtime.spec import ModelSpec
from pawl.training.packing import Example
from pawl.training.step import Learner
from pawl.types import Env, Request, Row, SamplingParams, Step, Tokens, Turn

TURNS, GROUP_SIZE, TURN_TOKENS, REPLY_WORDS = 8, 4, 8, 7
_WORDS = " ".join(PASSAGES[1:]).split()


@dataclass(frozen=True)
class Cost:
    tokens: int
    """Counted as they enter the model's embedding layer."""
    seconds: float


class Prose(Env):
    """Answers each turn with a few words, and different ones in each episode."""

    def __init__(self, _: int, seed: int) -> None:
        self._next = seed % (len(_WORDS) - TURNS * REPLY_WORDS)

    async def reset(self, row):
        return row.messages

    async def step(self, message):
        self._next += REPLY_WORDS
        return Step(({"role": "user", "content": " ".join(_WORDS[self._next - REPLY_WORDS : self._next])},))


class Bench:
    def __init__(self, runtime: ModelRuntime, learner: Learner) -> None:
        self._runtime, self._learner, self._seen = runtime, learner, []
        embedding = runtime.policy.model.get_input_embeddings()
        embedding.register_forward_hook(lambda _, inputs, __: self._count(inputs[0]))

    def _count(self, tokens) -> None:
        if tokens.any():  # a graph is captured on a batch of zeros
            self._seen.append(tokens.numel())

    async def measured(self, work):
        self._seen.clear()
        started = time.perf_counter()
        result = await work
        return result, Cost(sum(self._seen), time.perf_counter() - started)

    async def play(self) -> list[tuple[Turn, ...]]:
        sampler, encoder = self._runtime.sampler, self._runtime.spec.encoder
        limits = EpisodeLimits(use="prose", max_turns=TURNS)
        actor = Actor(sampler, encoder, RowEnvBuilder(Prose), limits, "policy", encoder.params, GROUP_SIZE, seed=0)
        (group,) = await rollout_row(
            [actor], Row({}, "benchmark", ({"role": "user", "content": PASSAGES[0]},), True), draw=0
        )
        return [episode.turns for episode in group.episodes]

    async def sample(self, batches: Sequence[Sequence[Tokens]], tokens: int) -> list[list[Turn]]:
        """One batch after another. Each starts from an empty cache, and its prompts share what they can."""
        sample, decoding, turns = self._runtime.sampler.sample, SamplingParams(tokens), []
        for prompts in batches:
            requests = (Request(prompt, decoding, "policy", seed) for seed, prompt in enumerate(prompts))
            turns.append(await asyncio.gather(*map(sample, requests)))
        return turns

    async def train(self, batches: Sequence[Sequence[tuple[Turn, ...]]]) -> None:
        """The learning rate is 0, so that every side runs the same model."""
        for episodes in batches:
            examples = [Example(turns, ((-1.0) ** index,) * len(turns)) for index, turns in enumerate(episodes)]
            await self._runtime.model_thread(self._learner.step, examples, 0.0)

    async def as_single_turns(self, batches: Sequence[Sequence[Tokens]], tokens: int) -> tuple[Cost, Cost]:
        turns, sampling = await self.measured(self.sample(batches, tokens))
        _, training = await self.measured(self.train([[(turn,) for turn in batch] for batch in turns]))
        return sampling, training


async def measure(model: str) -> tuple[int, dict[str, tuple[Cost, Cost]]]:
    """The distinct tokens in a group of episodes, and each side's cost in sampling and in training."""
    lengths = {"max_completion_length": TURN_TOKENS, "min_completion_length": TURN_TOKENS}
    config = Config(model={"name": model}, sampling=lengths, train={"token_budget": 4096})  # one pack for a group
    async with open_runtime(ModelSpec.of(config.model, config.sampling)) as runtime:
        policy = runtime.policy
        print(f"{model}, {hardware.dtype_name(policy.dtype)}, {hardware.describe(policy.device)}")
        adapter = await runtime.model_thread(fresh_adapter, linear_layers(policy.model), 16, 32, 0)
        await runtime.sampler.update("policy", adapter)
        bench = Bench(runtime, await runtime.model_thread(Learner, policy, adapter, BASE, config))
        await bench.as_single_turns([[tuple(range(10, 40))] * GROUP_SIZE], TURN_TOKENS)  # a warm-up

        episodes, sampling = await bench.measured(bench.play())
        _, training = await bench.measured(bench.train([episodes]))
        wholes = [turns[-1].prompt_ids + turns[-1].sampled_ids for turns in episodes]
        sampled = TURNS * TURN_TOKENS
        prefixes = [[turns[index].prompt_ids for turns in episodes] for index in range(TURNS)]
        # A last token is only ever a target, so it never has to enter the model.
        return len({whole[:end] for whole in wholes for end in range(1, len(whole))}), {
            f"{TURNS} turns": (sampling, training),
            "One turn of the same length": await bench.as_single_turns([[w[:-sampled] for w in wholes]], sampled),
            f"{TURNS} separate prefixes": await bench.as_single_turns(prefixes, TURN_TOKENS),
        }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a Hub name or a folder")
    distinct, sides = asyncio.run(measure(parser.parse_args().model))
    print(f"{GROUP_SIZE} episodes hold {distinct:,} distinct tokens.\n")
    print("| | Tokens run in sampling | In training | Sampling | Training | Time against the first row |")
    print("|---|---|---|---|---|---|")
    first = sum(cost.seconds for cost in next(iter(sides.values())))
    for name, (sampling, training) in sides.items():
        print(
            f"| {name} | {sampling.tokens:,} | {training.tokens:,} | {sampling.seconds:.1f} s "
            f"| {training.seconds:.1f} s | {(sampling.seconds + training.seconds) / first:.2f} |"
        )


if __name__ == "__main__":
    main()
