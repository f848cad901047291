"""The bodies of OpenAI's completion routes, with SGLang's extra fields."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from splitserve.api.body import MAX_ANSWERS
from splitserve.api.dialects import (
    MAX_MESSAGES,
    MAX_TOOLS,
    UNSUPPORTED,
    DialectFields,
    Effort,
    Json,
    Part,
    ToolName,
    grammar_from,
    join_parts,
    tool_use,
)
from splitserve.frontend.chat import Chat, Message, PastCall, Tool, ToolUse
from splitserve.frontend.errors import BadRequestError
from splitserve.frontend.fields import Unsupported
from splitserve.frontend.query import FieldNames, Query, check_batch_size, split_prompts
from splitserve.frontend.sampling import Temperature, TokenCount, TokenId
from splitserve.frontend.serving import read_serving
from splitserve.protocol.records import MAX_TOP_LOGPROBS
from splitserve.protocol.requests import Grammar, Inspection

DEFAULT_COMPLETION_TOKENS = 16

TopCount = Annotated[int, Meta(ge=0, le=MAX_TOP_LOGPROBS)]

UNSUPPORTED_IN_COMPLETIONS: Unsupported = {**UNSUPPORTED, "best_of": (1,), "suffix": ("",)}
UNSUPPORTED_IN_CHAT: Unsupported = {
    **UNSUPPORTED,
    "best_of": (1,),
    "echo": (False,),
    "functions": (),
    "function_call": ("none", "auto"),
    "modalities": ("text",),
    "audio": (),
    "web_search_options": (),
    "moderation": (),
    "verbosity": ("medium",),
}


class StreamOptions(msgspec.Struct):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class NamedSchema(msgspec.Struct):
    schema: Json | None = None


class ResponseFormat(msgspec.Struct):
    type: Literal["text", "json_object", "json_schema", "structural_tag"]
    json_schema: NamedSchema | None = None
    format: Json | None = None  # this and the next two belong to a structural tag
    structures: list[Any] | None = None
    triggers: list[Any] | None = None

    def grammar(self) -> Grammar | None:
        match self.type:
            case "json_object":
                return grammar_from("response_format", "json_schema", {"type": "object"})
            case "json_schema":
                schema = self.json_schema.schema if self.json_schema else None
                return grammar_from("response_format.json_schema.schema", "json_schema", schema)
            case "structural_tag":
                given = {name: value for name, value in msgspec.structs.asdict(self).items() if value is not None}
                return grammar_from("response_format", "structural_tag", given)
        return None


class OpenAIFields(DialectFields, kw_only=True):
    max_tokens: TokenCount | None = None
    response_format: ResponseFormat = msgspec.field(default_factory=lambda: ResponseFormat("text"))
    stream_options: StreamOptions = msgspec.field(default_factory=StreamOptions)
    return_hidden_states: bool = False
    return_cached_tokens_details: bool = False

    def inspection(self, num_top: int | None, *, of_prompt: bool = False) -> Inspection | None:
        """`num_top` is None if no logprobs are wanted."""
        if num_top is None and not self.return_hidden_states:
            return None
        return Inspection(
            num_top=num_top or 0,
            hidden_states=self.return_hidden_states,
            prompt_position=1 if of_prompt and num_top is not None else None,
        )

    def names(self, prompt: str, max_tokens: str, num_top: str) -> FieldNames:
        inspection = "return_hidden_states" if self.return_hidden_states else "logprobs"
        return FieldNames(prompt, max_tokens, inspection=inspection, num_top=num_top)


class CompletionFields(OpenAIFields, kw_only=True):
    prompt: str | list[str | TokenId | list[TokenId]]
    echo: bool = False
    logprobs: TopCount | None = None

    def queries(self, body: Mapping[str, Any]) -> list[Query]:
        prompts, is_batch = split_prompts("prompt", self.prompt)
        check_batch_size("prompt" if self.n == 1 else "n", len(prompts) * self.n, MAX_ANSWERS)
        servings, grammar = read_serving(body, len(prompts), len(prompts) * self.n), self.response_format.grammar()
        return [
            self.query(
                body,
                prompt,
                self.names(f"prompt[{index}]" if is_batch else "prompt", "max_tokens", "logprobs"),
                servings[index],
                rid=f"{self.rid}_{index}" if is_batch else self.rid,
                default_max_tokens=DEFAULT_COMPLETION_TOKENS,
                grammar=grammar,
                inspection=self.inspection(self.logprobs, of_prompt=self.echo),
            )
            for index, prompt in enumerate(prompts)
        ]


class Function(msgspec.Struct):
    name: ToolName
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None

    def as_tool(self) -> Tool:
        return Tool(self.name, self.description, self.parameters, bool(self.strict))


class FunctionTool(msgspec.Struct):
    function: Function
    type: Literal["function"] = "function"


class NamedChoice(msgspec.Struct, tag="function"):
    function: Function


class AllowedTools(msgspec.Struct):
    mode: Literal["auto", "required"]
    tools: list[FunctionTool]


class AllowedChoice(msgspec.Struct, tag="allowed_tools"):
    allowed_tools: AllowedTools


class CalledFunction(msgspec.Struct):
    name: str
    arguments: str | Json | None = None


class ToolCall(msgspec.Struct):
    function: CalledFunction
    id: str | None = None

    def as_past_call(self) -> PastCall:
        arguments = self.function.arguments or "{}"
        text = arguments if isinstance(arguments, str) else msgspec.json.encode(arguments).decode()
        return PastCall(self.id or "", self.function.name, text)


class ChatMessage(msgspec.Struct):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[Part] | None = None
    name: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[ToolCall] | None = None
    tool_call_id: str | None = None
    function_call: Any = None

    def as_message(self, field: str) -> Message:
        if self.function_call:
            raise BadRequestError(f"{field}.function_call", "not supported; use tool_calls")
        if self.role != "assistant" and self.tool_calls:
            raise BadRequestError(f"{field}.tool_calls", "only an assistant's message can have these")
        if self.role != "assistant" and self.content is None:
            raise BadRequestError(f"{field}.content", "required")
        image_type = "image_url" if self.role in ("user", "tool") else None
        content, images = join_parts(f"{field}.content", self.content or "", image_type)
        return Message(
            role="system" if self.role == "developer" else self.role,
            content=content,
            images=images,
            name=self.name,
            reasoning=self.reasoning_content,
            calls=tuple(call.as_past_call() for call in self.tool_calls or ()),
            call_id=(self.tool_call_id or "") if self.role == "tool" else None,
        )


class ChatFields(OpenAIFields, kw_only=True):
    messages: Annotated[list[ChatMessage], Meta(min_length=1, max_length=MAX_MESSAGES)]
    temperature: Temperature = 0.7
    max_completion_tokens: TokenCount | None = None
    logprobs: bool = False
    top_logprobs: TopCount = 0
    tools: Annotated[list[FunctionTool], Meta(max_length=MAX_TOOLS)] = []
    tool_choice: Literal["none", "auto", "required"] | NamedChoice | AllowedChoice = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: Effort | None = None
    separate_reasoning: bool = True
    stream_reasoning: bool = True
    continue_final_message: bool = False
    chat_template_kwargs: Json = {}

    def queries(self, body: Mapping[str, Any]) -> list[Query]:
        if self.top_logprobs and not self.logprobs:
            raise BadRequestError("top_logprobs", "needs logprobs to be true")
        max_tokens = "max_tokens" if self.max_completion_tokens is None else "max_completion_tokens"
        query = self.query(
            body,
            self.chat(),
            self.names("messages", max_tokens, "top_logprobs"),
            read_serving(body, 1, self.n)[0],
            grammar=self.response_format.grammar(),
            inspection=self.inspection(self.top_logprobs if self.logprobs else None),
        )
        return [query]

    def chat(self) -> Chat:
        messages = [message.as_message(f"messages[{index}]") for index, message in enumerate(self.messages)]
        return Chat(
            messages,
            continue_final_message=self.continue_final_message and messages[-1].role == "assistant",
            template_variables=self.chat_template_kwargs,
            tools=self._tool_use(),
            wants_reasoning=None if self.reasoning_effort is None else self.reasoning_effort != "none",
            reasoning_effort=self.reasoning_effort,
            separates_reasoning=self.separate_reasoning,
        )

    def _tool_use(self) -> ToolUse:
        tools, choice = [tool.function.as_tool() for tool in self.tools], self.tool_choice
        if isinstance(choice, NamedChoice):
            return tool_use(tools, "required", [choice.function.name], allows_several=False)
        if isinstance(choice, AllowedChoice):
            names = [tool.function.name for tool in choice.allowed_tools.tools]
            return tool_use(tools, choice.allowed_tools.mode, names, self.parallel_tool_calls)
        return tool_use(tools, choice, None, self.parallel_tool_calls)
