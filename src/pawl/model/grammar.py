"""Answers that must fit a JSON Schema or call a tool: their grammars, and the tokens that those allow at each step."""

import json
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from pawl.errors import InputError
from pawl.text import reasoning_closing

Schema = Mapping[str, Any]

_JSON_STYLE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": ", "coerce_one_of": True}
"""One line, as chat templates write it. With free spacing, a small model can fill its answer with spaces."""


@dataclass(frozen=True)
class CallForm:
    """What a call has around the function's name and its arguments, which are JSON."""

    before: str = '<tool_call>{"name": "'
    between: str = '", "arguments": '
    after: str = "}</tool_call>"


class Matcher:
    """One answer's way through a grammar."""

    def __init__(self, compiled: Any) -> None:
        self._state = compiled.deep_copy()
        self.masks = [_shared(self._state.compute_bitmask())]
        """For each token so far and for the next: a bit for each id, from the lowest bit of the first byte."""

    def advance(self, token: int) -> None:
        """A grammar that proves too complex to follow allows only the end of the answer from then on."""
        self._state.consume_token(token)
        self.masks.append(_shared(self._state.compute_bitmask()))


@lru_cache(maxsize=512)
def _shared(mask: bytes) -> bytes:
    """Most masks recur, and each is kept until its turn has been trained on."""
    return mask


class Grammars:
    """For one tokenizer. A grammar is text, in `llguidance`'s dialect of Lark."""

    def __init__(self, tokenizer: Any, vocabulary: int, stop_ids: Collection[int]) -> None:
        import llguidance.hf

        self._tokenizer, self._stop_ids = tokenizer, sorted(stop_ids)
        try:
            self._tokens = llguidance.hf.from_tokenizer(tokenizer, max(vocabulary, len(tokenizer)), self._stop_ids)
        except ValueError as error:
            raise InputError(f"This model's tokenizer cannot follow a grammar: {error}.") from None
        self._compiled = lru_cache(maxsize=32)(self._compile)

    def matcher(self, grammar: str) -> Matcher:
        """Raises InputError for a grammar that cannot be followed."""
        return Matcher(self._compiled(grammar))

    def masks(self, grammar: str, sampled: Sequence[int]) -> tuple[bytes, ...]:
        """What was allowed where each of `sampled` was drawn."""
        matcher = self.matcher(grammar)
        for token in sampled[:-1]:
            matcher.advance(token)
        return tuple(matcher.masks)

    def of_answer(
        self,
        schema: Schema | None,
        functions: Mapping[str, Schema],
        form: CallForm,
        is_parallel: bool,
        reasoning: tuple[str, bool] | None,
    ) -> str:
        """An answer that fits `schema`, or else calls of `functions`, given by name with their parameters.

        `reasoning` is the tag that opens a block before the answer, and whether the prompt has written it already.
        """
        rules, answers = [], []
        if schema is not None and functions and form.before.startswith("{"):
            rules.append(f"json: {_json(_answer_or_bare_call(schema, functions, form), lenient=True)}")
            answers, functions = ["json"], {}
        elif schema is not None:
            rules.append(f"json: {_json(schema)}")
            answers.append("json")
        if functions:
            for index, (name, parameters) in enumerate(functions.items()):
                named, after = self._literal(form.before + name + form.between), self._literal(form.after)
                rules.append(f"call_{index}: {named} arguments_{index} {after}")
                rules.append(f"arguments_{index}: {_json({'type': 'object', **parameters}, lenient=True)}")
            rules.append("call: " + " | ".join(f"call_{index}" for index in range(len(functions))))
            answers.append('call ("\\n" call)*' if is_parallel and form.after.endswith("</tool_call>") else "call")
        thinking = ""
        if reasoning:
            opening, is_open = reasoning
            thinking = "thought gap" if is_open else f"({self._literal(opening)} thought gap)?"
            rules += [self._thought(reasoning_closing(opening)), 'gap: "\\n"? "\\n"?']
        end = f"<[{','.join(map(str, self._stop_ids))}]>"  # by id, as vLLM knows of only one token that ends a turn
        return "\n".join([f"start: {thinking} ({' | '.join(answers)}) {end}", *rules])

    def _thought(self, closing: str) -> str:
        """No text can spell a special token, so only a closing that is plain text has to be looked out for."""
        literal = self._literal(closing)
        return f"thought{'' if literal.startswith('<[') else '[lazy]'}: /(?s:.*)/ {literal}"

    def _literal(self, text: str) -> str:
        parts = []
        for token in filter(self._tokens.is_special_token, self._tokenizer.encode(text, add_special_tokens=False)):
            plain, _, text = text.partition(self._tokenizer.convert_ids_to_tokens(token))
            parts += [plain and json.dumps(plain), f"<[{token}]>"]
        return " ".join(filter(None, [*parts, text and json.dumps(text)]))

    def _compile(self, grammar: str) -> Any:
        import llguidance

        limits = llguidance.LLParserLimits(verbose_errors=False)
        compiled = llguidance.LLMatcher(self._tokens, grammar, log_level=0, limits=limits)
        compiled.compute_bitmask()
        if compiled.is_error():
            cause = compiled.get_error().partition("\n")[0][:300].rstrip(".")
            raise InputError(f"An answer cannot be held to this schema: {cause}.")
        return compiled


def _answer_or_bare_call(schema: Schema, functions: Mapping[str, Schema], form: CallForm) -> Schema:
    """The two begin alike, and the lexer does not go back, so they must be one schema. An `$id` keeps each `$ref`."""
    choices = [{**schema, "$id": "urn:answer"}]
    for name, parameters in functions.items():
        named, arguments = json.loads(form.before + name + form.between + "0" + form.after)
        properties = {named: {"const": name}, arguments: {"type": "object", **parameters, "$id": f"urn:call:{name}"}}
        choices.append(
            {"type": "object", "properties": properties, "required": [*properties], "additionalProperties": False}
        )
    return {"anyOf": choices}


def _json(schema: Schema, lenient: bool = False) -> str:
    """`lenient` passes over keywords that no grammar can enforce, such as `uniqueItems`."""
    return "%json " + json.dumps({**schema, "x-guidance": _JSON_STYLE | {"lenient": lenient}})
