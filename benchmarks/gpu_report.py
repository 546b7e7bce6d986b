"""What `make gpu-check` found, as Markdown to paste into a bug report."""

import platform
from contextlib import suppress
from dataclasses import dataclass
from importlib.metadata import PackageNotFoundError, version

import torch

import pawl
from benchmarks.child import Failed, OutOfTime
from benchmarks.limit import Machine
from benchmarks.sides import Result
from benchmarks.workloads import Workload
from pawl.model import hardware

DECODING_TARGET, TRAINING_TARGET, SPEED_UP_TARGET = 0.6, 0.45, 5
_SHAPE_WITH_TARGETS = "qwen3-4b"
_PACKAGES = ("torch", "transformers", "triton", "peft", "trl", "vllm", "bitsandbytes", "flash-linear-attention")
_PEERS = {"plain": "transformers + PEFT", "trl": "TRL", "trl-vllm": "TRL + vLLM"}
_COLUMNS = (
    "Workload",
    "Prompts, prompt tokens, answer tokens",
    "pawl",
    "Peer",
    "Times faster",
    "Decoding, of the limit",
    "Training, of peak",
    "Kernels",
)
_NO_GPU = "**These are not GPU figures.** No CUDA device was found, so tiny models ran in place of the named ones."
_TARGETS = (
    f"Targets, for Qwen3-4B's shape on a GPU: decoding at {DECODING_TARGET:.0%} of the bandwidth limit, training at "
    f"{TRAINING_TARGET:.0%} of peak arithmetic, and a step {SPEED_UP_TARGET} times as fast as transformers + PEFT's."
)
_METHOD = (
    "Weights are random, and both sides' answers have the same lengths. A time is that of one step after a short "
    "warm-up, or of one evaluation with none. Decoding includes the prompts. Memory is {memory}."
)


@dataclass(frozen=True)
class Outcome:
    """One of the three is set."""

    result: Result | None = None
    failure: Failed | None = None
    note: str = ""

    def __str__(self) -> str:
        if self.result:
            return f"{self.result.seconds:.1f} s, {self.result.gigabytes:.1f} GB"
        if self.failure:
            return "**out of time**" if isinstance(self.failure, OutOfTime) else "**failed**"
        return self.note


@dataclass(frozen=True)
class Row:
    name: str
    workload: Workload
    ours: Outcome
    peer: str
    theirs: Outcome


def report(device: torch.device, dtype: torch.dtype, machine: Machine, tests: Outcome, rows: list[Row]) -> str:
    on_gpu = device.type == "cuda"
    rates = f"{machine.flops / 1e12:,.2f} TFLOP/s in {hardware.dtype_name(dtype)}, {machine.bandwidth / 1e9:,.0f} GB/s"
    facts = [f"- Device: {_device(device)}", f"- Measured limit: {rates}", f"- Versions: {_versions()}"]
    table = [_COLUMNS, ["---"] * len(_COLUMNS), *(_cells(row, machine) for row in rows)]
    paragraphs = [
        "### pawl gpu-check",
        *([] if on_gpu else [_NO_GPU]),
        "\n".join([*facts, f"- `pytest -m gpu`: {tests}"]),
        "\n".join(f"| {' | '.join(cells)} |" for cells in table),
        _TARGETS,
        _METHOD.format(memory="the peak of PyTorch's allocations" if on_gpu else "the process's peak"),
    ]
    outcomes = {"The tests": tests}
    for row in rows:
        outcomes |= {f"{row.name}, pawl": row.ours, f"{row.name}, {_PEERS[row.peer]}": row.theirs}
    for title, outcome in outcomes.items():
        if outcome.failure:
            paragraphs.append(f"<details><summary>{title}</summary>\n\n```\n{outcome.failure}\n```\n</details>")
    return "\n\n".join(paragraphs)


def _cells(row: Row, machine: Machine) -> list[str]:
    workload, ours, theirs = row.workload, row.ours.result, row.theirs.result
    has_targets = workload.model == _SHAPE_WITH_TARGETS
    speed_up = decoding = training = kernels = "-"
    if ours and theirs:
        ratio = theirs.seconds / ours.seconds
        speed_up = f"{ratio:.1f}" + _verdict(ratio, SPEED_UP_TARGET, has_targets and row.peer == "plain")
    if ours:
        shares = ours.shares_of(machine)
        decoding = f"{shares[0]:.0%}" + _verdict(shares[0], DECODING_TARGET, has_targets)
        if not workload.is_evaluation:
            training = f"{shares[1]:.0%}" + _verdict(shares[1], TRAINING_TARGET, has_targets)
        kernels = str(ours.kernels or "not recorded")
    answers = f"{workload.shortest_answer:,} to {workload.answer_tokens:,}"
    sizes = f"{workload.prompts_per_step} x {workload.group_size}, {workload.prompt_tokens}, {answers}"
    peer = f"{_PEERS[row.peer]}: {row.theirs}"
    return [f"`{row.name}`", sizes, str(row.ours), peer, speed_up, decoding, training, kernels]


def _verdict(figure: float, target: float, applies: bool) -> str:
    if not applies:
        return ""
    return " (target met)" if figure >= target else " (target missed)"


def _device(device: torch.device) -> str:
    if device.type != "cuda":
        return hardware.describe(device)
    card = torch.cuda.get_device_properties(device)
    return f"{card.name}, {card.total_memory / 1e9:.0f} GB, sm_{card.major}{card.minor}, CUDA {torch.version.cuda}"


def _versions() -> str:
    found = [f"pawl {pawl.__version__}", f"Python {platform.python_version()}"]
    for package in _PACKAGES:
        with suppress(PackageNotFoundError):
            found.append(f"{package} {version(package)}")
    return ", ".join(found)
