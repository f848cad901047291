"""The tuned path, with graphs, against transformers on the same seeded weights."""

import random

import pytest
import torch
import triton

from logit_rig import LogitRig, assert_as_exact_as_transformers
from splitserve.bench.shapes import SHAPES
from splitserve.protocol.requests import Inspection, Sampling, Shaping
from splitserve.scheduler.step import PageGrant, RowExtras, RowSetup, StepPlan
from tiny_models import write_tiny_model

pytestmark = pytest.mark.gpu

SIZES = ("hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads", "head_dim")
# The benchmark shapes meet the tuned tiles; the others meet the fallbacks.
MODELS = {
    "llama-3.1-8b": ("llama", "bfloat16", {size: SHAPES["llama-3.1-8b"][size] for size in SIZES}),
    "qwen3-0.6b": ("qwen3", "bfloat16", {size: SHAPES["qwen3-0.6b"][size] for size in SIZES}),
    "float16, heads of 80": (
        "qwen2",
        "float16",
        {"hidden_size": 560, "num_attention_heads": 7, "num_key_value_heads": 1},
    ),
    "odd sizes, heads of 256": ("qwen3", "bfloat16", {"hidden_size": 333, "intermediate_size": 777, "head_dim": 256}),
    "float32": ("llama", "float32", {}),
}


def random_ids(length):
    return random.choices(range(500), k=length)


@pytest.mark.parametrize("name", MODELS)
def test_logits_match_under_graphs_chunking_prefix_hits_and_preemption(name, tmp_path, monkeypatch):
    family, dtype, sizes = MODELS[name]
    model_path = write_tiny_model(tmp_path, family, num_hidden_layers=3, vocab_size=8200, **sizes)
    rig = LogitRig(model_path, dtype=dtype, chunked_prefill_size=2304, max_total_tokens=9000, max_running_requests=160)
    compiled = []
    monkeypatch.setattr(triton.knobs.runtime, "jit_post_compile_hook", lambda **event: compiled.append(event["repr"]))

    shared = random_ids(2200)
    long_prompts = [shared + random_ids(500), shared + random_ids(9), random_ids(2048)]
    short_prompts = [random_ids(random.randint(1, 40)) for _ in range(150)]
    inspected = {"inspection": Inspection(num_top=3, prompt_position=1)}
    batches = [(long_prompts, 6, None), (short_prompts, 110, None), ([random_ids(100)], 40, None)]
    batches += [([random_ids(70) for _ in range(count)], 8, None) for count in (3, 7)]
    batches.append(([random_ids(290), random_ids(2)], 10, [inspected] * 2))
    answers = [answer for batch in batches for answer in rig.generate(*batch)]

    assert not compiled
    assert answers[1].num_cached_tokens > 2000
    assert any(answer.num_preemptions for answer in answers)
    assert rig.scheduler.counters.num_steps > rig.scheduler.counters.num_graph_steps > 100
    assert_as_exact_as_transformers(rig, model_path, [prompt for prompts, *_ in batches for prompt in prompts], answers)


@pytest.mark.parametrize(
    "settings",
    [
        {"attention_backend": "torch_native"},
        {"attention_backend": "triton", "disable_cuda_graph": True},
        {"prefill_attention_backend": "torch_native", "cuda_graph_bs": [2], "page_size": 1},
    ],
    ids=str,
)
def test_backend_and_graph_flags_keep_the_logits(settings, tiny_model):
    rig = LogitRig(tiny_model, dtype="bfloat16", chunked_prefill_size=64, max_total_tokens=2048, **settings)
    prompts = [random_ids(length) for length in (100, 1, 30)]
    assert_as_exact_as_transformers(rig, tiny_model, prompts, rig.generate(prompts, 20))
    assert bool(rig.scheduler.counters.num_graph_steps) == ("cuda_graph_bs" in settings)


@pytest.mark.parametrize("flag", ["attention_backend", "prefill_attention_backend", "decode_attention_backend"])
def test_flashinfer_keeps_the_logits_whatever_lies_in_unused_slots(flag, tmp_path, caplog):
    pytest.importorskip("flashinfer")
    model_path = write_tiny_model(tmp_path, "qwen3", hidden_size=256, head_dim=128)
    settings = {flag: "fa3", "chunked_prefill_size": 256, "max_total_tokens": 4096, "max_running_requests": 8}
    rig = LogitRig(model_path, dtype="bfloat16", **settings)
    for cache in rig.runner.forward.pool.caches.values():
        cache.pages.fill_(torch.nan)
    shared = random_ids(300)
    prompts = [random_ids(1), random_ids(30), shared + random_ids(700), shared + random_ids(9), random_ids(16)]
    assert_as_exact_as_transformers(rig, model_path, prompts, rig.generate(prompts, 40))
    assert rig.scheduler.counters.num_graph_steps
    assert "the default is used" not in caplog.text


@pytest.mark.parametrize("has_extras", [False, True])
def test_submitting_a_step_never_waits_for_the_device(has_extras, tiny_model):
    shaping = Shaping(repetition_penalty=1.2, frequency_penalty=0.5, logit_bias={3: 1.0}, min_new_tokens=5)
    inspection = Inspection(num_top=2, chosen_ids=[7], hidden_states=True, prompt_position=1)
    extras = RowExtras(2100, shaping, [2], None, inspection, bytes(2100 * 64 * 4)) if has_extras else None
    runner = LogitRig(tiny_model, dtype="bfloat16", max_total_tokens=4096).runner
    setups = [RowSetup(0, random_ids(2100), 0, Sampling(temperature=1.0, top_p=0.9), extras)]
    torch.cuda.set_sync_debug_mode("error")
    try:
        prefill = runner.submit(StepPlan(setups, [PageGrant(0, 0, 0, range(132))], [0], [2100], [2100]))
        decode = runner.submit(StepPlan([], [], [0], [1], [2101]))
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert (prefill.result().used_graph, decode.result().used_graph) == (False, True)


def test_a_seed_gives_the_same_tokens_on_the_gpu_and_the_cpu(tiny_model):
    prompts = [[3, 4, 5], [6] * 40]
    rigs = [LogitRig(tiny_model, device=device, max_total_tokens=2048) for device in ("cuda", "cpu")]
    on_gpu, on_cpu = (rig.generate(prompts, 50, temperature=1.0, top_k=50, top_p=0.9) for rig in rigs)
    assert [answer.token_ids for answer in on_gpu] == [answer.token_ids for answer in on_cpu]
