"""OpenAI's reply formats, with SGLang's extra fields."""

from abc import ABC, abstractmethod
from collections.abc import Iterator

import msgspec

from splitserve.api.dialects import Json
from splitserve.api.openai_logprobs import CompletionLogprobs, chat_logprobs
from splitserve.api.openai_requests import ChatFields, CompletionFields, OpenAIFields
from splitserve.api.replies import describe_error, event
from splitserve.frontend.answer import Answer
from splitserve.frontend.call import Call
from splitserve.frontend.chat_reader import Block, ChatReader, Step
from splitserve.frontend.errors import RequestError


class OpenAIFormat(ABC):
    whole_object: str
    chunk_object: str

    def __init__(self, fields: OpenAIFields) -> None:
        self._common = fields

    @abstractmethod
    def whole_choice(self, answer: Answer) -> Json: ...

    @abstractmethod
    def new_choices(self, call: Call, answer: Answer) -> list[Json]:
        """One for each chunk that is due."""

    def count_reasoning_tokens(self) -> int:
        return 0

    def whole(self, call: Call) -> object:
        # An update may come between two choices.
        choices = [
            self.whole_choice(each) | {"weight_version": each.generation.weight_version} for each in call.answers
        ]
        reply = self._envelope(call, self.whole_object, choices)
        return reply | {"usage": self._usage(call)} | self._extensions(call.answers[0])

    def events(self, call: Call, answer: Answer) -> bytes:
        chunks = [self._envelope(call, self.chunk_object, [choice]) for choice in self.new_choices(call, answer)]
        if self._common.stream_options.continuous_usage_stats:
            chunks = [chunk | {"usage": self._usage(call)} for chunk in chunks]
        if answer.finish is not None:
            chunks[-1] |= self._extensions(answer)
        return b"".join(map(event, chunks))

    def closing_events(self, call: Call) -> bytes:
        if not self._common.stream_options.include_usage:
            return b""
        return event(self._envelope(call, self.chunk_object, []) | {"usage": self._usage(call)})

    def failure_events(self, answer: Answer, error: RequestError) -> bytes:
        return event({"error": describe_error(error)})

    def _hidden_states(self, answer: Answer) -> Json:
        """Those from which the last token was drawn."""
        if not self._common.return_hidden_states or answer.finish is None:
            return {}
        return {"hidden_states": answer.records["hidden_state"][-1:].ravel().tolist()}

    def _envelope(self, call: Call, kind: str, choices: list[Json]) -> Json:
        return {
            "id": self._common.rid,
            "object": kind,
            "created": call.created,
            "model": call.model_name,
            "choices": choices,
        }

    def _extensions(self, answer: Answer) -> Json:
        extensions: Json = {"metadata": {"weight_version": answer.generation.weight_version}}
        if self._common.return_cached_tokens_details:
            extensions["sglext"] = {"cached_tokens_details": msgspec.structs.asdict(answer.generation.cached_tokens)}
        return extensions

    def _usage(self, call: Call) -> Json:
        num_new_tokens = sum(answer.num_tokens for answer in call.answers)
        num_reasoning_tokens = self.count_reasoning_tokens()
        return {
            "prompt_tokens": call.num_prompt_tokens,
            "completion_tokens": num_new_tokens,
            "total_tokens": call.num_prompt_tokens + num_new_tokens,
            "prompt_tokens_details": {"cached_tokens": call.num_cached_tokens},
            "completion_tokens_details": {"reasoning_tokens": num_reasoning_tokens},
            "reasoning_tokens": num_reasoning_tokens,  # where SGLang has it
        }


class CompletionFormat(OpenAIFormat):
    whole_object = chunk_object = "text_completion"

    def __init__(self, fields: CompletionFields) -> None:
        super().__init__(fields)
        self._fields = fields
        self._logprobs: dict[int, CompletionLogprobs] = {}

    def whole_choice(self, answer: Answer) -> Json:
        return self._choice(answer, answer.text, is_first=True)

    def new_choices(self, call: Call, answer: Answer) -> list[Json]:
        choice = self._choice(answer, answer.new_text, is_first=answer.num_old_tokens == 0)
        return [choice] if choice["text"] or choice["logprobs"] or answer.finish else []

    def _choice(self, answer: Answer, text: str, *, is_first: bool) -> Json:
        is_first = is_first and answer.model.tokenizer is not None  # none if it was aborted before it had a model
        echoed = _prompt_text(answer) if is_first and self._fields.echo else None
        if is_first and self._fields.logprobs is not None:
            self._logprobs[answer.index] = CompletionLogprobs(answer, echoed)
        logprobs = self._logprobs.get(answer.index)
        return {
            "index": answer.index,
            "text": echoed + text if echoed else text,
            "logprobs": logprobs and logprobs.read(),
            "finish_reason": answer.finish and answer.finish.reason,
            "matched_stop": answer.matched_stop,
            **self._hidden_states(answer),
        }


class ChatFormat(OpenAIFormat):
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, fields: ChatFields) -> None:
        super().__init__(fields)
        self._fields = fields
        self._readers: dict[int, ChatReader] = {}

    def count_reasoning_tokens(self) -> int:
        return sum(reader.count_reasoning_tokens() for reader in self._readers.values())

    def whole_choice(self, answer: Answer) -> Json:
        reader = self._readers[answer.index] = ChatReader(answer)
        reader.read()
        calls = [_tool_call(block, block.text) for block in reader.blocks if block.kind == "call"]
        message = {
            "role": "assistant",
            "content": reader.text_of("text") or (None if calls else ""),
            "reasoning_content": reader.text_of("reasoning") or None,
            "tool_calls": calls or None,
        }
        return {
            "index": answer.index,
            "message": message,
            "logprobs": chat_logprobs(answer, 0) if self._fields.logprobs else None,
            "finish_reason": reader.ending,
            "matched_stop": answer.matched_stop,
            **self._hidden_states(answer),
        }

    def new_choices(self, call: Call, answer: Answer) -> list[Json]:
        openings = []
        if not self._readers:  # all at once and in order, because OpenAI's SDK fails on an index that skips ahead
            self._readers = {each.index: ChatReader(each) for each in call.answers}
            openings = [_delta_choice(each, {"role": "assistant", "content": ""}) for each in call.answers]
        reader = self._readers[answer.index]
        deltas = [delta for step in reader.read() for delta in self._deltas(step)]
        # Some clients stop reading at a finish reason, and would miss the end of a call that came with it.
        if (not deltas and (self._fields.logprobs or answer.finish)) or (answer.finish and "content" not in deltas[-1]):
            deltas.append({})
        choices = [_delta_choice(answer, delta) for delta in deltas]
        if self._fields.logprobs:
            choices[0]["logprobs"] = chat_logprobs(answer, answer.num_old_tokens)
        if answer.finish is not None:
            choices[-1] |= {"finish_reason": reader.ending, "matched_stop": answer.matched_stop}
            choices[-1]["delta"] |= self._hidden_states(answer)
        return openings + choices

    def _deltas(self, step: Step) -> Iterator[Json]:
        block = step.block
        match block.kind, step.action:
            case "text", "grow":
                yield {"content": step.text}
            case "reasoning", "grow" if self._fields.stream_reasoning:
                yield {"reasoning_content": step.text}
            case "reasoning", "close" if not self._fields.stream_reasoning:
                yield {"reasoning_content": block.text}
            case "call", "open":
                yield {"tool_calls": [_tool_call(block, "") | {"index": block.call_index}]}
            case "call", "grow":
                yield {"tool_calls": [{"index": block.call_index, "function": {"arguments": step.text}}]}


def _prompt_text(answer: Answer) -> str:
    if isinstance(answer.query.prompt, str):
        return answer.query.prompt
    tokenizer = answer.model.require_tokenizer("echo")
    return tokenizer.decode(answer.prompt_ids, skip_special_tokens=answer.query.sampling.skip_special_tokens)


def _delta_choice(answer: Answer, delta: Json) -> Json:
    return {"index": answer.index, "delta": delta, "logprobs": None, "finish_reason": None, "matched_stop": None}


def _tool_call(block: Block, arguments: str) -> Json:
    return {"id": f"call_{block.id}", "type": "function", "function": {"name": block.name, "arguments": arguments}}
