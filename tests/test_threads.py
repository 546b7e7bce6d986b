import asyncio

import pytest

from pawl.threads import ModelThread, all_of, cancel, on_calling_thread, on_daemon_thread, run, to_the_end


def test_jobs_that_are_cancelled_all_finish_cleaning_up():
    closed = []

    async def job(number):
        try:
            await asyncio.Event().wait()
        finally:
            for _ in range(3 * number):
                await asyncio.sleep(0)
            closed.append(number)

    async def main():
        outer = asyncio.create_task(all_of(all_of(map(job, half)) for half in (range(4), range(4, 8))))
        await asyncio.sleep(0.01)
        await cancel([outer])

    asyncio.run(main())
    assert closed == list(range(8))


def test_a_failure_ends_the_jobs_before_it_and_is_what_is_raised():
    async def fail():
        raise KeyError

    with pytest.raises(KeyError):
        asyncio.run(all_of([asyncio.sleep(0), asyncio.Event().wait(), fail()]))


def test_saving_on_the_way_out_survives_further_cancellations():
    async def main():
        saving = asyncio.create_task(to_the_end(asyncio.sleep(0.01, "saved")))
        for _ in range(3):
            await asyncio.sleep(0)
            saving.cancel()
        return await saving

    assert asyncio.run(main()) == "saved"


@pytest.mark.parametrize("start", [run, asyncio.run])
def test_a_stop_iteration_on_any_thread_is_an_error_and_not_an_endless_wait(start):
    async def main():
        with ModelThread() as model_thread:
            for on_a_thread in (model_thread, on_calling_thread, on_daemon_thread):
                with pytest.raises(RuntimeError, match="StopIteration"):
                    await asyncio.wait_for(on_a_thread(iter(()).__next__), 10)

    start(main())
