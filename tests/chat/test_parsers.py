"""Answers in each model's format, written as its published chat template writes them, and cut in every way."""

import json
import re
from typing import get_args

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from splitserve.frontend.parsers.formats import REASONING_FORMATS, TOOL_FORMATS, choose_tool_format
from splitserve.frontend.parsers.parser import AnswerParser, Layout
from splitserve.frontend.parsers.pieces import merged
from splitserve.frontend.parsers.scanner import Scanner
from splitserve.options.groups import ReasoningParser, ToolCallParser

SCHEMAS = {
    "ring": {},
    "ring_twice": {},
    "pour": {"properties": {"ml": {"type": "integer"}}},
    "write": {
        "properties": {
            "text": {"type": "string"},
            "note": {"anyOf": [{"type": "string"}, {"type": "null"}]},
            "append": {"type": "boolean"},
            "tags": {"type": "array"},
        }
    },
}
RING, POUR = ("ring", {}), ("pour", {"ml": 250})
CALLS, CALL, SEP = "<｜tool▁calls▁begin｜>", "<｜tool▁call▁begin｜>", "<｜tool▁sep｜>"
END_CALL, END_CALLS = "<｜tool▁call▁end｜>", "<｜tool▁calls▁end｜>"

RING_THEN_POUR = [
    (
        "qwen25",
        '<tool_call>\n{"name": "ring", "arguments": {}}\n</tool_call>\n'
        '<tool_call>\n{"name": "pour", "arguments": {"ml": 250}}\n</tool_call>',
    ),
    ("qwen25", '<tool_call>{"name":"ring"}</tool_call><tool_call>{"arguments":{"ml":250},"name":"pour"}'),
    ("qwen25", '<tool_call>{"name":"ring","arguments":null}\n{"name":"pour","arguments":"{\\"ml\\":250}"}</tool_call>'),
    (
        "qwen3_coder",
        "<tool_call>\n<function=ring>\n</function>\n</tool_call>\n"
        "<tool_call>\n<function=pour>\n<parameter=ml>\n250\n</parameter>\n</function>\n</tool_call>",
    ),
    ("llama3", '{"name": "ring", "parameters": {}}; {"name": "pour", "parameters": {"ml": 250}}'),
    (
        "llama3",
        '<|python_tag|>{"type": "function", "name": "ring", "parameters": {}}\n'
        '<|python_tag|>{"name":"pour","arguments":{"ml":250}}',
    ),
    ("pythonic", "[ring(), pour(ml=250)]"),
    ("pythonic", "<|python_start|>[ring(),pour(ml = 250,)]<|python_end|>"),
    (
        "mistral",
        '[TOOL_CALLS] [{"name": "ring", "arguments": {}, "id": "abcdefghi"}, '
        '{"name": "pour", "arguments": {"ml": 250}, "id": "123456789"}]',
    ),
    ("mistral", '[TOOL_CALLS]ring[ARGS]{}[TOOL_CALLS]pour[ARGS]{"ml": 250}'),
    ("mistral", '[TOOL_CALLS]ring[CALL_ID]abcdefghi[ARGS]{}[TOOL_CALLS]pour[CALL_ID]123456789[ARGS]{"ml": 250}'),
    (
        "deepseekv3",
        f"{CALLS}{CALL}function{SEP}ring\n```json\n{{}}\n```{END_CALL}\n"
        f'{CALL}function{SEP}pour\n```json\n{{"ml": 250}}\n```{END_CALL}{END_CALLS}',
    ),
    ("deepseekv31", f'{CALLS}{CALL}ring{SEP}{END_CALL}{CALL}pour{SEP}{{"ml": 250}}{END_CALL}{END_CALLS}'),
]

THINK = REASONING_FORMATS["qwen3"]
quick = settings(deadline=None, derandomize=True, database=None, max_examples=120)


def layout_of(name, **settings):
    return Layout(tools=TOOL_FORMATS[name], schemas=SCHEMAS, **settings)


def pieces_of(layout, chunks):
    parser = AnswerParser(layout)
    pieces = [piece for chunk in chunks for piece in parser.feed(chunk, is_last=False)]
    return merged([*pieces, *parser.feed("", is_last=True)])


def parse(layout, text):
    """The reasoning, the text and the calls, which must be the same whole and one character at a time."""
    pieces = pieces_of(layout, [text])
    assert pieces_of(layout, text) == pieces
    calls = [[piece.text, ""] for piece in pieces if piece.kind == "call"]
    for index, piece in enumerate(pieces):
        if piece.kind == "arguments":
            assert pieces[index - 1].kind == "call"
            calls[sum(earlier.kind == "call" for earlier in pieces[:index]) - 1][1] = piece.text
    reasoning, text = ("".join(piece.text for piece in pieces if piece.kind == kind) for kind in ("reasoning", "text"))
    return reasoning, text, [(name, as_value(arguments)) for name, arguments in calls]


def as_value(arguments):
    try:
        return json.loads(arguments)
    except ValueError:
        return arguments


def test_every_name_that_the_flags_take_has_a_format():
    assert TOOL_FORMATS.keys() == set(get_args(ToolCallParser))
    assert REASONING_FORMATS.keys() == set(get_args(ReasoningParser))


@pytest.mark.parametrize(("name", "text"), RING_THEN_POUR)
def test_both_calls_are_found_and_no_markup_is_left(name, text):
    assert parse(layout_of(name), text) == ("", "", [RING, POUR])
    after_words = f"<think>\nHm.\n</think>\n\nAt once.\n\n{text}\n"
    assert parse(layout_of(name, reasoning=THINK), after_words) == ("Hm.", "At once.", [RING, POUR])


@pytest.mark.parametrize(("name", "text"), RING_THEN_POUR)
def test_an_answer_that_ends_anywhere_shows_no_whole_marker_and_invents_no_call(name, text):
    for length in range(len(text)):
        _, shown, calls = parse(layout_of(name), text[:length])
        assert not any(marker in shown for marker in TOOL_FORMATS[name].markers)
        assert [name for name, _ in calls] == ["ring", "pour"][: len(calls)]


@pytest.mark.parametrize(
    ("name", "text", "shown", "calls"),
    [
        ("qwen25", "a < b, and <tool is no marker ", None, []),
        ("qwen25", 'A <tool_call>{"name": "ring"}</tool_call> B', "A  B", [RING]),
        ("qwen25", "<tool_call>\nno JSON\n</tool_call>", "no JSON", []),
        ("qwen25", '<tool_call>{"name": "fly", "arguments": {}}</tool_call>', '{"name": "fly", "arguments": {}}', []),
        ("qwen25", '<tool_call>{"name": "ring", "arguments": 5}</tool_call>', '{"name": "ring", "arguments": 5}', []),
        ("qwen25", '<tool_call>{"name": ["ring"]}<tool_call>{"name": "ring"}', '{"name": ["ring"]}', [RING]),
        ("qwen25", '<tool_call>{"name": "pour", "arguments": {"ml": 250}</tool_call>Done', "Done", [POUR]),
        ("qwen25", '<tool_call>{"name": "pour", "arguments": {"ml": 2</tool_call>Done', "Done", [("pour", '{"ml": 2')]),
        ("llama3", ' {"name": "Ada", "age": 36}', None, []),
        ("llama3", '{"name": "ring", "size": 7}', None, []),
        ("llama3", "<|python_tag|>print(1)", "print(1)", []),
        ("pythonic", "[1, 2] and [ring me]", None, []),
        ("pythonic", "[pour(250)]", None, []),
        ("pythonic", "[pour(ml=open('x'))]", None, []),
        ("pythonic", "[pour(ml=1e999)]", None, []),
        pytest.param("pythonic", f"[pour(ml={10**400}+1j)]", None, [], id="overflow"),
        ("pythonic", "[pour(ml='\\ud800')]", None, []),
        ("pythonic", "[write(text='a) \\'b', append=true)]", "", [("write", {"text": "a) 'b", "append": True})]),
        ("mistral", "[TOOL_CALLS]ringing bells", "ringing bells", []),
        ("mistral", "[TOOL_CALLS]ring_twice[ARGS]{}", "", [("ring_twice", {})]),
        ("deepseekv31", f"{CALLS}{CALL}fly{SEP}{{}}{END_CALL}{END_CALLS}", "fly{}", []),
    ],
)
def test_what_is_no_call_stays_text(name, text, shown, calls):
    assert parse(layout_of(name), text) == ("", text if shown is None else shown, calls)


def test_under_a_grammar_only_the_spelling_that_it_checks_is_a_call():
    layout, loose = layout_of("llama3", has_call_grammar=True), '{ "name":"pour", "parameters": {"ml": "much"}}'
    assert parse(layout, loose) == ("", loose, [])
    assert parse(layout, '<|python_tag|>{"name": "pour", "parameters": {"ml": 250}}') == ("", "", [POUR])


def test_qwen_coders_parameters_take_their_types_from_the_schema():
    values = {"text": '12\n"</b>"\n', "note": "34", "append": "True", "tags": '["a"]', "unknown": "5"}
    parameters = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in values.items())
    expected = values | {"append": True, "tags": ["a"], "unknown": 5}
    answer = f"<tool_call>\n<function=write>\n{parameters}</function>\n</tool_call>"
    assert parse(layout_of("qwen3_coder"), answer) == ("", "", [("write", expected)])


@pytest.mark.parametrize(
    ("name", "begun", "expected"),
    [
        ("qwen25", '<tool_call>\n{"name": "write", "arguments": {"text": "lo', '{"text": "lo'),
        ("qwen3_coder", "<tool_call>\n<function=write>\n<parameter=text>\nlo", '{"text": "lo'),
        ("llama3", '{"name": "write", "parameters": {"text": "lo', '{"text": "lo'),
    ],
)
def test_arguments_stream_before_their_call_ends(name, begun, expected):
    assert AnswerParser(layout_of(name)).feed(begun, is_last=False) == [("call", "write"), ("arguments", expected)]


@pytest.mark.parametrize(
    ("settings", "text", "reasoning", "shown"),
    [
        ({}, "\n<think>\na\n\nb\n</think>\n\nc\n", "a\n\nb", "c\n"),
        ({}, "<think>\n\n</think>\n\nc", "", "c"),
        ({}, "<think>cut off </thi", "cut off </thi", ""),
        ({}, " a <think>b</think>", "", " a <think>b</think>"),
        ({}, "<thinker>", "", "<thinker>"),
        ({"starts_in_reasoning": True}, "a</think>b</think>", "a", "b</think>"),
        ({"starts_in_reasoning": True}, "<think>a</think>b", "a", "b"),
        ({"separates_reasoning": False}, "<think>\na\n</think>\n\nb", "", "<think>\na\n</think>\n\nb"),
    ],
)
def test_reasoning_is_what_opens_an_answer(settings, text, reasoning, shown):
    assert parse(Layout(reasoning=THINK, **settings), text) == (reasoning, shown, [])


@pytest.mark.parametrize("separates", [True, False])
def test_a_call_that_is_only_thought_of_is_not_made(separates):
    layout = layout_of("qwen25", reasoning=THINK, separates_reasoning=separates)
    assert parse(layout, '<think><tool_call>{"name": "ring"}</tool_call></think>')[2] == []


ALL_FORMATS = [*{id(each): each for each in TOOL_FORMATS.values()}.values(), choose_tool_format("mistral", "[ARGS]")]
MARKERS = sorted({marker for each in ALL_FORMATS for marker in each.markers} | {THINK.start, THINK.end})
awkward_text = st.lists(st.sampled_from([*MARKERS, *"\"\\{}[]()'\n é", "```"]), max_size=5).map("".join)
arguments = st.dictionaries(
    awkward_text, awkward_text | st.integers() | st.lists(st.booleans() | st.none()), max_size=3
)


@quick
@given(st.sampled_from(ALL_FORMATS), st.lists(st.tuples(st.sampled_from(list(SCHEMAS)), arguments), min_size=1))
def test_whatever_a_grammar_makes_the_model_write_is_read_back(tools, calls):
    text = tools.spelling.write([(name, json.dumps(value, ensure_ascii=False)) for name, value in calls])
    assert parse(Layout(tools=tools, schemas=SCHEMAS, has_call_grammar=True), text) == ("", "", calls)


@st.composite
def damaged_answers(draw):
    """A sound answer with some parts dropped, doubled or replaced. Each `§` is text that must not be lost."""
    name, text = draw(st.sampled_from(RING_THEN_POUR))
    text = draw(st.sampled_from(["", "<think>", "<think>a</think>"])) + re.sub(r', "id": "\w+"', "", text)
    parts = re.findall("|".join([*map(re.escape, MARKERS), r"\w+", "(?s:.)"]), text)
    for _ in range(draw(st.integers(1, 4))):
        start = draw(st.integers(0, len(parts)))
        parts[start : start + draw(st.integers(0, 2))] = [draw(st.sampled_from([*parts, "§", "§", "§", "§", ""]))]
    return name, "".join(parts)


@settings(quick, max_examples=600)
@given(damaged_answers(), st.data())
def test_a_damaged_answer_reads_the_same_however_it_is_cut_and_loses_no_text(answer, data):
    name, text = answer
    layout = layout_of(name, reasoning=THINK)
    cuts = sorted(data.draw(st.lists(st.integers(0, len(text)), max_size=6)))
    pieces = pieces_of(layout, [text[start:end] for start, end in zip([0, *cuts], [*cuts, len(text)], strict=True)])
    assert pieces == pieces_of(layout, [text]) == pieces_of(layout, text)
    assert not any(marker in piece.text for piece in pieces if piece.kind == "text" for marker in layout.tools.markers)
    if '"type"' not in text:  # whose value, like an id's, is markup
        assert sum(piece.text.count("§") for piece in pieces) == text.count("§")


@pytest.mark.parametrize("name", TOOL_FORMATS)
def test_text_is_never_kept_to_be_read_again(name, monkeypatch):
    """So the work for a chunk does not grow with the answer."""
    feed, longest = Scanner.feed, 0

    def watch(scanner, text, *, is_last):
        nonlocal longest
        feed(scanner, text, is_last=is_last)
        longest = max(longest, len(scanner._text))

    monkeypatch.setattr(Scanner, "feed", watch)
    call = TOOL_FORMATS[name].spelling.write([("write", json.dumps({"text": "<[{ " * 300}))])
    for text in (call, call[:30] * 40, " " * 1000, "<" * 1000):
        pieces_of(layout_of(name, reasoning=THINK), text)
    assert 0 < longest < 40
