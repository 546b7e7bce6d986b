"""Making up an action from its JSON Schema."""

from typing import Any

_PLAIN = {"boolean": False, "null": None}
_MAX_PARTS = 1000


def simplest(schema: Any) -> Any:
    """A value with only the required fields. It may miss a pattern or a bound, and raises if `schema` is malformed."""
    parts = 0

    def build(part: Any, depth: int) -> Any:
        nonlocal parts
        if (parts := parts + 1) > _MAX_PARTS or depth > 20:
            raise ValueError("the schema requires too much")
        if "$ref" in part:
            return build(schema["$defs"][part["$ref"].rpartition("/")[2]], depth + 1)
        if "const" in part:
            return part["const"]
        if given := part.get("examples") or part.get("enum"):
            return given[0]
        if options := part.get("anyOf") or part.get("oneOf"):
            return build(options[0], depth + 1)
        match part.get("type", "object"):
            case "object":
                return {name: build(part["properties"][name], depth + 1) for name in part.get("required", ())}
            case "array":
                return [build(part["items"], depth + 1) for _ in range(part.get("minItems", 0))]
            case "string":
                return "a" * min(part.get("minLength", 1), _MAX_PARTS)
            case "integer" | "number":
                return int(part.get("minimum", 1))
        return _PLAIN[part["type"]]

    return build(schema, 0)
