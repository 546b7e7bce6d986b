"""All that users can name or read. `make format` adds what is new to the record, and never takes a line out."""

import inspect
import tempfile
from pathlib import Path

import typer

import pawl
from pawl.cli.main import app
from tests import tiny
from tests.promises.outputs import outputs

PROMISED = Path(__file__).with_name("surface.txt")


def surface(folder, base):
    yield from outputs(folder, base)
    for name in pawl.__all__:
        yield f"pawl.{name}"
        if inspect.isfunction(offered := getattr(pawl, name)):
            for place, parameter in enumerate(inspect.signature(offered).parameters.values()):
                by_place = f"{place}: " if parameter.kind is not parameter.KEYWORD_ONLY else ""
                yield f"pawl.{name}({by_place}{parameter.name})"
    for name, command in typer.main.get_command(app).commands.items():
        yield from (f"pawl {name} {flag}" for one in command.params for flag in one.opts if flag.startswith("-"))
    schema = pawl.schema()
    yield from _keys(schema, "", schema["$defs"])


def _keys(node, path, definitions):
    node = definitions[node["$ref"].rpartition("/")[2]] if "$ref" in node else node
    for option in (*node.get("anyOf", ()), *filter(None, [node.get("items")])):
        yield from _keys(option, path, definitions)
    yield from (f"{path}={choice}" for choice in node.get("enum", [node["const"]] if "const" in node else []))
    kind = f"[{use}]" if (use := node.get("properties", {}).get("use", {}).get("const")) else ""
    for key, child in node.get("properties", {}).items():
        yield (name := f"{path}{kind}.{key}".lstrip("."))
        if name != "gate.metrics":  # which are rewards
            yield from _keys(child, name, definitions)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        offered = set(surface(Path(name), tiny.save(Path(name) / "base")))
    PROMISED.write_text("".join(f"{line}\n" for line in sorted(offered.union(PROMISED.read_text().splitlines()))))
