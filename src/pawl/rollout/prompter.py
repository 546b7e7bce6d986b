"""The `sampling` settings, applied to one model: how long a prompt may be, and how answers are drawn."""

import logging
from collections.abc import Sequence
from dataclasses import replace

from pawl.config.settings import SamplingConfig
from pawl.episode import Message, Row, Tokens, Tools
from pawl.errors import InputError
from pawl.model.renderer import Renderer
from pawl.model.truncation import shortened
from pawl.sampling.sampler import Decoding
from pawl.warn_once import WarnOnce

log = logging.getLogger(__name__)


class Prompter:
    def __init__(
        self,
        renderer: Renderer,
        settings: SamplingConfig,
        context_length: int | None,
        max_total_tokens: int | None = None,
    ) -> None:
        self.renderer, self._settings = renderer, settings
        self.context = min(context_length or 2**31, max_total_tokens or 2**31)
        """The most tokens in an episode."""
        room = self.context - settings.max_completion_length
        if room < (settings.max_prompt_length or 1):
            bound = "env.max_total_tokens, which is" if self.context == max_total_tokens else "this model's context of"
            raise InputError(
                f"The prompt and the answer must together fit {bound} {self.context} tokens. "
                f"Lower sampling.max_completion_length{' or max_prompt_length' * bool(settings.max_prompt_length)}."
            )
        self.limit = settings.max_prompt_length or room
        self._has_cut, self._warn_once = False, WarnOnce(log)
        self._last: tuple[tuple[Sequence[Message], Tools], Tokens] | None = None
        self.decoding = Decoding(
            max_tokens=settings.max_completion_length,
            min_tokens=settings.min_completion_length,
            temperature=settings.temperature,
            top_p=settings.top_p,
            top_k=settings.top_k,
            min_p=settings.min_p,
            repetition_penalty=settings.repetition_penalty,
            stop_ids=renderer.stop_ids,
            stop_strings=tuple(settings.stop),
        )

    def serving(self, temperature: float) -> Decoding:
        """As the model will be used: a minimum length could hide that it has learnt to say nothing."""
        return replace(self.decoding, temperature=temperature, min_tokens=0)

    def encode(self, messages: Sequence[Message], tools: Tools = ()) -> Tokens:
        asked = tuple(messages), tools
        if self._last is None or self._last[0] != asked:  # the members of a group ask one after another
            ids = self.renderer.encode(messages, tools)
            if len(ids) > self.limit:
                self._warn_once(
                    "A prompt has %d tokens. Such prompts are cut from the left to %d.", len(ids), self.limit
                )
                self._has_cut = True
                ids = self.renderer.encode(self.fitted(messages, tools), tools)
            self._last = asked, ids
        return self._last[1]

    def was_cut(self, messages: Sequence[Message], tools: Tools = ()) -> bool:
        """For an opening that has been through `encode`. This costs nothing in a run that cuts none."""
        return self._has_cut and len(self.renderer.encode(messages, tools)) > self.limit

    def fitted(self, messages: Sequence[Message], tools: Tools = ()) -> Sequence[Message]:
        """What `encode` keeps of an opening. Later turns go on from that."""
        fits = len(self.renderer.encode(messages, tools)) <= self.limit
        return messages if fits else shortened(self.renderer, messages, self.limit, tools)

    def length(self, row: Row) -> int:
        """In tokens, before any cut. 0 for a row that leaves the opening to its environment."""
        return len(self.renderer.encode(row.messages, row.tools)) if row.has_prompt else 0

    def usable(self, rows: Sequence[Row], what: str) -> tuple[Row, ...]:
        """Apply `long_prompts`, and try the chat template on each order of roles. `what` names the rows in messages."""
        for row in {tuple(message["role"] for message in row.messages): row for row in reversed(rows)}.values():
            try:
                if self.length(row) > self.limit:
                    shortened(self.renderer, row.messages, self.limit, row.tools)
            except InputError as error:
                raise InputError(str(error), row.place) from None
        if self._settings.long_prompts == "truncate":
            return tuple(rows)
        kept = []
        for row in rows:
            if (length := self.length(row)) <= self.limit:
                kept.append(row)
            elif self._settings.long_prompts == "error":
                fix = "Raise sampling.max_prompt_length, or set sampling.long_prompts to truncate or drop."
                raise InputError(f"The prompt has {length} tokens, and the limit is {self.limit}. {fix}", row.place)
        if rows and not kept:
            raise InputError(f"Every {what} prompt is over {self.limit} tokens. Raise sampling.max_prompt_length.")
        if dropped := len(rows) - len(kept):
            log.warning(
                "Dropped %d of %d %s rows, whose prompts are over %d tokens.", dropped, len(rows), what, self.limit
            )
        return tuple(kept)
