"""Run folders made up without training, in the forms that pawl writes."""

import json
import math
import random

from pawl.config.raw import format_yaml
from pawl.evaluation.verdict import Exchange, PairedScores, TrainingReward, decide
from pawl.runs.folder import Round, RunFolder, write_ledger


def write_lines(path, lines):
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w") as file:
        file.writelines(json.dumps(line) + "\n" for line in lines)


def step_line(step, total, noise, **changes):
    """A step of a healthy run. A change is a value, or a function of how far the run has come, from 0 to 1."""
    done = step / total
    line = {
        "step": step,
        "reward": 0.75 - 0.5 * math.exp(-3 * done) + noise.gauss(0, 0.06),
        "entropy": 1.2 - 0.6 * done + noise.gauss(0, 0.05),
        "completion_tokens": noise.randint(380, 460),
        "trained_tokens": 600,
        "groups": 2,
        "episodes": 8,
        "tied_groups": int(noise.random() < 0.4),
        "unscored": 0,
        "truncated_completions": int(noise.random() < 0.2),
        "truncated_prompts": 0,
        "stale_dropped": 0,
        "grad_norm": noise.lognormvariate(0, 0.3),
        "kl": None,
        "learning_rate": 2e-5,
        "logprob_gap": noise.uniform(0.001, 0.003),
        "step_seconds": 3.0,
        "sample_seconds": 2.0,
        "train_seconds": 1.0,
    }
    return line | {key: change(done) if callable(change) else change for key, change in changes.items()}


def step_lines(total, seed=0, **changes):
    noise = random.Random(seed)
    return [step_line(step, total, noise, **changes) for step in range(1, total + 1)]


def talk(prompt, answer):
    return {"messages": [{"role": "user", "content": prompt}, {"role": "assistant", "content": answer}], "opening": 1}


def rollout_lines(total, text="An answer.", **changes):
    """Two groups of four a step. The second of each is tied."""
    for step in range(1, total + 1):
        for group, kind in enumerate(("math", "code")):
            for member in range(4):
                reward = 1.0 if group else member / 4
                line = {"step": step, "group": 2 * step + group, "row": {"kind": kind}, "place": f"rows.jsonl:{step}"}
                line |= {"task": None, "rewards": {"judge": reward}, "reward": reward, "trained": not group}
                line |= {"advantage": 0.0 if group else reward - 0.375, "policy_version": step - 1}
                line |= {"stop_reason": "eos", "completion_tokens": 5, "notes": {"judge/reasons": f"Scored {reward}."}}
                yield line | talk(f"A {kind} question for step {step}.", text) | changes


def answer_line(number, before, after, text="An answer.", kind=None):
    sides = {"before": talk(f"Question {number}.", "Unsure.") | {"score": before}}
    sides["after"] = talk(f"Question {number}.", text) | {"score": after}
    return {"place": f"rows.jsonl:{number}", "type": kind} | sides


def verdict_of(before, after, name="accuracy", guards=None):
    """On 100 rows, of which these many are right."""
    old, new = ([float(row < right) for row in range(100)] for right in (before, after))
    return decide([PairedScores(name, old, new, range=(0, 1))], guards)


def gamed_verdict(before, after, guards=None):
    """The reward rose and the accuracy fell on every row, where the models gave these answers."""
    paid = PairedScores("reward", [0] * 50, [1] * 50, (0, 1))
    training = TrainingReward(paid, [Exchange("rows:1", "Q", before, after)] * 50)
    return decide([PairedScores("accuracy", [1] * 50, [0] * 50, (0, 1))], guards, training=training)


def write_run(folder, steps=30, name="v1", status="finished", verdict=None, command="train", **changes):
    write_lines(folder / "metrics.jsonl", step_lines(steps, **changes))
    write_lines(folder / "rollouts.jsonl", rollout_lines(steps))
    settings = {"model": {"name": "org/model"}, "gate": {"by": "kind"}, "train": {"max_steps": steps}}
    (folder / "config.yaml").write_text(format_yaml(settings | {"run": {"name": name}}))
    RunFolder(folder).record(command=command, status=status)
    if verdict:
        RunFolder(folder).write_verdict(verdict, [])
    return folder


def write_gated(folder, right, before=30, rows="these", metric="accuracy", guards=None, steps=2):
    """A finished run whose model is right on the held-out rows in `right`, of 100."""
    write_run(folder, steps, folder.name)
    old, new = ([float(row in rows) for row in range(100)] for rows in (range(before), right))
    verdict = decide([PairedScores(metric, old, new, range=(0, 1))], guards)
    RunFolder(folder).write_verdict(verdict, map(answer_line, range(100), old, new))
    RunFolder(folder).record(data={"confirm": rows})
    RunFolder(folder).adapter.mkdir()
    return folder


def write_improvement(folder):
    """Round 1 is promoted, round 2 rejected, and round 3, which goes back to round 1, is still training."""
    verdicts = [verdict_of(30, 60), verdict_of(60, 35), None]
    write_run(folder, 0, "loop", "running", command="improve")
    for number, verdict in enumerate(verdicts, 1):
        write_run(folder / "rounds" / f"{number:03}", 10, verdict=verdict, seed=number)
    write_ledger(folder / "ledger.jsonl", [Round(1, 0, 0, 20, verdicts[0]), Round(2, 1, 1, 40, verdicts[1])])
    return folder


def page_data(path):
    return json.loads(path.read_text().partition('type="application/json">')[2].partition("</script>")[0])
