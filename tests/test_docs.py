import inspect
import json
import re
import shlex
import shutil
from pathlib import Path

import pytest
import typer
from ruamel.yaml import YAML
from typer.testing import CliRunner

import pawl
from pawl.cli.main import app
from pawl.config.load import load_config
from pawl.config.sweep import arm_configs, split_axes
from tools import settings_page

ROOT = Path(__file__).parents[1]
each_page = pytest.mark.parametrize("page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda p: p.name)


def blocks(page, *languages):
    found = re.findall(r"^```(\w*)\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)
    return [text for language, text in found if language in languages]


def commands(page):
    """The arguments of each `pawl` command, wherever on its line it stands. Brackets mark optional ones."""
    lines = [line for block in blocks(page, "", "bash", "sh") for line in block.replace("\\\n", " ").splitlines()]
    found = (
        re.match(r"(?:\w+=\S+ )*(?:(?:srun|torchrun|accelerate) .* -m )?pawl ([a-z]+\b.*)", line) for line in lines
    )
    plain = (re.sub(r" \[(--[^]]*)\]", r" \1", re.split(" > | && ", match[1])[0]) for match in found if match)
    return [[word for word in shlex.split(text, comments=True) if word != "&"] for text in plain]


def sections(name):
    """The text under each `## ` heading."""
    parts = re.split(r"^## (.*)", (ROOT / "docs" / name).read_text(), flags=re.MULTILINE)
    return dict(zip(parts[1::2], parts[2::2], strict=True))


def test_the_command_reference_has_every_command_with_exactly_its_options():
    documented = {
        heading.removeprefix("pawl "): set(re.findall(r"`(--[a-z-]+)", text))
        for heading, text in sections("commands.md").items()
        if heading.startswith("pawl ")
    }
    assert documented == {
        name: {option for parameter in command.params for option in parameter.opts if option.startswith("--")}
        for name, command in typer.main.get_command(app).commands.items()
    }


@pytest.mark.parametrize("name", pawl.__all__)
def test_the_python_reference_has_every_export_with_its_arguments_and_results(name):
    exported = getattr(pawl, name)
    if not inspect.isfunction(exported):
        assert f"`pawl.{name}`" in (ROOT / "docs/python.md").read_text()
        return
    text = sections("python.md")[f"pawl.{name}"]
    written = re.search(rf"^pawl\.{name}\((.*?)\)$", text, re.MULTILINE | re.DOTALL)[1]
    assert re.findall(r"(?:^|,)\s*\*?(\w+)", written) == list(inspect.signature(exported).parameters)
    surface = (ROOT / "tests/promises/surface.txt").read_text()
    attributes = re.findall(rf"^pawl\.{name}\(\)\.(\w+)$", surface, re.MULTILINE)
    assert [attribute for attribute in attributes if not re.search(rf"`{attribute}[`(]", text)] == []


def test_the_settings_page_is_current():
    assert settings_page.PAGE.read_text() == settings_page.page(), "run `make format`"


@each_page
def test_links_between_pages_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        headings = re.findall(r"^#+ (.*)", (page.parent / (file or page.name)).read_text(), re.MULTILINE)
        assert not anchor or anchor in [
            re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings
        ]


@each_page
def test_commands_have_the_flags_and_settings_that_the_page_gives_them(page):
    known = typer.main.get_command(app).commands
    least = {"model": {"name": "a/b"}, "rewards": [{"use": "exact_match"}], "sft": {"data": "a.jsonl"}}
    for name, *arguments in commands(page):
        overrides = known[name].make_context(name, arguments).params.get("overrides") or ()
        if name == "sweep":
            axes, overrides = split_axes(overrides)
            assert arm_configs(load_config(least | {"sft": None}), axes)
        assert load_config(least, [override for override in overrides if not override.startswith(("env.", "model.ad"))])


@each_page
def test_configs_load_and_code_compiles(page):
    for text in blocks(page, "yaml"):
        assert load_config({"model": {"name": "a/b"}} | YAML(typ="safe").load(text))
    for text in blocks(page, "python"):
        compile(text, page.name, "exec")


def test_the_readme_s_first_task_and_the_commands_that_follow_it_run(base, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    small = [
        f"model.name={base}",
        "train.max_steps=1",
        "run.eval_steps=0",
        "data.eval_size=10",
        "sampling.num_generations=2",
    ]

    def run(*arguments):
        result = CliRunner().invoke(app, [*arguments, *small * arguments[1].endswith(".yaml")], catch_exceptions=False)
        assert result.exit_code in (0, 3), result.output

    Path("new.csv").write_text("ticket\nWhere is my parcel?\n")
    for arguments in commands(ROOT / "README.md"):
        if "http" not in arguments[-1]:  # the tests with the marker `ollama` have a server
            run(*arguments)
    for name in ("tickets", "second"):
        assert json.loads(Path(f"my-task/runs/{name}/run.json").read_text())["status"] == "finished"
    Path("answers.csv").unlink()
    shutil.rmtree("tickets")

    for name in ("tickets", "v1", "v2"):
        shutil.copytree("my-task/runs/tickets", f"runs/{name}")
    for index, arguments in enumerate([*commands(ROOT / "docs/report.md"), *commands(ROOT / "docs/serving.md")]):
        if "--push" not in arguments and "http" not in " ".join(arguments):
            run(*(f"out-{index}" if argument == "out" else argument for argument in arguments))
    assert Path("comparison.html").exists() and len(list(Path().glob("out-*/*.safetensors"))) == 2
