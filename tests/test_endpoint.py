import asyncio
import time
from email.utils import formatdate

import pytest

from pawl import endpoint
from pawl.endpoint import Endpoint, Refused, Unavailable
from pawl.errors import InputError
from tests.rewards.llm.servers import HANG_UP, STALL, Response, in_turn, refusal, serving

GOOD = Response({"value": 7})


@pytest.fixture(autouse=True)
def pauses(monkeypatch):
    """What each retry would have waited."""
    asked, sleep = [], asyncio.sleep

    async def noted(seconds):
        asked.extend([seconds] if seconds else [])
        await sleep(0)

    monkeypatch.setattr(asyncio, "sleep", noted)
    return asked


def call(server, retries=0, key=None, timeout=60):
    async def once():
        try:
            return await target.call("/thing", {}, read=lambda reply: reply["value"], retries=retries)
        finally:
            await target.close()

    target = Endpoint(server.url, key, timeout)
    return asyncio.run(asyncio.wait_for(once(), timeout + 10))


@pytest.mark.parametrize(
    "fault", [refusal(429, "slow"), refusal(503, "busy"), Response("<html>"), Response({"other": 1}), HANG_UP]
)
def test_a_passing_fault_is_tried_again(fault):
    with serving(in_turn(fault, fault, GOOD)) as server:
        assert call(server, retries=2) == 7
    with serving(in_turn(fault, fault, GOOD)) as server, pytest.raises(Unavailable):
        call(server, retries=1)


def test_a_refusal_is_final():
    with serving(in_turn(refusal(400, "No such thing."), GOOD)) as server, pytest.raises(Refused, match="No such"):
        call(server, retries=3)


@pytest.mark.parametrize(
    ("header", "least", "most"),
    [("17", 17, 17), ("date", 40, 100), ("1e9", 300, 300), ("nan", 2, 2.5), ("soon", 2, 2.5), ("-3", 2, 2.5)],
)
def test_retry_after_is_honoured_within_reason(pauses, header, least, most):
    header = formatdate(time.time() + 100, usegmt=True) if header == "date" else header
    with serving(in_turn(refusal(429, "slow", Retry_After=header), GOOD)) as server:
        call(server, retries=1)
    assert least <= pauses[0] <= most


def test_milliseconds_come_first_and_a_date_without_a_zone_is_in_utc(pauses, monkeypatch):
    date = time.asctime(time.gmtime(time.time() + 100))
    faults = [refusal(429, "slow", retry_after_ms="2500", Retry_After="9"), refusal(503, "busy", Retry_After=date)]
    try:
        with monkeypatch.context() as patch, serving(in_turn(*faults, GOOD)) as server:
            patch.setenv("TZ", "JST-9")
            time.tzset()
            call(server, retries=2)
    finally:
        time.tzset()
    assert pauses[0] == 2.5 and 40 <= pauses[1] <= 100


@pytest.mark.parametrize("headers", [{}, {"Retry_After": "1"}])
def test_the_default_retries_outlast_a_limit_of_a_minute(pauses, headers):
    with serving(lambda _: GOOD if sum(pauses) > 60 else refusal(429, "slow", **headers)) as server:
        assert call(server, retries=5) == 7


def test_pauses_grow_up_to_half_a_minute(pauses, monkeypatch):
    monkeypatch.setattr("random.uniform", lambda low, high: high)
    with serving(in_turn(refusal(500, "down"))) as server, pytest.raises(Unavailable, match="HTTP 500: down"):
        call(server, retries=8)
    assert pauses == [0.5, 1, 2, 4, 8, 16, 30, 30]


def test_a_stalled_server_times_out():
    with serving(in_turn(STALL)) as server, pytest.raises(Unavailable, match=r"no reply within 0\.05 s"):
        call(server, timeout=0.05)


def test_an_endless_reply_is_given_up(monkeypatch):
    monkeypatch.setattr(endpoint, "MAX_REPLY_BYTES", 1000)
    with serving(in_turn(Response("x" * 2000))) as server, pytest.raises(Unavailable, match="the reply was over"):
        call(server)


@pytest.mark.parametrize("key", ["short", "sk-a-key-of-the-usual-length"])
@pytest.mark.parametrize("status", [200, 401, 500])
def test_a_key_that_the_server_repeats_is_masked(monkeypatch, key, status):
    monkeypatch.setenv("THE_KEY", f"{key}\n")
    with (
        serving(lambda request: refusal(status, f"Bad: {request.headers['Authorization']}")) as server,
        pytest.raises((Refused, Unavailable), match=r"Bad: Bearer \*\*\*"),
    ):
        call(server, key="THE_KEY")
    assert server.requests[0].headers["Authorization"] == f"Bearer {key}"


def test_a_redirect_is_not_followed_with_the_key():
    with (
        serving(in_turn(GOOD)) as other,
        serving(in_turn(refusal(307, "Moved", Location=other.url))) as server,
        pytest.raises(Refused),
    ):
        call(server)
    assert not other.requests


def test_a_missing_key_names_its_variable(monkeypatch):
    monkeypatch.delenv("THE_KEY", raising=False)
    with pytest.raises(InputError, match="THE_KEY holds no key"):
        Endpoint("http://127.0.0.1", "THE_KEY", None)
