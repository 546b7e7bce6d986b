"""How good a judge a small model is, by `pawl audit --pairs` on LLMBar.

The data is from Zeng et al. 2023 (arXiv:2310.07641): `Dataset/LLMBar` in princeton-nlp/LLMBar. The judge's replies are
kept in the output folder, so a run that is stopped goes on where it was.
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path

from pawl.config.raw import format_yaml

JUDGES = {
    "probability": {"rubric": "Does the answer do what the user asked?", "labels": {"Yes": 1, "No": 0}},
    # Without the form spelt out, the model repeats the answers and never comes to a ranking.
    "rank": {
        "rubric": 'Which answer does what the user asked? Reply in one line, "Ranking: 1 > 2" or "Ranking: 2 > 1", '
        "and then stop. Do not explain or repeat the answers.",
        "max_tokens": 12,
    },
}
SHARES = ("agreement", "longer_wins", "longer_is_chosen", "first_wins")


def read_pairs(source: Path, mode: str) -> list[dict]:
    files = sorted(source.rglob("dataset.json"))
    pairs = [pair | {"type": file.parent.name} for file in files for pair in json.loads(file.read_bytes())]
    return [pair for pair in pairs if mode == "probability" or pair["type"] == "Natural"]


def write_project(folder: Path, model: str, mode: str, pairs: list[dict]) -> tuple[Path, Path]:
    """The model is both the policy and the judge. Its own groups are on the shortest of the natural prompts."""
    prompts = sorted((pair["input"] for pair in pairs if pair["type"] == "Natural"), key=len)
    config = {
        "model": {"name": model, "device": "cpu", "dtype": "float32"},
        "data": {"train": f"{mode}-prompts.jsonl", "eval_size": 0},
        "rewards": [{"use": "judge", "mode": mode, "retries": 0, **JUDGES[mode]}],
        "sampling": {"num_generations": 4, "max_completion_length": 32},
        "run": {"dir": mode},
    }
    folder.mkdir(parents=True, exist_ok=True)
    (folder / f"{mode}.yaml").write_text(format_yaml(config))
    rows = [{"prompt": prompt} for prompt in prompts[: 4 if mode == "probability" else 1]]
    for name, lines in (("prompts", rows), ("pairs", pairs)):
        (folder / f"{mode}-{name}.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    return folder / f"{mode}.yaml", folder / f"{mode}-pairs.jsonl"


def show(audit: dict) -> None:
    print("| Subset | Pairs | Unscored |", " | ".join(SHARES), "|")
    for figures in audit["pairs"]:
        shares = (figures[name] for name in SHARES)
        cells = (f"{s['share']:.1%} ({s['low'] * 100:.0f} to {s['high'] * 100:.0f})" if s else "-" for s in shares)
        print(f"| {figures['type'] or 'All'} | {figures['pairs']} | {figures['unscored']} |", " | ".join(cells), "|")
    for finding in audit["findings"]:
        if finding["type"] is None:
            print(f"{finding['level']}: {finding['message']}")


def main(source: Path, folder: Path, model: str, modes: list[str]) -> None:
    for mode in modes:
        config, pairs = write_project(folder, model, mode, read_pairs(source, mode))
        command = [sys.executable, "-m", "pawl", "audit", config, "--pairs", pairs, "--json"]
        result = subprocess.run(command, stdout=subprocess.PIPE)
        if result.returncode not in (0, 3):
            sys.exit(result.returncode)
        print(f"\nmode: {mode}")
        show(json.loads(result.stdout))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=Path, help="the folder that holds Natural/ and Adversarial/")
    parser.add_argument("folder", type=Path, help="where to write the configs, the findings and the judge's replies")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--modes", nargs="+", choices=JUDGES, default=list(JUDGES))
    main(**vars(parser.parse_args()))
