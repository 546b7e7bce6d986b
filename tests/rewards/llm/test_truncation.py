import pytest

from pawl.types import ChatRequest, ContextTooLong
from tests.rewards.llm.servers import completion, refusal, serving
from tests.rewards.llm.test_server import talk


def counting(read):
    """A server with a token for every three letters of a word, which reads `read(tokens)` of them."""

    def respond(request):
        tokens = 9 + sum(-(-len(word) // 3) for word in request.prompt.split())
        if (counted := read(tokens)) is None:
            return refusal(400, "The maximum context length is 1000.")
        response = completion("Grade: 7")
        response.body["usage"]["prompt_tokens"] = counted
        return response

    return respond


def outcomes(server, lengths):
    async def ask_each(chat, _):
        await chat.check(needs_probabilities=False)
        found = []
        for words in lengths:
            try:
                await chat.reply(ChatRequest(({"role": "user", "content": "parcel " * words},), 30))
                found.append("whole")
            except ContextTooLong:
                found.append("cut")
        return found

    return talk(server.url, ask_each)


@pytest.mark.parametrize(
    "read",
    [
        pytest.param(lambda tokens: min(tokens, 1000), id="to its context"),
        pytest.param(lambda tokens: tokens if tokens <= 1000 else 502, id="to half of it"),
        pytest.param(lambda tokens: tokens if tokens <= 1000 else None, id="never"),
    ],
)
def test_a_prompt_that_the_server_cut_is_too_long_however_little_was_lost(read):
    with serving(counting(read)) as server:
        found = outcomes(server, [10, 510, 300, 490, 510, 5000, 200])
    assert found == ["whole", "cut", "whole", "whole", "cut", "cut", "whole"]


def test_only_a_prompt_that_is_the_longest_so_far_costs_a_further_request():
    with serving(counting(lambda tokens: tokens)) as server:
        assert set(outcomes(server, [400, 300, 400, 410, 20])) == {"whole"}
    assert len(server.requests) == 1 + 5 + 1


def test_a_server_that_does_not_count_is_believed():
    with serving(counting(lambda _: 300)) as server:
        assert outcomes(server, [10, 5000]) == ["whole"] * 2
