"""From a request's text or messages to tokens."""

import inspect
from functools import lru_cache

from pawl.config.settings import ModelConfig
from pawl.episode import Tokens
from pawl.errors import InputError
from pawl.model.renderer import Renderer
from pawl.server.bodies import ChatBody, CompletionBody
from pawl.server.refusal import Refusal

_CHARACTERS_PER_TOKEN = 32
"""More than any real text has. Past this, a prompt is refused without being tokenized."""


class Prompts:
    def __init__(self, renderer: Renderer, settings: ModelConfig, context: int) -> None:
        self._renderer, self._settings, self._context = renderer, settings, context
        self._reserved = set(inspect.signature(renderer.tokenizer.apply_chat_template).parameters)
        self._renderer_with = lru_cache(maxsize=8)(self._build_renderer)

    def of_completion(self, body: CompletionBody) -> list[Tokens]:
        """Text is taken as it is, control tokens included."""
        self._require_short(max((len(prompt) for prompt in body.prompt if isinstance(prompt, str)), default=0))
        encode = self._renderer.tokenizer.encode
        return [tuple(encode(prompt, verbose=False) if isinstance(prompt, str) else prompt) for prompt in body.prompt]

    def of_chat(self, body: ChatBody) -> list[Tokens]:
        self._require_short(sum(len(message.content) for message in body.messages))
        if reserved := sorted(self._reserved & body.chat_template_kwargs.keys()):
            raise Refusal(f"chat_template_kwargs cannot set {reserved[0]}.", param="chat_template_kwargs")
        messages = [{"role": m.role.replace("developer", "system"), "content": m.content} for m in body.messages]
        try:
            return [self._renderer_with(tuple(body.chat_template_kwargs.items())).encode(messages)]
        except InputError as error:
            raise Refusal(str(error), param="messages") from None

    def _build_renderer(self, variables: tuple[tuple[str, object], ...]) -> Renderer:
        if not variables:
            return self._renderer
        # The tokenizer has the template already, even one that came from a file.
        template = "none" if self._settings.chat_template == "none" else "auto"
        changes = {
            "chat_template": template,
            "chat_template_kwargs": self._settings.chat_template_kwargs | dict(variables),
        }
        return Renderer(self._renderer.tokenizer, self._settings.model_copy(update=changes))

    def _require_short(self, characters: int) -> None:
        if characters > _CHARACTERS_PER_TOKEN * self._context:
            raise Refusal(f"The prompt is too long for this model's context length of {self._context} tokens.")
