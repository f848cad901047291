"""OpenAI's reply formats, with SGLang's extra fields."""

from abc import ABC, abstractmethod
from typing import Any

import msgspec

from splitserve.api.openai_requests import OpenAIFields
from splitserve.api.replies import describe_error, event
from splitserve.frontend.answer import Answer
from splitserve.frontend.call import Call
from splitserve.frontend.errors import RequestError

Json = dict[str, Any]


class OpenAIFormat(ABC):
    whole_object: str
    chunk_object: str

    def __init__(self, fields: OpenAIFields) -> None:
        self._fields = fields

    @abstractmethod
    def whole_content(self, answer: Answer) -> Json: ...

    @abstractmethod
    def new_content(self, answer: Answer) -> Json: ...

    def whole(self, call: Call) -> object:
        choices = [_choice(answer, self.whole_content(answer)) for answer in call.answers]
        reply = self._envelope(call, self.whole_object, choices)
        return reply | {"usage": _usage(call)} | self._extension(call.answers[0])

    def events(self, call: Call, answer: Answer) -> bytes:
        if not answer.new_text and answer.finish is None:
            return b""
        chunk = self._envelope(call, self.chunk_object, [_choice(answer, self.new_content(answer))])
        if self._fields.stream_options.continuous_usage_stats:
            chunk["usage"] = _usage(call)
        if answer.finish is not None:
            chunk |= self._extension(answer)
        return event(chunk)

    def closing_events(self, call: Call) -> bytes:
        if not self._fields.stream_options.include_usage:
            return b""
        return event(self._envelope(call, self.chunk_object, []) | {"usage": _usage(call)})

    def failure_events(self, answer: Answer, error: RequestError) -> bytes:
        return event({"error": describe_error(error)})

    def _envelope(self, call: Call, kind: str, choices: list[Json]) -> Json:
        return {
            "id": self._fields.rid,
            "object": kind,
            "created": call.created,
            "model": call.model_name,
            "choices": choices,
        }

    def _extension(self, answer: Answer) -> Json:
        if not self._fields.return_cached_tokens_details:
            return {}
        return {"sglext": {"cached_tokens_details": msgspec.structs.asdict(answer.generation.cached_tokens)}}


class CompletionFormat(OpenAIFormat):
    whole_object = chunk_object = "text_completion"

    def whole_content(self, answer: Answer) -> Json:
        return {"text": answer.text}

    def new_content(self, answer: Answer) -> Json:
        return {"text": answer.new_text}


class ChatFormat(OpenAIFormat):
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def whole_content(self, answer: Answer) -> Json:
        return {"message": {"role": "assistant", "content": answer.text}}

    def new_content(self, answer: Answer) -> Json:
        is_first = len(answer.new_text) == len(answer.text)
        return {
            "delta": {"role": "assistant", "content": answer.new_text} if is_first else {"content": answer.new_text}
        }


def _choice(answer: Answer, content: Json) -> Json:
    return {
        "index": answer.index,
        **content,
        "logprobs": None,
        "finish_reason": answer.finish and answer.finish.reason,
        "matched_stop": answer.matched_stop,
    }


def _usage(call: Call) -> Json:
    num_new_tokens = sum(answer.num_tokens for answer in call.answers)
    return {
        "prompt_tokens": call.num_prompt_tokens,
        "completion_tokens": num_new_tokens,
        "total_tokens": call.num_prompt_tokens + num_new_tokens,
        "prompt_tokens_details": {"cached_tokens": call.num_cached_tokens},
    }
