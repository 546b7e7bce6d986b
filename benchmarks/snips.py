"""The SNIPS recipe: seven intents, learned from `exact_match` alone. Writes a project for `pawl train`.

The data is from Coucke et al. 2018 (arXiv:1805.10190): `2017-06-custom-intent-engines` in sonos/nlu-benchmark.
"""

import argparse
import json
from pathlib import Path

from pawl.config.yaml_text import format_yaml

LABELS = {
    "AddToPlaylist": "playlist",
    "BookRestaurant": "restaurant",
    "GetWeather": "weather",
    "PlayMusic": "music",
    "RateBook": "rating",
    "SearchCreativeWork": "search",
    "SearchScreeningEvent": "cinema",
}


def read_split(source: Path, split: str) -> list[dict]:
    rows = []
    for intent, label in LABELS.items():
        file = next(source.rglob(f"{split}_{intent}.json"))
        for request in json.loads(file.read_bytes().decode(errors="replace"))[intent]:
            rows.append({"text": "".join(piece["text"] for piece in request["data"]).strip(), "answer": label})
    return rows


def write_project(source: Path, folder: Path) -> None:
    train = read_split(source, "train")
    examples = [next(row for row in train if row["answer"] == label) for label in LABELS.values()]
    turns = [
        {"role": role, "content": row[column]}
        for row in examples
        for role, column in (("user", "text"), ("assistant", "answer"))
    ]
    config = {
        "model": {"name": "HuggingFaceTB/SmolLM2-135M-Instruct"},
        "data": {
            "train": "train.jsonl",
            "eval": "validate.jsonl",
            "system": f"Classify the request. Answer with one word: {', '.join(LABELS.values())}.",
            "prompt": [*turns, {"role": "user", "content": "{{ text }}"}],
        },
        "rewards": [{"use": "exact_match"}],
        "sampling": {"max_completion_length": 4},
        "train": {"max_steps": 60, "learning_rate": 2e-4},
        "gate": {"by": "answer"},
    }
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "snips.yaml").write_text(format_yaml(config))
    for name, rows in (("train", train), ("validate", read_split(source, "validate"))):
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=Path, help="the folder that holds train_*.json and validate_*.json")
    parser.add_argument("folder", type=Path, help="where to write snips.yaml and its data")
    write_project(**vars(parser.parse_args()))
