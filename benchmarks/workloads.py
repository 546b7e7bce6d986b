"""The work that every side of the benchmark does."""

import random
import re
from dataclasses import dataclass

from pawl.model.ordinary_text import PASSAGES

GROUP_SIZE = 8
RANK, ALPHA = 16, 32
LEARNING_RATE = 2e-5


@dataclass(frozen=True)
class Workload:
    prompts_per_step: int
    prompt_tokens: int
    """With the chat template."""
    answer_tokens: int
    """Every answer is forced to this length."""


WORKLOADS = {
    "long-prompt": Workload(2, 240, 64),
    "long-answer": Workload(2, 67, 160),
    "short": Workload(4, 105, 8),
}


def rows(workload: Workload, steps: int, tokenizer) -> list[dict]:
    """Distinct prose: each prompt starts with a sentence of its own, so they share only the template's opening."""
    sentences = [sentence for passage in PASSAGES[:-1] for sentence in re.split(r"(?<=\.) ", passage)]
    template = len(tokenizer.apply_chat_template(_asked(""), add_generation_prompt=True, return_dict=False))
    result = []
    for index in range(steps * workload.prompts_per_step):
        more = random.Random(index).choices(sentences, k=workload.prompt_tokens)
        ids = tokenizer.encode(
            " ".join([sentences[index % len(sentences)], *more]), add_special_tokens=False, verbose=False
        )
        result.append({"prompt": _asked(tokenizer.decode(ids[: workload.prompt_tokens - template]))})
    return result


def never_ties(completion_ids, **_) -> list[float]:
    """No advantage is zero either, so that every answer has to be trained on."""
    return [random.random() for _ in completion_ids]


def _asked(text: str) -> list[dict]:
    return [{"role": "user", "content": text}]
