"""The formats whose arguments are JSON. Each reader starts after the marker that opens calls."""

import re

from splitserve.frontend.parsers.calls import CallReader
from splitserve.frontend.parsers.scanner import Reading, discard

TOOL_CALL, TOOL_CALL_END = "<tool_call>", "</tool_call>"
PYTHON_TAG = "<|python_tag|>"
TOOL_CALLS, CALL_ID, ARGS = "[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"
CALLS_BEGIN, CALLS_END = "<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>"
CALL_BEGIN, CALL_END, SEPARATOR = "<｜tool▁call▁begin｜>", "<｜tool▁call▁end｜>", "<｜tool▁sep｜>"

_ID = re.compile(r"\w*")
_FENCE = "```"


def read_qwen(reader: CallReader) -> Reading[None]:
    yield from reader.json_calls(",")


def read_llama(reader: CallReader) -> Reading[None]:
    yield from reader.json_calls(";", ",")


def read_mistral(reader: CallReader) -> Reading[None]:
    """Older models write a list of calls. Newer ones write `name[ARGS]{...}`, some with a `[CALL_ID]` between."""
    scanner = reader.scanner
    yield from scanner.whitespace()
    if (yield from scanner.looking_at(*reader.markers)):
        return
    if (yield from scanner.accept("[")):
        if (yield from reader.json_calls(",")):
            yield from reader.markup("]")
    elif name := (yield from reader.tool_name()):
        if (yield from scanner.accept(CALL_ID)):
            yield from scanner.span(_ID, discard)
        yield from scanner.accept(ARGS)
        yield from reader.arguments(name)


def read_deepseek_v3(reader: CallReader) -> Reading[None]:
    scanner = reader.scanner
    if not ((yield from scanner.token("function")) and (yield from scanner.token(SEPARATOR))):
        return
    if name := (yield from reader.tool_name()):
        yield from scanner.token(_FENCE + "json", _FENCE)
        if (yield from reader.arguments(name, closers=(_FENCE,))):
            yield from reader.markup(_FENCE)


def read_deepseek_v31(reader: CallReader) -> Reading[None]:
    if (name := (yield from reader.tool_name())) and (yield from reader.scanner.token(SEPARATOR)):
        yield from reader.arguments(name)
