"""Tiers keep KV in blocks of whole pages, each under a digest of all that it depends on."""

import hashlib
import struct
from collections.abc import Sequence
from dataclasses import dataclass

from splitserve.cache.kv import TokenIds
from splitserve.protocol.prefixes import BLOCK_TOKENS, marks_of

Key = bytes
WHOLE_MODEL = "0/1"  # the shard, as rank and count, of KV that is not split among ranks


@dataclass(frozen=True)
class Block:
    key: Key
    marks: Sequence[int]  # by which routers know the prefixes that end in it


class Blocks:
    def __init__(self, kv_fingerprint: str, page_size: int) -> None:
        self.num_pages = pages_per_block(page_size)
        self.num_tokens = self.num_pages * page_size
        self._origin = hashlib.sha256(f"{kv_fingerprint} {WHOLE_MODEL} {self.num_tokens}".encode()).digest()

    def of(self, namespace: bytes, token_ids: TokenIds, num_tokens: int) -> list[Block]:
        """The whole ones within the first `num_tokens`. Nothing compares the tokens later, hence a strong hash."""
        digest = hashlib.sha256(self._origin + struct.pack("<I", len(namespace)) + namespace)
        marks, blocks = marks_of(namespace, token_ids, range(num_tokens // BLOCK_TOKENS)), []
        for start in range(0, num_tokens - self.num_tokens + 1, self.num_tokens):
            end = start + self.num_tokens
            digest.update(token_ids[start:end])
            blocks.append(Block(digest.digest(), marks[start // BLOCK_TOKENS : end // BLOCK_TOKENS]))
        return blocks


def pages_per_block(page_size: int) -> int:
    return -(-BLOCK_TOKENS // page_size)
