"""Reads EBNF in the GBNF dialect.

llguidance's own converter misreads `\\u` escapes, `.` and alternatives that begin a line, and takes Lark as it comes.
"""

import contextlib
import graphlib
import re
import sys
from collections.abc import Iterator
from typing import NamedTuple, NoReturn

from splitserve.guidance.errors import GuideError

ROOT = "root"
MAX_DEPTH = 20  # of parentheses

_SPACE = re.compile(r"(?:\s|#[^\n]*)*+")
_NAME = r"[A-Za-z0-9_][\w-]*+"
_HEAD = re.compile(rf"({_NAME})\s*::=")
_ITEM = re.compile(rf'(?s)"(?P<text>(?:\\.|[^"\\])*+)"|\[(?P<set>(?:\\.|[^\]\\])*+)\]|(?P<name>{_NAME})|[.(]')
_REPEAT = re.compile(r"[*+?]|\{\s*(?P<low>[0-9]{1,9})\s*(?P<comma>,\s*(?P<high>[0-9]{1,9})?\s*)?\}")
_CHARACTER = r"\\x[0-9a-fA-F]{2}|\\u[0-9a-fA-F]{4}|\\U[0-9a-fA-F]{8}|\\.|."
_RANGE = re.compile(rf"(?s)({_CHARACTER})(?:-({_CHARACTER}))?")
_BOUNDS = {"*": (0, None), "+": (1, None), "?": (0, 1)}
_ESCAPES = dict(zip("abefnrtv0", "\a\b\x1b\f\n\r\t\v\0", strict=True))


class Text(NamedTuple):
    text: str


class Characters(NamedTuple):
    ranges: list[tuple[int, int]]  # of code points, with both ends
    is_negated: bool = False


class Reference(NamedTuple):
    name: str


class Repeat(NamedTuple):
    item: "Expression"
    low: int
    high: int | None


class Alternatives(NamedTuple):
    options: list[list["Expression"]]


Expression = Text | Characters | Reference | Repeat | Alternatives


def parse(source: str) -> dict[str, Expression]:
    rules = _Reader(source).rules()
    for name in (ROOT, *(name for body in rules.values() for name in _references(body))):
        if name not in rules:
            raise GuideError(f"no rule is named {name!r:.100}")
    return rules


def regular_rules(rules: dict[str, Expression]) -> set[str]:
    """Those that lead to no recursion."""
    regular: set[str] = set()
    sorter = graphlib.TopologicalSorter({name: _references(body) for name, body in rules.items()})
    with contextlib.suppress(graphlib.CycleError):
        sorter.prepare()
    while found := sorter.get_ready():
        regular.update(found)
        sorter.done(*found)
    return regular


def _references(expression: Expression) -> Iterator[str]:
    match expression:
        case Reference(name):
            yield name
        case Repeat(item):
            yield from _references(item)
        case Alternatives(options):
            yield from (name for option in options for item in option for name in _references(item))


class _Reader:
    def __init__(self, source: str) -> None:
        self._source = source
        self._position = 0
        self._take(_SPACE)

    def rules(self) -> dict[str, Expression]:
        rules: dict[str, Expression] = {}
        while self._position < len(self._source):
            head = self._take(_HEAD) or self._fail("expected a rule, as in `name ::= ...`")
            if head[1] in rules:
                self._fail(f"the rule {head[1]!r:.100} is defined twice")
            rules[head[1]] = self._alternatives(depth=0)
        return rules

    def _alternatives(self, depth: int) -> Alternatives:
        if depth > MAX_DEPTH:
            self._fail(f"parentheses are nested more than {MAX_DEPTH} deep")
        options: list[list[Expression]] = [[]]
        while not _HEAD.match(self._source, self._position):
            if self._take(re.compile(r"\|")):
                options.append([])
            elif item := self._take(_ITEM):
                options[-1].append(self._repeated(self._item(item, depth)))
            else:
                break
        return Alternatives(options)

    def _item(self, item: re.Match[str], depth: int) -> Expression:
        if item["text"] is not None:
            return Text("".join(chr(self._code(each)) for each in re.findall(f"(?s){_CHARACTER}", item["text"])))
        if item["set"] is not None:
            spans = _RANGE.findall(item["set"].removeprefix("^"))
            ranges = [(self._code(low), self._code(high or low)) for low, high in spans]
            if not ranges or any(low > high for low, high in ranges):
                self._fail(f"{item[0]:.100} is empty or has a range that runs backwards")
            return Characters(ranges, item["set"].startswith("^"))
        if item["name"]:
            return Reference(item["name"])
        if item[0] == ".":
            return Characters([(0, sys.maxunicode)])
        group = self._alternatives(depth + 1)
        return group if self._take(re.compile(r"\)")) else self._fail("expected `)`")

    def _repeated(self, item: Expression) -> Expression:
        if not (repeat := self._take(_REPEAT)):
            return item
        if repeat[0] in _BOUNDS:
            return Repeat(item, *_BOUNDS[repeat[0]])
        low = int(repeat["low"])
        high = int(repeat["high"]) if repeat["high"] else None if repeat["comma"] else low
        return Repeat(item, low, high) if high is None or low <= high else self._fail(f"{repeat[0]} runs backwards")

    def _code(self, character: str) -> int:
        if len(character) > 2:
            code = int(character[2:], 16)
            is_valid = code <= sys.maxunicode and not 0xD800 <= code < 0xE000
            return code if is_valid else self._fail(f"{character} is not a character")
        if len(character) == 2 and character[1].isalnum():
            return ord(_ESCAPES.get(character[1]) or self._fail(f"{character} is not an escape"))
        return ord(character[-1])

    def _take(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        if found := pattern.match(self._source, self._position):
            space = _SPACE.match(self._source, found.end())
            assert space is not None
            self._position = space.end()
        return found

    def _fail(self, problem: str) -> NoReturn:
        line = self._source.count("\n", 0, self._position) + 1
        raise GuideError(f"line {line}, before {self._source[self._position : self._position + 20]!r}: {problem}")
