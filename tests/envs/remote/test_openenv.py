import asyncio
import threading

import pytest

from pawl.errors import InputError, RunError
from pawl.threads import all_of, cancel
from pawl.types import EnvFailure
from tests.envs.remote import environments as kinds
from tests.envs.remote.environments import hosted
from tests.envs.remote.hosts import Flat, case_of, connect, conversation, flat_server, group, right, run, said
from tests.rewards.llm.servers import Response, serving

WRONG = {"pick": 999}


@pytest.fixture(scope="module")
def cases():
    with hosted(kinds.Cases) as host:
        yield host.url


def score_all(env_builder, rows):
    return run(env_builder, all_of(group(env_builder, row, right, WRONG, right) for row in rows))


@pytest.mark.parametrize("capacity", [1, 3])
def test_more_episodes_than_the_server_has_room_for_are_each_scored_on_their_own_problem(capacity):
    with hosted(kinds.Cases, capacity) as host:
        env_builder, splits = connect(host.url, "openenv", num_prompts=12)
        assert env_builder.is_repeatable
        assert score_all(env_builder, splits.train) == [[1, 0, 1]] * 12


def test_a_server_with_room_for_one_does_not_hold_up_the_sampling_of_a_group():
    async def open_many(env_builder, row):
        async with env_builder.open_group(row, 0) as problem:
            return await all_of(problem.new_env(member).reset(row) for member in range(8))

    with hosted(kinds.Cases, 1) as host:
        env_builder, splits = connect(host.url, "openenv")
        assert len(run(env_builder, asyncio.wait_for(open_many(env_builder, splits.train[0]), 30))) == 8


def test_two_processes_take_turns_at_a_server_with_room_for_one(monkeypatch):
    monkeypatch.setattr("pawl.envs.remote.openenv.IDLE_SECONDS", 0.05)

    async def both(worlds, row):
        try:
            return await all_of(group(env_builder, row, right, WRONG) for env_builder in worlds)
        finally:
            await worlds[1].close()

    with hosted(kinds.Cases, 1) as host:
        (one, splits), (other, _) = connect(host.url, "openenv"), connect(host.url, "openenv")
        assert run(one, both([one, other], splits.train[0])) == [[1, 0]] * 2


def test_sessions_that_share_one_environment_are_used_one_at_a_time(caplog):
    shared = kinds.Cases()

    class Shared(kinds.Cases):
        def reset(self, seed=None):
            return shared.reset(seed)

        def step(self, action):
            return shared.step(action)

    with hosted(Shared, 8) as host:
        env_builder, splits = connect(host.url, "openenv", num_prompts=12)
        assert "share their state" in caplog.text
        assert score_all(env_builder, splits.train) == [[1, 0, 1]] * 12


def test_an_action_is_the_last_json_object_outside_the_reasoning(cases):
    env_builder, splits = connect(cases, "openenv", invalid_action_reward=-0.5)
    row = splits.train[0]
    action = f'{{"pick": {case_of(row)}}}'
    answers = {
        f'set {{x}}. Draft: {{"pick": 999}}\n```json\n{action}\n```': 1,
        f'<think>{action}</think>{{"pick": 999}}': 0,
        f"<think>{action}": -0.5,
        "no idea": -0.5,
        '{"pick": "many"}': -0.5,
        '{"choice": 1}': -0.5,
        '{"pick": -1}': -0.5,  # the action's own validator, after which the server hangs up
        '{"pick": "\\ud83d"}': -0.5,
        action: 1,
    }
    assert run(env_builder, group(env_builder, row, *answers)) == list(answers.values())


def test_an_environment_that_raises_or_pays_nothing_leaves_only_that_episode_unscored(cases):
    env_builder, splits = connect(cases, "openenv")
    for _ in range(4):
        raised, unpaid, paid = run(
            env_builder, group(env_builder, splits.train[0], {"pick": 666}, {"pick": 667}, right)
        )
        assert ("an unlucky pick" in raised, "without a reward" in unpaid, paid) == (True, True, 1)


def test_later_observations_go_through_the_tasks_template():
    with hosted(kinds.Sums) as host:
        env_builder, splits = connect(host.url, "openenv", tasks=[{"prompt": "At {{ observation.case }}."}])
        steps = run(env_builder, conversation(env_builder, splits.confirm[1], {"pick": 10}, {"pick": 20}, {"pick": 30}))
    assert [step.messages for step in steps] == [*(({"role": "user", "content": t},) for t in ("At 11.", "At 31.")), ()]
    assert [(step.reward, step.done) for step in steps] == [(None, False), (None, False), (61, True)]


async def with_a_break(env_builder, row, interrupt):
    async with env_builder.open_group(row, 0) as problem:
        env = problem.new_env(0)
        try:
            await env.reset(row)
            await env.step(said({"pick": 10}))
            await asyncio.to_thread(interrupt)
            await env.step(said({"pick": 20}))
            return (await env.step(said({"pick": 30}))).reward
        finally:
            await env.close()


def test_an_episode_is_replayed_whole_after_the_server_restarts():
    with hosted(kinds.Sums) as host:
        env_builder, splits = connect(host.url, "openenv", retries=2)
        assert run(env_builder, with_a_break(env_builder, splits.confirm[1], lambda: (host.stop(), host.start()))) == 61


def test_an_episode_whose_replay_differs_is_unscored():
    with hosted(kinds.NoisySums) as host:
        env_builder, splits = connect(host.url, "openenv", retries=2)
        with pytest.raises(EnvFailure, match="went another way"):
            run(env_builder, with_a_break(env_builder, splits.train[0], lambda: (host.stop(), host.start())))


def test_a_server_that_stays_dead_leaves_episodes_unscored_and_then_stops_the_run():
    with hosted(kinds.Sums) as host:
        env_builder, splits = connect(host.url, "openenv")
        with pytest.raises(EnvFailure, match="connection"):
            run(env_builder, with_a_break(env_builder, splits.train[0], host.stop))
    assert "connection failed" in run(env_builder, group(env_builder, splits.train[0], right))[0]
    with pytest.raises(RunError, match="has stopped answering"):
        run(env_builder, group(env_builder, splits.train[0], right))


def test_the_reply_to_a_cancelled_step_reaches_no_other_episode():
    reached, let_go = threading.Event(), threading.Event()

    class Slow(kinds.Cases):
        def step(self, action):
            if action.pick == 999:
                reached.set()
                let_go.wait(60)
            return super().step(action)

    async def cancelled_then_right(env_builder, row):
        slow = asyncio.create_task(group(env_builder, row, WRONG))
        await asyncio.to_thread(reached.wait, 60)
        await cancel([slow])
        let_go.set()
        return await group(env_builder, row, right, right)

    with hosted(Slow, 1) as host:
        env_builder, splits = connect(host.url, "openenv")
        assert run(env_builder, cancelled_then_right(env_builder, splits.train[0])) == [1, 1]


def test_a_server_that_ignores_the_seed_is_held_while_a_group_is_scored():
    with hosted(kinds.Unseeded, 2) as host:
        env_builder, splits = connect(host.url, "openenv")
        assert not env_builder.is_repeatable
        assert score_all(env_builder, splits.train) == [[1, 0, 1]] * 4


def test_episodes_of_several_turns_need_a_seed():
    with hosted(kinds.UnseededSums) as host, pytest.raises(InputError, match=r"differ in case.*must take `seed`"):
        connect(host.url, "openenv")


def test_problems_that_all_open_alike_are_told_apart_by_seed(caplog):
    with hosted(kinds.HiddenSums) as host:
        env_builder, splits = connect(host.url, "openenv")
        paid = [run(env_builder, conversation(env_builder, row, *[{"pick": 0}] * 3))[-1].reward for row in splits.rows]
    assert paid == [2, 3, 4, 5, 0, 1]
    assert len({row.identity for row in splits.rows}) == 6 and "Every seed opens the same way" in caplog.text


def test_a_field_that_differs_for_one_seed_stays_out_of_the_rows():
    with hosted(kinds.WithNonce) as host:
        found = [connect(host.url, "openenv", tasks=[{"prompt": "{{ observation.case }}"}]) for _ in range(2)]
    assert found[0][0].is_repeatable and found[0][1].hashes() == found[1][1].hashes()


def test_a_tool_style_environment_offers_its_tools_and_is_played_through_calls():
    def call(name, arguments="{}"):
        return f'<tool_call>{{"name": "{name}", "arguments": {arguments}}}</tool_call>'

    with kinds.hosted_vault() as host:
        env_builder, splits = connect(host.url, "openenv", num_prompts=1, eval_size=0)
        (row,) = splits.train
        untyped = "<tool_call><function=enter><parameter=code>100</parameter></function></tool_call>"
        looked, entered = run(env_builder, conversation(env_builder, row, call("peek") + call("smash"), untyped))
        _, gave_up = run(env_builder, conversation(env_builder, row, call("peek"), "I give up."))
        assert run(env_builder, group(env_builder, row, "No.", "<tool_call>{", call("enter", '{"code": 1}'))) == [
            -0.1,
            -0.1,
            0,
        ]
    assert [tool["function"]["name"] for tool in row.tools] == ["peek", "enter"]
    assert looked.messages[0] == {"role": "tool", "content": "The code is 100."}
    assert looked.messages[1]["content"].startswith("Error: ")
    assert (entered.reward, entered.done, gave_up.reward, gave_up.done) == (1, True, None, True)


def test_the_wrong_dialect_is_named(cases):
    with pytest.raises(InputError, match=r"Set env\.use: openenv"):
        connect(cases, "http")
    with flat_server(Flat()) as url, pytest.raises(InputError, match=r"env\.use"):
        connect(url, "openenv")


def test_a_reset_that_raises_names_its_task(cases):
    with pytest.raises(InputError, match=r'env\.tasks\.1\.reset .*task "x".*unsupported operand'):
        connect(cases, "openenv", tasks=[{}, {"reset": {"offset": "x"}}])


def test_the_address_may_be_that_of_the_socket(cases):
    assert len(connect(cases.replace("http", "ws") + "/ws", "openenv")[1].train) == 4


def test_the_key_is_in_no_debug_log(cases, monkeypatch, caplog):
    monkeypatch.setenv("THE_KEY", "a-key-of-the-usual-length")
    with caplog.at_level("DEBUG"):
        connect(cases, "openenv", api_key_env="THE_KEY")
    ours = [record.getMessage() for record in caplog.records if not record.name.startswith("uvicorn")]
    assert ours and not any("a-key-of" in message for message in ours)


def test_a_redirect_is_not_followed(cases):
    moved = Response(status=307, headers={"Location": cases.replace("http", "ws") + "/ws"})
    with serving(lambda _: moved) as server, pytest.raises(InputError, match="HTTP 307"):
        server.RequestHandlerClass.protocol_version = "HTTP/1.1"
        connect(server.url, "openenv")
