"""Written answers as the turns that a model would have had to sample to give them."""

from collections.abc import Iterator, Sequence

from pawl.config.settings import ModelConfig
from pawl.episode import Message, Tokens, Tools, Turn
from pawl.model.renderer import Renderer
from pawl.model.trie import shared_length


class Imitator:
    def __init__(self, renderer: Renderer, settings: ModelConfig) -> None:
        self._renderer, self._tokenizer = renderer, renderer.tokenizer
        options = settings.chat_template_kwargs | {"add_generation_prompt": False}
        finished = settings.model_copy(update={"chat_template_kwargs": options})
        self._finished = Renderer(renderer.tokenizer, finished, now=renderer.now)
        exchange = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": "Hello"}]
        as_written = self._finished.encode(exchange) if renderer.has_template else ()
        ends = [self._tokenizer.eos_token_id, *(token for token in as_written if token in renderer.stop_ids)]
        self._end: Tokens = () if ends[-1] is None else (ends[-1],)

    def turns(self, opening: Sequence[Message], replies: Sequence[Message], tools: Tools = ()) -> Iterator[Turn]:
        """Each assistant turn in the context that sampling would give it, so a template may drop earlier reasoning."""
        messages, last = list(opening), None
        for reply in replies:
            if reply["role"] == "assistant":
                renderer = self._renderer
                prompt = renderer.continued(last, messages, tools) if last else renderer.encode(messages, tools)
                answer = self._as_templated(messages, reply, tools) or self._as_written(prompt, reply["content"])
                yield (last := Turn(prompt, answer, (), 0, "eos"))
            messages.append(reply)

    def _as_templated(self, messages: Sequence[Message], reply: Message, tools: Tools) -> Tokens | None:
        """What the template adds for `reply`, up to the token that ends the turn. It may spell out a tool call."""
        if not self._renderer.has_template:
            return None
        prompt, whole = self._renderer.encode(messages, tools), self._finished.encode([*messages, reply], tools)
        shared = shared_length(prompt, whole)
        # The prompt's last characters and the answer's first may have become one token.
        seam = self._tokenizer.decode(prompt[shared:])
        for end in range(shared, min(len(whole), len(prompt) + 4)):
            if (spelt := self._tokenizer.decode(whole[shared:end])).startswith(seam):
                answer = (*self._renderer.encode_content(spelt[len(seam) :]), *whole[end:])
                stop = next((index for index, token in enumerate(answer) if token in self._renderer.stop_ids), None)
                return answer + self._end if stop is None else answer[: stop + 1]
        return None

    def _as_written(self, prompt: Tokens, content: str) -> Tokens:
        return self._renderer.encode_content(content.removeprefix(self._renderer.answer(prompt, ()))) + self._end
