"""The parser of one answer: reasoning first, if there is any, then text and calls in any order."""

from dataclasses import dataclass, field

from splitserve.frontend.parsers.calls import CallReader, Schemas
from splitserve.frontend.parsers.formats import ReasoningFormat, ToolFormat
from splitserve.frontend.parsers.pieces import Piece, Prose, merged
from splitserve.frontend.parsers.scanner import Reading, Scanner


@dataclass(frozen=True, kw_only=True)
class Layout:
    """What an answer may hold besides text."""

    reasoning: ReasoningFormat | None = None
    starts_in_reasoning: bool = False
    separates_reasoning: bool = True  # or else it stays in the text, markers and all
    tools: ToolFormat | None = None
    schemas: Schemas = field(default_factory=dict)
    has_call_grammar: bool = False

    @property
    def markers(self) -> tuple[str, ...]:
        reasoning = (self.reasoning.start, self.reasoning.end) if self.reasoning else ()
        return reasoning + (self.tools.markers if self.tools else ())


class AnswerParser:
    def __init__(self, layout: Layout) -> None:
        self.has_reasoned = layout.starts_in_reasoning
        self._layout = layout
        self._scanner = Scanner()
        self._pieces: list[Piece] = []
        self._text = Prose("text", self._pieces)
        self._reading = self._read() if layout.markers else None

    def feed(self, text: str, *, is_last: bool) -> list[Piece]:
        """What is now certain. The last text releases all that was held back."""
        if self._reading is None:
            return [Piece("text", text)] if text else []
        self._scanner.feed(text, is_last=is_last)
        next(self._reading, None)
        pieces = merged(self._pieces)
        self._pieces.clear()
        return pieces

    def _read(self) -> Reading[None]:
        if self._layout.reasoning:
            yield from self._read_reasoning(self._layout.reasoning)
        if self._layout.tools:
            yield from self._read_text_and_calls(self._layout.tools)
        else:
            yield from self._scanner.until((), self._text.write)
        self._text.close()

    def _read_reasoning(self, markers: ReasoningFormat) -> Reading[None]:
        scanner, text = self._scanner, self._text
        yield from scanner.whitespace(text.write)
        start = yield from scanner.accept(markers.start)
        if not (start or self.has_reasoned):
            return
        self.has_reasoned = True
        if not self._layout.separates_reasoning:
            text.write(start)
            yield from scanner.until((markers.end,), text.write)
            text.write((yield from scanner.accept(markers.end)))
            return
        reasoning = Prose("reasoning", self._pieces)
        reasoning.note_markup()
        yield from scanner.until((markers.end,), reasoning.write)
        yield from scanner.accept(markers.end)
        text.note_markup()

    def _read_text_and_calls(self, tools: ToolFormat) -> Reading[None]:
        reader = CallReader(self._scanner, self._layout.schemas, tools.markers, self._pieces, self._text)
        # A format that needs no marker is read at the start too, and wherever it is spelled exactly. Under a grammar
        # only the exact spelling counts, because the grammar has checked no other.
        cues = () if tools.spelling.opening else tools.spelling.triggers(self._layout.schemas)
        openers = () if cues and self._layout.has_call_grammar else tools.openers
        stops = tools.markers + cues
        may_be_call = bool(cues and openers)
        while True:
            if may_be_call:
                reader.keep()
                yield from tools.read(reader)
                reader.give_back()
            if not (stop := (yield from self._scanner.until(stops, self._text.write))):
                return
            may_be_call = stop in cues or stop in openers
            if stop not in cues:
                yield from self._scanner.accept(stop)
                self._text.note_markup()
