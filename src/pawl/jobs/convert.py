"""`pawl convert`: a config from Oumi or TRL as pawl's, or pawl's as TRL's arguments."""

from pathlib import Path
from typing import Literal

from pydantic import ValidationError

from pawl.config.convert.conversion import Conversion, conclude, nested
from pawl.config.convert.ledger import Ledger, Left
from pawl.config.convert.oumi import from_oumi
from pawl.config.convert.reasons import why_left
from pawl.config.convert.to_trl import to_trl
from pawl.config.convert.trl import from_trl
from pawl.config.draft import dotted
from pawl.config.hints import FILL_IN, TOOLS, tool_of
from pawl.config.load import load_config, read_draft
from pawl.config.problems import by_setting, sentence
from pawl.config.settings import Config
from pawl.data.prompts import Templates
from pawl.data.readers import read_records
from pawl.errors import InputError
from pawl.files import user_path


def convert(
    file: str | Path, *, from_: Literal["oumi", "trl"] | None = None, to: Literal["trl"] | None = None
) -> Conversion:
    """With neither `from_` nor `to`, the file's keys say which tool it is from."""
    if (from_ and to) or from_ not in (None, *TOOLS) or to not in (None, "trl"):
        raise InputError("Give one of --from oumi, --from trl and --to trl.")
    source = read_draft(path := user_path(file).absolute())
    if to:
        to_trl(ledger := Ledger(source, "pawl"), load_config(path))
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
