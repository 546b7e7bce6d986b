"""What a run's numbers say is wrong, in plain words. `docs/not-learning.md` has a section for each title.

These are rules of thumb. Each states the figures that it rests on, so that the reader can disagree.
"""

import math
from collections.abc import Iterator, Sequence
from statistics import fmean

from pawl.evaluation.verdict import Verdict
from pawl.runs.report.advice import Diagnosis, agreeing_with
from pawl.runs.report.reading import Step

MIN_STEPS = 20
"""With fewer, no trend is judged."""


class Curve:
    """One metric over a run, without the steps that lack it. Its start and end are a quarter of it each."""

    def __init__(self, steps: Sequence[Step], key: str) -> None:
        # The bound keeps squares and sums finite.
        self.values = [value for step in steps if (value := step.get(key)) is not None and abs(value) < 1e100]
        self._window = max(3, len(self.values) // 4)
        self._first, self._last = self.values[: self._window], self.values[-self._window :]
        self.start, self.end = (fmean(part) if part else math.nan for part in (self._first, self._last))
        self.is_long = len(self.values) >= MIN_STEPS

    def has_risen(self, errors: float = 2) -> bool:
        return self._clearly_above(self._last, self._first, errors)

    def fallen_from(self) -> float | None:
        """The level of its best quarter, if the end is far below that. Choosing the best calls for a wide margin."""
        starts = range(0, len(self.values) - 2 * self._window + 1, self._window // 2)
        best = max((self.values[start : start + self._window] for start in starts), key=fmean)
        is_large = fmean(best) - self.end > 0.1 * (max(self.values) - min(self.values))
        return fmean(best) if is_large and self._clearly_above(best, self._last, 4) else None

    def _clearly_above(self, high: Sequence[float], low: Sequence[float], errors: float) -> bool:
        # Noise is measured between neighbouring steps, where a trend adds little to it.
        jumps = [(b - a) ** 2 for a, b in zip(self.values, self.values[1:], strict=False)]
        return bool(jumps) and fmean(high) - fmean(low) > errors * math.sqrt(fmean(jumps) / len(high)) + 1e-12


def diagnose(steps: Sequence[Step], watch: Sequence[Step] = (), verdict: Verdict | None = None) -> list[Diagnosis]:
    """The serious ones come first."""
    found = [*_signal(steps), *_held_out(steps, watch, verdict), *_answers(steps), *_numerics(steps), *_speed(steps)]
    if verdict:
        found = agreeing_with(verdict, found)
    return sorted(found, key=lambda diagnosis: not diagnosis.is_serious)


def _signal(steps: Sequence[Step]) -> Iterator[Diagnosis]:
    reward, tied, unscored = (Curve(steps, key) for key in ("reward", "tied_share", "unscored_share"))
    if unscored.end > 0.1:
        yield Diagnosis(
            "Answers go unscored",
            f"{unscored.end:.0%} of recent answers got no score, and are left out of training.",
            "Their notes in the rollouts give the error. Fix the reward or raise its timeout; "
            "if the answer is at fault, set its on_error to a number.",
            unscored.end > 0.3,
        )
    if reward.is_long and (best := reward.fallen_from()) is not None:
        yield Diagnosis(
            "The reward fell",
            f"It averaged {best:.3f} at its best, and {reward.end:.3f} at the end.",
            "Go back to before the fall, and lower train.target_kl or learning_rate, or set train.beta.",
            True,
        )
    elif tied.end >= 0.75 and (reward.has_risen() or (tied.start < tied.end - 0.25 and reward.end > reward.start)):
        yield Diagnosis(
            "Little is left to learn",
            f"The reward rose to {reward.end:.3f}, and {tied.end:.0%} of recent groups now tie.",
            "If that is near the top score, stop here or add harder rows. "
            "If not, raise sampling.temperature or set train.replace_tied_groups.",
        )
    elif tied.end >= 0.75:
        yield Diagnosis(
            "Most groups tie",
            f"In {tied.end:.0%} of recent groups every answer earned the same, at a mean reward of {reward.end:.3f}. "
            "GRPO learns only from differences within a group.",
            "If they all fail, give partial credit, examples in the prompt or a warm start. "
            "If they all pass, use harder rows. More sampling.num_generations helps with both.",
            True,
        )
    elif reward.is_long and not reward.has_risen():
        yield Diagnosis(
            "The reward is flat",
            f"It averaged {reward.start:.3f} at the start and {reward.end:.3f} at the end, no rise beyond its noise.",
            "Check in the rollouts that better answers earn more, and run `pawl audit`. Then raise "
            "train.target_kl or learning_rate, or train for longer. "
            "A ranking judge's mean is always flat: go by held-out scores.",
        )
    names = dict.fromkeys(key for step in steps for key in step if key.startswith("reward/"))
    if any(reward.values):
        for name in names:
            values = Curve(steps, name).values
            if len(values) >= 5 and not any(values):
                yield Diagnosis(
                    "A reward never pays",
                    f'"{name.removeprefix("reward/")}" has averaged exactly 0 on all {len(values):,} steps.',
                    "If it is a penalty, all is well. "
                    "If not, check that it reads the answers' format, or make it easier.",
                )


def _held_out(steps: Sequence[Step], watch: Sequence[Step], verdict: Verdict | None) -> Iterator[Diagnosis]:
    fix = "Read the highest-scoring rollouts to see what is being paid for, close that gap in the reward, and retrain."
    if verdict and verdict.hacking:
        evidence = (
            f"The gate found that the training reward rose on held-out prompts, and {verdict.hacking.metric} did not."
        )
        yield Diagnosis("The reward may be gamed", evidence, fix, True)
    # The gate has more rows than the watch, and intervals.
    if len(watch) < 2 or (verdict and (verdict.promoted or verdict.hacking)):
        return
    change = {
        key: (first, last)
        for key, last in watch[-1].items()
        if key != "step" and last is not None and (first := watch[0].get(key)) is not None
    }
    before, after = change.pop("reward", (math.nan, math.nan))
    fallen = [(key, first, last) for key, (first, last) in change.items() if first - last > max(0.05, 0.1 * abs(first))]
    if after > before and fallen:
        key, first, last = fallen[0]
        evidence = f"On the watch rows the reward rose from {before:.3f} to {after:.3f}, while "
        evidence += f"{key.removeprefix('metric/')} fell from {first:.3f} to {last:.3f}."
        yield Diagnosis("The reward may be gamed", evidence, fix, True)
    elif after <= before and (reward := Curve(steps, "reward")).is_long and reward.has_risen(4):
        yield Diagnosis(
            "Gains do not reach held-out prompts",
            f"The training reward rose from {reward.start:.3f} to {reward.end:.3f}. "
            f"On the watch rows it went from {before:.3f} to {after:.3f}.",
            "If rows repeat, add more or train for fewer epochs. "
            "If the model has only grown surer of its likeliest answer, compare at gate.temperature above 0.",
        )


def _answers(steps: Sequence[Step]) -> Iterator[Diagnosis]:
    truncated, length, entropy = (Curve(steps, key) for key in ("truncated_share", "length", "entropy"))
    if truncated.end > 0.25:
        yield Diagnosis(
            "Answers are cut off",
            f"{truncated.end:.0%} of recent answers hit a token limit, so the rewards saw them unfinished.",
            "Raise sampling.max_completion_length, ask for shorter answers, or end them with sampling.stop.",
        )
    if cut := sum(Curve(steps, "truncated_prompts").values):
        yield Diagnosis(
            "Prompts are cut",
            f"{cut:,.0f} prompts were too long, and lost their beginning.",
            "Raise sampling.max_prompt_length, or set sampling.long_prompts to drop.",
        )
    moved = f"The mean answer went from {length.start:.0f} to {length.end:.0f} tokens."
    if length.end > max(2 * length.start, length.start + 16):
        fix = "If the extra text is padding, the reward favours length: `pawl audit` measures that."
        yield Diagnosis("Answers keep growing", moved, fix)
    if length.end < min(length.start / 4, length.start - 16):
        fix = "That is fine if the task calls for it. Otherwise see whether an empty answer or a refusal scores well."
        yield Diagnosis("Answers have shrunk", moved, fix)
    moved = f"It went from {entropy.start:.3f} to {entropy.end:.3f} nats a token"
    if entropy.is_long and entropy.end < min(entropy.start / 5, 0.1) and not Curve(steps, "reward").has_risen():
        fix = "Lower train.target_kl or learning_rate, set train.beta, or raise sampling.temperature."
        yield Diagnosis("Entropy has collapsed", f"{moved} with no gain, so the model no longer explores.", fix, True)
    if entropy.end > max(2 * entropy.start, entropy.start + 1):
        fix = "Read the latest rollouts. If they are garbled, lower train.target_kl or learning_rate."
        yield Diagnosis("Entropy is climbing", f"{moved}.", fix, True)


def _numerics(steps: Sequence[Step]) -> Iterator[Diagnosis]:
    if dropped := sum(step.get("grad_norm", 0) is None for step in steps):
        yield Diagnosis(
            "Gradients are not finite",
            f"The update was dropped on {dropped:,} of {len(steps):,} steps.",
            "Set model.dtype to bfloat16 or float32, or lower train.learning_rate.",
            dropped > 0.05 * len(steps),
        )
    gap = Curve(steps, "logprob_gap").end
    if gap > 0.05:
        yield Diagnosis(
            "Sampler and trainer disagree",
            f"Their log-probabilities differ by {gap:.3f} nats a token, which makes the gradient noisier.",
            "Give both the same weights, dtype and quantisation.",
        )


def _speed(steps: Sequence[Step]) -> Iterator[Diagnosis]:
    stale = Curve(steps, "stale_share").end
    if stale > 0.1:
        yield Diagnosis(
            "Episodes go stale",
            f"{stale:.0%} of recent episodes were sampled, and then dropped as too old.",
            "Lower train.max_inflight, or raise train.max_staleness.",
        )
    if sum(Curve(steps, "step_seconds").values) > 600 and (idle := Curve(steps, "trainer_idle").end) > 0.75:
        yield Diagnosis(
            "The trainer mostly waits",
            f"It spends {idle:.0%} of its time waiting for answers to be sampled and scored.",
            "Raise a slow reward's concurrency, let sampling run ahead with train.max_staleness, or add a sampler.",
        )
