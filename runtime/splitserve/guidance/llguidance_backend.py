"""Grammars through llguidance, which builds its automaton lazily and bounds the work of each mask."""

import re
from collections.abc import Callable

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

from splitserve.guidance.backends import Mask, Parser
from splitserve.guidance.errors import GuideError
from splitserve.guidance.lark import to_lark
from splitserve.guidance.vocabulary import Vocabulary
from splitserve.options.groups import GuidanceOptions
from splitserve.protocol.structures import Format

LIMITS = LLParserLimits(verbose_errors=False)
REWORDED = {
    "NoExtensionBias": "no token can continue a match",
    "oneOf constraints are not supported": "the schemas of a oneOf must plainly exclude each other; use anyOf",
}


class LlguidanceBackend:
    def __init__(self, options: GuidanceOptions, vocabulary: Vocabulary) -> None:
        self._options = options
        self._tokenizer = LLTokenizer(TokenizerWrapper(_Tokens(vocabulary)), eos_token=vocabulary.end_ids)

    def compile(self, root: Format) -> str:
        return to_lark(root, self._options)

    def load(self, compiled: str) -> Callable[[], Parser]:
        prototype = LLMatcher(self._tokenizer, compiled, log_level=0, limits=LIMITS)
        if not prototype.is_error():
            prototype.compute_bitmask()  # each copy inherits the states that this builds
        if problems := [prototype.get_error()] if prototype.is_error() else prototype.get_grammar_warnings():
            raise GuideError(describe(problems[0]))
        return lambda: LlguidanceParser(prototype.deep_copy())


class LlguidanceParser:
    def __init__(self, matcher: LLMatcher) -> None:
        self._matcher = matcher

    def accept(self, token_id: int) -> bool:
        return self._matcher.consume_token(token_id)

    def fill_mask(self, mask: Mask) -> None:
        matcher = self._matcher
        matcher.unsafe_compute_mask_ptr(mask.ctypes.data, mask.nbytes)
        if matcher.is_error():
            raise GuideError(describe(matcher.get_error()))
        if matcher.is_stopped() and not matcher.is_accepting():
            mask.fill(0)  # it offers the end tokens at a dead end too


class _Tokens:
    """In the form that `TokenizerWrapper` reads."""

    bos_token_id = None

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.tokens = list(vocabulary.spellings)
        for token_id in vocabulary.end_ids:
            self.tokens[token_id] = b"<end %d>" % token_id
        self.special_token_ids = vocabulary.end_ids
        self.eos_token_id = vocabulary.end_ids[0]

    def __call__(self, text: bytes) -> list[int]:
        """llguidance tokenizes only to force tokens, which every grammar here turns off."""
        return []


def check_grammar(part: Format, options: GuidanceOptions) -> None:
    """Raises unless llguidance understands and enforces all of it."""
    _, problems = LLMatcher.validate_grammar_with_warnings(to_lark(part, options), limits=LIMITS)
    if problems:
        raise GuideError(describe(problems[0]))


def describe(error: str) -> str:
    """Without the places and the lines of a Lark grammar that the client has never seen."""
    if reworded := next((message for known, message in REWORDED.items() if known in error), None):
        return reworded
    error = error.replace("<non-verbose/>", "")
    return " ".join(re.sub(r"(?m)^(at )?\d+\(\d+\): |^ *\d+ \| .*|^ *\^+$", "", error).split())
