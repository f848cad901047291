"""Reads the user's text or chats, a piece at a time."""

import contextlib
import itertools
import logging
import re
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Annotated, Any, Literal

import msgspec

from splitserve.errors import OptionError
from splitserve.frontend.tokenizer import TemplateError, Tokenizer
from splitserve.training.samples import Sample

logger = logging.getLogger(__name__)

MAX_LINE_CHARS = 2**24
MAX_CHARS_PER_TOKEN = 16  # what lies beyond that many for each token of a sample is not even tokenized
TEXT_CHARS_PER_TOKEN = 3  # fewer than most text has, so that a piece is seldom cut again
_NOT_TEXT = re.compile("[\0\udc80-\udcff]")  # the range is what `surrogateescape` makes of a byte that is not UTF-8

Json = dict[str, Any]


class _Part(msgspec.Struct):
    type: Literal["text"]
    text: str


class _Message(msgspec.Struct):
    role: Literal["system", "user", "assistant", "tool"]
    content: str | list[_Part] | None = None
    tool_calls: list[Json] | None = None

    def __post_init__(self) -> None:
        if self.content is None and not self.tool_calls:
            raise ValueError("a message needs `content` or `tool_calls`")


class _Chat(msgspec.Struct):
    messages: Annotated[list[_Message], msgspec.Meta(min_length=1)]
    tools: list[Json] | None = None


def read_text(path: Path, tokenizer: Tokenizer, max_length: int) -> Iterator[Sample]:
    with _opened("--text", path) as file:
        line_number, rest = 1, ""
        while piece := rest + (read := file.read(TEXT_CHARS_PER_TOKEN * max_length)):
            if fault := _NOT_TEXT.search(piece):
                raise _not_text("--text", path, line_number + piece.count("\n", 0, fault.start()))
            last_gap = max(piece.rfind(" "), piece.rfind("\n"))
            piece, rest = (piece[:last_gap], piece[last_gap:]) if read and last_gap > 0 else (piece, "")
            line_number += piece.count("\n")
            token_ids = tokenizer.encode(piece, "--text", len(piece)) if piece.strip() else []
            for start in range(0, len(token_ids) - 1, max_length):
                yield Sample(token_ids[start : start + max_length], 1)


def read_chats(path: Path, tokenizer: Tokenizer, max_length: int) -> Iterator[Sample]:
    """A chat that awaits an answer comes as a sample that is all prompt."""
    too_long, first_too_long = 0, 0
    with _opened("--chats", path) as file:
        for number, line in enumerate(iter(lambda: file.readline(MAX_LINE_CHARS), ""), start=1):
            if _NOT_TEXT.search(line):
                raise _not_text("--chats", path, number)
            if not line.strip():
                continue
            try:
                sample = _chat_sample(line, tokenizer, max_length)
            except (ValueError, TemplateError, RecursionError) as error:
                raise OptionError(f"--chats: {path}, line {number}: {error}") from None
            if sample.num_prompt_tokens >= max_length:
                too_long, first_too_long = too_long + 1, first_too_long or number
            else:
                yield sample
    if too_long:
        message = "Left out %d chats whose prompts fill --max-length %d; the first is on line %d"
        logger.warning(message, too_long, max_length, first_too_long)


@contextlib.contextmanager
def _opened(flag: str, path: Path) -> Iterator[IO[str]]:
    try:
        with path.open(encoding="utf-8-sig", errors="surrogateescape") as file:
            yield file
    except OSError as error:
        raise OptionError(f"{flag}: cannot read {path}: {error.strerror}") from None


def _not_text(flag: str, path: Path, line_number: int) -> OptionError:
    return OptionError(f"{flag}: {path}, line {line_number}: it is not UTF-8 text; save the file in that encoding")


def _chat_sample(line: str, tokenizer: Tokenizer, max_length: int) -> Sample:
    messages, tools = _parse(line)

    def encode(turns: list[Json]) -> list[int]:
        text = tokenizer.render(turns, tools=tools, continues=turns[-1]["role"] == "assistant", variables={})
        text = text[: MAX_CHARS_PER_TOKEN * max_length]
        return tokenizer.encode(text, "messages", len(text), add_special_tokens=False)[:max_length]

    token_ids = encode(messages)
    if messages[-1]["role"] != "assistant":
        return Sample(token_ids, len(token_ids))
    opening = list(itertools.takewhile(lambda message: message["role"] != "assistant", messages))
    pairs = zip(encode(opening) if opening else [], token_ids, strict=False)
    num_prompt_tokens = sum(1 for _ in itertools.takewhile(lambda pair: pair[0] == pair[1], pairs))
    return Sample(token_ids, max(num_prompt_tokens, 1))


def _parse(line: str) -> tuple[list[Json], list[Json]]:
    """The messages, with whatever other fields the template may read, and the tools."""
    if len(line) == MAX_LINE_CHARS:
        raise ValueError(f"it is longer than the limit of {MAX_LINE_CHARS - 1:,} characters")
    try:
        fields = msgspec.json.decode(line.strip(), type=Json)
    except msgspec.DecodeError as error:
        raise ValueError(f'{error}; each line must be one JSON object, as in {{"messages": [...]}}') from None
    chat = msgspec.convert(fields, _Chat)
    if chat.messages[-1].role == "system":
        raise ValueError("it ends on a system message, so there is nothing to answer or to learn")
    messages = [
        given | {"content": _text_of(message)} for given, message in zip(fields["messages"], chat.messages, strict=True)
    ]
    return messages, chat.tools or []


def _text_of(message: _Message) -> str:
    if isinstance(message.content, list):
        return "".join(part.text for part in message.content)
    return message.content or ""
