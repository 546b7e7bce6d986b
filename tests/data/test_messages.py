import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pawl.data.prompts import Templates
from pawl.data.records import as_prompt
from pawl.errors import InputError


@given(texts=st.lists(st.text("a'\"\\\n {}[],é"), min_size=1, max_size=3))
def test_messages_in_a_cell_are_read_back_as_json_python_or_numpy_wrote_them(texts):
    messages = [
        {"role": "user", "content": "At least this long, so that numpy breaks lines: " + text} for text in texts
    ]
    for cell in (json.dumps(messages), str(messages), str(np.array(messages))):
        assert as_prompt(cell, "a.csv:2") == messages


def test_short_messages_that_numpy_wrote_on_one_line_are_refused_and_not_taken_for_text():
    with pytest.raises(InputError, match="starts like a list of messages"):
        as_prompt(str(np.array([{"role": "user", "content": "a"}] * 2)), "a.csv:2")


def test_deep_messages_in_a_cell_are_refused():
    with pytest.raises(InputError, match="100 levels"):
        as_prompt('[{"role": "user", "content": ' + "[" * 600 + "]" * 600 + "}]", "a.csv:2")


@pytest.mark.parametrize("start", ["", "[{'role': "])
def test_a_prompt_past_the_limit_is_refused(start):
    with pytest.raises(InputError, match=r"a\.csv:2  .*the limit is 10,000,000"):
        Templates().apply({"prompt": start + "x" * 10_000_001}, "a.csv:2")
