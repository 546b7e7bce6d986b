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


class PromptTooLong(InputError):
    """An opening is over the limit, and `long_prompts` does not allow it to be cut."""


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
            if len(ids) > self.limit and self._settings.long_prompts != "truncate":
                cause = f"The prompt has {len(ids):,} tokens, and the limit is {self.limit:,}."
                raise PromptTooLong(f"{cause} {self._fix(len(ids))}")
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

    def usable(self, rows: Sequence[Row]) -> list[Row]:
        """Apply `long_prompts`, and refuse what the model cannot be shown."""
        long = self._too_long(rows)
        if self._settings.long_prompts == "truncate" or not long:
            return list(rows)
        cause = f"{len(long):,} of {len(rows):,} prompts are over the limit of {self.limit:,} tokens."
        if self._settings.long_prompts == "error":
            row, longest = max(long, key=lambda entry: entry[1])
            raise InputError(f"{cause} This, the longest, has {longest:,} tokens. {self._fix(longest)}", row.place)
        log.warning("%s They are dropped.", cause)
        dropped = {id(row) for row, _ in long}
        return [row for row in rows if id(row) not in dropped]

    def _too_long(self, rows: Sequence[Row]) -> list[tuple[Row, int]]:
        """With their lengths. It also tries the chat template on each order of roles."""
        long = []
        overheads: dict[tuple[str, ...], int] = {}
        for row in rows:
            roles = tuple(message["role"] for message in row.messages)
            try:
                self.renderer.require_embeddings(row.messages)
                # A token is a byte or more, so most rows are seen to fit without being tokenized.
                size = sum(len(str(value).encode()) + 1 for message in row.messages for value in message.values())
                if roles in overheads and overheads[roles] + size <= self.limit:
                    continue
                length = self.length(row)
                if roles not in overheads and length > self.limit and self._settings.long_prompts == "truncate":
                    shortened(self.renderer, row.messages, self.limit, row.tools)
            except InputError as error:
                raise InputError(str(error), row.place) from None
            overheads[roles] = min(length, overheads.get(roles, length))
            if length > self.limit:
                long.append((row, length))
        return long

    def _fix(self, length: int) -> str:
        choices = "set sampling.long_prompts to truncate or drop."
        if length + self._settings.max_completion_length <= self.context:
            return f"Set sampling.max_prompt_length to {length}, or {choices}"
        if length < self.context:
            raised = f" and max_prompt_length to {length}" if self._settings.max_prompt_length else ""
            return f"Set sampling.max_completion_length to {self.context - length} or less{raised}, or {choices}"
        return f"An episode holds {self.context:,} tokens in all. Shorten the prompts, or {choices}"
