import asyncio
from dataclasses import replace
from itertools import pairwise

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoTokenizer

from pawl.config.envs import EpisodeLimits
from pawl.config.schema import Config, ModelConfig, SamplingConfig
from pawl.envs.single import RowEnvBuilder
from pawl.errors import RunError
from pawl.model.lora import BASE
from pawl.model.policy import Policy
from pawl.model.renderer import Renderer
from pawl.rollout import Actor, PromptEncoder, rollout_row
from pawl.sampling.engine import BuiltinSampler
from pawl.sampling.scheduler import Limits
from pawl.threads import ModelThread
from pawl.training.packing import Example
from pawl.training.step import Learner
from pawl.types import Env, Step
from tests import tiny
from tests.playing import FORGETFUL, encoder, play, row
from tests.sampling.test_builtin import count_tokens

ROOMY = Limits(batch_size=64, cache_tokens=10_000, prefill_tokens=1000)
DELETING = FORGETFUL.replace("split('</think>')[-1]", "split('<think>')[0]")
"""Random weights never close their reasoning, so this template deletes all that follows the opening tag."""


class Echo(Env):
    """It pauses, as a real one does, so the sampler is idle between turns."""

    def __init__(self, reply="And?", done=False, pause=0.0, role="user"):
        self._step, self._pause = Step(({"role": role, "content": reply},), done=done), pause

    async def reset(self, row):
        return row.messages

    async def step(self, message):
        await asyncio.sleep(self._pause)
        return self._step


def env_builder(*arguments, **keywords):
    return RowEnvBuilder(lambda *_: Echo(*arguments, **keywords))


def limits(**values):
    return EpisodeLimits(use="echo", **values)


@pytest.mark.parametrize(
    ("line", "bounds", "done", "turns", "reason"),
    [
        ("x", {}, True, 1, "eos"),
        ("x" * 20, {}, True, 1, "length"),
        ("x", {"max_turns": 3}, False, 3, "max_turns"),
        ("x", {"max_total_tokens": 60}, False, 2, "max_total_tokens"),
        ("x" * 9, {"max_total_tokens": 60, "max_turns": 2}, False, 2, "max_total_tokens"),
    ],
)
def test_an_episode_ends_with_a_named_reason(line, bounds, done, turns, reason):
    (episode,) = play(env_builder(done=done), limits(**bounds), [line], max_completion_length=10)
    assert (len(episode.turns), episode.stop_reason, episode.has_failed) == (turns, reason, False)
    assert max(len(turn.prompt_ids + turn.sampled_ids) for turn in episode.turns) <= bounds.get("max_total_tokens", 99)


def test_time_is_counted_over_the_whole_episode_and_reported_once(caplog):
    episodes = play(env_builder(pause=0.03), limits(max_seconds=0.1, max_turns=9), ["x"], size=2)
    assert [(episode.stop_reason, episode.has_failed) for episode in episodes] == [("max_seconds", True)] * 2
    assert all(len(episode.turns) <= 4 for episode in episodes)
    assert len(caplog.messages) == 1


def test_an_environment_that_never_closes_is_left_behind():
    class Lingering(Echo):
        async def close(self):
            await asyncio.Event().wait()

    assert len(play(RowEnvBuilder(lambda *_: Lingering()), limits(max_seconds=0.05, max_turns=1), ["x"])) == 1


@pytest.mark.parametrize("template", [tiny.CHAT_TEMPLATE, FORGETFUL])
def test_a_prompt_that_was_cut_keeps_its_markers_and_stays_cut_in_later_turns(template):
    problem, cut = row("z" * 200 + "Go"), {"template": template, "max_prompt_length": 40}
    cut["long_prompts"] = "truncate"
    first, second = play(env_builder(), limits(max_turns=2), ["a</think>b"], problem, **cut)[0].turns
    assert len(first.prompt_ids) == 40
    text = tiny.tokenizer().decode(first.prompt_ids).removesuffix("<think>")
    assert text.startswith("<s><|start|>user\nzz") and text.endswith("zzGo<|end|><|start|>assistant\n")
    assert second.prompt_ids[:30] == first.prompt_ids[:30]


def test_a_reply_that_the_template_refuses_fails_the_run_with_its_row():
    strict = "{% if messages[-1].content == 'And?' %}{{ raise_exception('No questions') }}{% endif %}"
    with pytest.raises(RunError, match=r"rows\.jsonl:1.*No questions"):
        play(env_builder(), limits(), ["x"], template=strict + tiny.CHAT_TEMPLATE)


def test_each_turn_holds_the_context_that_it_was_sampled_in():
    lines = ["first plan</think>One.", "second plan</think>Two."]
    (episode,) = play(env_builder(), limits(max_turns=2), lines, template=FORGETFUL)
    opening = "<s><|start|>user\nGo<|end|><|start|>assistant\n"
    assert [tiny.tokenizer().decode(turn.prompt_ids + turn.sampled_ids) for turn in episode.turns] == [
        f"{opening}<think>first plan</think>One.<|end|>",
        f"{opening}One.<|end|><|start|>user\nAnd?<|end|><|start|>assistant\n<think>second plan</think>Two.<|end|>",
    ]


def test_the_answer_that_rewards_get_has_the_tag_that_the_template_opened():
    (episode,) = play(env_builder(done=True), limits(), ["plan</think>One."], template=FORGETFUL)
    assert episode.answer == "<think>plan</think>One."


def test_a_tool_s_result_is_in_the_next_context_and_among_no_sampled_ids():
    (episode,) = play(env_builder("42", role="tool"), limits(max_turns=2), ["One.", "Two."])
    decode = tiny.tokenizer().decode
    assert [decode(turn.sampled_ids) for turn in episode.turns] == ["One.<|end|>", "Two.<|end|>"]
    assert decode(episode.turns[1].prompt_ids).endswith("<|start|>tool\n42<|end|><|start|>assistant\n")


def played(policy, prompts, adapter=BASE, engine=ROOMY, turns=3):
    """The turns of each episode in a group, by the real engine. They end unevenly."""
    params = replace(prompts.params, stop_strings=tuple("abcdefghijklmnop"))

    async def main():
        with ModelThread() as model_thread:
            sampler = BuiltinSampler(policy, model_thread, engine, prompts.renderer.decode)
            await sampler.update("policy", adapter)
            actor = Actor(sampler, prompts, env_builder(pause=0.002), limits(max_turns=turns), "policy", params, 3, 0)
            (group,) = await rollout_row([actor], row(), 0)
            await asyncio.sleep(0)
            assert not policy.free_caches()
            return [episode.turns for episode in group.episodes]

    return asyncio.run(main())


def assert_agreement(policy, reference, episodes):
    """The sampler and the trainer each match `transformers` run on one turn's context at a time."""
    turns = [turn for episode in episodes for turn in episode]
    expected = tiny.own_logprobs(reference, turns)
    torch.testing.assert_close(torch.tensor([p for turn in turns for p in turn.logprobs]), expected, atol=1e-3, rtol=0)
    torch.testing.assert_close(policy.logprobs(turns, 1.0), expected, atol=1e-3, rtol=0)


def continues(episode):
    return [now.prompt_ids[: len(was.prompt_ids)] == was.prompt_ids for was, now in pairwise(episode)]


@pytest.mark.parametrize("architecture", ["llama", "mistral", "qwen3_5_text", "cohere"])
@pytest.mark.parametrize("deletes", [False, True])
def test_sampler_and_trainer_agree_on_every_turn(architecture, deletes):
    template = DELETING if deletes else tiny.CHAT_TEMPLATE
    policy = Policy(tiny.model(architecture))
    episodes = played(policy, encoder(template, max_completion_length=10))
    assert policy.shares_prefixes == (architecture != "cohere")
    assert [continues(episode) for episode in episodes] == [[not deletes] * 2] * 3
    assert_agreement(policy, tiny.model(architecture), episodes)


@pytest.mark.hub
def test_sampler_and_trainer_agree_on_every_turn_under_smollm2_s_template():
    tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    renderer, size = Renderer(tokenizer, ModelConfig(name="tiny")), {"vocab_size": len(tokenizer)}
    policy = Policy(tiny.model(**size))
    episodes = played(policy, PromptEncoder(renderer, SamplingConfig(max_completion_length=6), None))
    assert_agreement(policy, tiny.model(**size), episodes)
    for turns in episodes:
        messages = list(row().messages)
        for turn in turns:
            expected = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
            assert tokenizer.decode(turn.prompt_ids) == expected
            messages += [{"role": "assistant", "content": renderer.decode(turn.sampled_ids)}]
            messages += [{"role": "user", "content": "And?"}]
        assert all(continues(turns))


@pytest.mark.parametrize("architecture", ["llama", "qwen3_5_text"])
def test_the_history_runs_once_in_sampling_and_once_in_training(architecture):
    policy = Policy(tiny.model(architecture))
    adapter, seen = tiny.adapter(policy.model), count_tokens(policy)
    episodes = played(policy, encoder(max_completion_length=10), adapter, turns=8)
    wholes = [turns[-1].prompt_ids + turns[-1].sampled_ids for turns in episodes]
    distinct = len({whole[:end] for whole in wholes for end in range(1, len(whole))})
    assert sum(seen) == distinct

    seen.clear()
    learner = Learner(policy, adapter, BASE, Config(model={"name": "tiny"}))
    report = learner.step([Example(turns, (1.0,) * 8) for turns in episodes], 1e-3)
    assert seen == [distinct]
    assert report.metrics["logprob_gap"] < 1e-4


@pytest.fixture(scope="module")
def llama():
    return Policy(tiny.model()), tiny.model(), encoder(max_completion_length=4)


@settings(max_examples=6)
@given(st.builds(Limits, st.integers(1, 3), st.integers(20, 150), st.integers(1, 40)))
def test_a_history_that_was_evicted_is_computed_again_correctly(llama, engine):
    policy, reference, prompts = llama
    assert_agreement(policy, reference, played(policy, prompts, engine=engine))


@pytest.mark.parametrize("deletes", [False, True])
@pytest.mark.parametrize("architecture", ["llama", "qwen3_5_text"])
def test_only_the_policy_s_own_tokens_carry_loss(architecture, deletes):
    """The gradient is that of the sampled tokens' log-probabilities, each taken from its turn alone."""
    policy = Policy(tiny.model(architecture))
    adapter = tiny.adapter(policy.model)
    (turns, *_) = played(policy, encoder(DELETING if deletes else tiny.CHAT_TEMPLATE, max_completion_length=6), adapter)
    learner = Learner(policy, adapter, BASE, Config(model={"name": "tiny"}))
    weights = [tensor for lora in learner.adapter.values() for tensor in (lora.down, lora.up)]
    with policy.using(learner.adapter):
        logprobs = torch.cat([policy.logprobs([turn], 1.0) for turn in turns])
        expected = torch.cat([part.flatten() for part in torch.autograd.grad(logprobs.mean(), weights)]).norm().item()
    report = learner.step([Example(turns, (1.0,) * 3)], 0.0)
    assert report.trained_tokens == sum(len(turn.sampled_ids) for turn in turns)
    assert report.grad_norm == pytest.approx(expected, rel=1e-3)


def test_an_environment_s_opening_that_does_not_fit_is_not_cut_by_default():
    (episode,) = play(env_builder(), limits(max_turns=2), ["a"], row("z" * 200), max_prompt_length=40)
    assert (episode.ending, episode.turns) == ("env_error", ()) and "does not fit" in episode.notes["env/error"]
