"""What `pawl check` prints."""

from __future__ import annotations

from typing import TYPE_CHECKING

from rich.text import Text

from pawl.cli.show.parts import Parts
from pawl.text import duration

if TYPE_CHECKING:
    from pawl.commands.check import CheckResult


def check_summary(findings: CheckResult) -> Parts:
    tokens = findings.prompt_tokens
    yield Text("The first prompt, as the model sees it:", style="bold")
    yield findings.first_prompt + "\n"
    rows = f"{findings.train_rows:,} to train on, {findings.watch_rows:,} to watch, {findings.eval_rows:,} to confirm"
    cut = f"; {tokens['over']:,} of {tokens['counted']:,} will be cut to {tokens['limit']}" if tokens["over"] else ""
    memory = f"about {findings.memory_gb:.1f} of {findings.device_memory_gb:.0f} GB"
    yield f"prompts  {tokens['min']} to {tokens['max']} tokens, median {tokens['median']}{cut}"
    yield f"model    {findings.trainable_parameters:,} parameters to train, {findings.path} path"
    yield f"memory   {memory}, in {findings.dtype} on {findings.device}"
    yield from _memory(findings)
    if findings.sft_rows:
        yield f"sft      {findings.sft_steps:,} steps on {findings.sft_rows:,} demonstrations"
    if not findings.steps:
        yield "training none: `pawl sft` takes this config, and `pawl train` needs prompts and a reward as well"
        yield from _time(findings)
        return
    yield f"training {findings.steps:,} steps"
    yield f"rows     {rows}"
    yield f"rewards  {', '.join(findings.rewards)}"
    for line in findings.vllm_commands:
        yield f"server   {line}"
    yield from _gate(findings)
    yield from _time(findings)


def _memory(findings: CheckResult) -> Parts:
    plan = findings.memory
    always = {
        "weights": plan.weights_gb,
        "other models": plan.other_models_gb,
        "adapter and optimiser": plan.adapter_gb,
        "libraries": plan.libraries_gb,
    }
    yield f"         always: {', '.join(f'{name} {size:.1f}' for name, size in always.items() if size)}"
    recomputed = ", with gradient checkpointing" if plan.is_checkpointed else ""
    packs = f"{plan.packed_tokens:,} tokens a pass{recomputed}"
    yield f"         in training: activations {plan.activations_gb:.1f}, for {packs}"
    if plan.answers_at_once:
        at_once = f"{plan.answers_at_once:,} of a step's {plan.answers_a_step:,} answers decode at once"
        yield f"         in sampling: cache {plan.cache_gb:.1f}; at {plan.episode_tokens:,} tokens each, {at_once}"
    if not plan.fits:
        fix = "Set model.quantize: 4bit, lower sampling.max_completion_length, or take a smaller model."
        yield Text.assemble(("         It does not fit. ", "bold red"), fix)
    if findings.steps and findings.config["sampling"]["max_completion_length"] == "auto":
        yield "         A pilot may allow longer answers. To plan for those, set sampling.max_completion_length."
    if (vllm := plan.vllm) and vllm.fits:
        at_once = f"{vllm.answers_at_once:,} such answers at once"
        yield f"vllm     colocated, it fits: {vllm.share:.2f} of the card, and {at_once}"
    elif vllm:
        share = f", and its share is {vllm.share:.2f}" if vllm.share else ""
        yield f"vllm     colocated, it does not fit: it needs {vllm.least_gb:.1f} GB beside the trainer{share}"


def _time(findings: CheckResult) -> Parts:
    if time := findings.time:
        parts = {
            "loading": time.loading_seconds,
            "warm start": time.sft_seconds,
            f"{findings.steps:,} steps of {time.step_seconds:.1f} s": time.training_seconds,
            "watch rows": time.watch_seconds,
            "gate": time.gate_seconds,
        }
        listed = ", ".join(f"{name} {duration(seconds)}" for name, seconds in parts.items() if seconds)
        yield f"time     about {duration(time.total_seconds)} here: {listed}"
        if findings.steps:
            yield "         Steps change pace as the answers do, and a run that stops improving ends early."


def _gate(findings: CheckResult) -> Parts:
    gain, gate = findings.smallest_detectable_gain, findings.config["gate"]
    if not gate["enabled"]:
        yield "gate     off"
        return
    yield f"gate     decided by {findings.metrics[0]}; " + (
        f"on a right-or-wrong score, these rows can show a gain of about {gain * 100:.0f} points or more"
        if gain
        else "these rows are too few to show any gain"
    )
    if not gain or gain > 0.15:
        yield "         Hold out more rows. If a run is inconclusive, `pawl export` still gives you its model."
    if not gate["metrics"]:
        yield "         That is the training reward. Add gate.metrics to catch a model that only games it."
