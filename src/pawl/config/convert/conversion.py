"""A finished translation, and its text: YAML whose comments say where each value came from and what was left."""

import re
import textwrap
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from pawl.config.convert.ledger import Carried, Ledger, Left
from pawl.config.draft import Key, dotted
from pawl.config.hints import unfilled
from pawl.config.locations import sections
from pawl.config.settings import Config
from pawl.config.yaml_text import format_yaml

_SECTIONS = (*Config.model_fields, "GRPOConfig", "LoraConfig")


@dataclass(frozen=True)
class Conversion:
    """Each key of the source is in one of `carried`, `lost` and `unneeded`."""

    config: dict[str, Any]
    carried: dict[str, list[str]]
    """With the settings that it went into."""
    lost: dict[str, str]
    """With the reason. The run may come out differently without it."""
    unneeded: dict[str, str]
    """With the reason."""
    to_fill_in: list[str]
    """The settings that are marked for the user to complete."""
    notes: list[str]
    text: str


def nested(ledger: Ledger) -> dict[str, Any]:
    config: dict[str, Any] = {}
    for setting in sorted(ledger.written, key=_position):
        section, _, name = setting.partition(".")
        config[section] = config.get(section, {}) | {name: ledger.written[setting]} if name else ledger.written[setting]
    return config


def _position(setting: str) -> tuple[int, int]:
    """As on the page of settings."""
    section, _, name = setting.partition(".")
    names = sections().get(section, [])
    return _SECTIONS.index(section), names.index(name) if names else 0


def conclude(ledger: Ledger, heading: str, why_left: Callable[[Ledger, Key], Left]) -> Conversion:
    fates = {dotted(key): ledger.fate(key) or why_left(ledger, key) for key in ledger.leaves()}
    carried = {key: list(dict.fromkeys(fate.settings)) for key, fate in fates.items() if isinstance(fate, Carried)}
    left = {key: fate for key, fate in fates.items() if isinstance(fate, Left)}
    lost, unneeded = ({key: f.reason for key, f in left.items() if f.matters == matters} for matters in (True, False))
    lines = [*_comment(heading), *(line for note in ledger.notes for line in _comment(note, "- "))]
    for section, values in (config := nested(ledger)).items():
        if isinstance(values, dict):
            lines += ["", f"{section}:", *(f"  {line}" for name in values for line in _setting(ledger, section, name))]
        else:
            lines += ["", *_setting(ledger, section)]
    for title, reasons in (("Not carried, so the run may differ:", lost), ("Not needed:", unneeded)):
        lines += ["", f"# {title}"] if reasons else []
        for reason in dict.fromkeys(reasons.values()):
            lines += _comment(reason, "- ")
            lines += [f"#     {_one_line(key)}" for key in reasons if reasons[key] == reason]
    to_fill_in = [dotted(key) for key in unfilled(config)]
    return Conversion(config, carried, lost, unneeded, to_fill_in, ledger.notes, "\n".join(lines) + "\n")


def _setting(ledger: Ledger, *path: str) -> list[str]:
    value = ledger.written[setting := ".".join(path)]
    first, *rest = map(_for_yaml_1_1, format_yaml({path[-1]: value}).rstrip("\n").split("\n"))
    default = f"{ledger.tool}'s default"
    sources = ", ".join(dict.fromkeys(map(dotted, ledger.sources[setting])))
    return [f"{first}  # {_one_line(sources) or default}", *rest]


def _for_yaml_1_1(line: str) -> str:
    """PyYAML, which TRL's users read this with, takes 2e-05 for text and `no` for false."""
    line = re.sub(r"^([ \w-]+:? -?\d)(e[+-]\d+)$", r"\1.0\2", line)
    return re.sub(r"^([ \w]+: )(yes|no|on|off)$", r"\1'\2'", line, flags=re.IGNORECASE)


def _comment(text: str, bullet: str = "") -> Iterator[str]:
    for line in textwrap.wrap(_one_line(text), 116, initial_indent=bullet, subsequent_indent=" " * len(bullet)):
        yield f"# {line}"


def _one_line(text: str) -> str:
    """A line break in a key would end its comment."""
    return text if text.isprintable() else ascii(text)
