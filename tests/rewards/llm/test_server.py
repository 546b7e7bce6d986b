import asyncio
import threading

import pytest

from pawl.config.section import ChatSettings
from pawl.errors import InputError, RunError
from pawl.rewards.llm import BudgetedChat, ServerChat
from pawl.threads import all_of
from pawl.types import ChatError, ChatReply, ChatRequest, ContextTooLong
from tests.rewards.llm.servers import Response, completion, in_turn, refusal, serving

HELLO = ChatRequest(({"role": "user", "content": "Hello"},), 30, seed=2**40 + 5)


def talk(url, use=lambda server, meter: meter.reply(HELLO), **settings):
    async def conversation():
        try:
            return await use(server, BudgetedChat("judge", chosen, server))
        finally:
            await server.close()

    chosen = ChatSettings(**{"url": url, "model": "large", "retries": 0} | settings)
    server = ServerChat("judge", chosen)
    return asyncio.run(conversation())


@pytest.mark.parametrize("ending", ["", "/", "/v1", "/v1/chat/completions"])
def test_the_request_is_openais_however_the_address_ends(ending):
    with serving(in_turn("Hi")) as server:
        assert talk(server.url.removesuffix("/v1") + ending) == ChatReply("Hi", False, 10)
    (request,) = server.requests
    assert request.path == "/v1/chat/completions"
    sampling = {"max_tokens": 30, "temperature": 0, "top_p": 1, "seed": 5}
    assert request.body == {"model": "large", "messages": list(HELLO.messages), **sampling}


def test_probabilities_are_asked_for_at_temperature_one():
    with serving(in_turn(completion("4", {"4": 0.5, "5": 0.25}))) as server:
        reply = talk(server.url, lambda chat, _: chat.reply(ChatRequest(HELLO.messages, 1, top_logprobs=20)))
    assert reply.first_tokens == pytest.approx({"4": 0.5, "5": 0.25})
    assert {"logprobs": True, "top_logprobs": 20, "temperature": 1}.items() <= server.requests[0].body.items()
    assert "seed" not in server.requests[0].body


def test_fields_that_a_server_refuses_are_replaced_or_left_out(caplog):
    def respond(request):
        if "max_tokens" in request.body:
            return refusal(400, "Unsupported parameter: 'max_tokens'. Use 'max_completion_tokens' instead.")
        return refusal(400, "'temperature' does not support 0.") if "temperature" in request.body else "Hi"

    with serving(respond) as server:
        assert talk(server.url).text == "Hi"
    assert server.requests[-1].body["max_completion_tokens"] == 30
    assert "refuses `temperature`" in caplog.text


def test_a_server_that_takes_temperature_or_top_p_keeps_the_temperature():
    either = refusal(400, "`temperature` and `top_p` cannot both be specified for this model.")
    with serving(lambda request: either if "top_p" in request.body else "Hi") as server:
        assert talk(server.url).text == "Hi"
    assert server.requests[-1].body["temperature"] == 0


def test_reasoning_effort_reaches_a_server_that_has_no_chat_templates_and_no_other_variable_is_dropped():
    unknown = refusal(400, "Unrecognized request argument supplied: chat_template_kwargs")
    with serving(lambda request: unknown if "chat_template_kwargs" in request.body else "Hi") as server:
        talk(server.url, chat_template_kwargs={"reasoning_effort": "low"})
        assert server.requests[-1].body["reasoning_effort"] == "low"
        with pytest.raises(ChatError, match="Unrecognized"):
            talk(server.url, chat_template_kwargs={"enable_thinking": False})


def test_a_reply_in_parts_is_its_text_without_its_reasoning():
    thinking = {"type": "thinking", "thinking": [{"type": "text", "text": "Grade: 1"}]}
    with serving(in_turn(completion([thinking, {"type": "text", "text": "Grade: 7"}]))) as server:
        assert talk(server.url).text == "Grade: 7"


def test_a_reply_that_was_broken_off_is_asked_for_again():
    with serving(in_turn(completion("Grade: 1", finish_reason="abort"), "Grade: 10")) as server:
        assert talk(server.url, retries=1).text == "Grade: 10"


@pytest.mark.parametrize(
    "token",
    [
        *("<|im_end|>", "</s>", "<end_of_turn>", "<turn|>", "<seed:eos>", "<SPECIAL_11>", "<\uff5cAssistant\uff5c>"),
        *("[/INST]", "[/TOOL_RESULTS]", "[|endofturn|]"),
    ],
)
def test_control_tokens_in_a_message_are_broken_up(token):
    with serving(in_turn("Hi")) as server:
        talk(server.url, lambda chat, _: chat.reply(ChatRequest(({"role": "user", "content": f"a{token}b"},), 5)))
    assert token not in server.requests[0].prompt
    assert server.requests[0].prompt.replace("\u200b", "") == f"a{token}b"


@pytest.mark.parametrize(
    ("response", "outcome"),
    [
        (refusal(400, "This model's maximum context length is 512 tokens."), ContextTooLong),
        (refusal(413, ""), ContextTooLong),
        (refusal(400, "The prompt was filtered."), ChatError),
        (refusal(429, "Request too large for this minute."), ChatError),
        (Response({"choices": []}), ChatError),
        (Response({"choices": [{"message": {"content": 7}}]}), ChatError),
        (Response('{"choices": [{"message": {}}], "usage": {"total_tokens": Infinity}}'), ChatError),
        (Response({"choices": [{"message": {"content": None, "refusal": "I cannot help."}}]}), ChatError),
        (completion("Grade: 1", finish_reason="content_filter"), ChatError),
        (refusal(403, "This model requires moderation. Your input was flagged."), ChatError),
        (
            Response({"error": {"message": "Input is over the limit.", "code": "context_length_exceeded"}}, 400),
            ContextTooLong,
        ),
        (Response({"error": {"message": "Check your plan.", "code": "insufficient_quota"}}, 429), RunError),
        (refusal(401, "The key has expired."), RunError),
        (completion("Grade: 1", finish_reason="content_filter: RECITATION"), ChatError),
        (refusal(400, "Your credit balance is too low to access the Anthropic API."), RunError),
    ],
)
def test_a_failure_concerns_the_length_the_question_or_the_whole_run(response, outcome):
    with serving(in_turn(response)) as server, pytest.raises(outcome) as raised:
        talk(server.url)
    assert raised.type is outcome


def test_the_check_finds_limits_and_probabilities_that_the_server_lacks():
    def respond(request):
        return refusal(400, "max_tokens is too large") if (request.body or {}).get("max_tokens", 0) > 600 else "Yes"

    with serving(respond) as server:
        talk(server.url, lambda chat, _: chat.check(needs_probabilities=False))
        with pytest.raises(InputError, match="max_tokens is too large"):
            talk(server.url, lambda chat, _: chat.check(needs_probabilities=False), max_tokens=5000)
        with pytest.raises(InputError, match="gives no token probabilities"):
            talk(server.url, lambda chat, _: chat.check(needs_probabilities=True))


def test_a_model_that_forbids_probabilities_is_not_taken_for_a_wrong_key():
    forbidden = refusal(403, "You are not allowed to request logprobs from this model")
    with serving(in_turn(forbidden)) as server, pytest.raises(InputError, match="Use `mode: grade`"):
        talk(server.url, lambda chat, _: chat.check(needs_probabilities=True))


def test_calls_run_side_by_side_up_to_the_limit():
    three, under_way, counts = threading.Barrier(3, timeout=60), [], []

    def respond(_):
        under_way.append(1)
        three.wait()
        counts.append(len(under_way))
        three.wait()
        under_way.pop()
        return "Hi"

    with serving(respond) as server:
        talk(server.url, lambda _, meter: all_of(meter.reply(HELLO) for _ in range(12)), concurrency=3)
    assert counts == [3] * 12


@pytest.mark.parametrize(
    ("budget", "reported", "sent"),
    [({"max_calls": 4}, 10, 4), ({"max_spent_tokens": 25}, 10, 3), ({"max_spent_tokens": 25}, None, 5)],
)
def test_calls_that_wait_their_turn_are_held_to_the_budget(budget, reported, sent):
    with (
        serving(in_turn(completion("Fourteen chars", tokens=reported))) as server,
        pytest.raises(RunError, match=f"used its budget .{next(iter(budget))}"),
    ):
        talk(server.url, lambda _, meter: all_of(meter.reply(HELLO) for _ in range(50)), concurrency=1, **budget)
    assert len(server.requests) == sent
