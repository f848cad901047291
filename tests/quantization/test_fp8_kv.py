"""An FP8 KV cache under the real scheduler, against transformers with keys and values that are rounded alike."""

import functools

import pytest
import torch
import transformers
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from logit_rig import transformers_logits, worst_error
from quantized_models import load, rig_for, start, with_kv_scales
from splitserve.errors import StartupError
from splitserve.runner.kv_pool import FP8_TYPES
from splitserve_kernels.operands import KvScales
from tiny_models import distinct_ids

SCALES = [KvScales(0.023, 0.004), KvScales(1.7, 0.013)]  # by layer; the smallest makes some values saturate in e4m3
UNSCALED = [KvScales()] * 2


def attend_to_rounded(fp8, scales, module, queries, keys, values, *arguments, **options):
    largest = torch.finfo(fp8).max
    keys, values = (
        (heads / scale).clamp(-largest, largest).to(fp8).float() * scale
        for heads, scale in zip((keys, values), scales[module.layer_idx], strict=True)
    )
    return sdpa_attention_forward(module, queries, keys, values, *arguments, **options)


@pytest.mark.parametrize(("name", "scales"), [("fp8_e4m3", SCALES), ("fp8_e5m2", UNSCALED)])
def test_logits_match_through_chunks_and_prefix_hits(name, scales, source, device, tmp_path, monkeypatch):
    model_path = with_kv_scales(source, tmp_path / "scaled", SCALES) if scales is SCALES else source
    rig, prompts = rig_for(model_path, device, is_quantized=False, kv_cache_dtype=name), [distinct_ids(41), [7]]
    answers = rig.generate(prompts, 5)
    prompts.append(distinct_ids(38))
    answers += rig.generate(prompts[-1:], 5)
    assert answers[-1].num_cached_tokens == 32
    logits = [answer.logits for answer in answers]
    cost = worst_error(logits, transformers_logits(source, prompts, answers, device=device))

    rounded = functools.partial(attend_to_rounded, FP8_TYPES[name], scales)
    monkeypatch.setitem(transformers.AttentionInterface._global_mapping, "sdpa", rounded)
    # A value on the edge between two codes may round either way, so the bound is not float32's own.
    assert worst_error(logits, transformers_logits(source, prompts, answers, device=device)) < cost / 20


def test_scales_do_nothing_without_an_fp8_cache(source, device, tmp_path):
    prompts = [distinct_ids(41)]
    answers = rig_for(with_kv_scales(source, tmp_path / "scaled", SCALES), device, is_quantized=False).generate(
        prompts, 3
    )
    assert worst_error([answers[0].logits], transformers_logits(source, prompts, answers, device=device)) < 1e-4


@pytest.mark.parametrize(
    "names", [("k_proj.k_scale", "v_proj.v_scale"), ("k_proj.output_scale", "v_proj.output_scale")], ids=str
)
def test_other_tools_names_for_the_scales_are_understood(names, source, tmp_path):
    model, _ = load(with_kv_scales(source, tmp_path / "scaled", SCALES, *names))
    assert [layer.self_attn.attention.rotary.kv_scales for layer in model.layers] == list(map(pytest.approx, SCALES))


@pytest.mark.parametrize("scale", [0.0, float("nan"), []])
def test_a_scale_that_is_not_positive_is_refused(scale, source, tmp_path):
    with pytest.raises(StartupError, match=r"layers\.0\.self_attn\.v_scale is .*must be positive and finite"):
        load(with_kv_scales(source, tmp_path / "scaled", scales=[(1.0, scale)]))


def test_pages_are_half_the_size_and_move_only_within_one_type(source):
    started = [start(source, dtype="bfloat16", kv_cache_dtype=name) for name in ("auto", *FP8_TYPES)]
    assert started[0].memory.kv_bytes == 2 * started[1].memory.kv_bytes == 2 * started[2].memory.kv_bytes
    assert len({each.model.kv_fingerprint for each in started}) == 3
    assert len({each.model.model_fingerprint for each in started}) == 1


def test_pages_survive_a_transfer(source, device):
    rig = rig_for(source, device, is_quantized=False, kv_cache_dtype="fp8_e4m3")
    pool = rig.runner.forward.pool
    for cache in pool.caches.values():
        cache.pages.view(torch.uint8).random_()
    if device == "cuda":
        torch.cuda.synchronize()  # transfers have a stream of their own
    content = b"".join(pool.read_pages(0, [3, 1]))
    buffers, finish = pool.land_pages(0, [4, 5])
    for buffer in buffers:
        buffer[:], content = content[: len(buffer)], content[len(buffer) :]
    finish()
    window = pool.open_window(2 * pool.groups[0].page_bytes)
    assert window.stage(0, [4, 5], 0) == window.unstage(0, [6, 7], 0)
    for cache in pool.caches.values():
        assert torch.equal(cache.pages.view(torch.uint8)[[3, 1]], cache.pages.view(torch.uint8)[[6, 7]])
