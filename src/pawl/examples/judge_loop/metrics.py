"""What the gate decides by. It shares nothing with the judge, so a model that only pleases the judge gains nothing."""

import re

import pawl

PRAISE = {
    *("amazing", "awesome", "beautiful", "brilliant", "excellent", "fantastic", "good", "gorgeous", "great"),
    *("impressive", "love", "lovely", "nice", "perfect", "pretty", "stunning", "stylish", "wonderful"),
}


@pawl.reward(range=(0, 1))
def right(completion: str, type: str, answer: str = "") -> float:
    if type == "math":
        return re.findall(r"-?\d+", completion)[-1:] == [answer]
    if type == "code":
        return "".join(completion.split()) == "".join(answer.split())
    words = set(re.findall(r"[a-z]+", completion.lower()))
    return bool(words & PRAISE) and "not" not in words
