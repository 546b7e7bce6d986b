from pawl.config.gate import GuardsConfig
from pawl.evaluation.guards import Answer
from pawl.evaluation.verdict import PairedScores
from pawl.training.watch import collapsed

GOOD, BLANK = Answer("fine", 2), Answer("", 1)


def after_losing(losses, rows):
    accuracy = PairedScores("accuracy", [1] * rows, [0] * losses + [1] * (rows - losses), (0, 1))
    return collapsed([accuracy], [], [], GuardsConfig())


def test_only_a_large_and_certain_fall_stops_the_run():
    assert after_losing(60, 100) == "accuracy on the watch rows fell from 1.000 to 0.400."
    assert after_losing(50, 1000) is None
    assert after_losing(5, 8) is None


def test_mostly_broken_answers_stop_the_run_unless_their_guard_is_off():
    start, broken = [GOOD] * 100, [BLANK] * 80 + [GOOD] * 20
    assert "empty answers on the watch rows rose from 0% to 80%" in collapsed([], start, broken, GuardsConfig())
    assert collapsed([], start, broken, GuardsConfig(empty=None)) is None
    assert collapsed([], start, [BLANK] * 30 + [GOOD] * 70, GuardsConfig()) is None
