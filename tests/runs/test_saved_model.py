import json

import pytest

from pawl.errors import InputError
from pawl.runs.saved_model import find_model


@pytest.mark.parametrize("note", [{"chat_template": "notes.txt"}, {"chat_template_kwargs": []}, {"base": 3}, []])
def test_a_note_that_pawl_would_not_write_is_refused(tmp_path, note):
    (tmp_path / "config.json").write_text("{}")
    (tmp_path / "pawl.json").write_text(json.dumps(note))
    with pytest.raises(InputError, match="not as pawl wrote it"):
        find_model(tmp_path)
