"""Checks one option's value, which may come as text from a command line or typed from YAML or Python."""

import contextlib
import dataclasses
import json
import os
import types
import typing
from typing import Annotated, Any, Literal

import msgspec

from splitserve.errors import OptionError
from splitserve.options.sglang import ForeignFlag

_TRUTHS = {"true": True, "yes": True, "on": True, "1": True, "false": False, "no": False, "off": False, "0": False}


def flag_of(name: str) -> str:
    return "--" + name.replace("_", "-")


def bare_type(annotation: Any) -> Any:
    """`annotation` without its constraints and without `| None`."""
    origin = typing.get_origin(annotation)
    if origin is Annotated or origin in (typing.Union, types.UnionType):
        return bare_type(typing.get_args(annotation)[0])
    return annotation


def option_value(field: dataclasses.Field[Any], value: Any) -> Any:
    """None selects the default. One of the option's stand-ins is given back as it is."""
    if value is None and field.default is not dataclasses.MISSING:
        return field.default
    if is_stand_in(field, value):
        return value
    value_type = bare_type(field.type)
    try:
        plain = _json_text(value) if field.metadata["is_json"] else _plain(value, value_type)
        return msgspec.convert(plain, field.type, strict=False)
    except (msgspec.ValidationError, ValueError, TypeError, RecursionError) as error:
        shown = "the value" if field.metadata["secret"] else repr(value)
        is_choice = typing.get_origin(value_type) is Literal
        problem = "expected one of " + ", ".join(map(str, typing.get_args(value_type))) if is_choice else error
        raise OptionError(f"{flag_of(field.name)}: {shown} is not valid: {problem}") from None


def is_stand_in(field: dataclasses.Field[Any], value: Any) -> bool:
    return isinstance(value, str) and value in field.metadata["stand_ins"]


def foreign_value(flag: ForeignFlag, value: Any) -> bool | str | tuple[str, ...] | None:
    """The value as a command line would have it. A refusal never shows it: it may be a password."""
    if value is None:
        return None
    checked: bool | str | tuple[str, ...]
    if flag.takes == "nothing":
        if not isinstance(truth := _TRUTHS.get(str(value).lower()), bool):
            raise OptionError(f"{flag_of(flag.name)}: expected true or false")
        checked = truth
    elif flag.takes == "values":
        checked = tuple(map(_word, value if isinstance(value, list | tuple) else [value]))
    else:
        checked = _word(value)
    if flag.treatment == "refused" and not flag.is_neutral(checked):
        advice = f" or set it to {flag.neutral_values[0]}" if flag.neutral_values else ""
        raise OptionError(f"{flag_of(flag.name)}: not supported ({flag.reason}); leave it out{advice}")
    return checked


def _word(value: object) -> str:
    return json.dumps(value, default=str) if isinstance(value, dict | list) else str(value)


def _plain(value: Any, value_type: Any) -> Any:
    """Reads what people write and msgspec does not: `.85`, `yes`, `INFO`, a path, one item or a mapping for a list."""
    origin = typing.get_origin(value_type)
    if origin is tuple:
        item_type = bare_type(typing.get_args(value_type)[0])
        if isinstance(value, dict) and item_type is str:
            return [f"{name}={item}" for name, item in value.items()]
        items = value if isinstance(value, list | tuple) else [value]
        return [_word(item) if item_type is str else _plain(item, item_type) for item in items]
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if not isinstance(value, str):
        return value
    if origin is Literal:
        return next((choice for choice in typing.get_args(value_type) if str(choice).lower() == value.lower()), value)
    if value_type in (int, float):
        with contextlib.suppress(ValueError):
            return value_type(value)
    return _TRUTHS.get(value.lower(), value) if value_type is bool else value


def _json_text(value: Any) -> str:
    content = json.loads(value) if isinstance(value, str) else value
    if not isinstance(content, dict):
        raise ValueError("expected a JSON object")
    return json.dumps(content, sort_keys=True, allow_nan=False)
