import asyncio

from pawl.config.section import ChatSettings
from pawl.rewards.llm import ServerChat
from pawl.text import spoken
from pawl.types import ChatRequest
from tests.rewards.llm.servers import completion, in_turn, serving


def test_a_template_that_opens_the_reasoning_is_pointed_out_and_a_cut_off_reply_is_all_reasoning(caplog):
    async def talk(chat):
        await chat.check(needs_probabilities=False)
        reply = await chat.reply(ChatRequest(({"role": "user", "content": "The word?"},), 4))
        await chat.close()
        return reply

    with serving(in_turn(completion("Easy.</think>Yes"), completion("It is zib", finish_reason="length"))) as server:
        reply = asyncio.run(talk(ServerChat("counterpart", ChatSettings(url=server.url, model="m"))))
    assert "counterpart thinks before it answers" in caplog.text
    assert spoken(reply.text) == ""
