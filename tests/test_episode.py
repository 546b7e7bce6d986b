import pytest

from pawl.episode import after_reasoning, spoken


@pytest.mark.parametrize(
    ("message", "answer"),
    [
        ("<think>a</think>b", "b"),
        ("a</think>b", "b"),
        (" [THINK]a[/THINK]b", "b"),
        ("<seed:think>a</seed:think>b", "b"),
        ("<thinking>a", None),
        ("rude [/thought] fine", "rude [/thought] fine"),
        ('{"note": "[reasoning] x"}', '{"note": "[reasoning] x"}'),
    ],
)
def test_verifiers_judges_and_counterparts_agree_on_what_is_reasoning(message, answer):
    assert (after_reasoning(message), spoken(message)) == (answer, answer or "")
