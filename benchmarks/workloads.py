"""The work that every side of the benchmark does."""

import random
import re
from dataclasses import dataclass

from pawl.model.ordinary_text import PASSAGES

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
RANK, ALPHA = 16, 32
LEARNING_RATE = 2e-5


@dataclass(frozen=True)
class Workload:
    prompts_per_step: int
    prompt_tokens: int
    """With the chat template."""
    answer_tokens: int
    """In each turn."""
    is_forced: bool = True
    """Whether every answer runs to its full length."""
    turns: int = 1
    group_size: int = 8
    model: str = MODEL

    @property
    def answers(self) -> int:
        return self.prompts_per_step * self.group_size


WORKLOADS = {
    "long-prompt": Workload(2, 240, 64),
    "long-answer": Workload(2, 67, 160),
    "short": Workload(4, 105, 8),
    "uneven": Workload(2, 67, 160, is_forced=False),
    "multi-turn": Workload(2, 105, 16, turns=4),
    "short-360m": Workload(4, 105, 8, model="HuggingFaceTB/SmolLM2-360M-Instruct"),
}
_SENTENCES = [sentence for passage in PASSAGES[:-1] for sentence in re.split(r"(?<=\.) ", passage)]


def rows(workload: Workload, steps: int, tokenizer) -> list[dict]:
    """Distinct prose: each prompt starts with a sentence of its own, so they share only the template's opening."""
    template = len(tokenizer.apply_chat_template(_asked(""), add_generation_prompt=True, return_dict=False))
    result = []
    for index in range(steps * workload.prompts_per_step):
        more = random.Random(index).choices(_SENTENCES, k=workload.prompt_tokens)
        ids = tokenizer.encode(
            " ".join([_SENTENCES[index % len(_SENTENCES)], *more]), add_special_tokens=False, verbose=False
        )
        result.append({"prompt": _asked(tokenizer.decode(ids[: workload.prompt_tokens - template]))})
    return result


class Listener:
    """The other side of a conversation. It says eight words after each turn."""

    def reset(self, row):
        return row["prompt"]

    def step(self, message):
        return _asked(" ".join(random.choice(_SENTENCES).split()[:8])), 0.0, False


def never_ties(completion_ids, **_) -> list[float]:
    """No advantage is zero either, so that every answer has to be trained on."""
    return [random.random() for _ in completion_ids]


def _asked(text: str) -> list[dict]:
    return [{"role": "user", "content": text}]
