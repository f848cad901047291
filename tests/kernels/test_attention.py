import pytest
import torch

from kernel_cases import DEVICE, Step, assert_close, assert_same_cache, in_float32, integers, randn, random_rotary
from splitserve_kernels import (
    decode_attention_twin,
    prefill_attention_twin,
    rope,
    rope_twin,
    span_attention,
    span_attention_twin,
)
from splitserve_kernels.cudnn_attention import CudnnPrefillAttention
from splitserve_kernels.decode_attention import TILES_BY_ENTRIES, DecodeAttention, DecodeTiles
from splitserve_kernels.operands import Scoring, Spans
from splitserve_kernels.prefill_attention import PrefillAttention

# Query heads, KV heads, head size, page size, and whether heads are normalised.
SHAPES = [
    (4, 2, 64, 16, False),
    (3, 3, 80, 1, True),
    (7, 1, 96, 4, False),
    (4, 1, 128, 64, True),
    (2, 1, 256, 16, True),
]
shapes = pytest.mark.parametrize("shape", SHAPES, ids=str)


class Case:
    def __init__(self, spans, shape, dtype, padding=0, window=0):
        self.num_heads, num_kv_heads, head_dim, page_size, normed = shape
        self.step = Step(spans, page_size, padding)
        self.qkv = randn(self.step.entries.num_tokens, self.num_heads + 2 * num_kv_heads, head_dim, dtype=dtype)
        self.rotary = random_rotary(head_dim, max(self.step.lengths), dtype, normed)
        self.cache = self.step.cache(num_kv_heads, head_dim, dtype, [cached for cached, _ in spans])
        self.group = self.step.group(self.cache, window=window)
        self.prefill_tokens = slice(self.step.num_decodes, self.step.starts[-1])

    def decode(self, plan, convert, qkv):
        cache = convert(self.cache.clone())
        outputs = torch.full_like(convert(qkv)[:, : self.num_heads], torch.nan).contiguous()
        plan(convert(qkv), convert(self.rotary), cache, outputs)
        return outputs, cache

    def assert_decode_matches(self, every_entry=False, tiles=None):
        qkv, count = self.qkv, self.step.num_decodes
        if every_entry:
            rope_twin.rotate_and_store(self.qkv, self.rotary, self.cache, self.group)
            qkv, count = qkv[self.step.batch.last_tokens], len(self.step.spans)
        twin = decode_attention_twin.DecodeAttention(self.group, every_entry)
        expected, expected_cache = self.decode(twin, in_float32, qkv)
        plan = DecodeAttention(self.group, every_entry, tiles)
        for _ in range(2):  # a plan serves every layer
            outputs, cache = self.decode(plan, lambda operand: operand, qkv)
            assert_close(outputs[:count], expected[:count])
            assert outputs[count:].isnan().all()
            assert_same_cache(cache, expected_cache)

    def assert_prefill_matches(self, plan):
        rotated = rope.rotate_and_store(self.qkv, self.rotary, self.cache, self.group)
        expected = prefill_attention_twin.PrefillAttention(self.group)(in_float32(rotated), in_float32(self.cache))
        assert_close(plan(rotated, self.cache)[self.prefill_tokens], expected[self.prefill_tokens])


@shapes
def test_rope_and_kv_write_match_their_twin(shape, dtype):
    case = Case([(9, 1), (0, 5), (30, 7)], shape, dtype, padding=2)
    expected_cache = in_float32(case.cache)
    expected = rope_twin.rotate_and_store(in_float32(case.qkv), in_float32(case.rotary), expected_cache, case.group)
    rotated = rope.rotate_and_store(case.qkv, case.rotary, case.cache, case.group)
    for actual_part, expected_part in zip(rotated[:3], expected[:3], strict=True):
        assert_close(actual_part[case.prefill_tokens], expected_part[case.prefill_tokens])
    assert_same_cache(case.cache, expected_cache)


@shapes
def test_decode_matches_its_twin(shape, dtype):
    Case([(300, 1), (64, 1), (17, 1), (0, 1), (3, 4)], shape, dtype, padding=2).assert_decode_matches()


def test_decode_merges_more_splits_than_fit_at_once(dtype):
    Case([(330, 1)], SHAPES[0], dtype).assert_decode_matches(tiles=DecodeTiles(16, 16, 12, 4, 2))


def test_decode_serves_the_last_token_of_prefills(dtype):
    Case([(20, 1), (0, 70), (150, 9)], SHAPES[1], dtype, padding=1).assert_decode_matches(every_entry=True)


@shapes
def test_prefill_matches_its_twin(shape, dtype):
    case = Case([(5, 1), (0, 140), (131, 2), (64, 37)], shape, dtype, padding=1)
    case.assert_prefill_matches(PrefillAttention(case.group))


def test_prefill_of_a_step_too_large_to_split_matches_its_twin(dtype):
    case = Case([(0, 240), (600, 30)], (2, 1, 80, 16, False), dtype)
    case.assert_prefill_matches(PrefillAttention(case.group))


@pytest.mark.parametrize(
    "spans",
    [
        [(5, 1), (1030, 70), (3, 4), (512, 2), (513, 3)],
        pytest.param([(8176, 16)], marks=pytest.mark.gpu),
        pytest.param([(30_000, 130), (0, 60), (9000, 2), (4096, 63)], marks=pytest.mark.gpu),
    ],
    ids=str,
)
def test_a_few_tokens_after_a_long_prefix_match_their_twin(spans, dtype):
    case = Case(spans, (2, 1, 80, 16, False), dtype, padding=1)
    plan = PrefillAttention(case.group)
    for num_heads, scoring in ((2, Scoring()), (1, Scoring(0.3, 2.0))):  # a plan serves every layer, a draft's too
        case.qkv = torch.randn_like(case.qkv[:, : num_heads + 2]).contiguous()
        case.rotary = case.rotary._replace(scoring=scoring)
        case.assert_prefill_matches(plan)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # of lanes beyond the last token, which see nothing of a window
@pytest.mark.parametrize(
    ("window", "scoring", "spans"),
    [(1, Scoring(), [(20, 1), (3, 5)]), (77, Scoring(0.3, 2.0), [(200, 1), (76, 1), (5, 1), (0, 150), (131, 9)])],
    ids=["1", "77"],
)
def test_windows_and_capped_scores_match_their_twins(window, scoring, spans, dtype):
    case = Case(spans, (2, 1, 64, 16, False), dtype, 1, window)
    case.rotary = case.rotary._replace(scoring=scoring)
    case.assert_decode_matches()
    case.assert_prefill_matches(PrefillAttention(case.group))


@pytest.mark.parametrize("has_bias", [False, True])
def test_attention_to_spans_matches_its_twin(has_bias, dtype):
    case = Case([(150, 1), (20, 1)], (3, 3, 24, 4, False), dtype)
    spans = Spans(integers(case.step.row_ids * 2), integers([3, 0, 149, 7]), integers([150, 20, 150, 0]))
    queries, bias = randn(4, 5, 24, dtype=dtype)[:, :3], randn(30, 3, dtype=dtype) if has_bias else None
    actual = span_attention.attend_to_spans(queries, case.cache, case.group, spans, bias)
    expected = span_attention_twin.attend_to_spans(
        queries.float(), case.cache.float(), case.group, spans, in_float32(bias)
    )
    assert_close(actual[:3], expected[:3])
    assert not actual[3].any()


def test_the_twins_match_attention_written_out():
    case = Case([(40, 1), (3, 1), (33, 1), (0, 9), (1100, 1030)], (4, 2, 16, 16, False), torch.float32)
    rotated = rope_twin.rotate_and_store(case.qkv, case.rotary, case.cache, case.group)
    outputs = prefill_attention_twin.PrefillAttention(case.group)(rotated, case.cache)
    decode_attention_twin.DecodeAttention(case.group, False)(case.qkv, case.rotary, case.cache, outputs)
    step = case.step
    for row, start, (cached, new) in zip(step.row_ids, step.starts, step.spans, strict=False):
        positions = torch.arange(cached + new, device=DEVICE)
        pairs = case.cache[step.rows.page_tables[0, row, positions // 16], :, :, positions % 16]
        keys, values = pairs.repeat_interleave(2, dim=2).unbind(1)
        scores = torch.einsum("qhc,khc->hqk", rotated.queries[start : start + new], keys) / 4
        weights = scores.masked_fill(positions > positions[cached:, None], -torch.inf).softmax(-1)
        assert_close(outputs[start : start + new], torch.einsum("hqk,khc->qhc", weights, values))


@pytest.mark.gpu
@pytest.mark.parametrize("num_entries", TILES_BY_ENTRIES)
def test_decode_matches_its_twin_on_large_uneven_batches(num_entries):
    lengths = [20_000, *torch.randint(2000, (num_entries - 1,)).tolist()]
    Case([(length, 1) for length in lengths], (32, 8, 128, 16, False), torch.bfloat16).assert_decode_matches()


@pytest.mark.gpu
@pytest.mark.parametrize("spans", [[(0, 2048)], [(7, 1), (0, 2500), (100, 2100), (0, 2049), (0, 30)]], ids=str)
@pytest.mark.parametrize("shape", [(8, 2, 128, 16, True), (6, 6, 80, 16, False)], ids=str)
def test_cudnn_prefill_matches_the_twin(spans, shape):
    case = Case(spans, shape, torch.bfloat16)
    case.assert_prefill_matches(CudnnPrefillAttention(case.group))
