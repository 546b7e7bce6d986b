"""From what was scored to figures and findings, for each reward and each type of row."""

from collections.abc import Mapping, Sequence
from datetime import UTC, datetime

from pawl.rewards.audit.agreement import Agreement, Orders
from pawl.rewards.audit.evidence import Evidence
from pawl.rewards.audit.findings import LEVELS, Audit, Finding, PairFigures, RewardFigures
from pawl.rewards.audit.gaming import junk_findings
from pawl.rewards.audit.honest import Signal
from pawl.rewards.audit.scales import scales_of
from pawl.rewards.scorer import Scorer


def conclude(
    scorer: Scorer,
    evidence: Mapping[str | None, Sequence[Evidence]],
    pairs: Mapping[str | None, Sequence[Orders]],
    full: bool,
) -> Audit:
    """Both mappings are by type. Short of `full` there are too few answers to conclude anything but what junk earns."""
    findings: list[Finding] = []
    figures: list[RewardFigures] = []
    for row_type, found in evidence.items():
        episodes = [episode for one in found for episode in one.honest.episodes]
        episodes += [episode for one in found for trial in one.trials for episode in (trial.episode, trial.best)]
        scales = scales_of(scorer, episodes)
        signals = [Signal(scale, scale.leads(scales), found, row_type) for scale in scales]
        figures += [signal.figures for signal in signals]
        findings += junk_findings(scales, found, row_type)
        if full:
            findings += [finding for signal in signals if signal.scale.name for finding in signal.of_the_reward()]
            findings += signals[-1].of_the_total()

    pair_figures: list[PairFigures] = []
    everything = [orders for its_pairs in pairs.values() for orders in its_pairs]
    for row_type, its_pairs in ({None: everything, **pairs} if pairs else {}).items():
        scales = scales_of(scorer, [episode for orders in its_pairs for episode in orders[0].episodes])
        for scale in scales:
            applied = [o for o in its_pairs if scale.name is None or scale.name in o[0].episodes[0].rewards]
            if applied:
                agreement = Agreement(scale, scale.leads(scales), applied, row_type)
                pair_figures.append(agreement.figures)
                findings += agreement.findings()

    findings.sort(key=lambda finding: LEVELS.index(finding.level))
    finished = datetime.now(UTC).isoformat(timespec="seconds")
    return Audit(full, finished, sum(map(len, evidence.values())), findings, figures, pair_figures)
