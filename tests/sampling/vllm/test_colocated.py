"""When vLLM sleeps, which no CPU shows: there it cannot. test_contract.py has the real engine."""

import asyncio
import sys
from dataclasses import make_dataclass
from functools import partial
from unittest.mock import Mock

import pytest

from pawl.errors import RunError
from pawl.sampling.vllm.colocate import Colocated, LocalVllm
from pawl.sampling.vllm.sampler import Completion, sample_turn
from pawl.threads import ModelThread, all_of
from pawl.types import Request, SamplingParams


class Diary:
    """It ends one answer at each step."""

    context = 100

    def __init__(self):
        self.events, self.running = [], []

    def step(self, arrivals, abandoned):
        self.events.append("step")
        self.running = [key for key in [*self.running, *(arrival[0] for arrival in arrivals)] if key not in abandoned]
        return {self.running.pop(): Completion([5], [-1.0], [{}])} if self.running else {}

    def sleep(self):
        self.events.append("sleep")


def play(vllm, use):
    async def main():
        with ModelThread() as model_thread:
            backend = Colocated(vllm, "raw", model_thread)

            def sample(conversation=None):
                request = Request((1,), SamplingParams(1), "policy", 0, conversation=conversation)
                return backend.run(partial(sample_turn, request=request, version=0, decode=str), request, None)

            await use(backend, sample)
            await model_thread(vllm.events.append, "train")

    asyncio.run(main())
    return vllm.events


def test_it_sleeps_once_the_batch_is_done_and_before_the_trainer_starts():
    assert play(Diary(), lambda _, sample: all_of([sample(), sample()])) == ["step", "step", "sleep", "train"]


def test_it_stays_awake_between_the_turns_of_a_dialogue():
    async def episode(backend, sample):
        await sample("talk")
        await asyncio.sleep(0.01)
        await sample("talk")
        backend.forget("talk")

    events = play(Diary(), lambda backend, sample: all_of([episode(backend, sample)]))
    assert events == ["step", "step", "sleep", "train"]


def test_a_failure_of_the_engine_reaches_every_request_from_then_on():
    async def use(_, sample):
        for outcome in [*await asyncio.gather(sample(), sample(), return_exceptions=True)]:
            assert isinstance(outcome, RunError)
        await sample()

    broken = Diary()
    broken.step = lambda *_: 1 / 0
    with pytest.raises(RunError, match="vLLM failed: division by zero"):
        play(broken, use)


@pytest.fixture
def engine(monkeypatch):
    """It notes the calls that reach vLLM's library, on a platform that can sleep."""
    library = Mock(EngineArgs=make_dataclass("EngineArgs", []))
    library.platforms.current_platform.is_sleep_mode_available.return_value = True
    monkeypatch.setitem(sys.modules, "vllm", library)
    monkeypatch.setitem(sys.modules, "vllm.platforms", library.platforms)
    monkeypatch.setattr("os.environ", {})
    return library.LLM.return_value.llm_engine


def test_it_is_woken_before_it_is_shut_down(engine):
    LocalVllm({}).close()
    assert [name for name, *_ in engine.method_calls] == ["sleep", "wake_up", "engine_core.shutdown"]


def test_it_is_left_asleep_if_there_is_no_room_to_wake(engine, caplog):
    engine.wake_up.side_effect = RuntimeError("CUDA Error: out of memory")
    LocalVllm({}).close()
    assert [name for name, *_ in engine.method_calls] == ["sleep", "wake_up"]
    assert "left asleep: CUDA Error: out of memory" in caplog.text
