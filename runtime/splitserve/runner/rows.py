"""The device rows of running requests, and how a plan's setups and grants reach them."""

import hashlib
import math
import struct
from collections.abc import Iterator, Sequence

import numpy as np
import torch

from splitserve.runner.staging import upload
from splitserve.scheduler.step import PageGrant, RowSetup
from splitserve_kernels.operands import Rows

MIN_TEMPERATURE = 1e-6  # below it, dividing logits by it could overflow

# Values that go to neighbouring words of the rows' memory, after the index of the first.
Run = tuple[int, Sequence[int]]


class DeviceRows:
    """All columns of `Rows` share one array of 32-bit words, so that any set of changes is one copy and one scatter."""

    def __init__(self, num_rows: int, context_length: int, num_groups: int, page_size: int, device: torch.device):
        shapes = {
            "tokens": (num_rows, _aligned(context_length + 1)),
            "page_tables": (num_groups, num_rows, _aligned(math.ceil(context_length / page_size))),
            "noise_key": (num_rows, 2),
            "num_prompt_tokens": (num_rows,),
            **dict.fromkeys(("num_known", "num_computed", "top_k", "temperature", "top_p", "min_p"), (num_rows,)),
        }
        sizes = [_aligned(math.prod(shape)) for shape in shapes.values()]
        self._words = torch.zeros(sum(sizes), dtype=torch.int32, device=device)
        columns = {
            name: words[: math.prod(shape)].view(shape)
            for (name, shape), words in zip(shapes.items(), self._words.split(sizes), strict=True)
        }
        self._layout = {name: (int(column.storage_offset()), column.stride()) for name, column in columns.items()}
        floats = {name: columns[name].view(torch.float32) for name in ("temperature", "top_p", "min_p")}
        self.columns = Rows(**columns | floats, page_size=page_size)

    def update(self, setups: Sequence[RowSetup], grants: Sequence[PageGrant]) -> None:
        runs = [run for setup in setups for run in self._setup_runs(setup)]
        first_word, (group_stride, row_stride, _) = self._layout["page_tables"]
        runs += [
            (first_word + group * group_stride + row * row_stride + first_index, page_ids)
            for group, row, first_index, page_ids in grants
        ]
        self._write(runs)

    def set_tails(self, tails: Sequence[tuple[int, int, int]]) -> None:
        """Each has a row, the number of its tokens, and the last of those, which has no KV yet."""
        runs: list[Run] = []
        for row, num_tokens, token_id in tails:
            words = (
                ("tokens", num_tokens - 1, token_id),
                ("num_known", 0, num_tokens),
                ("num_computed", 0, num_tokens - 1),
            )
            for name, offset, value in words:
                first_word, strides = self._layout[name]
                runs.append((first_word + row * strides[0] + offset, [value]))
        self._write(runs)

    def _write(self, runs: Sequence[Run]) -> None:
        if runs:
            indices, values = upload(_flatten(runs), self._words.device)
            self._words[indices] = values.int()

    def _setup_runs(self, setup: RowSetup) -> Iterator[Run]:
        sampling = setup.sampling
        # With tied logits a cutoff keeps them all, and then a top-k of 1 would not be greedy.
        is_greedy = sampling.top_k == 1 or sampling.temperature < MIN_TEMPERATURE
        temperature = 0.0 if is_greedy else sampling.temperature
        key = hashlib.blake2b(struct.pack("<QQ", sampling.seed, sampling.sample_index), digest_size=8).digest()
        values = {
            "tokens": setup.token_ids,
            "num_known": [len(setup.token_ids)],
            "num_computed": [setup.num_computed_tokens],
            "num_prompt_tokens": [setup.num_prompt_tokens],
            "noise_key": struct.unpack("<ii", key),
            "top_k": [min(sampling.top_k, 2**31 - 1)],
            "temperature": _float_word(temperature),
            "top_p": _float_word(max(sampling.top_p, 1e-30)),
            "min_p": _float_word(sampling.min_p),
        }
        for name, words in values.items():
            first_word, strides = self._layout[name]
            yield first_word + setup.row * strides[0], words


def _flatten(runs: Sequence[Run]) -> np.ndarray:
    """[index or value, word]."""
    lengths = np.array([len(values) for _, values in runs])
    shifts = np.array([first_word for first_word, _ in runs]) - (lengths.cumsum() - lengths)
    values = np.concatenate([np.asarray(values, np.int64) for _, values in runs])
    return np.stack([np.arange(len(values)) + shifts.repeat(lengths), values])


def _float_word(value: float) -> tuple[int]:
    """The bits of a float32. A temperature beyond its range is as good as this one."""
    return struct.unpack("<i", struct.pack("<f", min(value, 1e30)))


def _aligned(num_words: int) -> int:
    return math.ceil(num_words / 16) * 16
