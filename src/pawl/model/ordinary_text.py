"""Prose on no particular task, to see what training did to a model's command of everything else."""

from typing import Any

import torch

from pawl.episode import Tokens, Turn
from pawl.model.loading import context_length
from pawl.model.lora import Adapter, copy_adapter
from pawl.model.policy import Policy

PASSAGES = (
    "The ferry left a little after seven, when the fog had lifted enough for the pilot to see the far bank. Most of "
    "the passengers stayed in their cars. A few climbed to the upper deck and stood with their hands around paper "
    "cups of coffee, watching the gulls follow the boat across the river.",
    "Bread rises because yeast feeds on the sugars in flour and gives off carbon dioxide. Kneading links the proteins "
    "in the dough into a stretchy net that traps the gas. In the oven the bubbles grow once more, the yeast dies, and "
    "the starch sets, so that the loaf keeps its shape after it has cooled.",
    "Thank you for your letter of last week. I am sorry to hear that the parcel arrived damaged. We have sent a "
    "replacement, which should reach you by Friday, and you do not need to return the first one. Please let me know "
    "if there is anything else that we can do.",
    "A bank lends out most of the money that its customers deposit, and keeps only a small part in reserve. This "
    "works as long as they do not all ask for it on the same day. To prevent such a panic, many governments insure "
    "deposits up to a limit, and let the central bank lend in an emergency.",
    "To find the area of a triangle, multiply the base by the height and divide by two. For example, if the base is "
    "12 cm and the height is 5 cm, the area is 30 square centimetres. The height must be measured at a right angle "
    "to the base, even when that line falls outside the triangle.",
    '"Did you lock the back door?" she asked. He thought about it for a moment, and admitted that he could not '
    "remember. They were already twenty minutes from home. She sighed, looked at the clock, and told him to turn "
    "around at the next exit, because otherwise neither of them would sleep.",
    "def count_words(path):\n    counts = {}\n    with open(path) as file:\n        for line in file:\n"
    "            for word in line.lower().split():\n                counts[word] = counts.get(word, 0) + 1\n"
    "    return counts\n",
)


def passage_tokens(tokenizer: Any, model: Any) -> list[Tokens]:
    return [tuple(tokenizer.encode(passage)[: context_length(model)]) for passage in PASSAGES]


@torch.no_grad()
def ordinary_text_likelihood(policy: Policy, adapter: Adapter, tokenizer: Any) -> tuple[float, int]:
    """The passages' total log-probability, and how many tokens that covers."""
    turns = [Turn(tokens[:1], tokens[1:], (), 0, "length") for tokens in passage_tokens(tokenizer, policy.model)]
    with policy.using(copy_adapter(adapter, policy.device, policy.dtype)):
        logprobs = policy.logprobs(turns, temperature=1.0)
    return logprobs.sum().item(), len(logprobs)
