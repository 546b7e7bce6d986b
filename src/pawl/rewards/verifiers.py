"""The built-in rewards. Each scores from 0 to 1, and gives 0 to an answer that it cannot read."""

import json
import re
import string
from collections.abc import Callable, Sequence
from fractions import Fraction
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from pawl.config.rewards import (
    ContainsReward,
    ExactMatchReward,
    JsonReward,
    LengthReward,
    MathReward,
    NumberReward,
    RegexReward,
    VerifierSettings,
)
from pawl.data.records import column_value
from pawl.errors import InputError
from pawl.rewards.final_answer import final_expression, marked_answer, read_number, reference_expression
from pawl.rewards.functions import CallableReward, check_references
from pawl.rewards.runner import Call, Function, Runner
from pawl.text import after_reasoning, json_object, last_json_object
from pawl.types import Episode, Row, TrainerState


class AnswerText(NamedTuple):
    text: str
    tokens: int
    is_finished: bool

    @property
    def marked(self) -> str | None:
        return marked_answer(self.text, self.is_finished)

    @property
    def expression(self) -> str | None:
        return final_expression(self.text, self.is_finished)


Rules = tuple[Callable[[Any], Any], Callable[[AnswerText, Any], float]]
"""How to parse a reference (raising ValueError), and how to grade an answer against the result."""


class Verifier(CallableReward):
    def __init__(self, name: str, spec: VerifierSettings) -> None:
        super().__init__(name, spec, (0.0, 1.0), Runner(spec, self.verify, partial(_verify_function, name, spec)))
        self._spec = spec
        self._parse, self._grade = _rules(name, spec)

    def check(self, rows: Sequence[Row]) -> None:
        column = self._spec.reference_column
        if column is not None:
            check_references(rows, column, self.name, self._parse)

    def call(self, row: Row, episodes: Sequence[Episode], state: TrainerState) -> Call:
        (episode,) = episodes
        column = self._spec.reference_column
        reference = None if column is None else column_value(row.values, column)
        message = AnswerText(episode.answer, episode.sampled_tokens, episode.is_finished)
        return Call({"message": message, "reference": reference})

    def verify(self, message: AnswerText, reference: Any) -> float:
        parsed = None if self._spec.reference_column is None else self._parse(reference)
        text = message.text if self._spec.include_reasoning else after_reasoning(message.text)
        return 0.0 if text is None else float(self._grade(message._replace(text=text.strip()), parsed))


def _verify_function(name: str, spec: VerifierSettings) -> Function:
    """For the process that a `timeout` needs."""
    return Verifier(name, spec).verify


def _rules(name: str, spec: VerifierSettings) -> Rules:
    match spec:
        case ExactMatchReward():
            return _texts, partial(_exact_match, spec)
        case ContainsReward():
            return _texts, partial(_contains, spec)
        case RegexReward():
            return _texts, partial(_regex, spec)
        case NumberReward():
            return _reference_number, partial(_number, spec)
        case JsonReward(json_schema=None):
            return partial(_reference_fields, spec), partial(_json, spec, lambda _: True)
        case JsonReward(json_schema=str() | dict() as schema):
            return partial(_reference_fields, spec), partial(_json, spec, load_schema(schema, name))
        case LengthReward():
            return _texts, partial(_length, spec)
        case MathReward():
            return _math_rules(name)
    raise AssertionError(f"{spec.use} is in BUILT_INS, so it needs a case above")


def _math_rules(name: str) -> Rules:
    try:
        from pawl.rewards import symbolic
    except ImportError as error:
        raise InputError(
            f'reward "{name}" needs math-verify ({error}). Run: pip install "pawl-rl[math]". '
            "For answers that are plain numbers, `use: number` needs nothing."
        ) from None
    symbolic.warm_up()
    return symbolic.read_reference, lambda answer, reference: symbolic.is_equal(answer.expression, reference)


def _texts(reference: Any) -> list[str]:
    items = reference if isinstance(reference, list | tuple) else [reference]
    if not all(isinstance(item, str | int | float) for item in items):
        raise ValueError("is not a text, a number or a list of those")
    texts = [item.strip() if isinstance(item, str) else json.dumps(item) for item in items]
    if not (texts and all(texts)):
        raise ValueError("is empty, or has an empty entry")
    return texts


def _fold(text: str, ignore_case: bool) -> str:
    return text.casefold() if ignore_case else text


def _exact_match(spec: ExactMatchReward, answer: AnswerText, references: list[str]) -> bool:
    def normal(text: str) -> str:
        if spec.ignore_punctuation:
            text = text.strip(string.whitespace + "!\"'()*,.:;?[]`") or text  # not signs: -5 is not 5, nor C++ C
        return _fold(text, spec.ignore_case)

    return not {normal(answer.text), normal(answer.marked or answer.text)}.isdisjoint(map(normal, references))


def _contains(spec: ContainsReward, answer: AnswerText, references: list[str] | None) -> bool:
    wanted = [spec.text] if isinstance(spec.text, str) else spec.text or references or []
    text = _fold(answer.text, spec.ignore_case)

    def occurs(part: str) -> bool:
        part = _fold(part, spec.ignore_case)
        return bool(re.search(rf"(?<!\w){re.escape(part)}(?!\w)", text)) if spec.whole_words else part in text

    return (any if spec.require == "any" else all)(map(occurs, wanted))


def _regex(spec: RegexReward, answer: AnswerText, references: list[str] | None) -> bool:
    pattern = re.compile(spec.pattern, re.DOTALL | (re.IGNORECASE if spec.ignore_case else 0))
    *_, last = [pattern.fullmatch(answer.text)] if spec.full_match else [None, *pattern.finditer(answer.text)]
    if last is None or references is None:
        return last is not None
    captured = last[min(pattern.groups, 1) if spec.group is None else spec.group] or ""
    return _fold(captured.strip(), spec.ignore_case) in (_fold(text, spec.ignore_case) for text in references)


def _reference_number(reference: Any) -> Fraction:
    is_several = isinstance(reference, list | tuple | dict) or re.fullmatch(r"\d+( \d+)+", str(reference).strip())
    if is_several or (number := read_number(reference_expression(str(reference)))) is None:
        raise ValueError(
            "is not a number or a text that ends in one, or could be read in more than one way. "
            "Write it as -1234.5, with a point for decimals; for a formula, use `math`"
        )
    return number


def _number(spec: NumberReward, answer: AnswerText, reference: Fraction) -> bool:
    # In decimal, so that a difference of exactly 0.3 is within a tolerance of 0.3.
    if spec.abs_tolerance is None:
        tolerance = min(Fraction("1e-6"), Fraction("1e-4") * abs(reference))
    else:
        tolerance = Fraction(str(spec.abs_tolerance))
    tolerance = max(tolerance, Fraction(str(spec.rel_tolerance)) * abs(reference))
    number = read_number(answer.expression)
    return number is not None and abs(number - reference) <= tolerance


def _reference_fields(spec: JsonReward, reference: Any) -> dict[str, Any]:
    fields = json_object(reference) if isinstance(reference, str) else reference
    if not isinstance(fields, dict):
        raise ValueError("is not a JSON object")
    if absent := [field for field in spec.fields or [] if field not in fields]:
        raise ValueError(f'has no field "{absent[0]}"')
    return {field: fields[field] for field in spec.fields or fields}


def _json(spec: JsonReward, fits: Callable[[Any], bool], answer: AnswerText, reference: dict[str, Any] | None) -> float:
    found = json_object(answer.text)
    if found is None and spec.allow_prose:
        found = last_json_object(answer.marked or "")
        found = last_json_object(answer.text) if found is None else found
    if found is None or not fits(found):
        return 0
    if reference is None:
        return 1
    # A null claims nothing, so it is no invention.
    invented = [field for field, value in found.items() if field not in reference and value is not None]
    given = len(found.keys() & reference.keys()) + (0 if spec.fields else len(invented))
    right = sum(field in found and _same(found[field], value) for field, value in reference.items())
    if spec.score == "exact" or not reference:
        return right == given == len(reference)
    return right / len(reference) if spec.score == "recall" else 2 * right / (given + len(reference))


def _same(left: Any, right: Any) -> bool:
    """Equality as JSON has it, where `true` is not 1."""
    if isinstance(left, dict) and isinstance(right, dict):
        return left.keys() == right.keys() and all(_same(left[key], right[key]) for key in left)
    if isinstance(left, list) and isinstance(right, list | tuple):
        return len(left) == len(right) and all(map(_same, left, right))
    return isinstance(left, bool) == isinstance(right, bool) and left == right


def _length(spec: LengthReward, answer: AnswerText, _: None) -> float:
    if not answer.text:
        return 0
    length = {"words": len(answer.text.split()), "characters": len(answer.text), "tokens": answer.tokens}[spec.unit]
    # A slope and not a step, so that a group whose answers are all out of bounds still has something to teach.
    if spec.min and length < spec.min:
        return length / spec.min
    return spec.max / length if spec.max and length > spec.max else 1


def load_schema(source: dict[str, Any] | str, reward: str) -> Callable[[Any], bool]:
    """A test of whether a value fits the schema, which is checked in full now and never fetched from the network."""
    from jsonschema import Draft202012Validator, SchemaError  # slow to import
    from jsonschema.validators import validator_for
    from referencing import Registry, Resource
    from referencing.exceptions import Unresolvable
    from referencing.jsonschema import DRAFT202012

    place = source if isinstance(source, str) else None

    def refuse(problem: str) -> InputError:
        return InputError(f'the schema of reward "{reward}" {problem}.', place)

    try:
        schema = json.loads(Path(source).read_bytes()) if isinstance(source, str) else source
    except (OSError, ValueError) as error:
        raise refuse(f"cannot be read as JSON: {error}") from None
    if not isinstance(schema, dict):
        raise refuse("must be a JSON object")
    dialect = validator_for(schema, default=Draft202012Validator)
    registry: Registry[Any] = Registry()  # an empty one, because the default downloads what it lacks
    try:
        dialect.check_schema(schema)
        root = Resource.from_contents(schema, default_specification=DRAFT202012)
        _resolve_all(root, registry.resolver_with_root(root))
    except SchemaError as error:
        raise refuse(f"is invalid at {error.json_path}: {error.message}") from None
    except Unresolvable as error:
        raise refuse(f'refers to "{error.ref}", which is not inside it. Nothing is fetched: put it in $defs') from None
    if "object" not in schema.get("type", "object"):
        raise refuse("must describe an object, as that is what is read from an answer")
    validator = dialect(schema, registry=registry)

    def fits(value: Any) -> bool:
        try:
            return validator.is_valid(value)
        except (OverflowError, RecursionError):  # an absurd answer is a wrong one
            return False

    return fits


def _resolve_all(resource: Any, resolver: Any) -> None:
    for keyword in ("$ref", "$dynamicRef"):
        if isinstance(resource.contents, dict) and keyword in resource.contents:
            resolver.lookup(resource.contents[keyword])
    for child in resource.subresources():
        _resolve_all(child, resolver.in_subresource(child))
