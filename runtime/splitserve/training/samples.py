"""Tokenized training text. It stays on disk, since a corpus can be larger than memory."""

import os
from array import array
from collections.abc import Iterator
from typing import IO, NamedTuple


class Sample(NamedTuple):
    token_ids: list[int]
    num_prompt_tokens: int  # at least one; they are context, and only what follows them is learned

    @property
    def num_learned_tokens(self) -> int:
        return len(self.token_ids) - self.num_prompt_tokens


class Samples:
    def __init__(self, file: IO[bytes]) -> None:
        self.num_learned_tokens = 0
        self._file = file
        self._offsets = array("q", [0])

    def append(self, sample: Sample) -> None:
        self._file.seek(0, os.SEEK_END)
        self._file.write(array("i", [sample.num_prompt_tokens, *sample.token_ids]).tobytes())
        self._offsets.append(self._file.tell())
        self.num_learned_tokens += sample.num_learned_tokens

    def __len__(self) -> int:
        return len(self._offsets) - 1

    def __getitem__(self, index: int) -> Sample:
        self._file.seek(self._offsets[index])
        num_prompt_tokens, *token_ids = array("i", self._file.read(self._offsets[index + 1] - self._offsets[index]))
        return Sample(token_ids, num_prompt_tokens)

    def __iter__(self) -> Iterator[Sample]:
        return (self[index] for index in range(len(self)))
