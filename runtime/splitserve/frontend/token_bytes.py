"""The bytes that each token stands for. They need not be whole characters."""

import functools
import json
import re

import tokenizers

_BYTE_FALLBACK = re.compile(r"<0x([0-9A-F]{2})>")
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_UNPRINTABLE = sorted(set(range(256)) - set(_PRINTABLE))
# Byte-level vocabularies write a printable byte as itself, and the others as the characters from U+0100 on.
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {chr(256 + rank): byte for rank, byte in enumerate(_UNPRINTABLE)}


class TokenBytes:
    def __init__(self, backend: tokenizers.Tokenizer) -> None:
        self._backend = backend
        self._added = {token_id: token.content for token_id, token in backend.get_added_tokens_decoder().items()}
        decoder = json.loads(backend.decoder.__getstate__()) if backend.decoder else {}
        self._steps = {step.get("type") for step in decoder.get("decoders", [decoder])}
        self.of = functools.cache(self._look_up)

    def _look_up(self, token_id: int) -> bytes:
        """Empty for an id that only pads the model's vocabulary."""
        if token_id in self._added:
            return str(self._added[token_id]).encode()
        piece = self._backend.id_to_token(token_id) or ""
        if "ByteLevel" in self._steps and all(char in _BYTE_OF for char in piece):
            return bytes(_BYTE_OF[char] for char in piece)
        if "ByteFallback" in self._steps and (byte := _BYTE_FALLBACK.fullmatch(piece)):
            return bytes.fromhex(byte[1])
        # Decoders drop the space of a first token, so take the second of two.
        once, twice = self._backend.decode([token_id]), self._backend.decode([token_id] * 2)
        return str(twice[len(once) :]).encode()
