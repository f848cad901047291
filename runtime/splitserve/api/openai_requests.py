"""The bodies of OpenAI's completion routes, with SGLang's extra fields."""

from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from splitserve.api.body import MAX_ANSWERS
from splitserve.frontend.errors import BadRequestError
from splitserve.frontend.fields import Unsupported
from splitserve.frontend.query import (
    UNSUPPORTED_EVERYWHERE,
    UNSUPPORTED_SAMPLING,
    Chat,
    FieldNames,
    Query,
    Rid,
    SamplingFields,
    Temperature,
    TokenCount,
    TokenId,
    check_batch_size,
    new_rid,
    split_prompts,
)

DEFAULT_COMPLETION_TOKENS = 16
MAX_MESSAGES = 16384

_UNSUPPORTED: Unsupported = {
    **UNSUPPORTED_EVERYWHERE,
    **UNSUPPORTED_SAMPLING,
    "response_format": ({"type": "text"},),
    "best_of": (1,),
    "echo": (False,),
    "return_token_ids": (False,),
}
UNSUPPORTED_IN_COMPLETIONS: Unsupported = {**_UNSUPPORTED, "logprobs": (), "suffix": ("",)}
UNSUPPORTED_IN_CHAT: Unsupported = {
    **_UNSUPPORTED,
    "logprobs": (False,),
    "top_logprobs": (0,),
    "tools": (),
    "tool_choice": ("none", "auto"),
    "functions": (),
    "function_call": ("none", "auto"),
    "reasoning_effort": (),
    "modalities": ("text",),
    "audio": (),
    "web_search_options": (),
}


class StreamOptions(msgspec.Struct):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class OpenAIFields(SamplingFields, kw_only=True):
    max_tokens: TokenCount | None = None
    seed: int | None = None
    sampling_seed: int | None = None
    stream: bool = False
    stream_options: StreamOptions = msgspec.field(default_factory=StreamOptions)
    rid: Rid = msgspec.field(default_factory=new_rid)
    return_cached_tokens_details: bool = False

    def query(
        self, rid: str, prompt: str | list[int] | Chat, names: FieldNames, default_max_tokens: int | None
    ) -> Query:
        return Query(
            rid=rid,
            prompt=prompt,
            sampling=self,
            seed=self.sampling_seed if self.seed is None else self.seed,
            max_new_tokens=getattr(self, names.max_new_tokens),
            default_max_new_tokens=default_max_tokens,
            stream_interval=1 if self.stream else None,
            names=names,
            needs_text=True,
        )


class CompletionFields(OpenAIFields, kw_only=True):
    prompt: str | list[str | TokenId | list[TokenId]]

    def queries(self) -> list[Query]:
        prompts, is_batch = split_prompts("prompt", self.prompt)
        check_batch_size("prompt" if self.n == 1 else "n", len(prompts) * self.n, MAX_ANSWERS)
        if not is_batch:
            return [self.query(self.rid, prompts[0], FieldNames("prompt", "max_tokens"), DEFAULT_COMPLETION_TOKENS)]
        return [
            self.query(
                f"{self.rid}_{index}", prompt, FieldNames(f"prompt[{index}]", "max_tokens"), DEFAULT_COMPLETION_TOKENS
            )
            for index, prompt in enumerate(prompts)
        ]


class ContentPart(msgspec.Struct):
    type: str
    text: str | None = None


class ChatMessage(msgspec.Struct):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: str | list[ContentPart] | None = None
    name: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[Any] | None = None
    function_call: Any = None

    def for_template(self, field: str) -> dict[str, str]:
        if self.role in ("tool", "function") or self.tool_calls or self.function_call:
            raise BadRequestError(field, "tool calls are not supported")
        extras = {"name": self.name, "reasoning_content": self.reasoning_content}
        return {
            "role": "system" if self.role == "developer" else self.role,
            "content": self._text(f"{field}.content"),
            **{key: value for key, value in extras.items() if value is not None},
        }

    def _text(self, field: str) -> str:
        if self.content is None and self.role != "assistant":
            raise BadRequestError(field, "required")
        if not isinstance(self.content, list):
            return self.content or ""
        texts = []
        for index, part in enumerate(self.content):
            if part.type != "text" or part.text is None:
                raise BadRequestError(
                    f"{field}[{index}]", 'only parts like {"type": "text", "text": ...} are supported'
                )
            texts.append(part.text)
        return "\n".join(texts)


class ChatFields(OpenAIFields, kw_only=True):
    messages: Annotated[list[ChatMessage], Meta(min_length=1, max_length=MAX_MESSAGES)]
    temperature: Temperature = 0.7
    max_completion_tokens: TokenCount | None = None
    continue_final_message: bool = False
    chat_template_kwargs: dict[str, Any] = msgspec.field(default_factory=dict)

    def queries(self) -> list[Query]:
        messages = [message.for_template(f"messages[{index}]") for index, message in enumerate(self.messages)]
        continues = self.continue_final_message and messages[-1]["role"] == "assistant"
        names = FieldNames("messages", "max_tokens" if self.max_completion_tokens is None else "max_completion_tokens")
        return [self.query(self.rid, Chat(messages, continues, self.chat_template_kwargs), names, None)]
