"""Writes formats in llguidance's dialect of Lark. A client's text goes in only as a quoted string, regex or schema."""

import json
import re

from llguidance import regex_to_lark

from splitserve.guidance import ebnf
from splitserve.guidance.backends import MAX_WHITESPACE
from splitserve.guidance.errors import GuideError
from splitserve.options.groups import GuidanceOptions
from splitserve.protocol.structures import (
    AnyText,
    Choice,
    ConstString,
    Ebnf,
    Format,
    JsonSchema,
    Regex,
    Schema,
    SeparatedTags,
    Series,
    Tag,
    TriggeredTags,
)

# Forcing would allow one tokenization of fixed text, which a logit processor or an earlier attempt may not share.
HEADER = '%llguidance {"no_forcing": true}'
ANY_TEXT = "/(?s:.*)/"


def to_lark(root: Format, options: GuidanceOptions) -> str:
    writer = _Writer(options)
    start = writer.write(root)
    return "\n".join([HEADER, f"start: {start}", *writer.rules])


class _Writer:
    def __init__(self, options: GuidanceOptions) -> None:
        self.rules: list[str] = []
        whitespace = options.constrained_json_whitespace_pattern or rf"[ \n\t]{{1,{MAX_WHITESPACE}}}"
        self._json_options = (
            {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
            if options.constrained_json_disable_any_whitespace
            else {"whitespace_pattern": whitespace}
        )

    def write(self, part: Format) -> str:
        """An expression that can stand in a series."""
        match part:
            case ConstString(value):
                return _spelled(value)
            case JsonSchema(schema):
                return self._rule(self._json(schema))
            case Regex(pattern):
                return _regex(pattern)
            case Ebnf(source):
                return self._ebnf(ebnf.parse(source))
            case AnyText():
                return ANY_TEXT
            case Series(elements):
                return " ".join(map(self.write, elements))
            case Choice(elements):
                return self._rule(" | ".join(map(self.write, elements)))
            case Tag(begin):
                return f"{_spelled(begin)} {self._after_begin(part)}"
            case SeparatedTags(tags, separator):
                tag = self.write(Choice([*tags]))
                series = tag if part.stop_after_first else f"{tag} ({_spelled(separator)} {tag})*"
                return series if part.at_least_one else f"({series})?"
            case TriggeredTags():
                return self._triggered(part)

    def _rule(self, body: str, attributes: str = "") -> str:
        name = f"part_{len(self.rules)}"
        self.rules.append(f"{name}{attributes}: {body}")
        return name

    def _text_through(self, marker: str) -> str:
        return self._rule(f"{ANY_TEXT} {_quoted(marker)}", "[lazy]")

    def _after_begin(self, tag: Tag) -> str:
        if isinstance(tag.content, AnyText) and tag.end:
            return self._text_through(tag.end)
        return f"{self.write(tag.content)} {_spelled(tag.end)}"

    def _triggered(self, part: TriggeredTags) -> str:
        rests = {trigger: self._after_trigger(trigger, part.tags) for trigger in part.triggers}
        at_once = " | ".join(f"{_spelled(trigger)} {rest}" for trigger, rest in rests.items())
        after_text = " | ".join(f"{self._text_through(trigger)} {rest}" for trigger, rest in rests.items())
        if part.stop_after_first:
            return f"({at_once})" if part.at_least_one else f"({after_text} | {ANY_TEXT})"
        mixed = f"({after_text})* {ANY_TEXT}"
        return f"({at_once}) {mixed}" if part.at_least_one else mixed

    def _after_trigger(self, trigger: str, tags: list[Tag]) -> str:
        rests = [Tag(tag.begin[len(trigger) :], tag.content, tag.end) for tag in tags if tag.begin.startswith(trigger)]
        return self.write(Choice([*rests]))

    def _json(self, schema: Schema) -> str:
        if schema is False:
            raise GuideError("the schema `false` allows nothing")
        # This also replaces a client's own settings, one of which would skip the keywords that are not enforced.
        return "%json " + json.dumps(({} if schema is True else schema) | {"x-guidance": self._json_options})

    def _ebnf(self, rules: dict[str, ebnf.Expression]) -> str:
        """A rule with no recursion below it becomes a terminal, which is what makes its masks quick."""
        regular, first = ebnf.regular_rules(rules), len(self.rules)
        names = {name: f"{'RULE' if name in regular else 'rule'}_{index}" for index, name in enumerate(rules, first)}
        self.rules += [f"{names[name]}: {_ebnf_expression(body, names)}" for name, body in rules.items()]
        return names[ebnf.ROOT]


def _ebnf_expression(expression: ebnf.Expression, names: dict[str, str]) -> str:
    match expression:
        case ebnf.Text(text):
            return _quoted(text)
        case ebnf.Characters(ranges, is_negated):
            spans = "".join(rf"\x{{{low:x}}}-\x{{{high:x}}}" for low, high in ranges)
            return f"/[{'^' * is_negated}{spans}]/"
        case ebnf.Reference(name):
            return names[name]
        case ebnf.Repeat(item, low, high):
            return f"({_ebnf_expression(item, names)}){{{low},{'' if high is None else high}}}" if high != 0 else '""'
        case ebnf.Alternatives(options):
            series = (" ".join(_ebnf_expression(item, names) for item in option) or '""' for option in options)
            return f"({' | '.join(series)})"


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


def _spelled(text: str) -> str:
    """A character at a time: the lexer takes the longest match and never goes back, so longer ones could mislead it."""
    return " ".join(map(_quoted, text or [""]))


def _regex(pattern: str) -> str:
    if re.sub(r"(?s)\\.", "", pattern).endswith("\\"):
        raise GuideError("the regex ends with a lone backslash")
    return f"/{regex_to_lark(pattern, 'dws')}/" if pattern else '""'
