import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pawl.envs.tools import BadCall, ToolCall, read_calls

NAMES = ["add", "now"]


def whole(arguments, key="arguments"):
    return json.dumps({"name": "add", key: arguments})


def pythonic(arguments):
    return f"add({', '.join(f'{key}={value!r}' for key, value in arguments.items())})"


def qwen(arguments):
    parameters = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in arguments.items())
    return f"<tool_call>\n<function=add>\n{parameters}</function>\n</tool_call>"


def glm(arguments):
    pairs = "".join(f"<arg_key>{key}</arg_key>\n<arg_value>{value}</arg_value>\n" for key, value in arguments.items())
    return f"<tool_call>add\n{pairs}</tool_call>"


TYPED = {
    "hermes": lambda a: f"Let me see.\n<tool_call>\n{whole(a)}\n</tool_call>",
    "hermes, not closed": lambda a: f"<tool_call>{whole(a)}",
    "hermes, in a fence": lambda a: f"<tool_call>```json\n{whole(a)}\n```</tool_call>",
    "arguments as a string": lambda a: f"<tool_call>{whole(json.dumps(a))}</tool_call>",
    "llama 3": lambda a: whole(a, "parameters"),
    "llama 3, tagged": lambda a: "<|python_tag|>" + whole(a, "parameters"),
    "granite": lambda a: f"<|tool_call|>[{whole(a)}]",
    "mistral": lambda a: f"[TOOL_CALLS] [{whole(a)}]",
    "later mistral": lambda a: f"One moment.[TOOL_CALLS]add[ARGS]{json.dumps(a)}",
    "fenced": lambda a: f"```json\n{whole(a)}\n```",
    "python": lambda a: f"[{pythonic(a)}]",
    "lfm2": lambda a: f"<|tool_call_start|>[{pythonic(a)}]<|tool_call_end|>",
}
KEYS, TEXT = st.sampled_from(["a", "b", "name", "arguments"]), st.text("ab {}[]<>\"'\\\n,:=é", max_size=8)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | TEXT,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(KEYS, inner, max_size=2),
    max_leaves=4,
)
PIECES = [
    *("<tool_call>", "</tool_call>", "[TOOL_CALLS]", "[ARGS]", "<function=add>", "</function>", "<parameter=a>"),
    *("<arg_key>", "</arg_value>", "<think>", "</think>", '{"name": "add"', ', "arguments": ', "add(a=", "```"),
    *("1e999", "**", "\0", "\ud83d", *'{}[]()"\\ 1'),
]


@given(st.dictionaries(KEYS, VALUES, max_size=3))
def test_a_call_is_read_back_from_every_typed_format(arguments):
    for name, write in TYPED.items():
        assert read_calls(write(arguments), NAMES) == [ToolCall("add", arguments)], name


@given(st.dictionaries(KEYS, TEXT, min_size=1, max_size=3))
def test_a_call_is_read_back_from_the_formats_that_write_only_text(arguments):
    for write in (qwen, glm):
        assert read_calls(write(arguments), NAMES) == [ToolCall("add", arguments, is_untyped=True)]


@given(st.lists(st.sampled_from(PIECES), max_size=12).map("".join))
def test_whatever_is_read_can_be_written_as_json(message):
    for call in read_calls(message, NAMES):
        json.dumps(vars(call), allow_nan=False)


def test_long_runs_of_any_piece_hold_no_call():
    """A quadratic step would stand out here."""
    for piece in ("<tool_call>{", '{"', "[", "(", "<function=", "<parameter=", "<arg_key>", "add(a=", "`", "a", " "):
        for opening in ("", "<tool_call>"):
            message = opening + piece * (40_000 // len(piece))
            assert not any(isinstance(call, ToolCall) for call in read_calls(message, NAMES))


@pytest.mark.parametrize(
    "message",
    [
        f"<tool_call>{whole({'a': 1})}</tool_call>\n<tool_call>now</tool_call>",
        '[TOOL_CALLS]add[ARGS]{"a": 1}[TOOL_CALLS]now[ARGS]{}',
        f'[{whole({"a": 1})}, {{"name": "now"}}]',
        "[add(a=1), now()]",
    ],
)
def test_several_calls_keep_their_order(message):
    assert read_calls(message, NAMES) == [ToolCall("add", {"a": 1}), ToolCall("now", {})]


@pytest.mark.parametrize(
    "message",
    [
        "It is 4.",
        '{"name": "Ada", "age": 36}',
        "print(a=1)",
        "add(a=open('x'))",
        "I could use add(a=1).",
        f"<think><tool_call>{whole({})}</tool_call></think>It is 4.",
        f"<think>Perhaps <tool_call>{whole({})}</tool_call>",
    ],
)
def test_an_answer_or_a_call_that_is_only_thought_of_is_no_call(message):
    assert read_calls(message, NAMES) == []


@pytest.mark.parametrize(
    "block",
    [
        "",
        "add 1 and 2",
        whole({"a": 1})[:-3],
        whole([1]),
        '{"name": 3}',
        "<function=add><parameter=a>12",
        "add<arg_key>a",
    ],
)
def test_a_tag_without_a_whole_call_is_a_bad_call(block):
    assert [type(call) for call in read_calls(f"<tool_call>{block}", NAMES)] == [BadCall]


@pytest.mark.parametrize(
    ("schema", "texts", "value"),
    [
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, ["null", "None"], None),
        ({"type": ["integer", "null"]}, ["null", "None"], None),
        ({"type": "string"}, ["None"], "None"),
        ({"type": "string"}, ["True"], "True"),
        ({"type": "boolean"}, ["true", "True"], True),
        ({"anyOf": [{"type": "boolean"}, {"type": "null"}]}, ["false", "False"], False),
        ({"anyOf": [{"enum": ["None", "Some"], "type": "string"}, {"type": "null"}]}, ["None"], "None"),
        ({"$ref": "#/$defs/Code"}, ["12"], "12"),
        ({"type": "array"}, ['["a", true, null]', "['a', True, None]"], ["a", True, None]),
    ],
)
def test_a_value_written_as_text_is_read_by_its_schema(schema, texts, value):
    for text in texts:
        (call,) = read_calls(f"<tool_call><function=add><parameter=a>\n{text}\n</parameter></function>", NAMES)
        typed = call.typed({"properties": {"a": schema}, "$defs": {"Code": {"type": "string"}}})["a"]
        assert (typed, type(typed)) == (value, type(value))


@pytest.mark.parametrize("opening", ["", "<|python_tag|>"])
def test_calls_joined_by_a_semicolon_all_run(opening):
    expected = [ToolCall("add", {"a": "x; y"}), ToolCall("add", {"a": 2})]
    assert (
        read_calls(f"{opening}{whole({'a': 'x; y'}, 'parameters')}; {whole({'a': 2}, 'parameters')}", NAMES) == expected
    )
    assert read_calls(f"{opening}add(a='x; y'); add(a=2)", NAMES) == expected


@pytest.mark.parametrize(
    "block",
    [
        "<think>{}</think>",
        "Well. <thinking>{}</thinking>",
        "<|channel>thought\n{}<channel|>",
        "<|channel|>analysis<|message|>{}<|end|><|start|>assistant<|channel|>final<|message|>",
    ],
)
def test_a_call_inside_any_kind_of_reasoning_does_not_run(block):
    drafted, made = (f"<tool_call>{whole({'a': value})}</tool_call>" for value in (1, "<reasoning>"))
    assert read_calls(block.format(drafted) + made, NAMES) == [ToolCall("add", {"a": "<reasoning>"})]
