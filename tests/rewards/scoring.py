"""Rows and groups written in a line, and scored the way a job scores them."""

from pawl import threads
from pawl.rewards.functions import describe
from pawl.rewards.scorer import RewardResources, Scorer
from pawl.types import Episode, Group, RewardContext, Row, TrainerState, Turn

OPENING = ({"role": "system", "content": "Be brief."}, {"role": "user", "content": "Question?"})


def row(is_text=True, **values):
    return Row(values, "train.csv:212", OPENING, is_text)


def group(answers, **values):
    """Each character of an answer is a token."""

    def episode(answer):
        turn = Turn((1,), tuple(map(ord, answer)), (0.0,) * len(answer), 0, "eos")
        return Episode(OPENING, ({"role": "assistant", "content": answer},), (turn,))

    return Group(0, row(**values), tuple(map(episode, answers)))


def scorer(*rewards):
    specs, functions = describe(rewards)
    return Scorer(specs, RewardResources(functions))


def score(rewards, answers, **values):
    with scorer(*rewards) as scoring:
        return threads.run(
            scoring.score(group(answers, **values), RewardContext(TrainerState(global_step=3, max_steps=12)))
        )


def totals(rewards, answers, **values):
    return [episode.reward for episode in score(rewards, answers, **values).episodes]
