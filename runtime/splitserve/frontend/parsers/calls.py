"""What the readers of every tool-call format share.

A call counts from the moment that it has named an offered tool and its arguments begin, so that they can stream.
Whatever fails before then is given back as text, less the format's markers. Whatever follows a flaw is text too.
"""

import re
from collections.abc import Mapping
from typing import Any

import msgspec

from splitserve.frontend.parsers.pieces import Piece, Prose
from splitserve.frontend.parsers.scanner import Reading, Scanner
from splitserve.protocol.decoding import UNREADABLE

Schemas = Mapping[str, Mapping[str, Any]]  # of the offered tools' parameters, by tool name

_ARGUMENT_KEYS = ('"arguments"', '"parameters"')
_CALL_KEYS = ('"name"', '"id"', '"type"', *_ARGUMENT_KEYS)


class CallReader:
    def __init__(
        self, scanner: Scanner, schemas: Schemas, markers: tuple[str, ...], pieces: list[Piece], text: Prose
    ) -> None:
        self.scanner = scanner
        self.schemas = schemas
        self.markers = markers
        self.text = text
        self._pieces = pieces

    def keep(self) -> None:
        """What was read so far is accounted for."""
        self.scanner.start_recording()

    def give_back(self) -> None:
        """What was read since `keep` is no call."""
        self.text.write(re.sub("|".join(map(re.escape, self.markers)), "", self.scanner.stop_recording()))

    def begin_call(self, name: str) -> None:
        self.text.note_markup()
        self._pieces.append(Piece("call", name))
        self.keep()

    def write_arguments(self, text: str) -> None:
        if text:
            self._pieces.append(Piece("arguments", text))

    def markup(self, *literals: str) -> Reading[str]:
        """Drop one of `literals`, if it comes next. For what follows a call."""
        if found := (yield from self.scanner.token(*literals)):
            self.keep()
        return found

    def tool_name(self) -> Reading[str]:
        return self.scanner.token(*self.schemas)

    def arguments(self, name: str, closers: tuple[str, ...] = ()) -> Reading[bool]:
        """A JSON object, or nothing before a marker or one of `closers`, as the arguments of a call to `name`."""
        ends = (*self.markers, *closers)
        yield from self.scanner.whitespace()
        if (yield from self.scanner.looking_at(*ends)):
            self.begin_call(name)
            self.write_arguments("{}")
            return True
        if (yield from self.scanner.peek()) != "{":
            return False
        self.begin_call(name)
        yield from self.scanner.json_value(ends, self.write_arguments)
        self.keep()
        return True

    def json_call(self) -> Reading[bool]:
        """`{"name": ..., "arguments": {...}}`, with its keys in any order."""
        scanner = self.scanner
        if not (yield from scanner.token("{")):
            return False
        name, arguments, has_begun = None, None, False
        while (key := (yield from scanner.token(*_CALL_KEYS))) and (yield from scanner.token(":")):
            yield from scanner.whitespace()
            if has_begun and key not in ('"id"', '"type"'):
                return False
            if name and key in _ARGUMENT_KEYS and (yield from scanner.peek()) == "{":
                has_begun = yield from self.arguments(name)
            elif (value := (yield from self._json_text())) is None:
                return False
            elif key in _ARGUMENT_KEYS:
                if (arguments := _object_in(value)) is None:
                    return False
            elif key == '"name"':
                name = parse_json(value)
                if not isinstance(name, str) or name not in self.schemas:
                    return False
            if not (yield from scanner.token(",")):
                break
        if not name or not (yield from scanner.token("}")):
            return False
        if not has_begun:
            self.begin_call(name)
            self.write_arguments(arguments or "{}")
        self.keep()
        return True

    def json_calls(self, *separators: str) -> Reading[bool]:
        while (yield from self.json_call()):
            yield from self.markup(*separators)
            yield from self.scanner.whitespace()
            if (yield from self.scanner.peek()) != "{":
                return True
        return False

    def _json_text(self) -> Reading[str | None]:
        parts: list[str] = []
        is_whole = yield from self.scanner.json_value(self.markers, parts.append)
        return "".join(parts) if is_whole else None


def parse_json(text: str) -> Any:
    """The value, or `msgspec.UNSET` if `text` is not JSON."""
    try:
        return msgspec.json.decode(text)
    except UNREADABLE:
        return msgspec.UNSET


def _object_in(text: str) -> str | None:
    """Models also write arguments as null, or as a string that holds the object."""
    match parse_json(text):
        case None:
            return "{}"
        case dict():
            return text
        case str(inner) if isinstance(parse_json(inner), dict):
            return inner
    return None
