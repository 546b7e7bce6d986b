"""The verdict's evidence in words: which models it compared, its guards' figures, and where two answers differ."""

from typing import Any

from pawl.evaluation.guards import Guard
from pawl.runs.report.reading import Run, Training, read_lines
from pawl.runs.report.transcripts import as_text
from pawl.text import abridged, shared_ends

CONTEXT = 160
"""Characters that are shown on each side of where two answers differ."""
_LONGEST_DIFFERENCE = 3000
_EXTENSION = '"Before" is the model that this run promoted earlier'
"""A note in the verdict, and all that tells a stored extension from a first run."""


def models_compared(run: Run) -> dict[str, Any]:
    """The metric and the two models of `answers.jsonl`. A stored run's lines do not name them."""
    judged = run.judged
    if not (judged and judged.verdict):
        return {}
    metric, before, after = next(read_lines(judged.path / "answers.jsonl", _names, []), (None, None, None))
    incumbent, trained = _incumbent(run, judged), f"round {judged.round}" if judged.round else "the trained model"
    return {
        "metric": as_text(metric or judged.verdict.deciding_metric),
        "models": {
            "before": {"name": as_text(before or incumbent[0]), "source": incumbent[1]},
            "after": {"name": as_text(after or trained), "source": _kept(judged)},
        },
    }


def _names(line: dict[str, Any]) -> tuple[Any, Any, Any]:
    return line.get("metric"), line["before"].get("model"), line["after"].get("model")


def _kept(training: Training) -> str:
    return f"step {training.kept_step:,}" + (f" of round {training.round}" if training.round else "")


def _incumbent(run: Run, judged: Training) -> tuple[str, str]:
    """Its name, and where it came from."""
    if judged.round:
        number = run.incumbent_of(judged.round)
        earlier = next((training for training in run.trainings if number and training.round == number), None)
        return (f"round {number}", _kept(earlier)) if earlier else ("the original model", _start(run))
    if judged.verdict and any(note.startswith(_EXTENSION) for note in judged.verdict.notes):
        return "the promoted model", "from before this run was extended"
    return "the starting model", _start(run)


def _start(run: Run) -> str:
    base, whole = as_text(run.setting("model.name") or "the base model"), run.sweep or run
    if whole.warm_start:
        return f"{base} after the warm start"
    adapter = run.setting("model.adapter")
    return f"{base} with the adapter {as_text(adapter)}" if adapter else base


def guard_figures(name: str, guard: Guard) -> tuple[str, str, str]:
    """Before, after, and what would veto."""
    form, limit = {
        "length": ("{:,.1f}", f"{guard.limit:g} times the tokens"),
        "general_ability": ("{:.2f}", f"a fall of {guard.limit:g} nats"),
        "same_answer": ("{:.1%}", f"{100 * guard.limit:g}%"),
    }.get(name, ("{:.1%}", f"a rise of {100 * guard.limit:g} points"))
    before, after = ("-" if value is None else form.format(value) for value in (guard.before, guard.after))
    return before, after, limit


def differing_parts(before: str, after: str) -> list[tuple[str, str, str]]:
    """For each answer: the end of what both open with, the part that is its own, and the start of what follows."""
    start, end = shared_ends(before, after)
    # A difference inside a word or a number is easier to read with the rest of it.
    for _ in range(20):
        start -= start > 0 and before != after and before[start - 1].isalnum()
        end -= end > 0 and before[-end].isalnum()
    opening = ("…" if start > CONTEXT else "") + before[max(0, start - CONTEXT) : start]
    ending = before[len(before) - end :][:CONTEXT] + ("…" if end > CONTEXT else "")
    return [(opening, abridged(text[start : len(text) - end], _LONGEST_DIFFERENCE), ending) for text in (before, after)]
