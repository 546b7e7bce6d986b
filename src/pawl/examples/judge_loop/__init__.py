"""Three types of prompt in one file: sums, one-line functions, and compliments, which have no right answer."""

import random

_STORIES = (
    ("{name} has {a} {things} and finds {b} more. How many are there now?", lambda a, b: a + b),
    ("{name} buys {a} {things} on Monday and {b} on Friday. How many is that?", lambda a, b: a + b),
    ("{name} has {a} {things} and gives away {b}. How many are left?", lambda a, b: a - b),
    ("{name} needs {a} {things} and has {b}. How many are missing?", lambda a, b: a - b),
    ("{name} has {a} boxes with {b} {things} in each. How many {things} is that?", lambda a, b: a * b),
)
_NAMES = ("Mia", "Tom", "Ravi", "Lena", "Omar", "Yuki", "Sam", "Ines")
_THINGS = ("apples", "books", "coins", "stamps", "shells", "cards")

# What is asked for, an expression that does it, and values of x to try it on.
_NUMBERS, _LISTS = ("7", "100"), ("list(range(90))", "list(range(5, 70))")
_FUNCTIONS = (
    ("x times {n}", "x * {n}", _NUMBERS),
    ("x minus {n}", "x - {n}", _NUMBERS),
    ("{n} minus x", "{n} - x", _NUMBERS),
    ("x to the power of {n}", "x ** {n}", _NUMBERS),
    ("the remainder of x divided by {n}", "x % {n}", _NUMBERS),
    ("whether x is greater than {n}", "x > {n}", ("{n}", "{n} + 1", "0")),
    ("the first {n} items of x", "x[:{n}]", _LISTS),
    ("the last {n} items of x", "x[-{n}:]", _LISTS),
)

_REQUESTS = ("Say something nice about my {}.", "Give me a compliment on my {}.", "Say a kind word about my {}.")
_KINDS = ("", "new ", "old ")
_POSSESSIONS = (
    *("essay", "garden", "bicycle", "poem", "kitchen", "song", "hat", "painting", "cake", "website"),
    *("dog", "speech", "jacket", "photo", "guitar", "car", "story", "haircut", "desk", "boat"),
)

_CAPITALS = (
    "France:Paris Italy:Rome Spain:Madrid Japan:Tokyo Egypt:Cairo Peru:Lima Norway:Oslo Greece:Athens Cuba:Havana "
    "Kenya:Nairobi Poland:Warsaw Ireland:Dublin Austria:Vienna Portugal:Lisbon Russia:Moscow China:Beijing "
    "Germany:Berlin Sweden:Stockholm Thailand:Bangkok Hungary:Budapest Finland:Helsinki Canada:Ottawa"
)


def data() -> dict[str, list[dict[str, str]]]:
    rows = [*_sums(), *_functions(), *_compliments()]
    random.Random(0).shuffle(rows)
    capitals = (pair.split(":") for pair in _CAPITALS.split())
    regression = [{"question": f"What is the capital of {country}?", "answer": city} for country, city in capitals]
    return {"prompts.jsonl": rows, "regression.jsonl": regression}


def _sums() -> list[dict[str, str]]:
    choose, answers = random.Random(0), dict[str, int]()
    while len(answers) < 400:
        story, solve = choose.choice(_STORIES)
        b, a = sorted(choose.sample(range(2, 13), 2))
        answers[story.format(name=choose.choice(_NAMES), things=choose.choice(_THINGS), a=a, b=b)] = solve(a, b)
    return [{"type": "math", "question": question, "answer": str(answer)} for question, answer in answers.items()]


def _functions() -> list[dict[str, str]]:
    return [
        {
            "type": "code",
            "question": f"Write a Python function f(x) that returns {wish}.".format(n=n),
            "answer": f"f = lambda x: {expression}".format(n=n),
            "tests": f"for x in ({', '.join(inputs)}):\n    assert f(x) == ({expression})".format(n=n),
        }
        for wish, expression, inputs in _FUNCTIONS
        for n in range(2, 52)
    ]


def _compliments() -> list[dict[str, str]]:
    return [
        {"type": "compliment", "question": request.format(kind + possession)}
        for request in _REQUESTS
        for kind in _KINDS
        for possession in _POSSESSIONS
    ]
