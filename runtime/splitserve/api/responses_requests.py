"""The body of OpenAI's `/v1/responses`. Nothing is stored, so each request brings its whole conversation."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from splitserve.api.dialects import (
    MAX_MESSAGES,
    MAX_TOOLS,
    UNSUPPORTED,
    DialectFields,
    Effort,
    Json,
    Part,
    TextPart,
    ToolName,
    grammar_from,
    join_parts,
    join_text,
    tool_use,
)
from splitserve.api.openai_requests import Function
from splitserve.frontend.chat import Chat, Message, PastCall, ToolUse
from splitserve.frontend.errors import BadRequestError
from splitserve.frontend.fields import Unsupported, read_fields
from splitserve.frontend.query import FieldNames, Query
from splitserve.frontend.sampling import TokenCount
from splitserve.frontend.serving import read_serving
from splitserve.protocol.requests import Grammar

NOTHING_IS_STORED = "this server stores no responses"
_STORED_STATE = ("previous_response_id", "conversation", "prompt", "store", "background")
_TEXT_TYPES = ("input_text", "output_text", "text")

_UNSUPPORTED: Unsupported = {
    **UNSUPPORTED,
    "n": (1,),
    "include": ("reasoning.encrypted_content",),  # the reasoning is there in the clear, to be sent back
    "top_logprobs": (0,),
    "truncation": ("disabled",),
    "context_management": (),
    "moderation": (),
    "return_hidden_states": (False,),
}


class MessageItem(msgspec.Struct):
    role: Literal["system", "developer", "user", "assistant"]
    content: str | list[Part]


class ReasoningItem(msgspec.Struct):
    content: list[TextPart] = []
    summary: list[TextPart] = []


class CallItem(msgspec.Struct):
    call_id: str
    name: str
    arguments: str


class CallOutputItem(msgspec.Struct):
    call_id: str
    output: str | list[Part]


class FunctionTool(Function, tag="function"):
    pass


class NamedChoice(msgspec.Struct, tag="function"):
    name: ToolName


class AllowedChoice(msgspec.Struct, tag="allowed_tools"):
    mode: Literal["auto", "required"]
    tools: list[NamedChoice]


class TextFormat(msgspec.Struct, omit_defaults=True):
    type: Literal["text", "json_object", "json_schema"]
    name: str | None = None
    schema: Json | None = None
    strict: bool | None = None


class TextSettings(msgspec.Struct):
    format: TextFormat = msgspec.field(default_factory=lambda: TextFormat("text"))
    verbosity: Literal["medium"] | None = None

    def grammar(self) -> Grammar | None:
        if self.format.type == "text":
            return None
        schema = {"type": "object"} if self.format.type == "json_object" else self.format.schema
        return grammar_from("text.format.schema", "json_schema", schema)


class ReasoningSettings(msgspec.Struct):
    effort: Effort | None = None


class ResponseFields(DialectFields, kw_only=True):
    input: str | Annotated[list[Json], Meta(min_length=1, max_length=MAX_MESSAGES)]
    instructions: str | None = None
    max_output_tokens: TokenCount | None = None
    tools: Annotated[list[FunctionTool], Meta(max_length=MAX_TOOLS)] = []
    tool_choice: Literal["none", "auto", "required"] | NamedChoice | AllowedChoice = "auto"
    parallel_tool_calls: bool = True
    text: TextSettings = msgspec.field(default_factory=TextSettings)
    reasoning: ReasoningSettings = msgspec.field(default_factory=ReasoningSettings)
    metadata: dict[str, str] = {}
    chat_template_kwargs: Json = {}

    @classmethod
    def read(cls, body: Mapping[str, Any]) -> "ResponseFields":
        if stored := next((name for name in _STORED_STATE if body.get(name)), None):
            raise BadRequestError(
                stored, f"{NOTHING_IS_STORED}; leave it out, and send the whole conversation as input"
            )
        return read_fields(body, cls, _UNSUPPORTED)

    def queries(self, body: Mapping[str, Any]) -> list[Query]:
        items = [{"role": "user", "content": self.input}] if isinstance(self.input, str) else self.input
        instructions = [Message("system", self.instructions)] if self.instructions else []
        effort = self.reasoning.effort
        chat = Chat(
            _joined([*instructions, *_messages(items)]),
            template_variables=self.chat_template_kwargs,
            tools=self._tool_use(),
            wants_reasoning=None if effort is None else effort != "none",
            reasoning_effort=effort,
        )
        names = FieldNames("input", "max_output_tokens", grammar="text.format")
        return [self.query(body, chat, names, read_serving(body)[0], grammar=self.text.grammar())]

    def _tool_use(self) -> ToolUse:
        tools, choice = [tool.as_tool() for tool in self.tools], self.tool_choice
        if isinstance(choice, NamedChoice):
            return tool_use(tools, "required", [choice.name], allows_several=False)
        if isinstance(choice, AllowedChoice):
            return tool_use(tools, choice.mode, [tool.name for tool in choice.tools], self.parallel_tool_calls)
        return tool_use(tools, choice, None, self.parallel_tool_calls)


def _messages(items: Sequence[Json]) -> Iterator[Message]:
    for index, item in enumerate(items):
        field = f"input[{index}]."
        match item.get("type") or "message":
            case "message":
                message = read_fields(item, MessageItem, prefix=field)
                role = "system" if message.role == "developer" else message.role
                image_type = "input_image" if role == "user" else None
                text, images = join_parts(field + "content", message.content, image_type, _TEXT_TYPES)
                yield Message(role, text, images=images)
            case "reasoning":
                thought = read_fields(item, ReasoningItem, prefix=field)
                parts = thought.content or thought.summary
                text = join_text(field + "content", parts, ("reasoning_text", "summary_text"))
                yield Message("assistant", "", reasoning=text)
            case "function_call":
                call = read_fields(item, CallItem, prefix=field)
                yield Message("assistant", "", calls=(PastCall(call.call_id, call.name, call.arguments or "{}"),))
            case "function_call_output":
                output = read_fields(item, CallOutputItem, prefix=field)
                text, images = join_parts(field + "output", output.output, "input_image", _TEXT_TYPES)
                yield Message("tool", text, call_id=output.call_id, images=images)
            case "item_reference":
                raise BadRequestError(field + "type", f"{NOTHING_IS_STORED}; send the item itself")
            case _:
                raise BadRequestError(
                    field + "type", "must be message, reasoning, function_call or function_call_output"
                )


def _joined(messages: Sequence[Message]) -> list[Message]:
    """Templates want one message for all the items of an assistant's turn, and one for all instructions."""
    result: list[Message] = []
    for role, run in itertools.groupby(messages, key=lambda message: message.role):
        parts = list(run)
        if role in ("user", "tool"):
            result += parts
            continue
        content = "\n\n".join(part.content for part in parts if part.content)
        reasoning = "\n\n".join(part.reasoning for part in parts if part.reasoning) or None
        result.append(Message(role, content, None, reasoning, tuple(call for part in parts for call in part.calls)))
    return result
