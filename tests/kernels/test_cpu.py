"""The C kernels against their twins in float32, and a whole model on them against transformers."""

import functools
import random
import shutil
from pathlib import Path
from unittest import mock

import pytest
import torch

from kernel_cases import Step, assert_close, assert_same_cache, in_float32, linear_operands, randn, random_rotary
from logit_rig import LogitRig, assert_as_exact_as_transformers
from splitserve_kernels import decode_attention_twin, linear_twin, rope_twin
from splitserve_kernels.cpu import library
from splitserve_kernels.cpu.decode_attention import DecodeAttention
from splitserve_kernels.cpu.linear import MAX_TOKENS, Linear
from tiny_models import write_tiny_model

pytestmark = pytest.mark.skipif(not shutil.which("gcc"), reason="needs gcc")


@pytest.fixture(autouse=True)
def on_three_threads_of_the_cpu(monkeypatch):
    monkeypatch.setattr("kernel_cases.DEVICE", "cpu")
    num_threads = torch.get_num_threads()
    torch.set_num_threads(3)
    yield
    torch.set_num_threads(num_threads)


@pytest.fixture(params=["this CPU", "emulated AMX"])
def linear(request, monkeypatch):
    if request.param == "emulated AMX":
        monkeypatch.setattr("splitserve_kernels.cpu.linear.load_library", library_with_emulated_amx)
        monkeypatch.setattr(torch.cpu, "_init_amx", lambda: True)
    return Linear()


@functools.cache
def library_with_emulated_amx():
    flags = ("-D__AMX_BF16__", f"-I{Path(__file__).with_name('emulated_amx')}")
    with mock.patch.object(library, "COMMAND", (*library.COMMAND, *flags)):
        return library.load_library.__wrapped__()


@pytest.mark.parametrize("extras", ["", "norm bias", "norm gated", "gated bias", "residual bias"])
@pytest.mark.parametrize(("num_rows", "num_inputs"), [(70, 301), (96, 128), (46, 7)])
@pytest.mark.parametrize("num_tokens", [1, 7, 19, MAX_TOKENS, MAX_TOKENS + 1])
def test_linear_matches_its_twin(linear, num_tokens, num_rows, num_inputs, extras):
    arguments = linear_operands(num_tokens, num_rows, num_inputs, torch.bfloat16, extras)
    expected = linear_twin.linear(**{name: in_float32(value) for name, value in arguments.items()})
    assert_close(linear(**arguments), expected)


@pytest.mark.parametrize(("num_rows", "num_inputs"), [(70, 301), (96, 128)])
def test_a_batch_changes_no_bit_of_a_projection(linear, num_rows, num_inputs):
    arguments = linear_operands(19, num_rows, num_inputs, torch.bfloat16, "norm gated bias")
    inputs = arguments.pop("inputs")
    assert torch.equal(linear(inputs, **arguments), torch.cat([linear(each, **arguments) for each in inputs.split(1)]))


def test_a_projection_rounds_as_torch_does_and_keeps_what_is_not_finite():
    pairs = torch.cat([randn(MAX_TOKENS - 3, 2), torch.tensor([[torch.inf, 1], [torch.nan, 1], [256, 1]])]).bfloat16()
    outputs = Linear()(pairs, torch.ones(1, 2, dtype=torch.bfloat16))
    torch.testing.assert_close(outputs, pairs.float().sum(1, keepdim=True).bfloat16(), rtol=0, atol=0, equal_nan=True)


def test_the_gate_is_right_for_every_finite_value():
    values = torch.arange(-(2**15), 2**15).short().view(torch.bfloat16)
    values = values[values.isfinite()]
    weight = torch.cat([values, torch.ones_like(values)])[:, None]
    outputs = Linear()(torch.ones(1, 1, dtype=torch.bfloat16), weight, gated=True)
    expected = torch.nn.functional.silu(values.double())
    torch.testing.assert_close(outputs[0].double(), expected, rtol=2**-8, atol=1e-30)


@pytest.mark.parametrize("every_entry", [False, True])
@pytest.mark.parametrize(
    ("num_heads", "num_kv_heads", "head_dim", "page_size", "normed"),
    [(9, 3, 64, 16, False), (3, 3, 80, 1, True), (7, 1, 22, 4, False), (2, 1, 256, 64, True)],
)
def test_decode_matches_its_twin(num_heads, num_kv_heads, head_dim, page_size, normed, every_entry):
    step = Step([(300, 1), (64, 1), (15, 1), (0, 1), (3, 4), (0, 70)], page_size, padding=2)
    qkv = randn(step.entries.num_tokens, num_heads + 2 * num_kv_heads, head_dim, dtype=torch.bfloat16)
    rotary = random_rotary(head_dim, max(step.lengths), torch.bfloat16, normed)
    cache = step.cache(num_kv_heads, head_dim, torch.bfloat16, [cached for cached, _ in step.spans])
    group, count = step.group(cache), step.num_decodes
    if every_entry:
        rope_twin.rotate_and_store(qkv, rotary, cache, group)
        qkv, count = qkv[step.batch.last_tokens], len(step.spans)
    outputs = qkv.new_full((len(qkv), num_heads, head_dim), torch.nan)
    expected, expected_cache = in_float32(outputs), in_float32(cache)
    twin = decode_attention_twin.DecodeAttention(group, every_entry)
    twin(in_float32(qkv), in_float32(rotary), expected_cache, expected)
    DecodeAttention(group, every_entry)(qkv, rotary, cache, outputs)
    assert_close(outputs[:count], expected[:count])
    assert outputs[count:].isnan().all()
    assert_same_cache(cache, expected_cache)


@pytest.mark.parametrize("family", ["llama", "qwen2", "qwen3"])
def test_a_model_in_bfloat16_uses_them_and_is_as_exact_as_transformers(family, tmp_path):
    model_path = write_tiny_model(tmp_path, family)
    rig = LogitRig(model_path, device="cpu", dtype="bfloat16", chunked_prefill_size=96, max_total_tokens=2048)
    kernels = rig.runner.forward.kernels
    assert (type(kernels.linear), kernels.plan_decode) == (Linear, DecodeAttention)
    prompts = [random.Random(length).choices(range(500), k=length) for length in (150, 1, 30, 16, 2)]
    assert_as_exact_as_transformers(rig, model_path, prompts, rig.generate(prompts, 20))


@pytest.mark.parametrize(
    ("command", "cause"), [(["no-such-gcc"], "no-such-gcc"), (["gcc", "-march=unheard-of"], "unheard-of")]
)
def test_the_twins_serve_where_nothing_can_be_compiled(command, cause, tiny_model, monkeypatch, caplog):
    monkeypatch.setattr(library, "COMMAND", command)
    library.load_library.cache_clear()
    rig = LogitRig(tiny_model, device="cpu", dtype="bfloat16", max_total_tokens=2048)
    assert rig.runner.forward.kernels.linear is linear_twin.linear
    assert cause in caplog.text


def test_the_attention_backend_torch_native_still_selects_the_twin(tiny_model):
    rig = LogitRig(tiny_model, device="cpu", dtype="bfloat16", attention_backend="torch_native", max_total_tokens=2048)
    assert rig.runner.forward.kernels.plan_decode is decode_attention_twin.DecodeAttention


def test_decodes_copy_only_the_pages_that_they_use_however_long_the_context_is():
    step = Step([(32, 1), (3, 1), (0, 70)], num_unscheduled=1000)
    group = step.group(step.cache(1, 16, torch.bfloat16, [32, 3, 0]))
    assert torch.equal(group.used_page_table(2), group.page_table[step.row_ids[:2], :3])
    assert group.used_page_table(0).shape == (0, 0)
