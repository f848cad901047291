"""Reads every kind of grammar into one tree of formats, and checks what does not depend on the backend."""

import functools
from collections.abc import Iterator
from typing import Any

import msgspec

from splitserve.guidance.errors import GuideError
from splitserve.protocol.requests import Grammar
from splitserve.protocol.structures import (
    AnyText,
    Choice,
    ConstString,
    Ebnf,
    Format,
    JsonSchema,
    Regex,
    Schema,
    SeparatedTags,
    Series,
    StructuralTag,
    Tag,
    TriggeredTags,
)

MAX_DEPTH = 100  # of objects and arrays within each other


@functools.lru_cache(maxsize=8)  # the prompts of a batch mostly share one
def check_form(grammar: Grammar) -> None:
    """Raises for the faults that take no compiler to find, so that a frontend can refuse those at once."""
    read_format(grammar)


def read_format(grammar: Grammar) -> Format:
    match grammar.kind:
        case "regex":
            return Regex(grammar.source)
        case "ebnf":
            return Ebnf(grammar.source)
        case "json_schema":
            return JsonSchema(_decode(grammar.source, Schema))
        case "structural_tag":
            root = _format_of(_decode(grammar.source, StructuralTag))
            _check(root, is_last=True)
            return root


def markers_in(part: Format) -> Iterator[str]:
    """The texts that a special token may be a part of."""
    match part:
        case ConstString(value):
            yield value
        case Tag(begin, _, end):
            yield from (begin, end)
        case SeparatedTags(_, separator):
            yield separator
    for child in _children(part):
        yield from markers_in(child)


def _children(part: Format) -> list[Format]:
    match part:
        case Series(elements) | Choice(elements):
            return elements
        case SeparatedTags(tags=tags) | TriggeredTags(tags=tags):
            return [*tags]
        case Tag(content=content):
            return [content]
    return []


def _decode(source: str, expected: Any) -> Any:
    too_deep = GuideError(f"objects and arrays are nested more than {MAX_DEPTH} deep; use $ref for what repeats")
    try:
        value = msgspec.json.decode(source)
        if _depth_of(value) > MAX_DEPTH:
            raise too_deep
        return msgspec.convert(value, expected)
    except RecursionError:
        raise too_deep from None
    except msgspec.DecodeError as error:
        raise GuideError(f"{error!s:.500}") from None


def _depth_of(value: object) -> int:
    depth, level = 0, [value]
    while parents := [each for each in level if isinstance(each, dict | list)]:
        level = [member for parent in parents for member in (parent.values() if isinstance(parent, dict) else parent)]
        depth += 1
    return depth


def _format_of(tag: StructuralTag) -> Format:
    if (tag.format is None) != bool(tag.structures or tag.triggers):
        raise GuideError("give either `structures` and `triggers`, or `format`")
    tags = [Tag(structure.begin, JsonSchema(structure.schema), structure.end) for structure in tag.structures]
    return tag.format or TriggeredTags(list(dict.fromkeys(tag.triggers)), tags)


def _check(part: Format, *, is_last: bool) -> None:
    name, children = part.__struct_config__.tag, _children(part)
    if isinstance(part, Series | Choice | SeparatedTags | TriggeredTags) and not children:
        raise GuideError(f"a format of type {name} is empty")
    if isinstance(part, AnyText | TriggeredTags) and not is_last:
        raise GuideError(
            f"nothing would end the free text of {name}; put it last, or put any_text in a tag with an end"
        )
    match part:
        case Tag(content=AnyText(), end=end) if end:
            return
        case Tag(end=end):
            is_last = is_last and not end
        case SeparatedTags() | TriggeredTags():
            is_last = is_last and part.stop_after_first
    if isinstance(part, TriggeredTags):
        _check_triggers(part)
    for index, child in enumerate(children, 1):
        _check(child, is_last=is_last and (index == len(children) or not isinstance(part, Series)))


def _check_triggers(part: TriggeredTags) -> None:
    for trigger in part.triggers:
        if not trigger or not any(tag.begin.startswith(trigger) for tag in part.tags):
            raise GuideError(f"the trigger {trigger!r:.100} is not the start of any `begin`")
    for tag in part.tags:
        if (count := sum(map(tag.begin.startswith, part.triggers))) != 1:
            raise GuideError(f"the begin {tag.begin!r:.100} starts with {count} triggers; it needs exactly one")
