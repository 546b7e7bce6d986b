import asyncio
import json
import subprocess
import sys
import threading
from dataclasses import replace

import agents
import openai
import pytest
import torch

from pawl.agents.endpoint import AgentEndpoint
from pawl.config.envs import CustomEnv
from pawl.config.rewards import EnvReward
from pawl.config.schema import Config
from pawl.errors import RunError
from pawl.model.lora import BASE
from pawl.model.policy import Policy
from pawl.rewards.scorer import RewardResources, Scorer
from pawl.rollout import Actor, rollout_row
from pawl.training.packing import Example, pack
from pawl.training.step import Learner
from pawl.types import Group, RewardContext, Turn
from tests import tiny
from tests.agents import frameworks
from tests.playing import END, encoder, row, said

CALL = '<tool_call>{"name": "add", "arguments": {"a": 1}}</tool_call>'
PARAMETERS = {"type": "object", "properties": {"a": {"type": "integer"}}, "required": ["a"]}
TOOLS = [{"type": "function", "function": {"name": "add", "parameters": PARAMETERS}}]


class Parrot:
    """Says what follows the last `say:` in the prompt, up to the end of that message."""

    def __init__(self, tokenizer):
        self._tokenizer, self.requests, self.open = tokenizer, [], set()

    async def sample(self, request):
        self.requests.append(request)
        self.open.add(request.conversation)
        line = self._tokenizer.decode(request.prompt_ids).rpartition("say:")[2].partition("<|end|>")[0]
        if line == "fail":
            raise RunError("The sampler has failed.")
        await asyncio.sleep(1.1 if line == "slowly" else request.seed % 7 / 100)
        ids = (*self._tokenizer.encode(line, add_special_tokens=False), END)[: request.params.max_tokens]
        return Turn(request.prompt_ids, ids, (0.0,) * len(ids), 0, "eos" if ids[-1] == END else "length")

    def forget(self, conversation):
        self.open.discard(conversation)


def play(agent, size=1, requests=None, **limits):
    prompts, endpoint = (
        encoder(max_total_tokens=limits.get("max_total_tokens"), max_completion_length=100),
        AgentEndpoint(agent),
    )
    sampler = Parrot(prompts.renderer.tokenizer)
    actor = Actor(sampler, prompts, endpoint, CustomEnv(use="a.py:f", **limits), "policy", prompts.params, size, 0)

    async def main():
        try:
            return await rollout_row([actor], row(None, name="Ada"), 0)
        finally:
            await endpoint.close()

    (group,) = asyncio.run(main())
    assert not sampler.open
    if requests is not None:
        requests += sampler.requests
    return group.episodes if size > 1 else group.episodes[0]


def user(text):
    return {"role": "user", "content": text}


async def ask(client, *messages, **options):
    listed = [user(one) if isinstance(one, str) else one for one in messages]
    return (await client.chat.completions.create(model="any", messages=listed, **options)).choices[0].message


async def with_a_sub_agent_and_a_summary(client, row):
    first = await ask(client, f"say:{CALL}", tools=TOOLS)
    helpers = await asyncio.gather(*(client.responses.create(model="small", input=f"say:{n}") for n in ("one", "one")))
    result = {"role": "tool", "tool_call_id": first.tool_calls[0].id, "content": helpers[0].output_text}
    second = await ask(client, f"say:{CALL}", first, result, "say:a summary", tools=TOOLS)
    await ask(client, f"So far: {second.content}. say:done, {row['name']}")
    return 0.5


def test_every_call_is_a_turn_and_the_transcript_has_each_message_once():
    episode = play(with_a_sub_agent_and_a_summary)
    assert said(episode.opening) == [("user", f"say:{CALL}")]
    assert said(episode.replies) == [
        ("assistant", CALL),
        *[("user", "say:one"), ("assistant", "one"), ("assistant", "one")],
        *[("tool", "one"), ("user", "say:a summary"), ("assistant", "a summary")],
        *[("user", "So far: a summary. say:done, Ada"), ("assistant", "done, Ada")],
    ]
    first, *_, second, _ = episode.turns
    assert second.prompt_ids[: len(first.prompt_ids + first.sampled_ids)] == first.prompt_ids + first.sampled_ids
    assert (episode.answer, episode.turn_rewards, episode.stop_reason) == ("done, Ada", (None,) * 4 + (0.5,), "eos")


def test_a_sub_agent_and_a_compacted_history_have_the_gradient_of_their_turns_trained_one_by_one():
    policy = Policy(tiny.model())
    adapter, config = tiny.adapter(policy.model), Config(model={"name": "tiny"}, train={"max_grad_norm": 0})
    with torch.no_grad(), policy.using(adapter):
        turns = play(with_a_sub_agent_and_a_summary).turns
        turns = [replace(turn, logprobs=tuple(policy.logprobs([turn], 1.0).tolist())) for turn in turns]
    whole, alone = Example(tuple(turns), (1.0,) * 5), [Example((turn,), (1.0,)) for turn in turns]
    with tiny.gradients() as seen:
        for example in (whole, *alone):
            Learner(policy, adapter, BASE, config).step([example], 1e-3)
    summed = sum(gradient * one.sampled_tokens for gradient, one in zip(seen[1:], alone, strict=True))
    torch.testing.assert_close(seen[0], summed / whole.sampled_tokens, rtol=1e-3, atol=1e-5)
    assert seen[0].abs().max() > 1e-2
    assert pack([whole], 10**6, True)[0].tokens < 0.65 * sum(len(one.sequences[0]) for one in alone)


def test_200_episodes_at_once_keep_their_own_turns_and_a_finished_one_s_key_is_refused():
    keys, everyone = [], asyncio.Barrier(200)

    async def agent(client, row):
        keys.append(client.api_key)
        number = len(keys) - 1
        await everyone.wait()
        http = openai.DefaultAsyncHttpxClient(verify=False, trust_env=False)
        async with openai.AsyncOpenAI(base_url=client.base_url, api_key=client.api_key, http_client=http) as joined:
            replies = await asyncio.gather(ask(client, f"say:{number} a"), ask(joined, f"say:{number} b"))
        assert [reply.content for reply in replies] == [f"{number} a", f"{number} b"]
        if number == 199:
            async with asyncio.timeout(60):
                with pytest.raises(openai.AuthenticationError):
                    while True:
                        await client.with_options(api_key=keys[0]).models.list()
            with pytest.raises(openai.AuthenticationError):
                await ask(client.with_options(api_key=keys[0]), "say:late")
        return number

    episodes, tokenizer = play(agent, size=200), tiny.tokenizer()
    assert sorted(episode.turn_rewards[-1] for episode in episodes) == list(range(200))
    for episode in episodes:
        texts = sorted(tokenizer.decode(turn.sampled_ids[:-1]) for turn in episode.turns)
        assert texts == [f"{episode.turn_rewards[-1]:.0f} {side}" for side in "ab"]


def test_another_process_joins_the_episode_even_if_the_agent_blocks_on_it():
    script = """if True:
        import json, sys, urllib.request as web
        body = json.dumps({"model": "x", "input": "say:from afar"}).encode()
        headers = {"Authorization": "Bearer " + sys.argv[2], "Content-Type": "application/json"}
        web.build_opener(web.ProxyHandler({})).open(web.Request(sys.argv[1] + "responses", body, headers))"""

    async def agent(client, row):
        assert client.base_url.host == "127.0.0.1"
        subprocess.run([sys.executable, "-c", script, str(client.base_url), client.api_key], check=True, timeout=60)

    assert play(agent).answer == "from afar"


def test_blocking_tools_do_not_queue_for_threads():
    everyone = threading.Barrier(50, timeout=60)

    async def agent(client, row):
        await ask(client, "say:hello")
        return await asyncio.to_thread(everyone.wait)

    assert sorted(episode.turn_rewards[0] for episode in play(agent, size=50)) == list(range(50))


def test_the_run_s_settings_govern_sampling_and_equal_calls_get_their_own_seeds():
    async def agent(client, row):
        for _ in range(2):
            await ask(client, "say:hello", temperature=0, top_p=0.1, max_tokens=1, seed=1, presence_penalty=1, stop="x")

    requests = []
    assert play(agent, size=2, requests=requests)[0].answer == "hello"
    assert {(r.params.temperature, r.params.top_p, r.params.max_tokens, r.params.stop_strings) for r in requests} == {
        (1.0, 1.0, 100, ("x",))
    }
    assert len({request.seed for request in requests}) == 4


def calling(text, then=None):
    async def agent(client, row):
        message = await ask(client, f"say:{text}", tools=TOOLS)
        if then:
            await ask(client, f"say:{then}")
        raise ConnectionError(message)

    return agent


async def endless(client, row):
    history = []
    while True:
        history += [user("say:more"), await ask(client, *history, "say:more")]


async def catching(client, row):
    try:
        await endless(client, row)
    except openai.BadRequestError:
        return 1.0


async def compacting(client, row):
    try:
        await endless(client, row)
    except openai.BadRequestError as error:
        assert error.code == "context_length_exceeded"
        await ask(client, "say:shorter")
        return 1.0


async def parsing(client, row):
    json.loads((await ask(client, "say:no JSON")).content)


async def out_of_the_framework_s_turns(client, row):
    model = agents.OpenAIChatCompletionsModel("any", client)
    agent = agents.Agent(name="Clerk", model=model, tools=[agents.function_tool(frameworks.stock)])
    await agents.Runner.run(agent, 'say:<tool_call>{"name": "stock", "arguments": {"colour": "red"}}', max_turns=1)


async def validating(client, row):
    frameworks.Verdict.model_validate_json((await ask(client, "say:{}")).content)


async def with_a_tool_that_is_down(client, row):
    await ask(client, f"say:{CALL}", tools=TOOLS)
    json.loads("")


async def with_a_sibling_that_goes_on(client, row):
    await asyncio.gather(ask(client, "say:slowly"), ask(client, "say:<tool_call>{oops", tools=TOOLS))
    await ask(client, "say:slowly", {"role": "assistant", "content": "slowly"}, "say:on")
    raise KeyError


async def exiting_in_a_task(client, row):
    await ask(client, "say:hello")
    await asyncio.gather(asyncio.to_thread(sys.exit))


async def silent(client, row):
    return 1.0


async def too_long_from_the_start(client, row):
    await ask(client, "a" * 500)


@pytest.mark.parametrize(
    ("agent", "limits", "ending"),
    [
        (calling("<tool_call>{oops"), {}, "policy_error"),
        (calling(CALL.replace("add", "sub")), {}, "policy_error"),
        (calling(CALL.replace("1", '"x"')), {}, "policy_error"),
        (calling(CALL.replace("1", '1, "b": 2')), {}, "policy_error"),
        (calling("a" * 101), {}, "policy_error"),
        (parsing, {}, "policy_error"),
        (out_of_the_framework_s_turns, {}, "policy_error"),
        (endless, {"max_turns": 2}, "max_turns"),
        (catching, {"max_turns": 2}, "max_turns"),
        (endless, {"max_total_tokens": 130}, "max_total_tokens"),
        (compacting, {"max_total_tokens": 130}, None),
        (calling(CALL), {}, "env_error"),
        (calling("<tool_call>{oops", then="put right"), {}, "env_error"),
        (validating, {}, "policy_error"),
        (with_a_sibling_that_goes_on, {}, "policy_error"),
        (with_a_tool_that_is_down, {}, "env_error"),
        (exiting_in_a_task, {}, "env_error"),
        (silent, {}, "env_error"),
        (too_long_from_the_start, {"max_total_tokens": 130}, "env_error"),
    ],
)
def test_only_a_failure_that_the_policy_caused_is_forfeited(agent, limits, ending):
    episode = play(agent, **limits)
    assert (episode.ending, episode.is_forfeited) == (ending, ending not in (None, "env_error"))


@pytest.mark.parametrize(
    ("others", "bounds", "is_held_out", "earned"),
    [
        ([0.3, 0.7, None], None, False, 0.3),
        ([1, 1], None, False, 0),
        ([1, 1], (-1, 1), False, -1),
        ([-3, -3], None, False, -3),
        ([], (0.5, 1), False, 0.5),
        ([0.3, 0.7], (0, 1), True, 0),
    ],
)
def test_a_forfeit_earns_the_group_s_lowest_and_never_ties_with_success(others, bounds, is_held_out, earned):
    forfeited = play(parsing)
    paid = [
        replace(forfeited, ending=None, is_forfeited=False, turn_rewards=(r,), has_env_reward=r is not None)
        for r in others
    ]
    scorer, context = Scorer([EnvReward(range=bounds)], RewardResources()), RewardContext(is_held_out=is_held_out)
    scored = asyncio.run(scorer.score(Group(0, row(), (forfeited, *paid)), context))
    assert [episode.reward for episode in scored.episodes] == [earned, *others]
    assert scored.episodes[0].rewards == {"env": earned}


def test_only_the_agent_s_own_time_counts_against_its_limit():
    async def waiting(client, row):
        await ask(client, "say:slowly")
        await ask(client, "say:slowly")
        await asyncio.sleep(60)

    play(parsing)  # the client's modules load on first use
    episode = play(waiting, max_seconds=2)
    assert (episode.ending, len(episode.turns)) == ("max_seconds", 2)


def test_what_the_agent_must_not_swallow_stops_the_run():
    shared, everyone = [], asyncio.Barrier(3)

    async def swallowing(client, row):
        try:
            await ask(client, "say:fail")
        except Exception:
            return 0.0

    async def with_a_global_client(client, row):
        shared.append(client)
        await everyone.wait()
        await ask(shared[-1], "say:whose?")

    async def returning_text(client, row):
        return (await ask(client, "say:1")).content

    for agent, cause in [
        (swallowing, "has failed"),
        (with_a_global_client, "another episode"),
        (returning_text, "returned '1'"),
    ]:
        with pytest.raises(RunError, match=cause):
            play(agent, size=3)
