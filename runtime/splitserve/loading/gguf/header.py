"""Reads a GGUF file's metadata and its list of tensors.

The `gguf` package makes several arrays for each token of the vocabulary, which adds many seconds to a start.
"""

import math
import mmap
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from splitserve.errors import StartupError

VERSIONS = (2, 3)
DEFAULT_ALIGNMENT = 32
NUMBER_FORMATS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
STRING, ARRAY = 8, 9


class BlockType(NamedTuple):
    name: str
    num_values: int
    num_bytes: int


BLOCK_TYPES = {
    0: BlockType("F32", 1, 4),
    1: BlockType("F16", 1, 2),
    30: BlockType("BF16", 1, 2),
    2: BlockType("Q4_0", 32, 18),
    3: BlockType("Q4_1", 32, 20),
    6: BlockType("Q5_0", 32, 22),
    7: BlockType("Q5_1", 32, 24),
    8: BlockType("Q8_0", 32, 34),
    12: BlockType("Q4_K", 256, 144),
    13: BlockType("Q5_K", 256, 176),
    14: BlockType("Q6_K", 256, 210),
}
UNSUPPORTED_TYPES = {
    **{10: "Q2_K", 11: "Q3_K", 16: "IQ2_XXS", 17: "IQ2_XS", 18: "IQ3_XXS", 19: "IQ1_S", 20: "IQ4_NL", 21: "IQ3_S"},
    **{22: "IQ2_S", 23: "IQ4_XS", 29: "IQ1_M", 34: "TQ1_0", 35: "TQ2_0", 39: "MXFP4", 40: "NVFP4"},
}


@dataclass(frozen=True)
class StoredTensor:
    path: Path
    start: int
    shape: tuple[int, ...]  # rows first
    type: BlockType

    @property
    def num_bytes(self) -> int:
        return math.prod(self.shape) // self.type.num_values * self.type.num_bytes

    def read(self) -> bytearray:
        content = bytearray(self.num_bytes)
        try:
            with self.path.open("rb") as file:
                file.seek(self.start)
                num_bytes = file.readinto(content)
        except OSError as error:
            raise StartupError(f"cannot read {self.path}: {error.strerror}") from None
        if num_bytes < len(content):
            raise StartupError(f"{self.path} was cut short while it was being read")
        return content


@dataclass(frozen=True)
class Header:
    metadata: dict[str, Any]
    tensors: dict[str, StoredTensor]


def read_header(parts: Sequence[Path]) -> Header:
    """Of a file that may be split. The first part has the metadata."""
    headers = [_read_part(path) for path in parts]
    return Header(headers[0].metadata, {name: each for header in headers for name, each in header.tensors.items()})


def _read_part(path: Path) -> Header:
    try:
        with path.open("rb") as file:
            if file.read(4) != b"GGUF":
                raise StartupError(f"{path} is not a GGUF file")
            with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
                return _parse(_Cursor(content, position=4), path)
    except OSError as error:
        raise StartupError(f"cannot read {path}: {error.strerror}") from None
    except (struct.error, ArithmeticError, LookupError, RecursionError, TypeError, ValueError):
        raise StartupError(f"the header of {path} is damaged or cut short") from None


@dataclass
class _Cursor:
    content: mmap.mmap
    position: int

    def numbers(self, layout: str) -> tuple[Any, ...]:
        values = struct.unpack_from(f"<{layout}", self.content, self.position)
        self.position += struct.calcsize(f"<{layout}")
        return values

    def string(self) -> str:
        return self.numbers(f"{self.numbers('Q')[0]}s")[0].decode(errors="replace")  # type: ignore[no-any-return]

    def values(self, kind: int, count: int) -> list[Any]:
        if kind == STRING:
            return [self.string() for _ in range(count)]
        if kind == ARRAY:
            return [self.values(*self.numbers("IQ")) for _ in range(count)]
        return list(self.numbers(f"{count}{NUMBER_FORMATS[kind]}"))


def _parse(cursor: _Cursor, path: Path) -> Header:
    version, num_tensors, num_keys = cursor.numbers("IQQ")
    if version not in VERSIONS:
        raise StartupError(f"{path} has GGUF version {version}; supported are 2 and 3, in little-endian order")
    metadata = {cursor.string(): cursor.values(cursor.numbers("I")[0], 1)[0] for _ in range(num_keys)}
    listed: list[tuple[Any, ...]] = [
        (cursor.string(), cursor.numbers(f"{cursor.numbers('I')[0]}Q")[::-1], *cursor.numbers("IQ"))
        for _ in range(num_tensors)
    ]
    data_start = cursor.position + -cursor.position % metadata.get("general.alignment", DEFAULT_ALIGNMENT)
    tensors = {}
    for name, shape, type_id, offset in listed:
        if type_id not in BLOCK_TYPES:
            raise StartupError(
                f"{name} in {path} has the type {UNSUPPORTED_TYPES.get(type_id, type_id)}; "
                f"supported are: {', '.join(each.name for each in BLOCK_TYPES.values())}"
            )
        tensors[name] = tensor = StoredTensor(path, data_start + offset, shape, BLOCK_TYPES[type_id])
        if shape[-1] % tensor.type.num_values or not tensor.num_bytes:
            raise StartupError(f"{name} in {path} is {list(shape)}, which is not whole blocks of {tensor.type.name}")
        if tensor.start + tensor.num_bytes > len(cursor.content):
            raise StartupError(f"{path} is cut short: it ends before {name} does")
    return Header(metadata, tensors)
