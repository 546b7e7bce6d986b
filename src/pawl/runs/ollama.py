"""A Modelfile that has Ollama prompt and decode a model as its gate did, and what a client then has left to send."""

import json
import logging
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import takewhile
from string import Template
from typing import Any, Self

from pawl.data.records import Record
from pawl.errors import InputError
from pawl.model.renderer import Renderer
from pawl.runs.saved_prompts import SavedPrompts
from pawl.types import Message

log = logging.getLogger(__name__)

GGUF_FILE = "model.gguf"

_PROMPT_ROOM = 4096
_MARK = "\ue000"
"""It stands for a message's content while a template is taken apart."""
_OTHER = ' <Other "text">\n' * 1000
"""A filter that changes text at all changes this."""
_VARIABLE = re.compile(r'\$(before|after|held) := ("(?:[^"\\]|\\.)*")')

# Go's template. Each piece of the model's own goes in as a quoted string, since `{{-` drops the white space before it.
_TEMPLATE = Template("""\
{{- $$before := $before }}{{ $$after := $after }}{{ $$held := $held }}
{{- if .System }}{{ $to_system }}{{ .System }}{{ $from_system }}{{ else }}{{ $start }}{{ end }}
{{- range $$index, $$_ := .Messages }}
{{- $$last := eq (len (slice $$.Messages $$index)) 1 }}
{{- if eq .Role "assistant" }}{{ .Content }}{{ if not $$last }}{{ $to_user }}{{ end }}
{{- else if $$last }}{{ $$before }}{{ .Content }}{{ $$after }}{{ $ask }}
{{- else if ne .Role "system" }}{{ .Content }}{{ $to_assistant }}
{{- end }}
{{- end }}""")


@dataclass(frozen=True)
class BuiltIn:
    """The part of every prompt that Ollama writes itself."""

    system: str = ""
    examples: Sequence[Message] = ()
    before: str = ""
    after: str = ""
    """With `before`, the wording around the last message."""

    @classmethod
    def of(cls, note: Mapping[str, Any]) -> Self:
        """What the templates in a `pawl.json` give for every row."""
        prompts = SavedPrompts(note)
        try:
            one, other = (_filled(prompts, text) for text in (_MARK, _OTHER))
        except InputError:  # as with a template that reaches into a column
            one = other = _constant(note)
        has_system = bool(one) and one[0]["role"] == "system"
        system = one[0]["content"] if has_system and one[0] == other[0] else ""
        pairs = zip(one[has_system:], other[has_system:], strict=False)
        examples = [ours for ours, _ in takewhile(lambda pair: pair[0] == pair[1], pairs)]
        while examples and (examples[-1]["role"] != "assistant" or examples[-1].get("prefix")):
            examples.pop()
        rest = one[bool(system) + len(examples) :]
        is_single_turn = note.get("constants", {}).get("max_turns", 1) == 1
        if is_single_turn and len(prompts.variables) == len(rest) == 1 and rest[0]["content"].count(_MARK) == 1:
            before, after = rest[0]["content"].split(_MARK)
            if other[-1]["content"] == before + _OTHER + after:
                return cls(system, examples, before, after)
        log.warning("The Modelfile cannot hold all of this model's prompt. Clients fill in the rest, from pawl.json.")
        return cls(system, examples)

    @classmethod
    def shown(cls, reply: Mapping[str, Any]) -> Self:
        """From the reply of Ollama's `/api/show`."""
        variables = {name: json.loads(text) for name, text in _VARIABLE.findall(reply["template"])}
        system, messages = json.loads(variables.get("held") or "null") or (reply.get("system"), reply.get("messages"))
        examples = [{"role": one["role"], "content": one["content"]} for one in messages or ()]
        return cls(system or "", examples, variables.get("before", ""), variables.get("after", ""))

    def left_to_send(self, messages: Sequence[Message]) -> list[Message]:
        """Ollama puts its examples before whatever it is sent, so the whole prompt would hold them twice."""
        system = [message for message in messages[:1] if message["role"] == "system"]
        rest = list(messages[len(system) :])
        if len(rest) > len(self.examples) and all(map(_is_like, rest, self.examples)):
            rest = rest[len(self.examples) :]
        text = rest[-1]["content"]
        if not (text.startswith(self.before) and text.endswith(self.after)):
            text = text.strip()  # as the model's template may have
        if text.startswith(self.before) and text.endswith(self.after):
            rest[-1] = rest[-1] | {"content": text.removeprefix(self.before).removesuffix(self.after)}
        return [message for message in system if message["content"].strip() != self.system.strip()] + rest


def _is_like(one: Message, other: Message) -> bool:
    return (one["role"], one["content"].strip()) == (other["role"], other["content"].strip())


def _filled(prompts: SavedPrompts, text: str) -> Sequence[Message]:
    return prompts.row(Record(dict.fromkeys(prompts.variables, text), "pawl.json")).messages


def _constant(note: Mapping[str, Any]) -> list[Message]:
    """The messages before the first that has anything of Jinja's."""
    system = [{"role": "system", "content": note["system"]}] if note.get("system") else []
    turns = note["prompt"] if isinstance(note.get("prompt"), list) else []
    return list(takewhile(lambda message: not re.search("{[{%#]", message["content"]), [*system, *turns]))


def modelfile(note: Mapping[str, Any], renderer: Renderer, context: int | None) -> str:
    """`context` is the model's own. Raises InputError for a model that Ollama could not prompt as training did."""
    if note.get("tools"):
        fix = "Export it without --ollama, and serve it with `pawl serve` or vLLM."
        raise InputError(f"This model was trained with tools, which the Modelfile would not offer it. {fix}")
    built_in = BuiltIn.of(note)
    if f" {_MARK} " not in renderer.text([{"role": "user", "content": f" {_MARK} "}]):  # its template trims
        examples = [message | {"content": message["content"].strip()} for message in built_in.examples]
        built_in = BuiltIn(built_in.system.strip(), examples, built_in.before.lstrip(), built_in.after.rstrip())
    can_be_quoted = all(map(_can_be_quoted, (built_in.system, *(one["content"] for one in built_in.examples))))
    lines = [f"FROM ./{GGUF_FILE}", "", f'TEMPLATE """{_template(built_in, renderer, not can_be_quoted)}"""', ""]
    if can_be_quoted:
        lines += [f'SYSTEM """{built_in.system}"""'] if built_in.system else []
        lines += [f'MESSAGE {message["role"]} """{message["content"]}"""' for message in built_in.examples]
    lines += ["", *(f"PARAMETER {name} {value}" for name, value in _parameters(note, renderer, built_in, context))]
    return "\n".join(lines) + "\n"


def _template(built_in: BuiltIn, renderer: Renderer, holds_messages: bool) -> str:
    """The model's chat template, taken apart at the contents of a few messages. It can hold the fixed ones itself."""

    def between(*roles: str) -> list[str]:
        pieces = renderer.text([{"role": role, "content": _MARK} for role in roles]).split(_MARK)
        if len(pieces) != len(roles) + 1:
            raise InputError("This model's chat template repeats or drops messages, so it has no form for Ollama.")
        return pieces

    turns = ("user", "assistant", "user") if built_in.examples else ("user",)
    start, *_, ask = between(*turns)
    _, to_assistant, to_user, _ = between("user", "assistant", "user")
    to_system, from_system = start, "\n\n"
    with suppress(InputError):  # not every template takes a system message
        to_system, from_system, *_ = between("system", *turns)
    if holds_messages:
        shown = "".join(
            one["content"] + (to_assistant if one["role"] == "user" else to_user) for one in built_in.examples
        )
        start = (to_system + built_in.system + from_system if built_in.system else start) + shown
        from_system += shown
    pieces = {
        "before": built_in.before,
        "after": built_in.after,
        "held": json.dumps([built_in.system, built_in.examples]) if holds_messages else "",
        "start": start,
        "to_system": to_system,
        "from_system": from_system,
        "to_assistant": to_assistant,
        "to_user": to_user,
        "ask": ask,
    }
    if renderer.adds_bos:  # Ollama then does too
        pieces |= {name: pieces[name].removeprefix(renderer.tokenizer.bos_token) for name in ("start", "to_system")}
    return _TEMPLATE.substitute({name: _go_string(text) for name, text in pieces.items()})


def _go_string(text: str) -> str:
    """As in JSON, where Go takes no pairs of surrogates and a Modelfile drops what does not print."""
    letters = (json.dumps(letter, ensure_ascii=letter <= "\uffff")[1:-1] for letter in text)
    return f'"{"".join(letters)}"'


def _can_be_quoted(text: str) -> bool:
    """Outside the template there are no escapes. A value ends at a line that ends in three quotes."""
    return re.sub("[\t\n]", "", text).isprintable() and not re.search(r'"""\s*\n', text)


def _parameters(
    note: Mapping[str, Any], renderer: Renderer, built_in: BuiltIn, context: int | None
) -> Iterator[tuple[str, Any]]:
    """Each is stated, as Ollama's defaults sample, penalise repeats and cut long prompts."""
    sampling = note.get("sampling", {})
    yield "temperature", sampling.get("temperature", 0)
    yield "top_k", sampling.get("top_k", 0)
    yield "top_p", sampling.get("top_p", 1)
    yield "min_p", sampling.get("min_p", 0)
    penalty, answer = sampling.get("repetition_penalty", 1), sampling.get("max_completion_length", 256)
    fixed = " ".join([built_in.system, *(one["content"] for one in built_in.examples), built_in.before, built_in.after])
    room = min(len(renderer.encode_content(fixed)) + _PROMPT_ROOM + answer, context or 2**31)
    yield "repeat_penalty", penalty
    if penalty != 1:
        yield "repeat_last_n", room
    yield "num_predict", answer
    yield "num_ctx", room
    for stop in (*renderer.tokenizer.convert_ids_to_tokens(sorted(renderer.stop_ids)), *sampling.get("stop", ())):
        if not _can_be_quoted(stop):
            raise InputError(f"A Modelfile cannot hold the stop string {stop!r}. Export it without --ollama.")
        yield "stop", f'"""{stop}"""'
