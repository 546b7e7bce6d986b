"""`use: python_tests`: the Python in each answer of a group, against its row's tests."""

import asyncio
import logging
import os
import re
import textwrap
from collections.abc import Sequence
from typing import Any

from pawl.config.rewards import PythonTestsReward
from pawl.data.records import column_value
from pawl.errors import InputError, WarnOnce
from pawl.rewards.execution.sandbox import (
    Containment,
    RunResult,
    SandboxLimits,
    SandboxUnavailable,
    Suite,
    find_bubblewrap,
    find_landlock,
    read_suite,
    run_program,
    run_tests,
)
from pawl.rewards.execution.stdio import Case, read_cases
from pawl.rewards.final_answer import tagged_answer
from pawl.rewards.functions import check_references
from pawl.rewards.runner import timed_out
from pawl.text import after_reasoning
from pawl.threads import all_of
from pawl.types import Episode, Group, RewardContext, Row, Scores

log = logging.getLogger(__name__)


class PythonTests:
    range = (0.0, 1.0)

    def __init__(self, name: str, spec: PythonTestsReward) -> None:
        if os.name != "posix":
            raise InputError(f'reward "{name}" needs Linux or macOS. On Windows, use WSL.')
        self.name, self.spec = name, spec
        self._containment = _containment(name, spec)
        self._limits = SandboxLimits(spec.timeout, spec.max_memory_mb << 20, spec.max_processes)
        # More than there are cores would make honest answers time out.
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        self._slots = asyncio.Semaphore(spec.concurrency or min(cores, 8))
        self._warn_once = WarnOnce(log)
        self._read = read_cases if spec.format == "stdio" else read_suite

    def check(self, rows: Sequence[Row]) -> None:
        check_references(rows, self.spec.column, self.name, self._read)

    def close(self) -> None:
        """No process outlives its call."""

    async def score(self, group: Group, context: RewardContext) -> Scores:
        """Answers with the same code run once, and so tie."""
        suite = self._read(column_value(group.row.values, self.spec.column))
        codes = [self._code(episode) for episode in group.episodes]
        distinct = list(dict.fromkeys(codes))
        scored = dict(zip(distinct, await all_of(self._scored(code, suite) for code in distinct), strict=True))
        return Scores([scored[code][0] for code in codes], [scored[code][1] for code in codes])

    def _code(self, episode: Episode) -> str:
        text = episode.answer if self.spec.include_reasoning else after_reasoning(episode.answer)
        return code_in(textwrap.dedent(tagged_answer(text or "")).strip(), self.spec.format == "stdio")

    async def _scored(self, code: str, suite: Suite | list[Case]) -> tuple[float | None, dict[str, Any]]:
        spec = self.spec
        if not code.strip():
            return 0.0, {f"{self.name}/failure": "there is no code"}
        try:
            async with self._slots:
                result = await self._run(code, suite)
        except SandboxUnavailable as error:
            self._warn_once('reward "%s" %s. Such answers are unscored.', self.name, error)
            return None, {f"{self.name}/error": str(error)}
        if result.kind == "timed_out":
            return spec.error_score, {f"{self.name}/error": timed_out(spec.timeout).reason}
        return (1.0, {}) if result.kind == "passed" else (0.0, {f"{self.name}/failure": result.reason})

    async def _run(self, code: str, suite: Suite | list[Case]) -> RunResult:
        if isinstance(suite, Suite):
            return await run_tests(code, suite, self._containment, self._limits)
        for number, case in enumerate(suite, 1):
            result = await run_program(code, case, self._containment, self._limits)
            if result.kind != "passed":
                return RunResult(result.kind, f"input {number} of {len(suite)}: {result.reason}")
        return result


def _containment(name: str, spec: PythonTestsReward) -> Containment:
    problems = []
    for find in [find_bubblewrap] if spec.require_sandbox else [find_bubblewrap, find_landlock]:
        try:
            return find()
        except SandboxUnavailable as problem:
            problems.append(str(problem))
    why = ", and ".join(problems)
    if spec.require_sandbox:
        raise InputError(f'reward "{name}" has require_sandbox, but {why}. Install it, and allow user namespaces.')
    if not spec.allow_uncontained:
        raise InputError(
            f'reward "{name}" cannot contain the code that the model writes: {why}. Install bubblewrap, or use Linux '
            "5.13 or later. To run it with your files, tokens and network in its reach, set allow_uncontained: true."
        )
    log.warning('reward "%s" will run the model\'s code with your files and network in reach: %s.', name, why)
    return Containment("none")


_FENCE = re.compile(r"[ \t]*(`{3,}|~{3,})[ \t]*([^\s`]*)")
_DEFINES = re.compile(r"^(?:def|async def|class) |^\w+ ?= ?lambda\b", re.MULTILINE)
_READS_OR_PRINTS = re.compile(r"\b(?:input|print)\(|\bstd(?:in|out)\b")
_PYTHON = ("", "py", "python", "python3")


def code_in(answer: str, is_program: bool = False) -> str:
    """The last Python block that defines something, as a later one often shows its use. Without blocks, all of it.

    Of a program, the last that reads or prints, as a later one often shows its output.
    """
    blocks, sign = _blocks(answer), _READS_OR_PRINTS if is_program else _DEFINES
    return ([block for block in blocks if sign.search(block)] or blocks or [answer])[-1]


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
