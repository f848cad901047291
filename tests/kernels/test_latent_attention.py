import pytest
import torch

from kernel_cases import assert_close, in_float32, latent_case
from splitserve_kernels import latent_attention, latent_attention_twin


def assert_matches_twin(spans, sizes, dtype, is_interleaved, fp8=None):
    step, group, operands = latent_case(spans, *sizes, dtype, is_interleaved, fp8)
    copies = list(map(in_float32, operands))
    expected = latent_attention_twin.LatentAttention(group)(*copies)
    actual = latent_attention.LatentAttention(group)(*operands)
    real = slice(step.starts[-1])
    assert_close(actual[:, real].flatten(0, 1), expected[:, real].flatten(0, 1))
    assert torch.equal(operands[-1].float().isnan(), copies[-1].float().isnan())


@pytest.mark.parametrize(("sizes", "is_interleaved"), [((3, 24, 8), True), ((18, 64, 16), False)], ids=str)
def test_latent_attention_matches_its_twin(sizes, is_interleaved, dtype):
    assert_matches_twin([(150, 1), (64, 1), (0, 1), (0, 6), (40, 5)], sizes, dtype, is_interleaved)


def test_latent_attention_reads_and_writes_fp8_as_its_twin_does():
    assert_matches_twin([(70, 1), (9, 3)], (3, 32, 8), torch.float32, True, torch.float8_e4m3fn)


@pytest.mark.gpu
@pytest.mark.parametrize("num_heads", [16, 128])
def test_latent_attention_of_a_real_size_matches_its_twin(num_heads):
    spans = [(20_000, 1), *((length, 1) for length in torch.randint(2000, (40,)).tolist()), (0, 700), (5000, 301)]
    assert_matches_twin(spans, (num_heads, 512, 64), torch.bfloat16, True)
