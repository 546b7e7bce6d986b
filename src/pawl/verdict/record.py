"""The verdict, and its form in `gate.json`."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields
from typing import Any, Literal, Self

from pawl.verdict.guards import Guard
from pawl.verdict.hacking import Disagreement, Hacking
from pawl.verdict.paired import Comparison

Outcome = Literal["promoted", "rejected", "inconclusive"]


@dataclass(frozen=True, slots=True)
class Verdict:
    verdict: Outcome
    reasons: tuple[str, ...]
    """Why, in sentences for the user, the most important first."""
    notes: tuple[str, ...]
    """What the evidence leaves open, whatever the verdict."""
    metrics: Mapping[str, Comparison]
    """The first decides."""
    types: Mapping[str, Comparison]
    """The deciding metric, for each value of `gate.by`."""
    unchecked_types: tuple[str, ...]
    """Types with too few rows to veto."""
    guards: Mapping[str, Guard]
    alpha: float
    min_gain: float
    rows_needed: tuple[int, int] | None
    """How large a fresh held-out set would settle an inconclusive gain."""
    training_reward: Comparison | None
    hacking: Hacking | None

    @property
    def promoted(self) -> bool:
        return self.verdict == "promoted"

    @property
    def deciding_metric(self) -> str:
        return next(iter(self.metrics))

    @property
    def rows(self) -> int:
        return self.metrics[self.deciding_metric].rows

    @property
    def approximate(self) -> bool:
        return any(metric.approximate for metric in self.metrics.values())

    def to_json(self) -> dict[str, Any]:
        return {
            "verdict": self.verdict,
            "reasons": list(self.reasons),
            "notes": list(self.notes),
            "rows": self.rows,
            "alpha": self.alpha,
            "min_gain": self.min_gain,
            "approximate": self.approximate,
            "rows_needed": self.rows_needed and list(self.rows_needed),
            "deciding_metric": self.deciding_metric,
            "metrics": {name: _written(metric) for name, metric in self.metrics.items()},
            "types": {name: _written(metric) for name, metric in self.types.items()},
            "unchecked_types": list(self.unchecked_types),
            "guards": {name: asdict(guard) for name, guard in self.guards.items()},
            "training_reward": self.training_reward and _written(self.training_reward),
            "hacking": self.hacking and {"metric": self.hacking.metric, "rows": list(map(asdict, self.hacking.rows))},
        }

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> Self:
        metrics, hacking = data["metrics"], data["hacking"]
        return cls(
            verdict=data["verdict"],
            reasons=tuple(data["reasons"]),
            notes=tuple(data["notes"]),
            # JSON promises no order of keys, so the deciding metric is put back in front.
            metrics={name: _read(metrics[name]) for name in (data["deciding_metric"], *metrics)},
            types={name: _read(metric) for name, metric in data["types"].items()},
            unchecked_types=tuple(data["unchecked_types"]),
            guards={name: Guard(**guard) for name, guard in data["guards"].items()},
            alpha=data["alpha"],
            min_gain=data["min_gain"],
            rows_needed=data["rows_needed"] and tuple(data["rows_needed"]),
            training_reward=data["training_reward"] and _read(data["training_reward"]),
            hacking=hacking and Hacking(hacking["metric"], tuple(Disagreement(**row) for row in hacking["rows"])),
        )


def _written(comparison: Comparison) -> dict[str, Any]:
    return asdict(comparison) | {"drop_not_ruled_out": comparison.drop_not_ruled_out}


def _read(data: Mapping[str, Any]) -> Comparison:
    return Comparison(**{field.name: data[field.name] for field in fields(Comparison)})
