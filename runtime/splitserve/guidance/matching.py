"""What an answer's way through a grammar has in common on every backend: its end, its reasoning, special tokens."""

import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from splitserve.guidance.backends import Backend, Mask, Parser
from splitserve.guidance.errors import GuideError
from splitserve.guidance.formats import markers_in
from splitserve.guidance.vocabulary import Vocabulary
from splitserve.protocol.structures import Format

# Every request waits for each parser. With an ambiguous grammar, xgrammar takes longer with each token.
MAX_TOKEN_CPU_S = 0.5


class TokenMasks:
    """The masks that a vocabulary's grammars share."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocab_size = len(vocabulary.spellings)
        self.end_ids = frozenset(vocabulary.end_ids)
        self.ends = self.of(vocabulary.end_ids)
        spelled = self.of(token_id for token_id, spelling in enumerate(vocabulary.spellings) if spelling)
        self.plain: Mask = spelled & ~self.of(vocabulary.special_ids) | self.ends

    def of(self, token_ids: Iterable[int]) -> Mask:
        bits = np.zeros(-(-self._vocab_size // 32) * 32, np.bool_)
        bits[list(token_ids)] = True
        return np.packbits(bits, bitorder="little").view(np.int32)


@dataclass(frozen=True)
class LoadedGrammar:
    start_parser: Callable[[], Parser]
    masks: TokenMasks
    usable: Mask  # any other special token would match as text, and then be missing from the answer's text
    after_token_id: int | None = None

    def start(self) -> "AnswerMatcher":
        return AnswerMatcher(self)


def marker_ids_of(root: Format, vocabulary: Vocabulary) -> list[int]:
    """The special tokens that an answer may use."""
    markers = "\0".join(set(markers_in(root))).encode()
    return [token_id for token_id in vocabulary.special_ids if vocabulary.spellings[token_id] in markers]


def load_grammar(backend: Backend, masks: TokenMasks, compiled: str, marker_ids: list[int]) -> LoadedGrammar:
    return LoadedGrammar(backend.load(compiled), masks, masks.plain | masks.of(marker_ids))


class AnswerMatcher:
    def __init__(self, grammar: LoadedGrammar) -> None:
        self._grammar = grammar
        self._parser = grammar.start_parser()
        self._is_reasoning = grammar.after_token_id is not None
        self._has_ended = False  # the step after the last one is planned before the scheduler knows

    def accept(self, token_ids: Sequence[int]) -> None:
        for token_id in token_ids:
            if self._is_reasoning:
                self._is_reasoning = token_id != self._grammar.after_token_id
            elif self._has_ended or token_id in self._grammar.masks.end_ids:
                self._has_ended = True
            else:
                start_s = time.thread_time()
                if not self._parser.accept(token_id):
                    raise GuideError(f"the token {token_id} does not match")
                _check_cpu_time(start_s)

    def fill_mask(self, mask: Mask) -> None:
        if self._is_reasoning:
            mask &= ~self._grammar.masks.ends  # so that an answer which stops by itself always has its match
        elif self._has_ended:
            mask &= self._grammar.masks.ends
        else:
            start_s = time.thread_time()
            self._parser.fill_mask(mask)
            _check_cpu_time(start_s)
            mask &= self._grammar.usable
            if not mask.any():
                raise GuideError("no token can continue a match")


def _check_cpu_time(start_s: float) -> None:
    if time.thread_time() - start_s > MAX_TOKEN_CPU_S:
        raise GuideError(f"one token took the grammar more than {MAX_TOKEN_CPU_S:g} s; make it less ambiguous")
