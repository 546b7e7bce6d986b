"""Answering questions about a shop's orders, which takes a call to its database."""

import random

_VALUES = {
    "item": ("jacket", "lamp", "backpack", "kettle", "tent", "rug", "helmet", "blender", "chair", "guitar"),
    "buyer": ("Anna", "Omar", "Maria", "James", "Chen", "Sara", "Peter", "Lucy", "David", "Nina"),
    "city": ("Paris", "Tokyo", "Cairo", "Lima", "Oslo", "Boston", "Delhi", "Rome", "Sydney", "Berlin"),
    "day": ("Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday"),
}
_QUESTIONS = {
    "item": ("What is in order {}?", "What was bought in order {}?", "Which product is order {} for?"),
    "buyer": ("Who placed order {}?", "Whose is order {}?", "Who is waiting for order {}?"),
    "city": ("Where is order {} going?", "What is the destination of order {}?", "Where do we send order {}?"),
    "day": ("When does order {} arrive?", "On which day is order {} expected?", "When will order {} be delivered?"),
}


def data() -> dict[str, list[dict[str, object]]]:
    """Each order is asked about once and its details are random, so only the tool can tell the answer."""
    choose = random.Random(0)
    orders: list[dict[str, object]] = []
    questions: list[dict[str, object]] = []
    for number in choose.sample(range(100, 1000), 600):
        details, asks_for = {key: choose.choice(values) for key, values in _VALUES.items()}, choose.choice([*_VALUES])
        question = choose.choice(_QUESTIONS[asks_for]).format(number)
        orders.append({"number": number, **details})
        questions.append({"question": question, "answer": details[asks_for], "asks_for": asks_for})
    return {"orders.jsonl": orders, "questions.jsonl": questions}
