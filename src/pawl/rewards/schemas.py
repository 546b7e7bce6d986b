"""JSON Schemas, checked in full before training and never fetched from the network."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from jsonschema import Draft202012Validator, SchemaError
from jsonschema.validators import validator_for
from referencing import Registry, Resource
from referencing.exceptions import Unresolvable
from referencing.jsonschema import DRAFT202012

from pawl.errors import InputError


def load_schema(source: dict[str, Any] | str, reward: str) -> Callable[[Any], bool]:
    """A test of whether a value fits the schema, which is given inline or as a file."""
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


def _resolve_all(resource: Resource[Any], resolver: Any) -> None:
    for keyword in ("$ref", "$dynamicRef"):
        if isinstance(resource.contents, dict) and keyword in resource.contents:
            resolver.lookup(resource.contents[keyword])
    for child in resource.subresources():
        _resolve_all(child, resolver.in_subresource(child))
