"""The SNIPS recipe: seven intents, learned from `exact_match` alone. Writes a project, and with --run times it.

The data is from Coucke et al. 2018 (arXiv:1805.10190): `2017-06-custom-intent-engines` in sonos/nlu-benchmark.
"""

import argparse
import json
from pathlib import Path
from statistics import fmean

import pawl
from benchmarks.sides import DEVICE, Trial
from benchmarks.step_time import add_peer_arguments, at_its_best
from benchmarks.workloads import MODEL, Workload
from pawl.config.raw import format_yaml
from pawl.model import hardware

LABELS = {
    "AddToPlaylist": "playlist",
    "BookRestaurant": "restaurant",
    "GetWeather": "weather",
    "PlayMusic": "music",
    "RateBook": "rating",
    "SearchCreativeWork": "search",
    "SearchScreeningEvent": "cinema",
}


def read_requests(source: Path, split: str, intent: str) -> list[list[dict]]:
    """Each is in pieces of `text`, some of which fill the slot that their `entity` names."""
    file = next(source.rglob(f"{split}_{intent}.json"))
    return [request["data"] for request in json.loads(file.read_bytes().decode(errors="replace"))[intent]]


def text_of(pieces: list[dict]) -> str:
    return "".join(piece["text"] for piece in pieces).strip()


def read_split(source: Path, split: str) -> list[dict]:
    return [
        {"text": text_of(pieces), "answer": label}
        for intent, label in LABELS.items()
        for pieces in read_requests(source, split, intent)
    ]


def write_project(source: Path, folder: Path) -> None:
    train = read_split(source, "train")
    examples = [next(row for row in train if row["answer"] == label) for label in LABELS.values()]
    turns = [
        {"role": role, "content": row[column]}
        for row in examples
        for role, column in (("user", "text"), ("assistant", "answer"))
    ]
    config = {
        "model": {"name": MODEL},
        "data": {
            "train": "train.jsonl",
            "eval": "validate.jsonl",
            "system": f"Classify the request. Answer with one word: {', '.join(LABELS.values())}.",
            "prompt": [*turns, {"role": "user", "content": "{{ text }}"}],
        },
        "rewards": [{"use": "exact_match"}],
        "sampling": {"max_completion_length": 4},
        "train": {"max_steps": 60},
        "gate": {"by": "answer"},
    }
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "snips.yaml").write_text(format_yaml(config))
    for name, rows in (("train", train), ("validate", read_split(source, "validate"))):
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


def run(options: argparse.Namespace) -> None:
    """The peer takes its few steps on the prompts of pawl's first ones. Its time does not depend on the reward."""
    result = pawl.train(options.folder / "snips.yaml", "run.merge=false")
    metrics = result.history
    rollouts = [json.loads(line) for line in (result.run_dir / "rollouts.jsonl").read_text().splitlines()]
    rows = [{"prompt": line["messages"][:-1]} for line in rollouts[::8]]
    dtype = hardware.dtype_name(hardware.choose_dtype("auto", DEVICE))
    trial = Trial("pawl", Workload(8, 0, 4, is_forced=False), dtype, 1 + options.peer_steps, rows=rows)
    peer, accuracy = at_its_best("snips", trial, options), result.verdict.metrics["reward"]
    seconds = fmean(line["step_seconds"] for line in metrics)
    print(f"Accuracy went from {accuracy.before:.1%} to {accuracy.after:.1%} in {len(metrics)} steps.")
    print(f"The mean step took {seconds:.2f} s, {peer.seconds / seconds:.0f} times faster than {options.peer}'s.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=Path, help="the folder that holds train_*.json and validate_*.json")
    parser.add_argument("folder", type=Path, help="where to write snips.yaml and its data")
    parser.add_argument("--run", action="store_true", help="train it, then time a few of the peer's steps")
    parser.add_argument("--peer-steps", type=int, default=2, help="timed, after one warm-up")
    add_peer_arguments(parser)
    options = parser.parse_args()
    write_project(options.source, options.folder)
    if options.run:
        run(options)
