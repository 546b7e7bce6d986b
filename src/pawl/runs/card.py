"""The model card, and what of the gate's evidence may leave the machine with a model."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from huggingface_hub import ModelCardData

from pawl.errors import InputError
from pawl.model.loading import NOTE_FILE
from pawl.runs.folder import RunFolder
from pawl.runs.saved_model import read_note
from pawl.verdict.paired import Comparison
from pawl.verdict.record import Verdict

EARLIER_PROMOTION = '"Before" is the model that this run promoted earlier.'

_OUTCOMES = {
    "promoted": "The gate **promoted** this model.",
    "rejected": "The gate **rejected** this model. It was published all the same.",
    "inconclusive": "The gate was **inconclusive**: it did not show that this model is better.",
}


def verdict_on(folder: Path) -> Verdict | None:
    """What the gate said of the model in `folder`, less file names, prompts and answers. None if it never saw it."""
    run = RunFolder(folder.resolve().parent)
    if not (folder.resolve() in (run.adapter, run.model, run.candidate) and run.manifest):
        try:
            return Verdict.from_json(kept) if (kept := read_note(folder).get("gate")) else None
        except (KeyError, TypeError, AttributeError):
            raise InputError("Its `gate` is damaged. Restore it from a copy.", str(folder / NOTE_FILE)) from None
    if champion := run.manifest.get("champion"):
        run = RunFolder(run.path / "rounds" / f"{champion:03d}")
    promotion = None if folder.resolve() == run.candidate else run.read_promotion()
    if (verdict := promotion or run.read_verdict()) is None:
        return None
    incumbent = "the model that training started from"
    if run.path.parent.name == "rounds" and run.path.name.isdecimal():
        incumbent = f"the best model before round {int(run.path.name)} of pawl improve, which trained this one"
    quoting = {guard.reason: f"The guard {name} vetoed it." for name, guard in verdict.guards.items()}
    return replace(
        verdict,
        reasons=tuple(quoting.get(reason, reason) for reason in verdict.reasons),
        notes=verdict.notes if EARLIER_PROMOTION in verdict.notes else (f'"Before" is {incumbent}.', *verdict.notes),
        guards={name: replace(guard, reason=None) for name, guard in verdict.guards.items()},
        hacking=None,
    )


def model_card(repo: str, base: str | None, note: Mapping[str, Any], verdict: Verdict | None, is_adapter: bool) -> str:
    """`base` is a Hub name, if the base has one."""
    metadata = ModelCardData(
        base_model=base,
        base_model_relation=base and ("adapter" if is_adapter else "finetune"),
        library_name="peft" if is_adapter else "transformers",
        pipeline_tag="text-generation",
        tags=["pawl", "lora"],
    )
    parts = [
        f"---\n{metadata.to_yaml()}\n---",
        f"# {_text(repo)}",
        _origin(base, note.get("base", {}).get("quantize"), is_adapter),
        "## Held-out evidence",
        *(
            _evidence(verdict)
            if verdict
            else ["The gate has not judged this model, so nothing shows that it is better."]
        ),
        "## Use",
        f'```\npawl sample {repo} "PROMPT"\n```',
    ]
    if note.get("system") or note.get("prompt") or note.get("tasks"):
        parts.append(
            f"It was trained with the `system` and `prompt` templates in `{NOTE_FILE}`. Apply them when serving."
        )
    return "\n\n".join(parts) + "\n"


def _origin(base: str | None, bits: str | None, is_adapter: bool) -> str:
    named = f"`{base}`" if base else "a base that is not named here"
    origin = f"A LoRA adapter for {named}." if is_adapter else f"A LoRA adapter merged into {named}."
    if not bits:
        return origin
    sequel = "Load it the same way." if is_adapter else "These weights are that base dequantised, plus the adapter."
    return f"{origin} In training, and for the scores below, the base was held in {_text(bits)}. {sequel}"


def _evidence(verdict: Verdict) -> Iterator[str]:
    first, *others = verdict.metrics.items()
    rows = [first, *((f"{first[0]}, type {name}", result) for name, result in verdict.types.items()), *others]
    rows += [("(training reward)", verdict.training_reward)] if verdict.training_reward else []
    yield " ".join([_OUTCOMES[verdict.verdict], *map(_text, verdict.reasons)])
    header = ["| Metric | Before | After | Gain | Bounds | Prompts |", "|---|---|---|---|---|---|"]
    yield "\n".join([*header, *(_row(name, result) for name, result in rows)])
    notes = [f"The first metric decides. Each of its bounds is wrong at most {100 * verdict.alpha:.3g}% of the time."]
    if passed := [name for name, guard in verdict.guards.items() if guard.passed]:
        notes.append(f"Guards passed: {', '.join(passed)}.")
    yield "\n".join(f"- {_text(note)}" for note in (*notes, *verdict.notes))


def _row(name: str, result: Comparison) -> str:
    means = ["-"] * 3 if result.gain is None else [f"{result.before:.3f}", f"{result.after:.3f}", f"{result.gain:+.3f}"]
    return f"| {' | '.join([_text(name), *means, f'{result.low:+.3f} to {result.high:+.3f}', f'{result.rows:,}'])} |"


def _text(text: str) -> str:
    """On one line, and never read as Markdown or HTML."""
    return re.sub(r"[\\`*_\[\]<>|&#~$]", r"\\\g<0>", " ".join(text.split()))
