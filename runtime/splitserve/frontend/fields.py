"""Reads a request's fields into a struct. Every refusal names its field."""

import re
from collections.abc import Mapping
from typing import Any, TypeVar

import msgspec

from splitserve.frontend.errors import BadRequestError

Fields = TypeVar("Fields", bound=msgspec.Struct)
Item = TypeVar("Item")

# Fields that would change the result and are not implemented, each with the values that change nothing. Null is one.
Unsupported = Mapping[str, tuple[object, ...]]

_LOCATED = re.compile(r"(?P<problem>.*) - at (?:`key` in )?`\$\.?(?P<path>.*)`", re.DOTALL)
_NAMED = re.compile(r"Object (?:missing required|contains unknown) field `(?P<name>.*)`", re.DOTALL)
_MAX_SHOWN_CHARS = 200
_ALL_SUPPORTED: Unsupported = {}


def read_fields(
    values: Mapping[str, Any], struct: type[Fields], unsupported: Unsupported = _ALL_SUPPORTED, prefix: str = ""
) -> Fields:
    """Null selects a field's default, and numbers may be given as strings. `prefix` is the path to `values`."""
    given = {}
    for name, value in values.items():
        if name in unsupported:
            _refuse_unless_neutral(prefix + name, value, unsupported[name])
        elif value is not None:
            given[name] = value
    try:
        return msgspec.convert(given, struct, strict=False)
    except msgspec.ValidationError as error:
        raise _explain(str(error), prefix) from None


def per_prompt(field: str, value: Item | list[Item], num_prompts: int) -> list[Item]:
    """A field that holds one value for all prompts, or a list with one for each."""
    if not isinstance(value, list):
        return [value] * num_prompts
    if len(value) != num_prompts:
        raise BadRequestError(field, f"has {len(value)} entries for {num_prompts} prompts")
    return value


def check_text(field: str, text: str) -> None:
    """JSON cannot bring a lone surrogate, but a caller in Python can."""
    try:
        text.encode()
    except UnicodeEncodeError:
        raise BadRequestError(field, "holds a lone surrogate, which is not text") from None


def _refuse_unless_neutral(field: str, value: object, neutral_values: tuple[object, ...]) -> None:
    items = value if isinstance(value, list) else [value]
    if not all(_is_neutral(item, neutral_values) for item in items):
        advice = f" or set it to {msgspec.json.encode(neutral_values[0]).decode()}" if neutral_values else ""
        raise BadRequestError(field, f"not supported; leave it out{advice}")


def _is_neutral(value: object, neutral_values: tuple[object, ...]) -> bool:
    if value is None or value in neutral_values:
        return True
    try:
        return isinstance(value, str) and float(value) in neutral_values
    except ValueError:
        return False


def _explain(message: str, prefix: str) -> BadRequestError:
    problem, path = message, ""
    if located := _LOCATED.fullmatch(message):
        problem, path = located["problem"], located["path"]
    if named := _NAMED.fullmatch(problem):
        path = f"{path}.{named['name']}".removeprefix(".")
        problem = "required" if "missing" in problem.split("`")[0] else "unknown field"
    field = (prefix + path).removesuffix(".").removesuffix("[...]")[:_MAX_SHOWN_CHARS]
    return BadRequestError(field or None, problem[0].lower() + problem[1:_MAX_SHOWN_CHARS])
