"""The grammar that holds a model to what the client allows it to call."""

from typing import Any

import msgspec

from splitserve.frontend.chat import Tool, ToolUse
from splitserve.frontend.errors import BadRequestError
from splitserve.frontend.parsers.calls import parse_json
from splitserve.frontend.parsers.formats import Spelling
from splitserve.protocol.requests import Grammar
from splitserve.protocol.structures import Choice, Format, JsonSchema, SeparatedTags, StructuralTag, Tag, TriggeredTags


def tool_grammar(use: ToolUse, spelling: Spelling, answer_grammar: Grammar | None) -> Grammar | None:
    """None if the calls need no grammar. `answer_grammar` is the client's own, for an answer that is no call."""
    tools = use.callable
    if not tools:
        return None
    is_limited = len(tools) < len(use.offered) or not use.allows_several or any(tool.is_strict for tool in tools)
    if answer_grammar and answer_grammar.kind != "json_schema":
        if use.mode == "required" or is_limited:
            raise BadRequestError(
                answer_grammar.kind, "cannot be combined with tools that are forced, strict or limited"
            )
        return None
    grammar: Format
    if use.mode == "required":
        grammar = _calls(use, spelling)
    elif answer_grammar:
        if not isinstance(schema := parse_json(answer_grammar.source), dict | bool):
            raise BadRequestError("json_schema", "is not a JSON schema")
        grammar = Choice([_calls(use, spelling), JsonSchema(schema)])
    elif is_limited:
        grammar = _text_and_calls(use, spelling)
    else:
        return None
    return Grammar(kind="structural_tag", source=msgspec.json.encode(StructuralTag(format=grammar)).decode())


def _calls(use: ToolUse, spelling: Spelling) -> Tag:
    tags = [Tag(spelling.head(tool.name), _arguments(tool, use), spelling.after_arguments) for tool in use.callable]
    calls = SeparatedTags(tags, spelling.between_calls, at_least_one=True, stop_after_first=not use.allows_several)
    return Tag(spelling.opening + spelling.before_calls, calls, spelling.after_calls)


def _text_and_calls(use: ToolUse, spelling: Spelling) -> TriggeredTags:
    triggers = list(spelling.triggers(tool.name for tool in use.callable))
    if spelling.opening:
        return TriggeredTags(triggers, [_calls(use, spelling)], stop_after_first=True)
    # Each tool has its own trigger here, so each call stands alone in the text.
    end = spelling.after_arguments + spelling.after_calls
    tags = [Tag(spelling.before_calls + spelling.head(tool.name), _arguments(tool, use), end) for tool in use.callable]
    return TriggeredTags(triggers, tags, stop_after_first=not use.allows_several)


def _arguments(tool: Tool, use: ToolUse) -> JsonSchema:
    schema: dict[str, Any] = {"type": "object"}
    if tool.is_strict or use.mode == "required":
        schema |= tool.parameters or {}
        if schema.keys() <= {"type", "properties", "required"} and not schema.get("properties"):
            schema["additionalProperties"] = bool(schema.get("required"))
    return JsonSchema(schema)
