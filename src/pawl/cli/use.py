"""The signatures of the commands that put a trained model to use."""

from pathlib import Path
from typing import Annotated, Any, Literal

import typer

import pawl
from pawl.cli.app import (
    Device,
    Json,
    MaxTokens,
    Model,
    Overwrite,
    Task,
    Trust,
)
from pawl.cli.show import results as show
from pawl.cli.terminal import terminal


def sample(
    model: Model,
    prompt: Annotated[str, typer.Argument(metavar="PROMPT", help="It fills the template that the model trained with.")],
    task: Task = None,
    temperature: Annotated[float, typer.Option(help="0 takes the likeliest token.")] = 0.0,
    max_tokens: MaxTokens = None,
    seed: int = 0,
    device: Device = "auto",
    trust_remote_code: Trust = False,
    json: Json = False,
) -> None:
    """Show answers from the trained model and from its base, side by side."""
    with terminal(json) as present:
        options: dict[str, Any] = {"temperature": temperature, "max_tokens": max_tokens, "seed": seed, "device": device}
        answers = pawl.sample(model, prompt, task=task, **options, trust_remote_code=trust_remote_code)
        present(vars(answers), show.sample_summary(answers))


def predict(
    model: Model,
    file: Annotated[str, typer.Argument(metavar="FILE", help="Rows, in any form that data.train takes.")],
    output: Annotated[Path, typer.Option(metavar="FILE", help="A .jsonl, .csv or .parquet file.")],
    resume: Annotated[bool, typer.Option("--resume", help="Keep the answers of a command that was stopped.")] = False,
    overwrite: Overwrite = False,
    task: Task = None,
    temperature: Annotated[float | None, typer.Option(help="Default: the gate's.")] = None,
    max_tokens: MaxTokens = None,
    seed: int = 0,
    encoding: Annotated[str | None, typer.Option(help="Of a file that is not UTF-8. Default: found.")] = None,
    device: Device = "auto",
    trust_remote_code: Trust = False,
    json: Json = False,
) -> None:
    """Answer every row of a file, with the templates that the model trained with."""
    with terminal(json) as present:
        prediction = pawl.predict(
            model,
            file,
            output=output,
            resume=resume,
            overwrite=overwrite,
            task=task,
            temperature=temperature,
            max_tokens=max_tokens,
            seed=seed,
            encoding=encoding,
            device=device,
            trust_remote_code=trust_remote_code,
        )
        present(vars(prediction), show.predict_summary(prediction))


def export(
    model: Model,
    directory: Annotated[
        Path | None, typer.Argument(metavar="DIR", help="A new or empty folder. --push can do without.")
    ] = None,
    adapter: Annotated[bool, typer.Option("--adapter", help="Write the adapter alone, and do not merge.")] = False,
    ollama: Annotated[bool, typer.Option("--ollama", help="Add a Modelfile and a GGUF file, for Ollama.")] = False,
    dtype: Annotated[
        Literal["auto", "bfloat16", "float16", "float32"],
        typer.Option(help="auto keeps the base's 16 bits unless they would lose the update."),
    ] = "auto",
    push: Annotated[
        str | None, typer.Option(metavar="OWNER/NAME", help="Push it to this repository on the Hub.")
    ] = None,
    public: Annotated[bool, typer.Option("--public", help="Let the repository be public.")] = False,
    trust_remote_code: Trust = False,
    json: Json = False,
) -> None:
    """Write a merged model or the adapter, or push it to the Hub, whatever the gate said."""
    with terminal(json) as present:
        options: dict[str, Any] = {"adapter": adapter, "dtype": dtype, "push": push, "public": public}
        exported = pawl.export(model, directory, ollama=ollama, **options, trust_remote_code=trust_remote_code)
        present(vars(exported), show.export_summary(exported, model, ollama))


def serve(
    model: Model,
    host: Annotated[str, typer.Option(help="Any address but loopback needs a key in PAWL_API_KEY.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(help="0 takes any free port.")] = 8000,
    adapters: Annotated[
        Path | None, typer.Option(help="Let requests load the adapters inside this folder. Training needs it.")
    ] = None,
    revision: Annotated[str | None, typer.Option(help="A branch, tag or commit on the Hub.")] = None,
    device: Device = "auto",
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
