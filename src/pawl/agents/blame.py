"""Whether the policy is why an agent raised. Were such episodes left out, nothing would teach it to avoid them."""

import json
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from jsonschema import Draft202012Validator
from pydantic import ValidationError
from referencing import Registry

from pawl.envs.tools import BadCall, read_calls
from pawl.server.protocol import ChatBody
from pawl.server.reader import Piece

_FAULTS_OF_A_MODEL = {
    "agents": {"MaxTurnsExceeded", "ModelBehaviorError", "ModelRefusalError", "OutputGuardrailTripwireTriggered"},
    "pydantic_ai": {"UnexpectedModelBehavior", "UsageLimitExceeded"},
    "langgraph": {"GraphRecursionError"},
    "langchain_core": {"OutputParserException"},
    "openai": {"LengthFinishReasonError"},
}
"""By package and name, so that none has to be imported."""


def mistake_in(body: ChatBody, piece: Piece, said: str) -> str | None:
    """What is wrong with an answer, as far as its request can tell."""
    if piece.finish_reason == "length":
        return "an answer was cut off by sampling.max_completion_length or the context"
    functions = body.functions
    for call in read_calls(said, functions) if functions else ():
        if isinstance(call, BadCall):
            return "a tool call could not be read"
        if call.name not in functions:
            return "a call named no tool"
        if not _fits(call.typed(functions[call.name]), functions[call.name]):
            return f"a call of {call.name} had wrong arguments"
    return None


def blames_the_policy(error: BaseException, answers: Collection[str]) -> bool:
    """A framework says so, the context was full, or one of the latest `answers` could not be parsed."""
    for cause in _causes(error, set()):
        if getattr(cause, "code", None) == "context_length_exceeded":
            return True
        if isinstance(cause, json.JSONDecodeError) and any(cause.doc.strip() in answer for answer in answers):
            return True
        if isinstance(cause, ValidationError) and answers:
            return True
        for kind in type(cause).__mro__:
            if kind.__name__ in _FAULTS_OF_A_MODEL.get(kind.__module__.partition(".")[0], ()):
                return True
    return False


def _causes(error: BaseException | None, seen: set[int]) -> Iterator[BaseException]:
    if error is None or id(error) in seen:
        return
    seen.add(id(error))
    yield error
    for inner in (error.__cause__, *(error.exceptions if isinstance(error, BaseExceptionGroup) else ())):
        yield from _causes(inner, seen)


def _fits(arguments: Mapping[str, Any], parameters: Mapping[str, Any]) -> bool:
    """A Python function takes only the arguments that it lists. The empty registry fetches no `$ref`."""
    schema = {"additionalProperties": "properties" not in parameters, **parameters}
    try:
        return Draft202012Validator(schema, registry=Registry()).is_valid(arguments)
    except Exception:  # the schema is the agent's own, so a fault in it is not the policy's
        return True
