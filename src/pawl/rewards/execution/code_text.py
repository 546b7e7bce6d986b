"""Finding the Python in an answer."""

import re
import textwrap

_FENCE = re.compile(r"[ \t]*(`{3,}|~{3,})[ \t]*([^\s`]*)")
_DEFINES = re.compile(r"^(?:def|async def|class) |^\w+ ?= ?lambda\b", re.MULTILINE)
_PYTHON = ("", "py", "python", "python3")


def code_in(answer: str) -> str:
    """The last Python block that defines something, as a later one often shows its use. Without blocks, all of it."""
    blocks = _blocks(answer)
    return ([block for block in blocks if _DEFINES.search(block)] or blocks or [answer])[-1]


def _blocks(answer: str) -> list[str]:
    """As in Markdown, one that is never closed runs to the end."""
    blocks: list[tuple[str, list[str]]] = []
    opened = ""
    for line in answer.replace("\r\n", "\n").split("\n"):
        fence = _FENCE.match(line)
        if opened and fence and fence[1].startswith(opened) and not fence[2]:
            opened = ""
        elif opened:
            blocks[-1][1].append(line)
        elif fence:
            opened = fence[1]
            blocks.append((fence[2].lower(), []))
    return [textwrap.dedent("\n".join(lines)) for language, lines in blocks if language in _PYTHON]
