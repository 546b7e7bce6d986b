import pytest
from hypothesis import given
from hypothesis import strategies as st

from pawl.rewards.execution.python_tests import code_in


@pytest.mark.parametrize(
    ("answer", "code"),
    [
        ("x = 1", "x = 1"),
        ("Here:\n```python\nx = 1\n```\nDone.", "x = 1"),
        ("```Python\r\nx = 1\r\n```", "x = 1"),
        ("```\ndef f(): 1\n```\nOr better:\n```py\ndef f(): 2\n```", "def f(): 2"),
        ("```python\ndef f(): 1\n```\nUse it so:\n```python\nprint(f())\n```", "def f(): 1"),
        ("```python\nx = 1\n```\n```bash\npython x.py\n```", "x = 1"),
        ("1. Write:\n   ```python\n   def f():\n       1\n   ```", "def f():\n    1"),
        ("```python\nx = 1", "x = 1"),
        ("````python\nx = '''\n```\n'''\n````", "x = '''\n```\n'''"),
    ],
)
def test_the_code_is_found_among_prose_and_other_blocks(answer, code):
    assert code_in(answer) == code


@given(st.lists(st.sampled_from(["```", "~~~", "`", "python", "\n", "\r\n", " ", "def ", "x"])).map("".join))
def test_any_text_gives_code_no_longer_than_itself(text):
    assert len(code_in(text)) <= len(text)


@pytest.mark.parametrize("piece", ["`", " ", "```\n", "a"])
def test_a_huge_answer_is_read_in_linear_time(piece):
    assert code_in("```\n" + piece * 200_000 + "\n```\n```python\ndef f(): 1").endswith("def f(): 1")
