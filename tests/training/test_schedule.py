import pytest

from pawl.config.schema import TrainConfig
from pawl.training.step_size import step_size
from pawl.types import AutoRate


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, [1, 1, 1, 1]),
        ({"lr_scheduler_type": "linear"}, [1, 0.75, 0.5, 0.25]),
        ({"lr_scheduler_type": "cosine", "warmup_ratio": 0.25}, [0.5, 1, 0.75, 0.25]),
        ({"warmup_steps": 3, "warmup_ratio": 0.25}, [0.25, 0.5, 0.75, 1]),
        ({"lr_scheduler_type": "linear", "warmup_steps": 4}, [0.2, 0.4, 0.6, 0.8]),
    ],
)
def test_the_rate_rises_then_follows_its_shape(settings, expected):
    config = TrainConfig(learning_rate=1, **settings)
    assert [step_size(config, step, 4, AutoRate()).learning_rate for step in (1, 2, 3, 4)] == pytest.approx(expected)
