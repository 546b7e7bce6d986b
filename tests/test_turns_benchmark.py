import asyncio

from benchmarks import turns


def test_eight_turns_run_their_distinct_tokens_and_separate_prefixes_far_more(base, in_float32, monkeypatch):
    for name in ("GROUP_SIZE", "TURN_TOKENS", "REPLY_WORDS"):
        monkeypatch.setattr(turns, name, 2)
    distinct, sides = asyncio.run(turns.measure(str(base)))
    kept, single, separate = ([cost.tokens for cost in costs] for costs in sides.values())
    assert kept == [distinct, distinct]
    assert all(0.98 * distinct < tokens < 1.02 * distinct for tokens in single)
    assert min(separate) > 3 * distinct
