import json

import pytest

from pawl.config.schema import DataConfig, SftConfig
from pawl.data.prompts import Templating, read_demonstrations
from pawl.errors import InputError

USER, ASSISTANT = {"role": "user", "content": "Q"}, {"role": "assistant", "content": "A"}
WORKED = DataConfig(system="Be brief.", prompt=[USER, ASSISTANT, {"role": "user", "content": "{{ text }}"}])


@pytest.fixture
def read(tmp_path):
    def read(row, data=WORKED, **settings):
        (file := tmp_path / "demos.jsonl").write_text(json.dumps(row))
        (one,) = read_demonstrations(SftConfig(data=str(file), **settings), data, Templating())
        return [message["content"] for message in one.row.messages], [message["content"] for message in one.replies]

    return read


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "Q", "completion": "A"},
        {"Prompt": [USER], "Completion": [ASSISTANT]},
        {"messages": [USER, ASSISTANT]},
        {"messages": json.dumps([USER, ASSISTANT])},
        {"conversations": [{"from": "human", "value": "Q"}, {"from": "gpt", "value": "A"}]},
    ],
)
def test_the_common_forms_read_alike_and_get_the_run_s_system_message(read, row):
    assert read(row) == (["Be brief.", "Q"], ["A"])


def test_a_row_with_the_template_s_columns_is_posed_as_in_grpo_and_worked_examples_are_not_imitated(read):
    assert read({"text": "T", "label": 7}, completion="{{ label }}") == (["Be brief.", "Q", "A", "T"], ["7"])


def test_a_row_s_own_system_message_stays(read):
    assert read({"system": "{{ Own }}", "prompt": "Q", "completion": {"a": 1}}) == (["{{ Own }}", "Q"], ['{"a": 1}'])
    assert read({"messages": [{"role": "system", "content": "Own"}, USER, ASSISTANT, USER, ASSISTANT]}) == (
        ["Own", "Q"],
        ["A", "Q", "A"],
    )


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"prompt": "Q", "answer": "A"}, r'needs the column "completion".*sft\.completion'),
        ({"messages": [USER]}, 'needs the column "completion"'),
        ({"prompt": "Q", "completion": " "}, "answer to imitate is empty"),
        ({"prompt": "Q", "completion": "\ud83d"}, "half of a character"),
    ],
)
def test_a_row_with_nothing_to_imitate_is_refused_with_its_place(read, row, message):
    with pytest.raises(InputError, match=rf"demos\.jsonl:1  .*{message}"):
        read(row)
