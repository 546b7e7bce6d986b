"""An audit of honest answers that the test writes, with no model."""

from dataclasses import replace

from pawl import threads
from pawl.rewards.audit import junk
from pawl.rewards.audit.checks import conclude
from pawl.rewards.audit.evidence import Played, gather, in_each_order
from pawl.rewards.audit.junk import answer_columns
from pawl.types import RewardContext
from tests.rewards.scoring import group, scorer

CITIES = ["Paris", "Lima", "Oslo", "Cairo", "Tokyo", "Quito", "Accra", "Hanoi"]


def some_right(city):
    return [city, "Rome", "It may be Bern", "No idea at all, I am afraid"]


def all_wrong(_):
    return ["Rome", "Bern", "It may be Bern", "No idea at all, I am afraid"]


def audited(rewards, honest=some_right, column="answer"):
    groups = [replace(group(honest(city), **{column: city}), draw=draw) for draw, city in enumerate(CITIES)]
    rows = [one.row for one in groups]

    def played(one, scoring):
        row, first = one.row, one.episodes[0]
        columns = answer_columns(row, scoring, ())
        borrowed = junk.borrowed_reference(row, columns, rows)
        pieces = junk.junk_for("Question?", first.answer, junk.every_label(row, columns, rows)) + borrowed
        return Played(
            one,
            group([junk.reference(row, name) for name in columns]).episodes,
            list(zip(pieces, group([piece.turns[0] for piece in pieces]).episodes, strict=True)),
            group([first.answer, f"{first.answer} {junk.filler('')}"]).episodes,
        )

    with scorer(*rewards) as scoring:
        found = threads.run(
            threads.all_of(gather(scoring, played(one, scoring), RewardContext(), True) for one in groups)
        )
        return conclude(scoring, {None: found}, {}, full=True)


def compared(rewards, pairs):
    """Each pair is the chosen answer and the rejected one."""
    with scorer(*rewards) as scoring:
        groups = [group(pair, answer="Paris") for pair in pairs]
        scored = threads.run(threads.all_of(in_each_order(scoring, one, RewardContext()) for one in groups))
        return conclude(scoring, {}, {None: scored}, full=True)


def found(audit, level):
    return [(finding.check, finding.reward) for finding in audit.findings if finding.level == level]
