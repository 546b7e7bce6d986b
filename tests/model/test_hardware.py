import pytest
import torch

from pawl.errors import InputError
from pawl.model.hardware import choose_device


@pytest.fixture
def two_gpus(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)


@pytest.mark.parametrize(
    ("setting", "rank", "expected"),
    [
        ("auto", "1", "cuda:1"),
        ("cuda", "1", "cuda:1"),
        ("cuda:0", "1", "cuda:0"),
        ("cpu", "5", "cpu"),
        ("auto", "", "cuda"),
        ("auto", "-1", "cuda"),  # some launchers' way to say that there is one process
    ],
)
def test_each_process_takes_the_gpu_of_its_local_rank(two_gpus, monkeypatch, setting, rank, expected):
    monkeypatch.setenv("LOCAL_RANK", rank)
    assert choose_device(setting) == torch.device(expected)


def test_more_processes_than_gpus_are_refused(two_gpus, monkeypatch):
    monkeypatch.setenv("LOCAL_RANK", "2")
    with pytest.raises(InputError, match="one process for each GPU"):
        choose_device("auto")
