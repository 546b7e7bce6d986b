"""The commands that load no model: `init`, `schema`, `convert` and `report`."""

import importlib
import json
import pkgutil
from importlib.resources import files
from pathlib import Path
from typing import Any, Literal

from pydantic import ValidationError
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue
from pydantic_core import CoreSchema, core_schema

from pawl import examples
from pawl.config.convert.mapping import Conversion, Ledger, Left, conclude, nested, why_left
from pawl.config.convert.oumi import from_oumi
from pawl.config.convert.to_trl import to_trl
from pawl.config.convert.trl import from_trl
from pawl.config.load import load_config, read_raw
from pawl.config.messages import FILL_IN, TOOLS, by_setting, sentence, tool_of
from pawl.config.raw import dotted
from pawl.config.schema import Config
from pawl.data.prompts import Templates
from pawl.data.readers import read_records
from pawl.errors import InputError, did_you_mean
from pawl.files import user_path, write_text
from pawl.runs.report.page import Report, page_of, sole_writer, write_page
from pawl.runs.report.reading import read_runs

_SCHEMA = ".config.schema.json"

EXAMPLES = sorted(module.name.replace("_", "-") for module in pkgutil.iter_modules(examples.__path__) if module.ispkg)


def init(example: str, directory: str | Path) -> Path:
    """Write the example's config, code and generated data into `directory`. Returns the config's path."""
    if example not in EXAMPLES:
        raise InputError(
            f'There is no example "{example}".{did_you_mean(example, EXAMPLES)} Choose from: {", ".join(EXAMPLES)}.'
        )
    package, directory = importlib.import_module(f"{examples.__name__}.{example.replace('-', '_')}"), Path(directory)
    contents = {
        file.name: file.read_text(encoding="utf-8")
        for file in files(package).iterdir()
        if file.is_file() and not file.name.startswith(("_", "."))
    }
    for name, rows in package.data().items():
        contents[name] = "".join(json.dumps(row) + "\n" for row in rows)
    contents[_SCHEMA] = json.dumps(schema(), indent=2) + "\n"
    contents["config.yaml"] = f"# yaml-language-server: $schema={_SCHEMA}\n{contents['config.yaml']}"
    if taken := [name for name in contents if (directory / name).exists()]:
        raise InputError(f"There is a {taken[0]} here already. Name a new folder.", str(directory))
    try:
        for name, text in contents.items():
            write_text(directory / name, text)
    except OSError as error:
        raise InputError(f"Cannot write here: {error.strerror}. Name another folder.", str(directory)) from None
    return directory / "config.yaml"


def schema() -> dict[str, Any]:
    """It describes each setting's usual form. A few, such as `dtype: bf16`, also take a short one."""
    described = Config.model_json_schema(schema_generator=_ForEditors)
    return {"$schema": _ForEditors.schema_dialect, **described, "title": "pawl config"}


class _ForEditors(GenerateJsonSchema):
    def tagged_union_schema(self, schema: core_schema.TaggedUnionSchema) -> JsonSchemaValue:
        """`use` chooses the kind, and a user's own `use` can be any text, so more than one kind may fit."""
        return {"anyOf": [self.generate_inner(choice) for choice in schema["choices"].values()]}

    def field_title_should_be_set(self, schema: CoreSchema | Any) -> bool:
        return False


def convert(
    file: str | Path, *, from_: Literal["oumi", "trl"] | None = None, to: Literal["trl"] | None = None
) -> Conversion:
    """With neither `from_` nor `to`, the file's keys say which tool it is from."""
    if (from_ and to) or from_ not in (None, *TOOLS) or to not in (None, "trl"):
        raise InputError("Give one of --from oumi, --from trl and --to trl.")
    path = user_path(file).absolute()
    source = read_raw(path)
    if to:
        ledger = Ledger(source, "pawl")
        to_trl(ledger, load_config(path))
        heading = f"Converted from {path.name}: keyword arguments for trl.GRPOConfig and peft.LoraConfig."
        return conclude(ledger, heading, lambda *_: Left("TRL has no such setting."))

    tool = tool_of(source.values) or from_
    if tool == "pawl":
        raise InputError("This is a config for pawl already. To translate it for TRL, use --to trl.", path.name)
    if tool is None:
        raise InputError("Its keys do not show which tool this is for. Give --from oumi or --from trl.", path.name)
    if tool != (from_ or tool):
        raise InputError(f"This is a config for {TOOLS[tool]}. Use --from {tool}.", path.name)
    (from_oumi if tool == "oumi" else from_trl)(ledger := Ledger(source, TOOLS[tool]))
    if "model.chat_template" not in ledger.written:
        _keep_text_raw(ledger)
    _validate(ledger)
    ledger.notes.append("pawl holds out some rows, and merges the model only if it does better on them. See `gate`.")
    heading = f"Converted from {path.name}. Each comment names the key of {ledger.tool} that its value came from."
    return conclude(ledger, heading, why_left)


def _keep_text_raw(ledger: Ledger) -> None:
    """TRL applies the chat template to messages and never to text, so this depends on the rows."""
    source, is_text = ledger.written["data.train"], None
    if "://" not in source and not source.startswith(FILL_IN):
        try:
            first = read_records(source)[0]
            is_text = Templates().apply(first.values, first.place).is_text
        except InputError:
            pass  # they may be on another machine
    ledger.put("model.chat_template", "auto" if is_text is False else "none")
    if is_text is None:
        ledger.notes.append(
            f"Text prompts go to the model raw, as in {ledger.tool}. If your rows hold lists of messages, set "
            "model.chat_template: auto."
        )


def _validate(ledger: Ledger) -> None:
    config = nested(ledger)
    config["rewards"] = [reward | {"use": "any:function"} for reward in config["rewards"]]
    try:
        Config.model_validate(config)
    except ValidationError as failure:
        problems = []
        for key, errors in by_setting(failure).items():
            sources = ledger.sources.get(dotted(key[:2])) or ledger.sources.get(key[0]) or [()]
            cause = f"{dotted(sources[-1]) or 'This'} cannot be carried: {sentence(key, errors)}"
            problems.append(str(InputError(cause, ledger.source.origin(sources[-1]).place)))
        raise InputError("\n".join(problems)) from None


def report(*runs: str | Path, output: str | Path | None = None) -> Report:
    """Write the page: by default `report.html` in the run folder, or `comparison.html` here for several runs."""
    folders = list({(path := user_path(run)).resolve(): path for run in runs}.values())
    if not folders:
        raise InputError("Name at least one run folder.")
    path = user_path(output or (page_of(folders[0]) if len(folders) == 1 else "comparison.html"))
    if path.suffix.lower() not in (".html", ".htm") or path.is_dir():  # so that a slip cannot replace a log
        raise InputError("The report is one HTML file. Give a file name that ends in .html.", str(path))
    try:
        with sole_writer(path):
            return write_page([run for folder in folders for run in read_runs(folder)], path)
    except OSError as error:
        fix = "Check the permissions, or choose another place with --output."
        raise InputError(
            f"The report cannot be written: {error.strerror}. {fix}", str(error.filename or path)
        ) from None
