from itertools import islice

import pytest

from tests.kills import COMMANDS, kills


@pytest.mark.parametrize("command", COMMANDS)
def test_a_run_that_is_killed_resumes_to_the_end_of_an_unbroken_one(project, command):
    assert [moment for moment, same in islice(kills(command, project, seed=0), 2) if not same] == []
