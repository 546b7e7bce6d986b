"""The work that every side of the benchmark does."""

import random
import re
from dataclasses import dataclass, replace

from pawl.model.policy import PASSAGES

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
    """A Hub name, a folder, or one of `random_model.SHAPES`."""
    micro_batches: tuple[int, ...] = (8, 16)
    """Those that the peer tries."""
    shortest_answer: int = 0
    """If set, the lengths are spread from this to `answer_tokens`: see `lengths.py`."""
    length_limit: int = 0
    """`max_completion_length`, if that is above the longest of such answers."""
    quantize: str | None = None
    memory_cap: int = 0
    """In bytes, on PyTorch's allocations on a GPU."""
    is_evaluation: bool = False
    """Each prompt is answered once, and nothing is trained."""

    @property
    def answers(self) -> int:
        return self.prompts_per_step * self.group_size


WORKLOADS = {
    "short": Workload(4, 105, 8),
    "long-prompt": Workload(2, 240, 64),
    "long-answer": Workload(2, 67, 160),
    "uneven": Workload(2, 67, 160, is_forced=False),
    "reasoning": Workload(1, 67, 768, micro_batches=(4,)),  # in float32, 8 would need over 24 GB
    "hybrid": Workload(2, 240, 64, model="hybrid"),
    "multi-turn": Workload(2, 105, 16, turns=4),
    "short-360m": Workload(4, 105, 8, model="HuggingFaceTB/SmolLM2-360M-Instruct"),
}
DEFAULT_WORKLOADS = ["short", "long-prompt", "long-answer", "uneven", "reasoning", "hybrid"]

_QWEN3 = Workload(8, 300, 2048, shortest_answer=300, model="qwen3-4b", micro_batches=(2,))
# The peer's time goes by the longest answer, and ten minutes hold only one of its steps at 2,048 tokens.
_SHORTER = replace(_QWEN3, shortest_answer=64, answer_tokens=256)
GPU_WORKLOADS = {
    "qwen3-4b": _QWEN3,
    "qwen3-4b-limit-8192": replace(_QWEN3, length_limit=8192),
    "qwen3.5-4b": replace(_SHORTER, model="qwen3.5-4b", micro_batches=(4,)),
    "qwen3.5-4b-eval": Workload(
        512, 500, 32, shortest_answer=8, group_size=1, model="qwen3.5-4b", micro_batches=(64,), is_evaluation=True
    ),
    "qwen2.5-3b-4bit": replace(_SHORTER, model="3b", quantize="4bit", memory_cap=15 * 10**9),
}
_TINY_MODELS = {"qwen3-4b": "tiny-qwen3", "qwen3.5-4b": "tiny-qwen3.5", "3b": "tiny"}

_SENTENCES = [sentence for passage in PASSAGES[:-1] for sentence in re.split(r"(?<=\.) ", passage)]


def shrunk(workload: Workload) -> Workload:
    """One of `GPU_WORKLOADS`, in the same architecture and small enough for any CPU."""
    return replace(
        workload,
        model=_TINY_MODELS[workload.model],
        prompts_per_step=6 if workload.is_evaluation else 2,
        group_size=min(workload.group_size, 4),
        prompt_tokens=20,
        shortest_answer=3,
        answer_tokens=10,
        length_limit=40 if workload.length_limit else 0,
    )


def rows(workload: Workload, steps: int, tokenizer) -> list[dict]:
    """Distinct prose: each prompt starts with a sentence of its own, so they share only the template's opening."""
    template = len(tokenizer.apply_chat_template(_asked(""), add_generation_prompt=True, return_dict=False))
    result = []
    for index in range(steps * workload.prompts_per_step):
        generator = random.Random(index)
        more = generator.choices(_SENTENCES, k=workload.prompt_tokens)
        first = _SENTENCES[index % len(_SENTENCES)].split()
        if index >= len(_SENTENCES):  # an earlier prompt starts with it
            generator.shuffle(first)
        ids = tokenizer.encode(" ".join([*first, *more]), add_special_tokens=False, verbose=False)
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
