"""What an engine and its sandbox say to each other: MessagePack, each message after its length."""

import struct

import msgspec

from splitserve.guidance.vocabulary import Vocabulary
from splitserve.options.groups import GuidanceOptions
from splitserve.protocol.requests import Grammar

LENGTH = struct.Struct("<Q")


class Setup(msgspec.Struct, frozen=True):
    options: GuidanceOptions
    tokenizer_files: dict[str, str]  # paths, by bare file name
    vocab_size: int
    end_ids: list[int]


class Job(msgspec.Struct, frozen=True):
    grammar: Grammar
    max_cpu_s: float


class Started(msgspec.Struct, frozen=True, tag=True):
    vocabulary: Vocabulary


class Compiled(msgspec.Struct, frozen=True, tag=True):
    text: str  # for `Backend.load`
    marker_ids: list[int]  # the special tokens that the answer may use
    num_bytes: int  # about what it takes once loaded


class Failed(msgspec.Struct, frozen=True, tag=True):
    message: str


def frame(message: Job | Started | Compiled | Failed) -> bytes:
    data = msgspec.msgpack.encode(message)
    return LENGTH.pack(len(data)) + data
