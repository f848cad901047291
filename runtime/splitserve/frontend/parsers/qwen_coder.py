"""Qwen3-Coder's format: a tag for the function, and one for each parameter, whose type only the schema tells."""

import re
from typing import Any

import msgspec

from splitserve.frontend.parsers.calls import CallReader, parse_json
from splitserve.frontend.parsers.json_formats import TOOL_CALL_END, read_qwen
from splitserve.frontend.parsers.scanner import Reading

_FUNCTION_END, _PARAMETER_END = "</function>", "</parameter>"
_VALUE_ENDS = ("\n" + _PARAMETER_END, _PARAMETER_END, f"\n{_FUNCTION_END}\n{TOOL_CALL_END}")
_KEY = re.compile(r"[^<>\n]*")
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}  # as the chat template writes them


def read_qwen_coder(reader: CallReader) -> Reading[None]:
    scanner = reader.scanner
    if not (yield from scanner.token("<function=")):
        yield from read_qwen(reader)  # which is what a grammar makes the model write
        return
    if not ((name := (yield from reader.tool_name())) and (yield from scanner.accept(">"))):
        return
    reader.begin_call(name)
    reader.write_arguments("{")
    properties, separator = reader.schemas[name].get("properties"), ""
    while (yield from scanner.token("<parameter=")):
        key_parts: list[str] = []
        yield from scanner.span(_KEY, key_parts.append)
        if not (yield from scanner.accept(">\n", ">")):
            return
        key = "".join(key_parts)
        reader.write_arguments(f"{separator}{_json(key)}: ")
        is_whole = yield from _read_value(reader, properties.get(key) if isinstance(properties, dict) else None)
        reader.keep()
        if not is_whole:
            return
        separator = ", "
    reader.write_arguments("}")
    yield from reader.markup(_FUNCTION_END)


def _read_value(reader: CallReader, schema: object) -> Reading[bool]:
    types = _types_of(schema)
    if types == ["string"]:  # these can be whole files, so they stream
        reader.write_arguments('"')
        end = yield from reader.scanner.until(_VALUE_ENDS, lambda text: reader.write_arguments(_json(text)[1:-1]))
        reader.write_arguments('"' if end else "")
    else:
        parts: list[str] = []
        end = yield from reader.scanner.until(_VALUE_ENDS, parts.append)
        reader.write_arguments(_as_json("".join(parts), types))
    return bool((yield from reader.scanner.accept(end)))


def _as_json(text: str, types: list[Any]) -> str:
    literal = _PYTHON_WORDS.get(text.strip(), text.strip())
    value = parse_json(literal)
    if value is msgspec.UNSET or isinstance(value, str):
        return _json(text)
    could_be = {
        bool: ["boolean"],
        int: ["integer", "number"],
        float: ["number"],
        list: ["array"],
        dict: ["object"],
    }.get(type(value), ["null"])
    return _json(text) if "string" in types and not any(kind in types for kind in could_be) else literal


def _types_of(schema: object) -> list[Any]:
    match schema:
        case {"type": list(types)}:
            return types
        case {"type": kind}:
            return [kind]
        case {"anyOf": list(options)} | {"oneOf": list(options)}:
            return [option.get("type") for option in options if isinstance(option, dict)]
        case {"enum": list(values)} if all(isinstance(value, str) for value in values):
            return ["string"]
    return []


def _json(text: str) -> str:
    return msgspec.json.encode(text).decode()
