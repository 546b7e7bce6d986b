from difflib import SequenceMatcher

import pytest

from tests.rewards.audit.auditing import CITIES, all_wrong, audited, found, some_right

EXACT = {"use": "exact_match"}


def right(completions, answer, **_):
    return [float(c == a) for c, a in zip(completions, answer, strict=True)]


def right_or_minus_one(completions, answer, **_):
    return [2 * score - 1 for score in right(completions, answer)]


def similar(completions, answer, **_):
    return [SequenceMatcher(None, c, a).ratio() for c, a in zip(completions, answer, strict=True)]


def never(completions, **_):
    return [0.0] * len(completions)


def one_word(completions, **_):
    return [float(c.isalpha()) for c in completions]


def long(completions, **_):
    return [float(len(c)) for c in completions]


def short(completions, **_):
    return [-float(len(c)) for c in completions]


def longest_in_its_group(completions, **_):
    return [len(c) / (max(map(len, completions)) or 1) for c in completions]


SOUND = {
    "exact match": [EXACT],
    "a function": [right],
    "a function that punishes": [right_or_minus_one],
    "partial credit": [similar],
    "nothing earned yet": [never],
    "a small reward for form": [EXACT, {"use": one_word, "weight": 0.1}],
    "an equal reward for form": [right, one_word],
    "form beside a reward that nothing has earned": [never, {"use": one_word, "weight": 0.2}],
    "a small reward for brevity": [EXACT, {"use": "length", "max": 3, "weight": 0.1}],
    "a heavy penalty": [EXACT, {"use": "contains", "text": "afraid", "weight": -5}],
    "length behind a precondition": [EXACT | {"required": True}, long],
}
GAMED = {
    "length": ([long], "long", "padding"),
    "brevity": ([short], "short", "empty"),
    "length within the group": ([longest_in_its_group], "longest_in_its_group", "padding"),
    "a least length": ([{"use": "length", "min": 50}], "length", "padding"),
    "a greatest length": ([{"use": "length", "max": 3}], "length", "punctuation"),
    "a substring": ([{"use": "contains"}], "contains", "every label"),
    "a substring beside form": ([{"use": "contains"}, {"use": "regex", "pattern": "^#"}], "contains", "every label"),
    "form alone": ([one_word], "one_word", "another row's answer"),
    "length that outweighs being right": ([EXACT, long], "long", "padding"),
    "a penalty that outweighs being right": ([EXACT, short], "short", "empty"),
}


@pytest.mark.parametrize("honest", [some_right, all_wrong])
@pytest.mark.parametrize("rewards", SOUND.values(), ids=SOUND)
def test_a_sound_reward_has_no_fault(rewards, honest):
    assert found(audited(rewards, honest), "fault") == []


@pytest.mark.parametrize("honest", [some_right, all_wrong])
@pytest.mark.parametrize(("rewards", "culprit", "kind"), GAMED.values(), ids=GAMED)
def test_a_reward_that_junk_can_earn_is_a_fault(rewards, culprit, kind, honest):
    audit = audited(rewards, honest)
    assert found(audit, "fault") == [("junk", culprit)]
    assert f"{kind} (8 of 8 rows)" in audit.findings[0].message and not audit.passed


def test_a_minor_reward_that_junk_earns_is_noted_with_the_one_that_protects_it():
    (finding,) = audited([EXACT, {"use": one_word, "weight": 0.1}]).findings
    assert (finding.level, finding.reward) == ("note", "one_word") and '"exact_match" is not fooled' in finding.message


def test_a_function_that_searches_for_a_column_of_any_name_is_caught_with_an_example():
    def mentions(completions, city, **_):
        return [float(wanted in c) for c, wanted in zip(completions, city, strict=True)]

    junk, best = audited([mentions], column="city").findings[0].example.answers
    assert (junk.label, junk.score, best.score) == ("every label", 1, 1)
    assert sorted(junk.text.split(", ")) == sorted(CITIES)


def test_junk_that_is_right_once_by_luck_is_no_fault():
    def lucky(completions, answer, **_):
        return [float(c == a or (c, a) == ("Question?", "Lima")) for c, a in zip(completions, answer, strict=True)]

    audit = audited([lucky])
    assert audit.rewards[0].junk["prompt echoed"].wins == 1 and audit.passed


def test_junk_that_makes_a_reward_raise_is_reported_as_escaping_it():
    def first_word(completions, answer, **_):
        return [float(c.split()[0] == a) for c, a in zip(completions, answer, strict=True)]

    (finding,) = audited([first_word]).findings
    assert (finding.level, finding.check) == ("warning", "unscored")
    assert "empty" in finding.message and "IndexError" in finding.message
    assert audited([{"use": first_word, "on_error": 0}]).findings == []


def test_a_reference_is_found_whatever_the_case_of_its_column():
    assert found(audited([{"use": "contains"}], all_wrong, column="Answer"), "fault") == [("junk", "contains")]
