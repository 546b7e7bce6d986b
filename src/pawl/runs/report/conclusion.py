"""Which of several runs won, if the evidence shows it, and otherwise what would settle that."""

import json
import shlex
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean
from typing import Any

from pawl.config.load import CODE_IN_A_FILE
from pawl.evaluation.stats import Pairs, Range, compare, enclosing, pair, rows_needed
from pawl.runs.folder import RunFolder
from pawl.runs.report.advice import is_vetoed
from pawl.runs.report.reading import DAMAGE, Run, number, read_lines
from pawl.runs.report.stop import settings_of
from pawl.text import count

ALPHA = 0.05
"""How often any claim that one run beats another is wrong, at most."""

_NO_WINNER = "No winner"
_NO_SAY_IN_A_SCORE = {"name", "url", "api_key_env", "retries", "concurrency", "tolerance", "data"}


@dataclass(frozen=True)
class Conclusion:
    winner: str | None
    title: str
    sentence: str
    notes: Sequence[str] = ()
    advice: str | None = None
    """What would settle it."""
    command: str | None = None
    """For a shell."""


@dataclass(frozen=True)
class _Entry:
    """A run's model, with its score on each held-out prompt."""

    name: str
    run: Run
    metric: str
    places: Sequence[str]
    prompts: Sequence[str]
    scores: Sequence[float | None]
    is_promoted: bool

    @property
    def mean(self) -> float:
        return fmean(score for score in self.scores if score is not None)


def conclude(runs: Mapping[str, Run]) -> Conclusion | None:
    """By their names. None for a single run."""
    if len(runs) < 2:
        return None
    sweeps = {run.sweep.path if run.sweep else None for run in runs.values()}
    if len(sweeps) == 1 and None not in sweeps:
        return _of_a_sweep(runs)
    # An arm that its sweep dropped has lost already.
    runs = {name: run for name, run in runs.items() if not (run.sweep and run.manifest.get("dropped"))}
    vetoed = [name for name, run in runs.items() if _was_vetoed(run)]
    left = {name: run for name, run in runs.items() if name not in vetoed}
    entries = [entry for name, run in left.items() if (entry := _entry(name, run))]
    unscored = [name for name in left if name not in {entry.name for entry in entries}]
    notes = [f"{name} cannot win: its gate vetoed it." for name in vetoed]
    if len(entries) > 1:
        notes += [f"{name} has no held-out scores, and is left out." for name in unscored]
        found = _among(entries)
    elif unscored:
        found = _unscored(left, unscored)
    elif entries and entries[0].is_promoted:
        name = entries[0].name
        found = Conclusion(name, f"{name} wins", "Its gate promoted it, and no other run is left to compare it with.")
    else:
        found = Conclusion(
            None, _NO_WINNER, "No run was promoted.", advice="Fix what the gates found, and train again."
        )
    return replace(found, notes=(*found.notes, *notes))


def _among(entries: Sequence[_Entry]) -> Conclusion:
    first, *others = entries
    for other in others:
        if not _have_the_same_rows(first, other):
            sentence = f"{first.name} and {other.name} were gated on different held-out rows, so their scores do not "
            return _unsettled(sentence + "compare.", first.run, other.run, fresh="")
    for other in others:
        if why := _why_metrics_differ(first, other):
            return _unsettled(f"{first.name} and {other.name} {why}.", first.run, other.run)

    best, *rivals = sorted(entries, key=lambda entry: -entry.mean)
    # The leader was chosen by these scores, so every ordered pair counts as a comparison.
    alpha, (bounds, is_guessed) = ALPHA / (len(entries) * len(rivals)), _range(entries)
    pairs = {rival.name: pair(rival.scores, best.scores, bounds) for rival in rivals}
    results = {name: compare(paired, alpha) for name, paired in pairs.items()}
    notes = [f"{best.name} against {name}: {result}." for name, result in results.items()]
    notes.append(
        f"The bounds allow for every pair of runs: any lead is claimed wrongly at most {ALPHA:.0%} of the time."
    )
    if is_guessed:
        notes.append(f"The bounds are approximate: the settings give {best.metric} no `range` that holds its scores.")
    on = f"{best.metric} on the same {count(len(best.scores), 'held-out prompt')}"
    close = [rival for rival in rivals if results[rival.name].low <= 0]
    if not close:
        beaten = rivals[0].name if len(rivals) == 1 else "each of the others"
        sentence = f"It scores {best.mean:.3f} in {on}, and is proven better than {beaten}."
        if not best.is_promoted:
            sentence += " Its own gate did not promote it over the model that it started from."
        return Conclusion(best.name, f"{best.name} wins", sentence, notes)
    rival = close[0]
    if best.scores == rival.scores:
        sentence = f"{best.name} and {rival.name} both score {best.mean:.3f} in {on}, and alike on every one."
    else:
        sentence = f"{best.name} scores {best.mean:.3f} and {rival.name} {rival.mean:.3f} in {on}, "
        sentence += "which chance could explain."
    return replace(_unsettled(sentence, best.run, rival.run, _how_many(pairs[rival.name])), notes=notes)


def _how_many(pairs: Pairs) -> str:
    needed = rows_needed(pairs)
    return f"about {needed[0]:,} to {needed[1]:,} " if needed else "more or harder "


def _unscored(runs: Mapping[str, Run], unscored: Sequence[str]) -> Conclusion:
    sentence = f"There are no held-out scores of {' or '.join(unscored)} to compare."
    trained = [run for run in runs.values() if run.status == "finished"]
    if len(trained) < 2:
        advice = "Compare them again once they have finished and been gated."
        return Conclusion(None, "No winner yet", sentence, advice=advice)
    first, second = trained[:2]
    return _unsettled(sentence, first, second, None if _held_out(first) == _held_out(second) else "")


def _unsettled(sentence: str, candidate: Run, incumbent: Run, fresh: str | None = None) -> Conclusion:
    """`fresh` says how many new rows it takes, in words. None if the held-out rows will do."""
    overrides, advice = [], "To settle it, gate one against the other:"
    if fresh is not None and candidate.setting("env.url"):
        held_out = number(candidate.setting("data.eval_size"))
        overrides = [f"data.eval_size={max(1000, 4 * int(held_out or 0))}"]
        advice = "To settle it, gate one against the other on more of the server's problems:"
    elif fresh is not None:
        overrides = ["data.eval=FRESH.jsonl", "data.eval_size=null"]
        advice = f"To settle it, put {fresh}rows that neither run has seen in FRESH.jsonl, and run:"
    models = ["--candidate", str(_model(candidate)), "--incumbent", str(_model(incumbent))]
    command = shlex.join(["pawl", "gate", *settings_of(candidate), *overrides, *models])
    return Conclusion(None, _NO_WINNER, sentence, (), advice, command)


def _of_a_sweep(arms: Mapping[str, Run]) -> Conclusion:
    """The arms come best first. Only the winner has held-out scores."""
    (name, best), (second_name, second), *_ = arms.items()
    if not (best.sweep and RunFolder(best.sweep.path).adapter.is_dir()):
        return Conclusion(None, "No winner yet", "The sweep has not trained an arm to the end.")
    verdict = best.judged.verdict if best.judged else None
    gated = {
        "promoted": "The gate promoted it over the starting model.",
        "rejected": "The gate rejected it, so the sweep has no model to use.",
        "inconclusive": "The gate could not show that it is better than the starting model.",
    }
    sentence = "It led on the watch rows when the last arms were dropped. "
    sentence += gated[verdict.verdict] if verdict else "It has no verdict."
    note = "The other arms were stopped early and not gated, so this does not prove that its settings are better."
    if verdict and verdict.verdict == "rejected":
        return Conclusion(None, _NO_WINNER, f"{name} lasted longest. {sentence}", [note])
    found = Conclusion(name, f"{name} won the sweep", sentence, [note])
    if not RunFolder(second.path).adapter.is_dir():
        return found
    advice = f"To test it against {second_name}, as far as that was trained:"
    return replace(found, advice=advice, command=_unsettled("", best, second).command)


def _keeps_an_earlier_model(run: Run) -> bool:
    """Whether an extension failed to replace the promoted model, which was then its incumbent."""
    return bool(run.earlier_promotion and run.judged and run.judged.verdict and not run.judged.verdict.promoted)


def _was_vetoed(run: Run) -> bool:
    return bool(run.judged and run.judged.verdict and is_vetoed(run.judged.verdict) and not run.earlier_promotion)


def _model(run: Run) -> Path:
    """`pawl improve` has no adapter of its own until a round is promoted."""
    return (run.judged.path if run.judged and not RunFolder(run.path).adapter.is_dir() else run.path).resolve()


def _entry(name: str, run: Run) -> _Entry | None:
    if not (run.judged and (verdict := run.judged.verdict)):
        return None
    side = "before" if _keeps_an_earlier_model(run) else "after"

    def read(line: Mapping[str, Any]) -> tuple[str, str, float | None]:
        episode = line[side]
        return str(line["place"]), json.dumps(episode["messages"][: episode["opening"]]), number(episode["score"])

    damage: list[str] = []
    lines = list(read_lines(run.judged.path / "answers.jsonl", read, damage))
    if damage or all(score is None for _, _, score in lines):
        return None
    places, prompts, scores = zip(*lines, strict=True)
    return _Entry(name, run, verdict.deciding_metric, places, prompts, scores, verdict.promoted or side == "before")


def _held_out(run: Run) -> Any:
    """The hash of the rows that the deciding metric scores."""
    with suppress(*DAMAGE):
        return run.manifest["data"]["suite" if _specs(run)[0].get("data") else "confirm"]
    return None


def _have_the_same_rows(first: _Entry, second: _Entry) -> bool:
    """Rows from a file may be worded by different templates. A server's problems are known only by their wording."""
    if _held_out(first.run) != _held_out(second.run):
        return False
    is_a_file = _held_out(first.run) is not None and not first.run.setting("env.url")
    return first.prompts == second.prompts or (is_a_file and first.places == second.places)


def _specs(run: Run) -> list[dict[str, Any]]:
    """The settings of what decides: the first of `gate.metrics`, or else all the rewards."""
    with suppress(*DAMAGE):
        return [dict(spec) for spec in (run.setting("gate.metrics") or [])[:1] or run.settings["rewards"]] or [{}]
    return [{}]


def _why_metrics_differ(first: _Entry, second: _Entry) -> str | None:
    if first.metric != second.metric:
        return f"were gated by different metrics, {first.metric} and {second.metric}"
    one, other = ([_definition(spec, entry.run) for spec in _specs(entry.run)] for entry in (first, second))
    # A stored run lacks the keys that a kind of reward has gained since.
    if len(one) != len(other) or any(a[k] != b[k] for a, b in zip(one, other, strict=True) for k in a.keys() & b):
        return f"define {first.metric} differently, in their settings or their code"
    if any(spec.get("mode") == "rank" for spec in one):
        return "were each ranked against their own incumbent, and not against each other"
    if first.run.setting("gate.temperature") != second.run.setting("gate.temperature"):
        return "were gated at different values of gate.temperature"
    return None


def _definition(spec: Mapping[str, Any], run: Run) -> dict[str, Any]:
    """A function is known by the hash of its file, wherever that lies."""

    def known_by(value: Any) -> Any:
        with suppress(*DAMAGE):
            if code := CODE_IN_A_FILE.fullmatch(value):
                return run.manifest["code"][code["file"]], code["name"]
        return value

    return {key: known_by(value) for key, value in spec.items() if key not in _NO_SAY_IN_A_SCORE}


def _range(entries: Sequence[_Entry]) -> tuple[Range, bool]:
    """And whether it is a guess. On scores that are right or wrong, the test does not depend on it."""
    scores = {score for entry in entries for score in entry.scores if score is not None}
    with suppress(*DAMAGE):
        (spec,) = _specs(entries[0].run)
        low, high = sorted(float(end) * spec.get("weight", 1) for end in spec["range"])
        if low <= min(scores) and max(scores) <= high and low < high:
            return (low, high), False
    return enclosing(list(scores)), not scores <= {0, 1}
