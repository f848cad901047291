"""The body of Anthropic's `/v1/messages`."""

from collections.abc import Iterator, Mapping
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from splitserve.api.dialects import (
    MAX_MESSAGES,
    MAX_TOOLS,
    UNSUPPORTED,
    DialectFields,
    Effort,
    ImageSource,
    Json,
    Part,
    TextPart,
    ToolName,
    grammar_from,
    join_lines,
    join_parts,
    join_text,
    tool_use,
)
from splitserve.frontend.chat import IMAGE_MARK, Chat, Message, PastCall, Tool, ToolUse
from splitserve.frontend.errors import BadRequestError
from splitserve.frontend.fields import Unsupported
from splitserve.frontend.query import FieldNames, Query
from splitserve.frontend.sampling import MAX_STOP_STRINGS, StopString, TokenCount
from splitserve.frontend.serving import read_serving

UNSUPPORTED_IN_MESSAGES: Unsupported = {
    **UNSUPPORTED,
    "n": (1,),
    "stop": (),
    "container": (),
    "context_management": ({"edits": []}, {}, {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]}),
    "mcp_servers": (),
    "return_hidden_states": (False,),
}


class TextBlock(msgspec.Struct, tag="text"):
    text: str


class ImageBlock(msgspec.Struct, tag="image"):
    source: ImageSource


class ThinkingBlock(msgspec.Struct, tag="thinking"):
    thinking: str


class RedactedThinkingBlock(msgspec.Struct, tag="redacted_thinking"):
    """Only Anthropic can read one."""


class ToolUseBlock(msgspec.Struct, tag="tool_use"):
    id: str
    name: str
    input: Json


class ToolResultBlock(msgspec.Struct, tag="tool_result"):
    tool_use_id: str
    content: str | list[Part] | None = None
    is_error: bool | None = None


class Turn(msgspec.Struct):
    role: Literal["user", "assistant", "system"]
    content: str | list[TextBlock | ImageBlock | ThinkingBlock | RedactedThinkingBlock | ToolUseBlock | ToolResultBlock]

    def as_messages(self, field: str) -> Iterator[Message]:
        texts, images, thoughts, calls, has_results = [], [], [], [], False
        for index, block in enumerate([TextBlock(self.content)] if isinstance(self.content, str) else self.content):
            place = f"{field}.content[{index}]"
            match block, self.role:
                case TextBlock(text), _:
                    texts.append(text)
                case ImageBlock(source), "user":
                    texts.append(IMAGE_MARK)
                    images.append(Part("image", source=source).as_image(place))
                case ThinkingBlock(thinking), "assistant":
                    thoughts.append(thinking)
                case ToolUseBlock(call_id, name, arguments), "assistant":
                    calls.append(PastCall(call_id, name, msgspec.json.encode(arguments).decode()))
                case ToolResultBlock(call_id, content, is_error), "user":
                    has_results, (result, shown) = True, join_parts(f"{place}.content", content or "", "image")
                    yield Message("tool", f"Error: {result}" if is_error else result, call_id=call_id, images=shown)
                case RedactedThinkingBlock(), "assistant":
                    pass
                case _:
                    raise BadRequestError(place, f"a block of this type cannot be in a message of the role {self.role}")
        if texts or not has_results:
            reasoning = "\n".join(thoughts) or None
            yield Message(self.role, join_lines(texts), reasoning=reasoning, calls=tuple(calls), images=tuple(images))


class CustomTool(msgspec.Struct):
    name: ToolName
    input_schema: Json
    type: Literal["custom"] | None = None
    description: str | None = None
    strict: bool | None = None


class ToolChoice(msgspec.Struct):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: ToolName | None = None
    disable_parallel_tool_use: bool | None = None


class Thinking(msgspec.Struct):
    type: Literal["enabled", "adaptive", "disabled"] = "disabled"
    budget_tokens: TokenCount | None = None
    display: Literal["summarized", "omitted"] | None = None


class OutputFormat(msgspec.Struct, tag="json_schema"):
    schema: Json


class OutputConfig(msgspec.Struct):
    effort: Effort | None = None
    format: OutputFormat | None = None


class MessageFields(DialectFields, kw_only=True):
    messages: Annotated[list[Turn], Meta(min_length=1, max_length=MAX_MESSAGES)]
    system: str | list[TextPart] = ""
    max_tokens: TokenCount | None = None
    stop: Annotated[list[StopString], Meta(max_length=MAX_STOP_STRINGS)] = msgspec.field(
        default_factory=list, name="stop_sequences"
    )
    tools: Annotated[list[CustomTool], Meta(max_length=MAX_TOOLS)] = []
    tool_choice: ToolChoice = msgspec.field(default_factory=ToolChoice)
    thinking: Thinking = msgspec.field(default_factory=Thinking)
    output_config: OutputConfig = msgspec.field(default_factory=OutputConfig)
    output_format: OutputFormat | None = None  # the older place of `output_config.format`
    chat_template_kwargs: Json = {}

    def as_query(self, body: Mapping[str, Any]) -> Query:
        system = join_text("system", self.system)
        messages = [Message("system", system)] if system else []
        for index, turn in enumerate(self.messages):
            messages += turn.as_messages(f"messages[{index}]")
        last = messages[-1]
        chat = Chat(
            messages,
            continue_final_message=last.role == "assistant" and not last.calls,
            template_variables=self.chat_template_kwargs,
            tools=self._tool_use(),
            wants_reasoning=self.thinking.type != "disabled",
            reasoning_effort=self.output_config.effort,
            reasoning_budget=self.thinking.budget_tokens if self.thinking.type == "enabled" else None,
        )
        field = "output_format" if self.output_format else "output_config.format"
        output = self.output_format or self.output_config.format
        grammar = grammar_from(field, "json_schema", output.schema) if output else None
        names = FieldNames("messages", "max_tokens", grammar=field)
        return self.query(body, chat, names, read_serving(body)[0], grammar=grammar)

    def _tool_use(self) -> ToolUse:
        tools = [Tool(tool.name, tool.description, tool.input_schema, bool(tool.strict)) for tool in self.tools]
        choice = self.tool_choice
        if choice.type != "tool":
            mode: Literal["none", "auto", "required"] = "required" if choice.type == "any" else choice.type
            return tool_use(tools, mode, None, not choice.disable_parallel_tool_use)
        if choice.name is None:
            raise BadRequestError("tool_choice.name", "required")
        return tool_use(tools, "required", [choice.name], allows_several=False)
