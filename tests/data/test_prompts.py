import json

import pytest

from pawl.data.prompts import Templates
from pawl.errors import InputError

HI = {"role": "user", "content": "Hi"}
BRIEF = {"role": "system", "content": "Be brief."}


def test_a_text_prompt_stays_text_beside_a_system_message():
    row = Templates(None, "Be {{ tone }}.").apply({"prompt": "Hi", "tone": "brief"}, "a:1")
    assert (row.messages, row.is_text, row.values) == ((BRIEF, HI), True, {"prompt": "Hi", "tone": "brief"})


@pytest.mark.parametrize(
    "values",
    [
        {"prompt": [HI]},
        {"messages": [HI]},
        {"Prompt": json.dumps([HI])},
        {"prompt": repr([HI])},
        {"conversations": [{"from": "human", "value": "Hi"}]},
        {"prompt": [{"role": "User", "content": [{"type": "text", "text": "Hi"}]}]},
    ],
)
def test_every_form_of_conversation_gives_the_same_messages(values):
    row = Templates().apply(values, "a:1")
    assert (row.messages, row.is_text) == ((HI,), False)


def test_the_system_setting_replaces_a_rows_own_system_message():
    values = {"prompt": [{"role": "system", "content": "Ramble."}, HI]}
    assert Templates(None, "Be brief.").apply(values, "a:1").messages == (BRIEF, HI)


def test_a_list_of_templates_gives_worked_examples():
    shots = [HI, {"role": "assistant", "content": "Salut"}]
    templates = Templates([*shots, {"role": "user", "content": "{{ text }}"}], "Into {{ language }}.")
    row = templates.apply({"text": "Bye", "language": "French"}, "a:1")
    assert [message["content"] for message in row.messages] == ["Into French.", "Hi", "Salut", "Bye"]
    assert (row.is_text, templates.variables) == (False, {"text", "language"})


def test_a_rows_text_is_never_evaluated_or_escaped():
    assert Templates("Q: {{ q }}").apply({"q": "{{ 1 + 1 }} <b>"}, "a:1").messages[0]["content"] == "Q: {{ 1 + 1 }} <b>"


def test_a_template_finds_a_column_whatever_its_case_and_spacing():
    assert Templates("{{ user_text }}{{ hint | default('') }}").apply({"User Text": "Hi"}, "a:1").messages == (HI,)


@pytest.mark.parametrize(
    ("template", "values", "message"),
    [
        (None, {"text": "a", "label": "b"}, "Columns: text, label"),
        ("{{ txt }}", {"text": "a"}, 'needs the column "txt".*Did you mean text'),
        ("Q: {text}", {"text": "a"}, "write {{ text }}"),
        ("Q: {{ text }}", {"text": None}, "null"),
        ("Q: {{ text }}", {"text": " "}, 'column "text" is empty'),
        ("{{ text.__class__ }}", {"text": "a"}, "unsafe"),
        (None, {"prompt": " "}, "prompt is empty"),
        (None, {"prompt": []}, "prompt is empty"),
        (None, {"prompt": 5}, "text or a list of messages"),
        (None, {"prompt": "cut \ud83d"}, "half of a character"),
        (None, {"prompt": '[{"role": "user", "content": "Hi'}, "not valid JSON"),
        (None, {"prompt": [HI, {"role": "assistant", "content": "Hello"}]}, "end with an assistant turn"),
        (None, {"prompt": [{"role": "usr", "content": "Hi"}]}, "not a role"),
        (None, {"prompt": [{"role": "user", "content": [{"type": "image"}]}]}, "content must be text"),
    ],
)
def test_a_row_without_a_usable_prompt_is_refused_with_its_place(template, values, message):
    with pytest.raises(InputError, match=f"^a.csv:7  .*{message}"):
        Templates(template).apply(values, "a.csv:7")


def test_a_broken_template_names_its_setting():
    with pytest.raises(InputError, match=r"data\.system is not a valid template"):
        Templates(None, "{{ tone")


def test_a_key_named_like_a_method_is_the_key():
    row = Templates("{{ order.items }} {{ order.keys() | list }}").apply({"order": {"items": 3}}, "rows:1")
    assert row.messages[0]["content"] == "3 ['items']"


@pytest.mark.parametrize("slip", ["{question}", "{ question }", "{Question}", "{meta.topic}", "{question!r}"])
def test_a_column_in_single_braces_is_refused_beside_one_in_double_braces(slip):
    with pytest.raises(InputError, match="To insert the column, write"):
        Templates(f"{{{{ kind }}}}: {slip}").apply({"kind": "a", "question": "b", "meta": {"topic": "c"}}, "a:1")


def test_braces_that_are_meant_stay():
    template = r'{{ q }} in \boxed{answer}, {"answer": 1}, {other} or {% raw %}{answer}{% endraw %}'
    (message,) = Templates(template).apply({"q": "Hi", "answer": "7"}, "a:1").messages
    assert message["content"] == r'Hi in \boxed{answer}, {"answer": 1}, {other} or {answer}'


def test_tojson_writes_text_as_it_is_and_in_its_order():
    (message,) = Templates("{{ place | tojson }}").apply({"place": {"z": "L'É & <b>", "a": 1}}, "a:1").messages
    assert message["content"] == """{"z": "L'É & <b>", "a": 1}"""


def test_a_conversation_s_system_field_is_used_unless_there_is_another():
    row = {"system": "Be brief.", "conversations": [{"from": "human", "value": "Hi"}]}
    assert Templates().apply(row, "a:1").messages == (BRIEF, HI)
    assert Templates(None, "Be kind.").apply(row, "a:1").messages[0]["content"] == "Be kind."
    assert Templates().apply({"system": "Linux", "messages": [BRIEF, HI]}, "a:1").messages == (BRIEF, HI)
