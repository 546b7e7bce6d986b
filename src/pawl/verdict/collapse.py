"""When to stop a run early. The watch rows are looked at many times, so only a large and certain fall counts."""

from collections.abc import Sequence

from pawl.config.guards import GuardsConfig
from pawl.verdict.evidence import Metric
from pawl.verdict.guards import Answers, fault_guard
from pawl.verdict.paired import compare

ALPHA = 0.001
SCORE_FALL = 0.1
"""As a share of the metric's range."""
FAULT_RISE = 0.5
# Not length or sameness, which healthy runs pass through; nor unscored rows, which may be the judge's fault.
FATAL_FAULTS = ("empty", "repetitive", "truncated")


def collapsed(metrics: Sequence[Metric], before: Answers, after: Answers, config: GuardsConfig) -> str | None:
    """Why the run should stop, if it should. `before`, here and in the metrics, is step 0; `after` is now."""
    for metric in metrics:
        pairs = metric.pairs()
        result = compare(pairs, ALPHA)
        if result.high < -max(metric.tolerance, SCORE_FALL * pairs.width):
            return f"{metric.name} on the watch rows fell from {result.before:.3f} to {result.after:.3f}."
    for name in FATAL_FAULTS if before else ():
        if (limit := getattr(config, name)) is not None:
            guard = fault_guard(name, before, after, max(limit, FAULT_RISE), ALPHA)
            if not guard.passed:
                return (
                    f"The share of {name} answers on the watch rows rose from {guard.before:.0%} to {guard.after:.0%}."
                )
    return None
