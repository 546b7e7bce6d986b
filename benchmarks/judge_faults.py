"""Train against a real judge through a proxy that spoils 30% of requests, and trace every reward to a real reply.

python -m benchmarks.judge_faults http://127.0.0.1:8000/v1 HuggingFaceTB/SmolLM2-135M-Instruct
"""

import argparse
import json
import math
import tempfile
from collections import Counter

import pawl
from tests.rewards.llm.servers import FaultyProxy, serving

POLICY = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOPICS = ("rain", "bread", "a bicycle", "the moon", "a library", "a cat", "winter", "coffee")


def expected_reward(choice: dict) -> float:
    """Worked out apart from pawl's own reader."""
    offered = choice["logprobs"]["content"][0]["top_logprobs"]
    yes, no = (
        sum(math.exp(entry["logprob"]) for entry in offered if entry["token"].strip().lower() in starts)
        for starts in (("y", "ye", "yes"), ("n", "no"))
    )
    return yes / (yes + no)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("url")
    parser.add_argument("model")
    parser.add_argument("--timeout", type=float, default=60)
    options = parser.parse_args()

    proxy = FaultyProxy(options.url, spares=lambda request: "<answer>" not in request.prompt)
    with serving(proxy) as server, tempfile.TemporaryDirectory() as folder:
        judge = {"use": "judge", "url": server.url, "model": options.model, "mode": "probability"}
        judge |= {"rubric": "Is the answer vivid?", "labels": {"yes": 1, "no": 0}}
        # One retry, so that some failures last; and an `on_error`, which they must not earn.
        judge |= {"retries": 1, "timeout": options.timeout, "on_error": 0}
        config = {
            "model": {"name": POLICY},
            "data": {"eval_size": 0},
            "rewards": [judge],
            "sampling": {"num_generations": 4, "max_completion_length": 16},
            "train": {"max_steps": 4, "prompts_per_step": 2, "audit": False},
            "gate": {"enabled": False},
            "run": {"dir": f"{folder}/run", "merge": False},
        }
        run = pawl.train(config, rows=[{"prompt": f"Describe {topic} in a few words."} for topic in TOPICS])
        rollouts, metrics = (
            list(map(json.loads, (run.run_dir / f"{log}.jsonl").read_text().splitlines()))
            for log in ("rollouts", "metrics")
        )

    outcomes: Counter[str] = Counter()
    for line in rollouts:
        *_, question, answer = (message["content"] for message in line["messages"])
        shown = (
            f"{question}\n</user>\n</conversation>\n\nThe assistant's answer:\n<answer>\n{answer.strip()}\n</answer>"
        )
        real = [expected_reward(choice) for prompt, choice in proxy.passed if shown in prompt]
        if line["reward"] is None:
            outcomes[f"unscored, advantage {line['advantage']}: {line['notes']['judge/error'][:40]}"] += 1
        else:
            outcomes["scored by a real reply" if any(math.isclose(line["reward"], r) for r in real) else "WRONG"] += 1
    print(f"{len(server.requests)} requests, of which spoilt: {dict(proxy.faults)}")
    print(*(f"{count} episodes {outcome}" for outcome, count in outcomes.most_common()), sep="\n")
    print("Gradient norms:", *(f"{step['grad_norm']:.2f}" for step in metrics))
    raise SystemExit("WRONG" in outcomes or not any(step["grad_norm"] for step in metrics))


if __name__ == "__main__":
    main()
