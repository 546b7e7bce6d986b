"""Answers of the same uneven lengths on every side, from random weights that would never stop by themselves.

Each side does the work that it would do if the model had drawn its end token at those lengths, and can plan on
nothing but the length limit.
"""

import copy
import itertools
import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from unittest.mock import patch

from benchmarks.workloads import Workload
from pawl.sampling.engine import BuiltinSampler

_WARM_UP_DIVISOR = 16


def answer_lengths(workload: Workload, step: int) -> list[int]:
    """Uneven ones are evenly spread and shuffled. Their warm-up, step 0, has the same spread in short answers."""
    shortest, longest, count = workload.shortest_answer, workload.answer_tokens, workload.answers
    if not shortest:
        return [longest] * count
    lengths = [shortest + (longest - shortest) * index // (count - 1) for index in range(count)]
    random.Random(0).shuffle(lengths)
    return lengths if step else [max(2, length // _WARM_UP_DIVISOR) for length in lengths]


@contextmanager
def ending_in_pawl(workload: Workload, first_step: int = 0) -> Iterator[None]:
    """Each request keeps its limit, and gets a minimum length and a stop string that the next token always holds.

    That string is a space, so this needs the tokenizer of `random_model`, whose tokens are whole words.
    """
    sample = BuiltinSampler.sample
    lengths = (length for step in itertools.count(first_step) for length in answer_lengths(workload, step))

    async def sample_to_a_length(sampler, request):
        if workload.shortest_answer and request.group is not None:  # the start-up probe has no group
            params = replace(request.params, min_tokens=next(lengths), stop_strings=(" ",))
            request = replace(request, params=params)
        return await sample(sampler, request)

    with patch.object(BuiltinSampler, "sample", sample_to_a_length):
        yield


def ending_in_generate(generate: Callable, workload: Workload, end_token: int) -> Callable:
    """`transformers` computes every row until the last has ended, so the ends can be written in afterwards."""
    steps = itertools.count()

    def generate_to_lengths(*, input_ids, generation_config, **inputs):
        lengths = answer_lengths(workload, next(steps))
        config = copy.deepcopy(generation_config)
        config.min_new_tokens = config.max_new_tokens = max(lengths)
        tokens = generate(input_ids=input_ids, generation_config=config, **inputs)
        for row, length in enumerate(lengths):
            tokens[row, input_ids.shape[1] + length - 1 :] = end_token
        return tokens

    return generate_to_lengths


def ending_in_vllm(generate: Callable, workload: Workload) -> Callable:
    """vLLM takes cache blocks as an answer grows, so a limit for each answer tells it nothing that it uses."""
    steps = itertools.count()

    def generate_to_lengths(prompts, sampling_params, **options):
        each = []
        for length in answer_lengths(workload, next(steps)):
            params = sampling_params.clone()
            params.max_tokens, params.ignore_eos = length, True
            each.append(params)
        return generate(prompts, sampling_params=each, **options)

    return generate_to_lengths
