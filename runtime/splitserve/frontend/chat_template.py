"""Fits a conversation to a model's template.

Templates disagree on how they want a call, many know nothing of tools, and some teach a format that no parser here
reads. So a few trial conversations find out what this one shows, and the rest is written into the messages' text.
"""

import dataclasses
import json
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import xxhash

from splitserve.frontend.chat import IMAGE_MARK, Chat, Message, PastCall, Tool
from splitserve.frontend.parsers.calls import parse_json
from splitserve.frontend.parsers.formats import ToolFormat
from splitserve.frontend.parsers.parser import AnswerParser, Layout
from splitserve.frontend.parsers.pieces import Piece
from splitserve.frontend.tokenizer import TemplateError, Tokenizer

Json = dict[str, Any]

_THINKING_SWITCHES = ("enable_thinking", "thinking")
_SHORT_ID = re.compile(r"[A-Za-z0-9]{9}")
_QUESTION = Message("user", "trial_question")
_TRIAL_TOOL = Tool("trial_tool", "", {"type": "object", "properties": {}}, False)
_TRIAL_CALL = PastCall("trial0001", _TRIAL_TOOL.name, '{"trial_key": 1}')

_TOOLS_PROMPT = """\
These tools are available. Each line describes one, with a JSON schema for its arguments.

{tools}

Answer in words if no tool helps. To call a tool, write this, with its name and your arguments filled in:

{example}"""


class _CallStyle(NamedTuple):
    parses_arguments: bool
    empty_content: str | None


class ChatTemplate:
    def __init__(self, tokenizer: Tokenizer, tool_format: ToolFormat, *, is_format_given: bool) -> None:
        self._tokenizer = tokenizer
        self._format = tool_format
        self._wants_parts = False
        if _QUESTION.content not in self._try([self._as_json(_QUESTION, None)]):
            self._wants_parts = _QUESTION.content in self._try([{"role": "user", "content": _parts(_QUESTION.content)}])
        styles = (_CallStyle(parses, empty) for parses in (True, False) for empty in ("", None))
        self._call_style = next(filter(self._shows_calls, styles), None)
        question = [self._as_json(_QUESTION, None)]
        self._shows_tools = _TRIAL_TOOL.name in self._try(question, tools=[_describe(_TRIAL_TOOL)])
        if self._call_style and not is_format_given and not self._writes_readable_calls(self._call_style):
            self._call_style, self._shows_tools = None, False
        self._shows_system = "trial_rule" in self._try(
            [self._as_json(Message("system", "trial_rule"), None), *question]
        )
        on, off = (self._try(question, variables=dict.fromkeys(_THINKING_SWITCHES, value)) for value in (True, False))
        self._has_thinking_switch = on != off
        self._thinks_by_default = self._try(question) != off

    def is_switched_to_think(self, chat: Chat) -> bool:
        """Whether the template has a switch for reasoning, and it is on."""
        variables = self._variables(chat)
        switches = (variables[name] for name in _THINKING_SWITCHES if name in variables)
        return self._has_thinking_switch and bool(next(switches, self._thinks_by_default))

    def render(self, chat: Chat) -> str:
        messages = chat.messages
        if self._call_style is None:
            messages = self._with_calls_as_text(messages)
        elif self._format.has_one_call_per_message:
            messages = [part for message in messages for part in _split_calls(message)]
        tools = [] if chat.tools.mode == "none" else [_describe(tool) for tool in chat.tools.offered]
        if tools and not self._shows_tools:
            messages, tools = self._with_tools_as_text(messages, tools), []
        return self._tokenizer.render(
            [self._as_json(message, self._call_style) for message in messages],
            tools=tools,
            continues=chat.continue_final_message,
            variables=self._variables(chat),
        )

    def _variables(self, chat: Chat) -> Json:
        variables = chat.template_variables
        if chat.wants_reasoning is not None and not any(name in variables for name in _THINKING_SWITCHES):
            variables = dict.fromkeys(_THINKING_SWITCHES, chat.wants_reasoning) | variables
        return {"reasoning_effort": chat.reasoning_effort} | variables if chat.reasoning_effort else variables

    def _as_json(self, message: Message, style: _CallStyle | None) -> Json:
        extras = {"name": message.name, "reasoning_content": message.reasoning, "tool_call_id": message.call_id}
        content = _parts(message.content) if self._wants_parts or IMAGE_MARK in message.content else message.content
        result: Json = {"role": message.role, "content": content}
        result |= {key: value for key, value in extras.items() if value is not None}
        if message.call_id is not None:
            result["tool_call_id"] = self._fit_id(message.call_id)
        if message.calls and style:
            result["content"] = content or style.empty_content
            result["tool_calls"] = [self._call_as_json(call, style) for call in message.calls]
        return result

    def _call_as_json(self, call: PastCall, style: _CallStyle) -> Json:
        parsed = parse_json(call.arguments) if style.parses_arguments else None
        function = {"name": call.name, "arguments": parsed if isinstance(parsed, dict) else call.arguments}
        return {"id": self._fit_id(call.id), "type": "function", "function": function}

    def _fit_id(self, call_id: str) -> str:
        if self._format.has_short_ids and not _SHORT_ID.fullmatch(call_id):
            return xxhash.xxh3_64_hexdigest(call_id.encode())[:9]
        return call_id

    def _with_calls_as_text(self, messages: Sequence[Message]) -> list[Message]:
        """Results share a turn with each other and with the user's next words, since some templates insist that
        roles alternate."""
        result: list[Message] = []
        turn: list[str] = []
        for message, following in zip(messages, [*messages[1:], None], strict=True):
            if message.role == "tool":
                turn.append(f"<tool_response>\n{message.content}\n</tool_response>")
                if following is not None and following.role in ("tool", "user"):
                    continue
                message = Message("user", "\n".join(turn))
            elif message.calls:
                written = self._format.spelling.write([(call.name, call.arguments) for call in message.calls])
                message = dataclasses.replace(message, content=f"{message.content}\n{written}".lstrip(), calls=())
            elif turn:
                message = dataclasses.replace(message, content="\n".join([*turn, message.content]))
            result.append(message)
            turn.clear()
        return result

    def _with_tools_as_text(self, messages: Sequence[Message], tools: Sequence[Json]) -> list[Message]:
        prompt = _TOOLS_PROMPT.format(
            tools="\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools),
            example=self._format.spelling.write([("tool_name", '{"argument": "value"}')]),
        )
        first, *others = messages
        if first.role == "system":
            return [dataclasses.replace(first, content=f"{first.content}\n\n{prompt}"), *others]
        if self._shows_system:
            return [Message("system", prompt), *messages]
        return [dataclasses.replace(first, content=f"{prompt}\n\n{first.content}"), *others]

    def _shows_calls(self, style: _CallStyle) -> bool:
        text = self._try_call(style)
        return "trial_result" in text and "trial_key" in text and "'trial_key'" not in text

    def _writes_readable_calls(self, style: _CallStyle) -> bool:
        parser = AnswerParser(Layout(tools=self._format, schemas={_TRIAL_TOOL.name: {}}))
        after_question = self._try_call(style).rpartition(_QUESTION.content)[2]
        return Piece("call", _TRIAL_TOOL.name) in parser.feed(after_question, is_last=True)

    def _try_call(self, style: _CallStyle) -> str:
        exchange = [
            _QUESTION,
            Message("assistant", "", calls=(_TRIAL_CALL,)),
            Message("tool", "trial_result", call_id=_TRIAL_CALL.id),
        ]
        return self._try([self._as_json(message, style) for message in exchange], tools=[_describe(_TRIAL_TOOL)])

    def _try(self, messages: list[Json], tools: Sequence[Json] = (), variables: Json | None = None) -> str:
        try:
            return self._tokenizer.render(messages, tools=tools, continues=False, variables=variables or {})
        except TemplateError:
            return ""


def _parts(content: str) -> list[Json]:
    parts: list[Json] = []
    for text in content.split(IMAGE_MARK):
        parts += [{"type": "image"}, {"type": "text", "text": text}]
    return [part for part in parts[1:] if part.get("text") != ""] or parts[1:]


def _describe(tool: Tool) -> Json:
    parameters = {"type": "object", "properties": {}} if tool.parameters is None else tool.parameters
    function = {"name": tool.name, "description": tool.description or "", "parameters": parameters}
    return {"type": "function", "function": function}


def _split_calls(message: Message) -> list[Message]:
    if len(message.calls) < 2:
        return [message]
    first, *others = message.calls
    return [dataclasses.replace(message, calls=(first,)), *(Message("assistant", "", calls=(call,)) for call in others)]
