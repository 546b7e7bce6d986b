from pawl.rewards.audit.junk import by_type
from tests.rewards.scoring import row, scorer


def test_rows_are_typed_by_their_routing_whatever_the_case_of_its_column():
    rewards = scorer({"use": "number", "when": {"kind": "sum"}}, {"use": "length", "max": 9})
    types = by_type([row(Kind="sum"), row(Kind="poem"), row(Kind="sum")], rewards, None)
    assert [(one.name, len(one.rows)) for one in types] == [("poem", 1), ("sum", 2)]
