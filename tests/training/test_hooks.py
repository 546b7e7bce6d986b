import pytest
import torch

import pawl
from pawl.errors import InputError, RunError
from tests import tiny
from tests.projects import GATE_OFF, lines, manifest, outcome

HOOKS = """
def stop_at_two(line):
    return line["step"] == 2

def centred(rewards):
    return [reward - sum(rewards) / len(rewards) for reward in rewards]

def reinforce(logp, advantage):
    return -advantage * logp, {"surprise": -logp}
"""


def test_callbacks_see_each_line_and_only_true_stops_the_run_which_is_still_gated(project):
    seen = []

    async def stop(line):
        return torch.tensor(line["step"]) >= 3

    def chatty(line):
        line.clear()
        return 12

    run = pawl.train(project, "run.merge=false", callbacks=[chatty, seen.append, stop])
    assert seen == run.history == lines(run.run_dir / "metrics.jsonl") and len(seen) == 3
    assert run.verdict and 'callback "stop"' in manifest(run.run_dir)["stopped"]
    assert [line["step"] for line in pawl.train(project, *GATE_OFF, resume=True).history] == list(range(1, 9))


def test_a_config_names_all_three_and_they_can_spell_out_a_built_in_method(project):
    (project.parent / "hooks.py").write_text(HOOKS)
    named = "callbacks: 'hooks.py:stop_at_two', advantage: 'hooks.py:centred', loss: 'hooks.py:reinforce', audit"
    with tiny.gradients() as seen:
        pawl.train(project, *GATE_OFF, "train.scale_rewards=none", "train.max_steps=1", "run.name=built-in")
        project.write_text(project.read_text().replace("audit", named))
        run = pawl.train(project, *GATE_OFF)
    torch.testing.assert_close(seen[1], seen[0], atol=1e-6, rtol=1e-3)
    assert len(run.history) == 2 and run.history[0]["logged/surprise"] == pytest.approx(run.history[0]["entropy"], 1e-3)


def test_an_advantage_gets_only_scores_and_a_loss_also_gets_tied_groups_and_the_reference(project):
    def half_scored(completions, **_):
        return [0.25, None] * (len(completions) // 2)

    def away(logp, reference_logp):
        return logp - reference_logp

    settings = (project, *GATE_OFF, "train.max_steps=2")
    run = pawl.train(*settings, rewards=[half_scored], advantage=lambda rewards: list(range(len(rewards))))
    assert [line["advantage"] for line in lines(run.run_dir / "rollouts.jsonl")[:8]] == [
        0,
        None,
        1,
        None,
        2,
        None,
        3,
        None,
    ]
    first, second = pawl.train(*settings, "run.name=tied", rewards=[half_scored], loss=away).history
    assert first["grad_norm"] and first["loss"] == pytest.approx(0, abs=1e-5) != second["loss"]


def test_a_run_with_a_failing_callback_resumes_exactly_and_needs_its_loss_again(project):
    def failing(line):
        assert line["step"] < 2

    def loss(log_ratio, advantage, **_):
        return -log_ratio.exp() * advantage

    settings = (project, *GATE_OFF, "train.max_steps=4")
    with pytest.raises(RunError, match=r'test_hooks.py:\d+  The callback "failing" raised AssertionError'):
        pawl.train(*settings, callbacks=[failing], loss=loss)
    with pytest.raises(InputError, match="Pass it again in loss="):
        pawl.train(*settings, resume=True)
    resumed = pawl.train(*settings, resume=True, loss=loss)
    assert outcome(resumed.run_dir) == outcome(pawl.train(*settings, "run.name=whole", loss=loss).run_dir)


@pytest.mark.parametrize(
    ("hook", "kind", "cause"),
    [
        ({"callbacks": [lambda: None]}, InputError, "must take one argument"),
        ({"loss": lambda logprobs: logprobs}, InputError, "It can take logp, old_logp"),
        ({"loss": "absent.py:loss"}, InputError, "no such file"),
        ({"loss": lambda logp: logp.mean()}, RunError, "a value for each token"),
        ({"loss": lambda advantage: advantage}, RunError, "no gradient"),
        ({"advantage": lambda rewards: rewards[1:]}, RunError, "a finite number for each"),
        ({"advantage": lambda rewards: torch.tensor(rewards) / 0}, RunError, "a finite number for each"),
        ({"advantage": lambda rewards: 1 / 0}, RunError, "raised ZeroDivisionError"),
    ],
)
def test_a_wrong_hook_is_explained(project, hook, kind, cause):
    with pytest.raises(kind, match=cause):
        pawl.train(project, *GATE_OFF, **hook)
