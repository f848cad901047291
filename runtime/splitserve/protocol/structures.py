"""The source of a `structural_tag` grammar, which is a `StructuralTag` in JSON. The names are SGLang's.

Where a begin, an end, a separator or a constant holds the text of a special token, the answer may use that token.
"""

from typing import Any, Literal

import msgspec

Schema = dict[str, Any] | bool


class Part(msgspec.Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    pass


class ConstString(Part, frozen=True, tag="const_string"):
    value: str


class JsonSchema(Part, frozen=True, tag="json_schema"):
    json_schema: Schema
    style: Literal["json"] = "json"


class Regex(Part, frozen=True, tag="regex"):
    pattern: str


class Ebnf(Part, frozen=True, tag="grammar"):
    grammar: str


class AnyText(Part, frozen=True, tag="any_text"):
    """Only as the whole content of a tag, whose end ends it, or at the end of the answer."""


class Series(Part, frozen=True, tag="sequence"):
    elements: list["Format"]


class Choice(Part, frozen=True, tag="or"):
    elements: list["Format"]


class Tag(Part, frozen=True, tag="tag"):
    begin: str
    content: "Format"
    end: str


class SeparatedTags(Part, frozen=True, tag="tags_with_separator"):
    tags: list[Tag]
    separator: str
    at_least_one: bool = False
    stop_after_first: bool = False


class TriggeredTags(Part, frozen=True, tag="triggered_tags"):
    """Free text, in which a trigger must go on as a tag that begins with it. Only at the end of the answer."""

    triggers: list[str]
    tags: list[Tag]
    at_least_one: bool = False  # then no text comes before the first tag
    stop_after_first: bool = False


Format = ConstString | JsonSchema | Regex | Ebnf | AnyText | Series | Choice | Tag | SeparatedTags | TriggeredTags


class Structure(Part, frozen=True):
    begin: str
    schema: Schema
    end: str


class StructuralTag(Part, frozen=True, tag="structural_tag"):
    """Has a format, or else the structures and triggers of one `TriggeredTags`."""

    format: Format | None = None
    structures: list[Structure] = []
    triggers: list[str] = []
