"""Settings before validation: YAML 1.2 text as plain values that remember where they were written, and back."""

import io
import re
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.composer import Composer
from ruamel.yaml.error import YAMLError
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode, SequenceNode
from ruamel.yaml.representer import SafeRepresenter

from pawl.errors import InputError
from pawl.text import HALF_A_CHARACTER

Key = tuple[Any, ...]
"""The way to a setting: `("rewards", 0, "weight")`."""


@dataclass(frozen=True, slots=True)
class Origin:
    place: str | None
    """For messages: `config.yaml:14`, or the override."""
    folder: Path
    """What a path written there is relative to."""
    text: str | None = None
    """The value as typed, for a setting that turns out to want text and not what YAML made of it."""


@dataclass(frozen=True, slots=True)
class RawConfig:
    values: Any
    origins: dict[Key, Origin] = field(default_factory=dict)

    def __post_init__(self) -> None:
        for key, text in _texts(self.values, ()):
            require_whole_characters(text, dotted(key) or "This", self.origin(key).place if self.origins else None)

    def origin(self, key: Key) -> Origin:
        """Where `key` was written, or else the nearest thing that holds it."""
        return self.origins[key] if key in self.origins or not key else self.origin(key[:-1])

    def get(self, key: Key) -> Any:
        value = self.values
        for part in key:
            try:
                value = value[part] if isinstance(value, dict | list) else None
            except (LookupError, TypeError):
                return None
        return value

    def put(self, key: Key, value: Any) -> None:
        self.get(key[:-1])[key[-1]] = value


def dotted(key: Key) -> str:
    return ".".join(map(str, key))


def require_whole_characters(text: str, name: str, place: str | None) -> None:
    """An escape, or an argument that is not UTF-8, can give half of one, which pydantic and paths crash on."""
    if half := HALF_A_CHARACTER.search(text):
        raise InputError(f"{name} holds half of a character ({half[0]!a}). Retype it.", place)


def _texts(value: Any, key: Key) -> Iterator[tuple[Key, str]]:
    """Every string in `value`. A name comes with the key of the mapping that holds it."""
    if isinstance(value, str):
        yield key, value
    elif isinstance(value, dict | list):
        for part, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _texts(part, key)
            yield from _texts(item, (*key, part))


MAX_DEPTH = 32
MAX_VALUES = 20_000
MAX_CHARACTERS = 1_000_000

_TOO_LARGE = (
    f"With its aliases written out, this has over {MAX_VALUES:,} values, {MAX_CHARACTERS:,} characters "
    f"or {MAX_DEPTH} levels. Simplify it."
)
_QUOTE_IT = "Put text that has a colon or braces, such as a template, in quotes."
_FIXES = {  # by what the parser says
    "'\\t'": "YAML does not allow a tab here. Use spaces.",
    "mapping values are not allowed": f"Check the indentation. {_QUOTE_IT}",
    "expected <block end>": f"Check the indentation. {_QUOTE_IT}",
    "could not find expected ':'": "Write `key: value`, with a space after the colon.",
    "'`'": "Remove the ``` lines.",
    "escape": "Put text that has a backslash in single quotes.",
    "another document": "Remove the `---` line.",
}


def parse_yaml(text: str, place: Callable[[int], str], folder: Path) -> RawConfig:
    """`place` names a line of `text`, and `folder` is what its paths are relative to."""
    if len(text) > MAX_CHARACTERS:
        raise InputError(f"This has over {MAX_CHARACTERS:,} characters, so it cannot be a config.", place(1))
    yaml = YAML(typ="safe", pure=True)
    yaml.Composer = _Composer
    origins = {(): Origin(place(1), folder)}
    values = characters = 0

    def build(node: Node, key: Key, line: int) -> Any:
        nonlocal values, characters
        values += 1
        characters += len(node.value if isinstance(node, ScalarNode) else "") + len(str(key[-1]) if key else "")
        if values > MAX_VALUES or characters > MAX_CHARACTERS or len(key) > MAX_DEPTH:
            raise InputError(_TOO_LARGE, place(line))
        origins[key] = Origin(place(line), folder, node.value if isinstance(node, ScalarNode) else None)
        if isinstance(node, SequenceNode):
            return [build(item, (*key, index), _line(item)) for index, item in enumerate(node.value)]
        if isinstance(node, MappingNode):
            return build_mapping(node, key)
        # YAML would turn the code 007 into 7, and a date into an object.
        if str(node.tag).endswith((":timestamp", ":value", ":merge")) or re.fullmatch(r"0\d+", node.value):
            return node.value
        return yaml.constructor.construct_object(node)

    def build_mapping(node: Node, key: Key) -> dict[Any, Any]:
        mapping: dict[Any, Any] = {}
        lines: dict[Any, int] = {}
        # What `<<` merges in comes first, so that the mapping's own keys replace it.
        for name_node, value_node in sorted(node.value, key=lambda pair: pair[0].value != "<<"):
            line = _line(name_node)
            if not isinstance(name_node, ScalarNode):
                raise InputError(f"{dotted(key)} is not valid YAML. {_QUOTE_IT}".lstrip(), place(line))
            name = int(name_node.value) if re.fullmatch(r"0|[1-9]\d{,8}", name_node.value) else name_node.value
            name = name_node.value if name_node.style else name
            if name in lines:
                raise InputError(f"{dotted((*key, name))} is also set on line {lines[name]}. Keep one.", place(line))
            lines[name] = line
            if name == "<<" and not name_node.style:
                for merged in reversed(value_node.value if isinstance(value_node, SequenceNode) else [value_node]):
                    if not isinstance(merged, MappingNode):
                        raise InputError("<< must be followed by the alias of a mapping.", place(line))
                    mapping |= build(merged, key, line)
            else:
                mapping[name] = build(value_node, (*key, name), line)
        return mapping

    try:
        with warnings.catch_warnings(action="ignore"):
            root = yaml.compose(text)
            return RawConfig(None if root is None else build(root, (), _line(root)), origins)
    except YAMLError as error:
        problem = getattr(error, "problem", None) or str(error).splitlines()[0]
        fix = next((fix for sign, fix in _FIXES.items() if sign in problem), "Check the quotes and brackets.")
        mark = getattr(error, "problem_mark", None)
        raise InputError(f"This is not valid YAML ({problem}). {fix}", place(mark.line + 1 if mark else 1)) from None
    except (RecursionError, _TooManyNodes):
        raise InputError(_TOO_LARGE, place(1)) from None
    except (ValueError, LookupError, OverflowError, AssertionError) as error:  # `!!int many`, "\U99999999", %YAML 9.9
        raise InputError(f"This is not valid YAML ({error}).", place(1)) from None


def _line(node: Node) -> int:
    return node.start_mark.line + 1


class _TooManyNodes(Exception):
    pass


class _Composer(Composer):
    _nodes = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        """The parser is slow, so it stops as soon as there are more names and values than could be accepted."""
        self._nodes += 1
        if self._nodes > 2 * MAX_VALUES:
            raise _TooManyNodes
        return super().compose_node(parent, index)

    def compose_scalar_node(self, anchor: Any) -> Any:
        """JSON, which is also YAML, writes an emoji as two escapes."""
        node = super().compose_scalar_node(anchor)
        node.value = node.value.encode("utf-16", "surrogatepass").decode("utf-16", "surrogatepass")
        return node


class _Representer(SafeRepresenter):
    def represent_scalar(self, tag: Any, value: Any, style: Any = None, anchor: Any = None) -> ScalarNode:
        # Only double quotes keep every kind of line break.
        return super().represent_scalar(tag, value, style if value.isprintable() else '"', anchor)


def format_yaml(values: Any) -> str:
    yaml = YAML(typ="safe", pure=True)
    yaml.Representer = _Representer
    yaml.default_flow_style = False
    yaml.width = 2**30  # long text stays on its line
    yaml.indent(sequence=4, offset=2)
    yaml.representer.sort_base_mapping_type_on_output = False
    stream = io.StringIO()
    yaml.dump(values, stream)
    return stream.getvalue()
