import json
from dataclasses import replace

import pytest

import pawl
from pawl.config.envs import ToolsEnv
from pawl.config.schema import ModelConfig
from pawl.envs.single import RowEnvBuilder, Single
from pawl.errors import InputError
from pawl.model.renderer import SftTokenizer
from pawl.types import Step
from tests.model.test_turn_rendering import OPENING, renderer
from tests.playing import FORGETFUL, play, row, said
from tests.projects import GATE_OFF, lines

PROMPT = "data.prompt=" + json.dumps(
    [{"role": "user", "content": "{{ text }}"}, {"role": "assistant", "content": "Sure:"}]
)


def prefilled(text):
    return [*OPENING, {"role": "assistant", "content": text, "prefix": True}]


def test_a_last_assistant_turn_is_refused_unless_it_is_declared_a_prefill(project):
    with pytest.raises(InputError, match=r"set data\.prefill: true"):
        pawl.check(project, PROMPT)
    assert pawl.check(project, PROMPT, "data.prefill=true").first_prompt.endswith("<|end|><|start|>assistant\nSure:")


def test_pawl_s_rewards_see_the_whole_answer_and_those_for_trl_and_verl_only_what_was_sampled(project):
    seen = {}

    @pawl.reward
    def own(completion):
        seen["own"] = completion
        return len(completion)

    def for_trl(prompts, completions):
        seen["prompt"], seen["trl"] = prompts[-1][-1], completions[-1][0]["content"]
        return [0] * len(completions)

    def for_verl(solution_str):
        seen["verl"] = solution_str
        return 0

    settings = (PROMPT, "data.prefill=true", "train.max_steps=1", "train.prompts_per_step=1", *GATE_OFF)
    run = pawl.train(project, *settings, rewards=[own, for_trl, for_verl])
    assert seen["own"] == "Sure:" + seen["trl"] == "Sure:" + seen["verl"]
    assert seen["prompt"] == {"role": "assistant", "content": "Sure:"}
    last = lines(run.run_dir / "rollouts.jsonl")[-1]
    assert last["messages"][last["opening"] :] == [{"role": "assistant", "content": seen["own"]}]
    assert run.history[0]["trained_tokens"] <= 8 * 4 and pawl.sample(run.run_dir, "Hello").trained.startswith("Sure:")


@pytest.mark.parametrize("text", ["<think>First", "First"])
def test_reasoning_is_opened_once_if_both_the_template_and_the_prefill_do(text):
    rendering = renderer(FORGETFUL)
    assert rendering.text(prefilled(text)).endswith("assistant\n<think>First")
    assert rendering.begun(prefilled(text)) == "<think>First"


def test_only_the_first_turn_has_the_prefill_in_episodes_and_in_demonstrations():
    class Twice(Single):
        async def step(self, message):
            return Step(done=True) if message["content"] == "two" else Step(({"role": "user", "content": "More"},))

    limits, problem = ToolsEnv(tools=["a.py:f"]), replace(row(), messages=tuple(prefilled("Sure:")))
    (episode,) = play(RowEnvBuilder(lambda *_: Twice()), limits, [" one", "two"], problem)
    assert said(episode.replies) == [("assistant", "Sure: one"), ("user", "More"), ("assistant", "two")]
    first, second = episode.turns
    assert second.prompt_ids[: len(first.prompt_ids + first.sampled_ids)] == first.prompt_ids + first.sampled_ids
    imitated = SftTokenizer(renderer(), ModelConfig(name="tiny")).turns(problem.messages, episode.replies)
    assert [(turn.prompt_ids, turn.sampled_ids) for turn in imitated] == [
        (t.prompt_ids, t.sampled_ids) for t in episode.turns
    ]
