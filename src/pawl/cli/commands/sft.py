"""`pawl sft`."""

import pawl
from pawl.cli.arguments import ConfigFile, Json, Overrides, Resume, check_early
from pawl.cli.results import quoted, short
from pawl.cli.terminal import terminal


def command(config: ConfigFile, overrides: Overrides = None, resume: Resume = False, json: Json = False) -> None:
    """Train the supervised warm start alone. `pawl train` then starts from it."""
    with terminal(json) as show:
        check_early(config, overrides, resume, "sft")
        result = pawl.sft(config, *overrides or (), resume=resume)
        summary = [f"\nadapter  {short(result.adapter)}", f"try it   pawl sample {quoted(result.run_dir)} PROMPT"]
        show({"run_dir": result.run_dir, "adapter": result.adapter}, summary)
