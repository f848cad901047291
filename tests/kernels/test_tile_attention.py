import pytest
import torch

from kernel_cases import assert_close, in_float32, tiles_case
from splitserve_kernels import tile_attention, tile_attention_twin


@pytest.mark.parametrize(("dtype", "fp8"), [(torch.float32, None), (torch.float16, torch.float8_e4m3fn)], ids=str)
def test_attention_to_tiles_matches_its_twin(dtype, fp8):
    group, sights, queries, cache = tiles_case(3, 1, 24, dtype, fp8) if fp8 else tiles_case(6, 2, 24, dtype)
    actual = tile_attention.TileAttention(group, sights)(queries, cache)
    expected = tile_attention_twin.TileAttention(group, sights)(queries.float(), in_float32(cache))
    assert_close(actual[1:22], expected[1:22])
    assert not actual[0].any()


@pytest.mark.gpu
@pytest.mark.parametrize("num_heads", [32, 64])
def test_attention_to_tiles_matches_its_twin_with_llamas_heads(num_heads):
    group, sights, queries, cache = tiles_case(num_heads, 8, 128, torch.bfloat16)
    actual = tile_attention.TileAttention(group, sights)(queries, cache)
    assert_close(actual[1:22], tile_attention_twin.TileAttention(group, sights)(queries.float(), cache.float())[1:22])
