"""Grammars through xgrammar, which works out most of each mask while it compiles."""

import json
import re
from collections.abc import Callable
from typing import Any

import msgspec
import xgrammar

from splitserve.guidance import ebnf
from splitserve.guidance.backends import MAX_WHITESPACE, Mask, Parser
from splitserve.guidance.errors import GuideError
from splitserve.guidance.llguidance_backend import check_grammar
from splitserve.guidance.vocabulary import Vocabulary
from splitserve.guidance.xgrammar_schemas import enforceable
from splitserve.options.groups import GuidanceOptions
from splitserve.protocol.structures import (
    Choice,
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

# In a string of bounded length xgrammar allows raw control characters, which JSON does not.
LAX_CHARACTER = r"[^\"\\\r\n]"
STRING_CHARACTER = r"[^\0-\x1f\"\\]"


class XgrammarBackend:
    def __init__(self, options: GuidanceOptions, vocabulary: Vocabulary) -> None:
        self._has_free_whitespace = not options.constrained_json_disable_any_whitespace
        self._tokenizer = xgrammar.TokenizerInfo(vocabulary.spellings, stop_token_ids=vocabulary.end_ids)

    def compile(self, root: Format) -> str:
        compiler = xgrammar.GrammarCompiler(self._tokenizer, max_threads=1, cache_enabled=False)
        try:
            source = json.dumps({"type": "structural_tag", "format": self._describe(root)})
            return compiler.compile_structural_tag(source).serialize_json()
        except RuntimeError as error:
            raise GuideError(" ".join(re.sub(r"\[[\d:]+\] \S+:\d+: ", "", str(error)).split())) from None

    def load(self, compiled: str) -> Callable[[], Parser]:
        grammar = xgrammar.CompiledGrammar.deserialize_json(compiled, self._tokenizer)
        return lambda: XgrammarParser(xgrammar.GrammarMatcher(grammar))

    def _describe(self, part: Format) -> dict[str, Any]:
        """In xgrammar's form, whose names are the same."""
        fields = {"type": part.__struct_config__.tag, **msgspec.structs.asdict(part)}
        if isinstance(part, JsonSchema | Regex):
            check_grammar(part, GuidanceOptions())  # xgrammar would skip what it does not know
        match part:
            case JsonSchema(schema):
                return {"type": "grammar", "grammar": self._json(schema)}
            case Regex(pattern):
                return {"type": "grammar", "grammar": str(xgrammar.Grammar.from_regex(pattern))}
            case Ebnf(source):
                ebnf.parse(source)  # xgrammar has extensions, which would make an answer depend on the backend
            case Series(elements) | Choice(elements):
                fields["elements"] = [self._describe(element) for element in elements]
            case SeparatedTags(tags=tags) | TriggeredTags(tags=tags):
                fields["tags"] = [self._describe(tag) for tag in tags]
            case Tag(content=content):
                fields["content"] = self._describe(content)
        return fields

    def _json(self, schema: Schema) -> str:
        grammar = xgrammar.Grammar.from_json_schema(
            json.dumps(enforceable(schema), ensure_ascii=False),
            any_whitespace=self._has_free_whitespace,
            max_whitespace_cnt=MAX_WHITESPACE,
        )
        return str(grammar).replace(LAX_CHARACTER, STRING_CHARACTER)


class XgrammarParser:
    def __init__(self, matcher: xgrammar.GrammarMatcher) -> None:
        self._matcher = matcher

    def accept(self, token_id: int) -> bool:
        return self._matcher.accept_token(token_id)

    def fill_mask(self, mask: Mask) -> None:
        self._matcher.fill_next_token_bitmask(mask)
