"""`pawl serve`."""

from pathlib import Path
from typing import Annotated

import typer

import pawl
from pawl.cli.arguments import Model, Trust
from pawl.cli.terminal import terminal


def command(
    model: Model,
    host: Annotated[str, typer.Option(help="Any address but loopback needs a key in PAWL_API_KEY.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(help="0 takes any free port.")] = 8000,
    adapters: Annotated[
        Path | None, typer.Option(help="Let requests load the adapters inside this folder. Training needs it.")
    ] = None,
    revision: Annotated[str | None, typer.Option(help="A branch, tag or commit on the Hub.")] = None,
    device: Annotated[str, typer.Option(help="auto, cpu, mps, cuda or cuda:N.")] = "auto",
    dtype: Annotated[str, typer.Option(help="auto, float32, bfloat16 or float16.")] = "auto",
    trust_remote_code: Trust = False,
) -> None:
    """Serve a model to OpenAI clients, and to training runs in place of vLLM."""
    with terminal(as_json=False):
        pawl.serve(
            model,
            host=host,
            port=port,
            adapters=adapters,
            revision=revision,
            device=device,
            dtype=dtype,
            trust_remote_code=trust_remote_code,
        )
