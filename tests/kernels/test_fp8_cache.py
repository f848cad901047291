"""Attention over an FP8 cache, against the twins, which leave the rounding to torch."""

import pytest
import torch

from kernel_cases import DEVICE, Step, assert_close, in_float32, randn, random_rotary
from splitserve_kernels import decode_attention_twin, prefill_attention_twin, rope, rope_twin
from splitserve_kernels.cudnn_attention import CudnnPrefillAttention
from splitserve_kernels.decode_attention import FP8_TILES_BY_ENTRIES, DecodeAttention
from splitserve_kernels.operands import KvScales, Rotary
from splitserve_kernels.prefill_attention import PrefillAttention

SCALES = KvScales(0.037, 0.011)


@pytest.fixture(params=["float8_e4m3fn", "float8_e5m2"])
def fp8(request):
    return getattr(torch, request.param)


def case(spans, shape, dtype, fp8):
    """New keys are not rotated, so that the kernel and its twin round the very same numbers."""
    num_heads, num_kv_heads, head_dim, page_size = shape
    step = Step(spans, page_size, padding=1)
    qkv = randn(step.entries.num_tokens, num_heads + 2 * num_kv_heads, head_dim, dtype=dtype)
    cos_sin = torch.eye(2, device=DEVICE)[0].repeat_interleave(head_dim // 2).repeat(max(step.lengths), 1)
    cache = (40 * step.cache(num_kv_heads, head_dim, torch.float32, [cached for cached, _ in spans])).to(fp8)
    return step, step.group(cache, dtype), qkv, Rotary(cos_sin, kv_scales=SCALES), cache


def assert_same_codes(actual, expected):
    assert torch.equal(actual.float().nan_to_num(1e9), expected.float().nan_to_num(1e9))


def test_every_float16_is_rounded_as_torch_rounds_it_and_large_ones_saturate(fp8):
    _, group, qkv, rotary, cache = case([(0, 64)], (8, 8, 128, 16), torch.float16, fp8)
    every = torch.arange(-(2**15), 2**15, device=DEVICE).short().view(torch.float16).nan_to_num(0)
    qkv[:64, 16:] = every.view(64, 8, 128)
    rotary, expected = rotary._replace(kv_scales=KvScales()), cache.clone()
    rope_twin.rotate_and_store(qkv, rotary, expected, group)
    rope.rotate_and_store(qkv, rotary, cache, group)
    assert_same_codes(cache, expected)


def assert_decode_matches(spans, shape, dtype, fp8):
    _, group, qkv, rotary, cache = case(spans, shape, dtype, fp8)
    outputs = torch.empty_like(qkv[:, : shape[0]]).contiguous()
    expected, expected_cache = in_float32(outputs), cache.clone()
    decode_attention_twin.DecodeAttention(group, False)(in_float32(qkv), rotary, expected_cache, expected)
    DecodeAttention(group, False)(qkv, rotary, cache, outputs)
    assert_close(outputs[: len(spans)], expected[: len(spans)])
    assert_same_codes(cache, expected_cache)


@pytest.mark.parametrize("shape", [(4, 2, 128, 16), (3, 1, 80, 1)], ids=str)
def test_decode_matches_its_twin(shape, dtype, fp8):
    assert_decode_matches([(200, 1), (17, 1), (0, 1)], shape, dtype, fp8)


@pytest.mark.gpu
@pytest.mark.parametrize("num_entries", FP8_TILES_BY_ENTRIES)
def test_decode_matches_its_twin_on_large_uneven_batches(num_entries, fp8):
    lengths = [20_000, *torch.randint(2000, (num_entries - 1,)).tolist()]
    assert_decode_matches([(length, 1) for length in lengths], (16, 8, 128, 16), torch.bfloat16, fp8)


def assert_prefill_matches(plan, spans, shape, dtype, fp8):
    step, group, qkv, rotary, cache = case(spans, shape, dtype, fp8)
    rotary = random_rotary(shape[2], max(step.lengths), dtype, normed=True)._replace(kv_scales=SCALES)
    rotated, tokens = rope.rotate_and_store(qkv, rotary, cache, group), slice(step.starts[-1])
    expected = prefill_attention_twin.PrefillAttention(group)(in_float32(rotated), cache)
    assert_close(plan(group)(rotated, cache)[tokens], expected[tokens])


def test_prefill_matches_its_twin(dtype, fp8):
    assert_prefill_matches(PrefillAttention, [(0, 70), (131, 9)], (4, 2, 128, 16), dtype, fp8)


def test_prefill_in_splits_matches_its_twin(fp8):
    assert_prefill_matches(PrefillAttention, [(600, 9)], (1, 1, 128, 16), torch.float16, fp8)


@pytest.mark.gpu
def test_cudnn_sees_the_same_rounded_keys_and_values(fp8):
    assert_prefill_matches(CudnnPrefillAttention, [(0, 2100)], (4, 2, 128, 16), torch.bfloat16, fp8)
