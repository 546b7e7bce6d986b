import pytest

from pawl.text import after_reasoning, spoken


@pytest.mark.parametrize(
    ("message", "answer"),
    [
        ("<think>a</think>b", "b"),
        ("a</think>b", "b"),
        (" [THINK]a[/THINK]b", "b"),
        ("<seed:think>a</seed:think>b", "b"),
        ("<thinking>a", None),
        ("<|channel>thought\na<channel|>b", "b"),
        ("<|channel>thought\na", None),
        ("<|channel|>analysis<|message|>a<|end|><|start|>assistant<|channel|>final<|message|>b", "b"),
        ("<|channel|>final <|constrain|>json<|message|>b<|end|>", "b"),
        ("<|channel|>analysis<|message|>a", None),
        ("<|START_THINKING|>a<|END_THINKING|>b", "b"),
        ("rude [/thought] fine", "rude [/thought] fine"),
        ('{"note": "[reasoning] x"}', '{"note": "[reasoning] x"}'),
    ],
)
def test_verifiers_judges_and_counterparts_agree_on_what_is_reasoning(message, answer):
    assert (after_reasoning(message), spoken(message)) == (answer, answer or "")
