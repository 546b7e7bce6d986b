"""What `pawl check` prints."""

from __future__ import annotations

from typing import TYPE_CHECKING

from rich.text import Text

from pawl.cli.show.parts import Parts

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
    if findings.sft_rows:
        yield f"sft      {findings.sft_steps:,} steps on {findings.sft_rows:,} demonstrations"
    if not findings.steps:
        yield "training none: `pawl sft` takes this config, and `pawl train` needs prompts and a reward as well"
        return
    yield f"training {findings.steps:,} steps"
    yield f"rows     {rows}"
    yield f"rewards  {', '.join(findings.rewards)}"
    for line in findings.vllm_commands:
        yield f"server   {line}"
    yield from _gate(findings)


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
