import math
import sys

import pytest

from pawl.errors import InputError
from pawl.usercode import load_object


@pytest.fixture
def write(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))

    def write(name, source):
        path = tmp_path / name
        path.parent.mkdir(exist_ok=True)
        path.write_text(source)
        return path

    return write


def test_a_module_gives_its_own_object():
    assert load_object("math:sqrt") is math.sqrt


def test_a_file_runs_once_for_all_its_objects_and_again_when_edited(write):
    file = write("mine.py", "a = b = [1]")
    assert load_object(f"{file}:a") is load_object(f"{file}:b")
    file.write_text("a = b = [2]")
    assert load_object(f"{file}:a") == [2]


def test_a_file_may_define_dataclasses(write):
    source = "from __future__ import annotations\nimport dataclasses\n@dataclasses.dataclass\nclass P:\n    x: int = 3"
    assert load_object(f"{write('mine.py', source)}:P")().x == 3


def test_each_file_imports_the_sibling_in_its_own_folder(write):
    for project in ("first", "second"):
        write(f"{project}/common_terms.py", f"NAME = {project!r}")
        file = write(f"{project}/mine.py", "from common_terms import NAME")
        assert load_object(f"{file}:NAME") == project


def test_a_function_may_import_a_sibling_when_it_is_called(write):
    write("late_sibling.py", "VALUE = 7")
    file = write("mine.py", "def f():\n    import late_sibling\n    return late_sibling.VALUE")
    assert load_object(f"{file}:f")() == 7


def test_a_file_named_after_a_library_does_not_replace_it(write):
    assert load_object(f"{write('math.py', 'pi = 3')}:pi") == 3
    assert sys.modules["math"] is math


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("import not_installed", "No module named 'not_installed'"),
        ("def f(:", "SyntaxError"),
        ("json.loads('')", "JSONDecodeError"),
        ("raise SystemExit(3)", "SystemExit: 3"),
    ],
)
def test_a_failed_import_names_the_users_line(write, line, cause):
    file = write("mine.py", f"import json\n{line}")
    with pytest.raises(InputError, match=f"mine.py:2  .*{cause}"):
        load_object(f"{file}:f")


def test_a_misspelt_file_or_name_gets_a_suggestion(write):
    file = write("mine.py", "def accuracy(): ...")
    with pytest.raises(InputError, match="Did you mean accuracy"):
        load_object(f"{file}:acuracy")
    with pytest.raises(InputError, match=r"no such file\. Did you mean mine\.py"):
        load_object(f"{file.with_name('min.py')}:accuracy")


@pytest.mark.parametrize("spec", ["mine.py", "not_installed.at_all:f"])
def test_a_spec_that_leads_nowhere_is_bad_input(spec):
    with pytest.raises(InputError, match=spec.partition(":")[0]):
        load_object(spec)
