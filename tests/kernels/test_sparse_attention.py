import dataclasses

import pytest
import torch

from kernel_cases import DEVICE, Step, assert_close, empty_labels, in_float32, integers, randn
from splitserve_kernels import sparse_attention, sparse_attention_twin
from splitserve_kernels.fp8_cache_twin import indexable
from splitserve_kernels.operands import KvScales, Rotated, Scoring

SPANS = [(149, 1), (30, 1), (70, 1), (4, 1), (2, 3)]
SPARSE_LENGTHS = [150, 0, 71, 5, 0, 0]
NUM_HEADS, NUM_KV_HEADS, HEAD_DIM = 4, 2, 24


def every_slot(step, group):
    slots = []
    for row, length in zip(step.row_ids, step.lengths, strict=True):
        positions = torch.arange(length, device=DEVICE)
        slots.append(step.rows.page_tables[group, row, positions // 16] * 16 + positions % 16)
    return torch.cat(slots).int()


def case(dtype, fp8=None):
    """Queries and keys are small integers. So estimates are exact, and many are tied at the edge of the budget."""
    step = Step(SPANS, padding=1, num_groups=2)
    cache = step.cache(NUM_KV_HEADS, HEAD_DIM, dtype, step.lengths)
    cache[:, 0].round_()
    cache = cache.to(fp8 or dtype)
    group, labels = step.group(cache, dtype), empty_labels(step, cache, 8)
    whole = dataclasses.replace(group, slots=every_slot(step, 0))
    sparse_attention_twin.copy_labels(cache, whole, labels._replace(slots=every_slot(step, 1)))
    queries = randn(step.entries.num_tokens, NUM_HEADS + NUM_KV_HEADS, HEAD_DIM, dtype=dtype).round()[:, :NUM_HEADS]
    return step, Rotated(queries, queries, queries, KvScales(0.5, 2.0), Scoring(0.25, 4.0)), cache, group, labels


def attended(module, rotated, cache, group, labels, budget):
    outputs = torch.ones_like(rotated.queries, memory_format=torch.contiguous_format)
    module.attend_sparsely(rotated, cache, group, labels, integers(SPARSE_LENGTHS), budget, outputs)
    return outputs


@pytest.fixture(autouse=True)
def several_tiles_and_turns(monkeypatch):
    monkeypatch.setattr(sparse_attention, "BLOCK_RANKS", 128)
    monkeypatch.setattr(sparse_attention, "BLOCK_LABELS", 16)
    monkeypatch.setattr(sparse_attention, "BLOCK_KEYS", 16)
    monkeypatch.setattr(sparse_attention, "MAX_SCRATCH_BYTES", 5000)


def test_the_same_tokens_are_chosen_and_attended_to_as_by_the_twin(dtype):
    fp8 = torch.float8_e4m3fn if dtype == torch.float16 else None
    _, rotated, cache, group, labels = case(dtype, fp8)
    exact = rotated._replace(queries=rotated.queries.float()), in_float32(cache), group
    expected = attended(sparse_attention_twin, *exact, labels._replace(pages=in_float32(labels.pages)), 20)
    assert_close(attended(sparse_attention, rotated, cache, group, labels, 20), expected)


@pytest.mark.parametrize("module", [sparse_attention, sparse_attention_twin])
def test_a_full_budget_is_dense_attention_whatever_the_labels_hold(module):
    step, rotated, cache, group, labels = case(torch.float16)
    labels.pages[::2] = torch.nan
    outputs = attended(module, rotated._replace(scoring=Scoring()), cache, group, labels, 10**6)
    for entry in (0, 2, 3):
        pages = cache[group.page_table[step.row_ids[entry], : -(-step.lengths[entry] // 16)]].float()
        keys, values = pages.permute(1, 2, 0, 3, 4).flatten(2, 3)[:, :, : step.lengths[entry]]
        queries = rotated.queries[entry].float().view(NUM_KV_HEADS, -1, HEAD_DIM)
        assert_close(outputs[entry], ((queries @ keys.mT / HEAD_DIM**0.5).softmax(2) @ values).flatten(0, 1))


@pytest.mark.parametrize("fp8", [None, torch.float8_e5m2])
def test_labels_are_copied_bit_for_bit_for_the_tokens_with_a_slot(fp8):
    step, _, cache, group, _ = case(torch.float16, fp8)
    labels = empty_labels(step, cache, 24)
    expected = labels._replace(pages=labels.pages.clone())
    sparse_attention.copy_labels(cache, group, labels)
    sparse_attention_twin.copy_labels(cache, group, expected)
    assert torch.equal(*(indexable(each.pages).view(torch.uint8) for each in (labels, expected)))
    assert int(labels.pages.float().isfinite().sum()) == 3 * NUM_KV_HEADS * 24
