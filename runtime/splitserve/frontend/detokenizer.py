"""Tokens to text, one at a time, never splitting a character."""

import functools
from collections.abc import Sequence

import tokenizers
from tokenizers.decoders import DecodeStream

MAX_CONTEXT_TOKENS = 4  # a character has at most four bytes
MAX_PENDING_TOKENS = 64


class Detokenizer:
    def __init__(
        self,
        backend: tokenizers.Tokenizer,
        prompt_ids: Sequence[int],
        *,
        skip_special_tokens: bool,
        kept_ids: frozenset[int] = frozenset(),
    ) -> None:
        """`kept_ids` are special tokens that are never skipped."""
        self._backend = backend
        # The backend skips all or none, so with some to keep, the others never reach it.
        self._skip_special_tokens = skip_special_tokens and not kept_ids
        self._skipped_ids = _special_ids(backend) - kept_ids if skip_special_tokens and kept_ids else frozenset()
        self._stream = DecodeStream(self._context(prompt_ids), self._skip_special_tokens)
        self._pending_ids: list[int] = []  # those that have given no text yet

    def step(self, token_id: int) -> str:
        """The text that `token_id` completes."""
        if token_id in self._skipped_ids:
            return ""
        try:
            text = self._stream.step(self._backend, token_id)
        except Exception:  # the only type that tokenizers raises, here when a stray byte spoils text already given
            self._pending_ids.append(token_id)
            return self.flush()
        if text is not None:
            self._pending_ids.clear()
            return text
        self._pending_ids.append(token_id)
        # Each step decodes all that is pending, so an endless run of invalid bytes must not pile up.
        return self.flush() if len(self._pending_ids) == MAX_PENDING_TOKENS else ""

    def flush(self) -> str:
        """The text of the pending tokens, with U+FFFD for a character that they leave unfinished."""
        text = self._decode(self._pending_ids)
        self._pending_ids.clear()
        self._stream = DecodeStream([], self._skip_special_tokens)
        return text

    def _context(self, prompt_ids: Sequence[int]) -> list[int]:
        """The shortest end of the prompt that is whole text. Without it, some decoders drop the first space."""
        for length in range(1, MAX_CONTEXT_TOKENS + 1):
            context = list(prompt_ids[-length:])
            text = self._decode(context)
            if text and "\ufffd" not in text:
                return context
        return []

    def _decode(self, token_ids: list[int]) -> str:
        text: str = self._backend.decode(token_ids, skip_special_tokens=self._skip_special_tokens)
        return text


@functools.lru_cache(maxsize=4)
def _special_ids(backend: tokenizers.Tokenizer) -> frozenset[int]:
    return frozenset(token_id for token_id, token in backend.get_added_tokens_decoder().items() if token.special)
