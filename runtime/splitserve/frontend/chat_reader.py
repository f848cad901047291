"""An answer to a chat, as its reasoning, its text and its calls. Every dialect is written from this."""

import secrets
from dataclasses import dataclass, field
from typing import Literal

from splitserve.frontend.answer import Answer
from splitserve.frontend.parsers.parser import AnswerParser

Ending = Literal["stop", "length", "abort", "tool_calls"]


@dataclass
class Block:
    """A stretch of reasoning or text, or one call, whose text is its arguments."""

    kind: Literal["reasoning", "text", "call"]
    index: int  # among the answer's blocks
    id: str = field(default_factory=lambda: secrets.token_hex(12))
    name: str = ""
    call_index: int = 0  # among the answer's calls
    parts: list[str] = field(default_factory=list)

    @property
    def text(self) -> str:
        return "".join(self.parts)


@dataclass(frozen=True)
class Step:
    """Blocks never overlap: each opens, grows and closes before the next opens."""

    action: Literal["open", "grow", "close"]
    block: Block
    text: str = ""


class ChatReader:
    def __init__(self, answer: Answer) -> None:
        layout = answer.query.layout
        self.blocks: list[Block] = []
        self.num_calls = 0
        self._answer = answer
        self._parser = AnswerParser(layout)
        self._num_read_chars = 0
        self._is_done = False
        self._reasoning_end = layout.reasoning.end.encode() if layout.reasoning else b""
        self._num_searched_tokens = 0
        self._searched_tail = b""

    @property
    def ending(self) -> Ending | None:
        finish = self._answer.finish
        if finish is None:
            return None
        if finish.reason == "stop":
            return "tool_calls" if self.num_calls else "stop"
        return "length" if finish.reason == "length" else "abort"

    def count_reasoning_tokens(self) -> int:
        """Those of the reasoning and its markers, among the tokens read so far."""
        tokenizer = self._answer.model.tokenizer
        if tokenizer is None or not self._parser.has_reasoned:
            return 0
        end, token_ids = self._reasoning_end, self._answer.generation.output_ids
        while self._num_searched_tokens < self._answer.num_tokens and end not in self._searched_tail:
            token = tokenizer.token_bytes(token_ids[self._num_searched_tokens])
            self._searched_tail = self._searched_tail[-len(end) :] + token
            self._num_searched_tokens += 1
        return self._num_searched_tokens

    def read(self) -> list[Step]:
        """What the answer has gained since the last time."""
        if self._is_done:
            return []
        self._is_done = self._answer.finish is not None
        text = self._answer.text[self._num_read_chars :]
        self._num_read_chars += len(text)
        steps: list[Step] = []
        for piece in self._parser.feed(text, is_last=self._is_done):
            if piece.kind == "call":
                self._open(Block("call", len(self.blocks), name=piece.text, call_index=self.num_calls), steps)
                self.num_calls += 1
                continue
            if piece.kind != "arguments" and (not self.blocks or self.blocks[-1].kind != piece.kind):
                self._open(Block(piece.kind, len(self.blocks)), steps)
            self.blocks[-1].parts.append(piece.text)
            steps.append(Step("grow", self.blocks[-1], piece.text))
        if self._is_done and self.blocks:
            steps.append(Step("close", self.blocks[-1]))
        return steps

    def text_of(self, kind: Literal["reasoning", "text"]) -> str:
        return "".join(block.text for block in self.blocks if block.kind == kind)

    def _open(self, block: Block, steps: list[Step]) -> None:
        if self.blocks:
            steps.append(Step("close", self.blocks[-1]))
        self.blocks.append(block)
        steps.append(Step("open", block))
