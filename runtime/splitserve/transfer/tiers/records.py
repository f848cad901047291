"""A block as a store keeps it. docs/kv-cache.md describes the format."""

import struct
from collections.abc import Sequence

import xxhash

from splitserve.transfer.tiers.blocks import Key
from splitserve.transfer.tiers.stores import FORMAT_VERSION, Store

_MAGIC = b"SSKV"
_HEADER = struct.Struct("<4sI32sQ16s")


class DamagedError(Exception):
    pass


def write_record(store: Store, key: Key, pieces: Sequence[memoryview]) -> bool:
    """False if the store has it already."""
    if store.count_present([key]):
        return False
    store.put(key, [memoryview(_header_of(key, pieces)), *pieces])
    return True


def read_record(store: Store, key: Key, pieces: Sequence[memoryview]) -> bool:
    """False if it has gone. One that is damaged is removed, so that it can be written anew."""
    header = bytearray(_HEADER.size)
    if (num_bytes := store.get(key, [memoryview(header), *pieces])) is None:
        return False
    if num_bytes != len(header) + sum(map(len, pieces)) or header != _header_of(key, pieces):
        store.remove(key)
        raise DamagedError(f"block {key.hex()} was damaged, and is removed")
    return True


def _header_of(key: Key, pieces: Sequence[memoryview]) -> bytes:
    checksum = xxhash.xxh3_128()
    for piece in pieces:
        checksum.update(piece)
    return _HEADER.pack(_MAGIC, FORMAT_VERSION, key, sum(map(len, pieces)), checksum.digest())
