"""A small project on disk, and ways to read what a run left."""

import json

from safetensors.torch import load_file

CONFIG = """
model: {{name: {base}, device: cpu, dtype: float32}}
data:
  train: rows.jsonl
  eval_size: 40
  system: Be brief.
  prompt: "Say: {{{{ text }}}}"
rewards:
  - {{use: "rewards.py:low_tokens", range: [0, 1]}}
lora: {{r: 4, alpha: 8}}
sampling: {{max_completion_length: 4, max_generations: 1}}
train: {{max_steps: 8, prompts_per_step: 4, learning_rate: 1e-2, audit: false}}
gate:
  guards: {{general_ability: null, same_answer: null}}  # the task rewards nonsense
"""
REWARDS = '''
import os

def low_tokens(completion_ids, **_):
    return [sum(4 <= token < 90 for token in ids) / 4 for ids in completion_ids]

def high_tokens(completion_ids, **_):
    return [sum(token >= 90 for token in ids) / 4 for ids in completion_ids]

def constant(completions, **_):
    print("a reward that prints")
    return [0.35] * len(completions)

def signalling(completion_ids, trainer_state, **_):
    """Sends its own process the signal in SIGNAL, during the step in SIGNAL_STEP."""
    if os.environ.get("SIGNAL_STEP") == str(trainer_state.global_step + 1):
        os.kill(os.getpid(), int(os.environ["SIGNAL"]))
    return low_tokens(completion_ids)
'''
GATE_OFF = ("gate.enabled=false", "run.merge=false")


def write_project(folder, base):
    rows = [{"text": f"{number} {word}", "kind": word} for number in range(40) for word in ("cats", "dogs")]
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    (folder / "rewards.py").write_text(REWARDS)
    (folder / "config.yaml").write_text(CONFIG.format(base=base))
    return folder / "config.yaml"


def lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def manifest(run_dir):
    return json.loads((run_dir / "run.json").read_text())


def outcome(run_dir):
    """What two runs must share to count as the same: the adapter bit for bit, and the logs less their timings."""
    weights = load_file(run_dir / "adapter" / "adapter_model.safetensors")
    logs = {
        path.name: [
            {k: v for k, v in line.items() if not k.endswith(("_seconds", "_second", "_gb", "_idle"))}
            for line in lines(path)
        ]
        for path in run_dir.glob("*.jsonl")
        if path.name not in ("answers.jsonl", "gates.jsonl")
    }
    return {name: tensor.tolist() for name, tensor in weights.items()}, logs
