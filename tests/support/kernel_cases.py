"""Random steps for comparing kernels with their twins."""

import dataclasses
import itertools

import torch

from splitserve.protocol.requests import Sampling
from splitserve.runner.rows import DeviceRows
from splitserve.scheduler.step import PageGrant, RowSetup
from splitserve_kernels import rows_twin
from splitserve_kernels.operands import Entries, FreshPrompt, GroupBatch, Labels, LatentRotary, Norm, Rotary, Sights

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
TOLERANCE = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1.5e-2}


def randn(*shape, dtype=torch.float32):
    return torch.randn(shape, device=DEVICE).to(dtype)


def integers(values):
    return torch.tensor(list(values), dtype=torch.int32, device=DEVICE)


def in_float32(operand):
    """A copy for the twin, which is the more exact for it."""
    if isinstance(operand, torch.Tensor) and operand.itemsize == 1:
        return operand.clone()
    if isinstance(operand, tuple):
        return type(operand)(*map(in_float32, operand))
    return operand.to(torch.float32, copy=True) if isinstance(operand, torch.Tensor) else operand


def assert_close(actual, expected):
    """Row by row, so that one wrong row cannot hide among many right ones."""
    assert actual.shape == expected.shape
    errors = (actual.float() - expected).flatten(1).norm(dim=1) / expected.flatten(1).norm(dim=1)
    assert errors.max() < TOLERANCE[actual.dtype], errors


def assert_same_cache(actual, expected):
    actual, expected = actual.flatten(0, 3), expected.flatten(0, 3)
    assert torch.equal(actual.isnan(), expected.isnan())
    written = ~expected[:, 0].isnan()
    assert_close(actual[written], expected[written])


def random_norm(width, dtype):
    return Norm((1 + 0.3 * randn(width)).to(dtype), 1e-5)


def linear_operands(num_tokens, num_rows, num_inputs, dtype, extras):
    return {
        "inputs": 2 * randn(num_tokens, num_inputs, dtype=dtype),
        "weight": randn(num_rows, num_inputs, dtype=dtype) * num_inputs**-0.5,
        "bias": randn(num_rows, dtype=dtype) if "bias" in extras else None,
        "norm": random_norm(num_inputs, dtype) if "norm" in extras else None,
        "gated": "gated" in extras,
        "residual": randn(num_tokens, num_rows, dtype=dtype) if "residual" in extras else None,
    }


def random_rotary(head_dim, num_positions, dtype, normed):
    angles = 3 * randn(num_positions, head_dim // 2)
    norms = [random_norm(head_dim, dtype) for _ in range(2 * normed)]
    return Rotary(torch.cat([angles.cos(), angles.sin()], dim=1), *norms)


class Step:
    """`spans` are (cached tokens, new tokens) per entry, those of one new token first. Rows and pages are shuffled."""

    def __init__(self, spans, page_size=16, padding=0, samplings=None, num_unscheduled=0, num_groups=1):
        self.spans, self.page_size = spans, page_size
        self.lengths = [cached + new for cached, new in spans]
        self.row_ids = torch.randperm(len(spans) + 3)[: len(spans)].tolist()
        page_counts = [-(-length // page_size) for length in self.lengths]
        self.num_pages = sum(page_counts) + 2
        grants = [
            PageGrant(group, row, 0, page_ids.tolist())
            for group in range(num_groups)
            for row, page_ids in zip(self.row_ids, torch.randperm(self.num_pages)[2:].split(page_counts), strict=True)
        ]
        setups = [
            RowSetup(row, torch.randint(1000, (cached + new + num_unscheduled,)).tolist(), cached, sampling)
            for row, (cached, new), sampling in zip(self.row_ids, spans, samplings or itertools.repeat(Sampling()))  # noqa: B905
        ]
        context_length = max(self.lengths) + num_unscheduled
        device_rows = DeviceRows(len(spans) + 3, context_length, num_groups, page_size, torch.device(DEVICE))
        device_rows.update(setups, grants)
        self.rows = device_rows.columns

        self.starts = [0, *itertools.accumulate(new for _, new in spans)]
        self.num_decodes = sum(new == 1 for _, new in spans)
        self.entries = Entries(
            rows=integers(self.row_ids + [self.row_ids[0]] * padding),
            token_starts=integers(self.starts + self.starts[-1:] * padding),
            num_tokens=self.starts[-1] + 2 * padding,
            max_decodes=self.num_decodes + padding,
            max_prefills=len(spans) - self.num_decodes + padding,
            fresh_prompts=tuple(
                FreshPrompt(entry, self.starts[entry], new) for entry, (cached, new) in enumerate(spans) if not cached
            ),
        )
        self.batch = rows_twin.prepare_batch(self.entries, self.rows)

    def copy_of_rows(self):
        columns = {name: value.clone() for name, value in vars(self.rows).items() if isinstance(value, torch.Tensor)}
        return dataclasses.replace(self.rows, **columns)

    def group(self, cache, dtype=None, window=0):
        head_bytes = cache.shape[-1] * (dtype or cache.dtype).itemsize
        sizes = (self.page_size, cache.shape[2], head_bytes)
        return GroupBatch(
            self.batch, self.rows.page_tables[0], self.batch.slots[0], *sizes, cache.itemsize == 1, window
        )

    def cache(self, num_kv_heads, head_dim, dtype, lengths):
        """Random KV for the first `lengths` tokens of the entries, and NaN everywhere else."""
        shape = (self.num_pages, 2, num_kv_heads, self.page_size, head_dim)
        cache = torch.full(shape, torch.nan, dtype=dtype, device=DEVICE)
        for row, length in zip(self.row_ids, lengths, strict=True):
            positions = torch.arange(length, device=DEVICE)
            pages = self.rows.page_tables[0, row, positions // self.page_size]
            cache[pages, :, :, positions % self.page_size] = randn(length, 2, num_kv_heads, head_dim, dtype=dtype)
        return cache


def empty_labels(step, cache, label_dim):
    """With random channels, in the step's second group."""
    num_pages, _, num_kv_heads, page_size, head_dim = cache.shape
    pages = torch.full((num_pages, num_kv_heads, page_size, label_dim), torch.nan, device=DEVICE).to(cache.dtype)
    channels = randn(num_kv_heads, head_dim).argsort()[:, :label_dim].int().contiguous()
    return Labels(pages, channels, step.rows.page_tables[1], step.batch.slots[1])


def tiles_case(num_heads, num_kv_heads, head_dim, dtype, fp8=None):
    """Two decodes and a prompt, padded as in a graph. Each row has three pictures, and the first token sees none."""
    step = Step([(239, 1), (239, 1), (220, 20)], padding=1)
    cache = torch.stack([step.cache(num_kv_heads, head_dim, dtype, [240] * 3) for _ in range(2)]).to(fp8 or dtype)
    views = [(0, 0, 2), (1, 3, 0), *[(0, 3, 2)] * 3, *[(0, 1, 0)] * 2, *[(0, 2, 0)] * 9, *[(2, 3, 0)] * 8]
    tile_counts = integers([[1, 2, 1]] * len(step.rows.tokens))
    sights = Sights(*map(integers, zip(*views, strict=True)), tile_counts, picture_tokens=80, tile_patches=70)
    return step.group(cache[0], dtype), sights, randn(len(views), num_heads, head_dim, dtype=dtype), cache


def latent_case(spans, num_heads, rank, rotary_dim, dtype, is_interleaved=True, fp8=None):
    """The step, its group, and the operands of latent attention, some of them strided as a model's are."""
    step, width = Step(spans, padding=1), rank + rotary_dim
    num_tokens = step.entries.num_tokens
    pages = step.cache(1, width, dtype, [cached for cached, _ in spans]).to(fp8 or dtype)
    cos_sin = random_rotary(rotary_dim, max(step.lengths), dtype, False).cos_sin
    operands = (
        randn(num_heads, num_tokens, rank, dtype=dtype),
        randn(num_tokens, num_heads, 16 + rotary_dim, dtype=dtype)[:, :, 16:],
        randn(num_tokens, 32 + width, dtype=dtype)[:, 32:],
        LatentRotary(cos_sin, random_norm(rank, dtype), is_interleaved, width**-0.5),
        pages[:, 0, 0].contiguous(),
    )
    return step, step.group(pages, dtype), operands
