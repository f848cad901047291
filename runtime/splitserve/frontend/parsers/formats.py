"""The formats of tool calls and of reasoning, under SGLang's names, and how a chat template gives its own away."""

import dataclasses
import json
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from splitserve.frontend.parsers import json_formats as marks
from splitserve.frontend.parsers.calls import CallReader
from splitserve.frontend.parsers.pythonic import PYTHON_END, PYTHON_START, read_pythonic
from splitserve.frontend.parsers.qwen_coder import read_qwen_coder
from splitserve.frontend.parsers.scanner import Reading
from splitserve.options.groups import ReasoningParser, ToolCallParser


@dataclass(frozen=True, kw_only=True)
class Spelling:
    """One way to write calls that the format's reader understands. Grammars and prompts use it."""

    opening: str  # a marker, in the formats that need one
    before_calls: str = ""
    before_name: str = ""
    quotes_name: bool = False
    before_arguments: str
    after_arguments: str
    between_calls: str
    after_calls: str = ""

    def head(self, name: str) -> str:
        shown = json.dumps(name, ensure_ascii=False) if self.quotes_name else name
        return self.before_name + shown + self.before_arguments

    def triggers(self, names: Iterable[str]) -> tuple[str, ...]:
        """What, in free text, is the start of calls to these tools."""
        if self.opening:
            return (self.opening,)
        return tuple(self.before_calls + self.head(name).removesuffix(self.before_arguments[1:]) for name in names)

    def write(self, calls: list[tuple[str, str]]) -> str:
        """`calls` are pairs of a name and JSON."""
        written = (self.head(name) + arguments + self.after_arguments for name, arguments in calls)
        return self.opening + self.before_calls + self.between_calls.join(written) + self.after_calls


@dataclass(frozen=True, kw_only=True)
class ToolFormat:
    openers: tuple[str, ...]  # `read` runs after each of these
    other_markers: tuple[str, ...] = ()
    read: Callable[[CallReader], Reading[None]]
    spelling: Spelling
    has_short_ids: bool = False  # its templates refuse all but nine letters and digits
    has_one_call_per_message: bool = False

    @property
    def markers(self) -> tuple[str, ...]:
        return self.openers + self.other_markers


@dataclass(frozen=True)
class ReasoningFormat:
    start: str
    end: str
    is_implied: bool = False  # the model reasons even if neither it nor the prompt writes `start`


_QWEN = ToolFormat(
    openers=(marks.TOOL_CALL,),
    other_markers=(marks.TOOL_CALL_END,),
    read=marks.read_qwen,
    spelling=Spelling(
        opening=marks.TOOL_CALL,
        before_name='\n{"name": ',
        quotes_name=True,
        before_arguments=', "arguments": ',
        after_arguments="}\n" + marks.TOOL_CALL_END,
        between_calls="\n" + marks.TOOL_CALL,
    ),
)
_LLAMA = ToolFormat(
    openers=(marks.PYTHON_TAG,),
    read=marks.read_llama,
    spelling=Spelling(
        opening="",
        before_name='{"name": ',
        quotes_name=True,
        before_arguments=', "parameters": ',
        after_arguments="}",
        between_calls="; ",
    ),
    has_one_call_per_message=True,
)
_MISTRAL = ToolFormat(
    openers=(marks.TOOL_CALLS,),
    other_markers=(marks.CALL_ID, marks.ARGS),
    read=marks.read_mistral,
    spelling=Spelling(
        opening=marks.TOOL_CALLS,
        before_calls="[",
        before_name='{"name": ',
        quotes_name=True,
        before_arguments=', "arguments": ',
        after_arguments="}",
        between_calls=", ",
        after_calls="]",
    ),
    has_short_ids=True,
)
_NEWER_MISTRAL = Spelling(
    opening=marks.TOOL_CALLS, before_arguments=marks.ARGS, after_arguments="", between_calls=marks.TOOL_CALLS
)
_DEEPSEEK_V3 = ToolFormat(
    openers=(marks.CALL_BEGIN,),
    other_markers=(marks.CALLS_BEGIN, marks.SEPARATOR, marks.CALL_END, marks.CALLS_END),
    read=marks.read_deepseek_v3,
    spelling=Spelling(
        opening=marks.CALLS_BEGIN,
        before_name=f"{marks.CALL_BEGIN}function{marks.SEPARATOR}",
        before_arguments="\n```json\n",
        after_arguments="\n```" + marks.CALL_END,
        between_calls="\n",
        after_calls=marks.CALLS_END,
    ),
)
_DEEPSEEK_V31 = dataclasses.replace(
    _DEEPSEEK_V3,
    read=marks.read_deepseek_v31,
    spelling=Spelling(
        opening=marks.CALLS_BEGIN,
        before_name=marks.CALL_BEGIN,
        before_arguments=marks.SEPARATOR,
        after_arguments=marks.CALL_END,
        between_calls="",
        after_calls=marks.CALLS_END,
    ),
)

TOOL_FORMATS: dict[ToolCallParser, ToolFormat] = {
    "llama3": _LLAMA,
    "pythonic": ToolFormat(
        openers=(marks.PYTHON_TAG, PYTHON_START),
        other_markers=(PYTHON_END,),
        read=read_pythonic,
        spelling=Spelling(
            opening="",
            before_calls="[",
            before_arguments="(**",
            after_arguments=")",
            between_calls=", ",
            after_calls="]",
        ),
    ),
    "qwen": _QWEN,
    "qwen25": _QWEN,
    "hermes": _QWEN,
    "qwen3_coder": dataclasses.replace(_QWEN, read=read_qwen_coder),
    "mistral": _MISTRAL,
    "deepseekv3": _DEEPSEEK_V3,
    "deepseekv31": _DEEPSEEK_V31,
}

_THINK = ReasoningFormat("<think>", "</think>")
_IMPLIED_THINK = dataclasses.replace(_THINK, is_implied=True)

REASONING_FORMATS: dict[ReasoningParser, ReasoningFormat] = {
    "deepseek-r1": _IMPLIED_THINK,
    "deepseek-v3": _THINK,
    "qwen3": _THINK,
    "qwen3-thinking": _IMPLIED_THINK,
    "glm45": _THINK,
    "kimi": ReasoningFormat("◁think▷", "◁/think▷"),
    "mistral": ReasoningFormat("[THINK]", "[/THINK]"),
}

# The first entry whose signs are all in a template names its format.
_TOOL_SIGNS: list[tuple[ToolCallParser, tuple[str, ...]]] = [
    ("deepseekv3", (marks.CALL_BEGIN, "```json")),
    ("deepseekv31", (marks.CALL_BEGIN,)),
    ("mistral", (marks.TOOL_CALLS,)),
    ("qwen3_coder", (marks.TOOL_CALL, "<parameter=")),
    ("qwen25", (marks.TOOL_CALL,)),
    ("pythonic", (PYTHON_START,)),
    ("llama3", ("<|start_header_id|>", "ipython")),
]


def choose_tool_format(name: ToolCallParser | None, template: str) -> ToolFormat:
    """A model whose template has no format is asked to write Qwen's, which is plain text to any tokenizer."""
    found = (name for name, signs in _TOOL_SIGNS if all(sign in template for sign in signs))
    chosen = TOOL_FORMATS[name or next(found, "qwen25")]
    if chosen is _MISTRAL and marks.ARGS in template:
        return dataclasses.replace(chosen, spelling=_NEWER_MISTRAL)
    return chosen


def choose_reasoning_format(name: ReasoningParser | None, template: str) -> ReasoningFormat | None:
    if name:
        return REASONING_FORMATS[name]
    written = (each for each in REASONING_FORMATS.values() if each.start in template or each.end in template)
    return next((each for each in written if not each.is_implied), None)
