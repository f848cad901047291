"""Double sparsity under the real scheduler, against transformers with a mask that is worked out here."""

import dataclasses
import functools
import json
import time

import pytest
import torch
import transformers
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from in_process_handoff import hand_off
from logit_rig import NO_TRANSFERS, LogitRig, transformers_logits, worst_error
from quantized_models import start
from scheduler_rig import Answer, FakeGuides
from splitserve.engine.tiers import make_tiers
from splitserve.errors import OptionError, StartupError
from splitserve.launch import calibrate
from splitserve.options import SchedulerOptions, TierOptions
from splitserve.protocol.messages import Submit
from splitserve.protocol.requests import GenerationRequest, Sampling
from splitserve.scheduler.scheduler import Scheduler
from splitserve_kernels.suite import triton_suite
from tiny_models import distinct_ids, tiny_tokenizer, write_tiny_model

BUDGET, THRESHOLD, NUM_CHANNELS = 6, 20, 8
SMALL = {"chunked_prefill_size": 24, "max_total_tokens": 256, "page_size": 4, "max_running_requests": 4}
# The first ends on a chunk of one token, and the second crosses the threshold as it decodes.
PROMPTS = [distinct_ids(25), distinct_ids(17, start=5), [7]]
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def key(layer, channel_type="qk"):
    return f"model.layers.{layer}.self_attn.{channel_type}_proj"


def random_rankings(num_layers=2, num_heads=2, head_dim=16, seed=0):
    rankings = torch.rand(num_layers, num_heads, head_dim, generator=torch.Generator().manual_seed(seed)).argsort()
    return {key(layer): ranking.tolist() for layer, ranking in enumerate(rankings)}


@pytest.fixture
def sparse(tmp_path):
    """Writes a channel file, and returns the options that use it."""

    def settings(content=None, **changes):
        path = tmp_path / "channels.json"
        path.write_bytes(content if isinstance(content, bytes) else json.dumps(content or random_rankings()).encode())
        return {
            "enable_double_sparsity": True,
            "ds_channel_config_path": str(path),
            "ds_heavy_channel_num": NUM_CHANNELS,
            "ds_heavy_token_num": BUDGET,
            "ds_sparse_decode_threshold": THRESHOLD,
        } | changes

    return settings


def attend_sparsely(rankings, num_prompt_tokens, fp8, module, queries, keys, values, mask, **options):
    if fp8:
        keys, values = keys.to(fp8).float(), values.to(fp8).float()
    if options.get("sliding_window"):
        return sdpa_attention_forward(module, queries, keys, values, mask, **options)
    length, group = keys.shape[2], queries.shape[1] // keys.shape[1]
    visible = torch.ones(queries.shape[1], length, length, dtype=torch.bool).tril()
    for head, rows in enumerate(visible):
        heavy = rankings[key(module.layer_idx)][head // group][:NUM_CHANNELS]
        for position in range(max(num_prompt_tokens, THRESHOLD - 1), length):
            estimates = keys[0, head // group, : position + 1, heavy] @ queries[0, head, position, heavy]
            rows[position, estimates.argsort(descending=True)[BUDGET:]] = False
    return sdpa_attention_forward(module, queries, keys, values, visible[None], **options)


def sparse_error(model_path, rankings, prompts, answers, fp8=None):
    expected = []
    for prompt, answer in zip(prompts, answers, strict=True):
        with pytest.MonkeyPatch.context() as patch:
            attend = functools.partial(attend_sparsely, rankings, len(prompt), fp8)
            patch.setitem(transformers.AttentionInterface._global_mapping, "sdpa", attend)
            expected += transformers_logits(model_path, [prompt], [answer])
    return worst_error([answer.logits.cpu() for answer in answers], expected)


def dense_error(model_path, prompts, answers):
    return worst_error([answer.logits.cpu() for answer in answers], transformers_logits(model_path, prompts, answers))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("name", "sizes"),
    [("mixtral", (2, 2, 16)), ("phi3", (2, 2, 16)), ("gemma3", (3, 2, 32)), ("granite", (2, 2, 16))],
    ids=["plain", "partly rotary", "with sliding layers", "through transformers"],
)
def test_a_small_budget_matches_through_chunks_prefix_hits_and_a_handoff(name, sizes, device, family_folder, sparse):
    model_path, rankings = family_folder(name), random_rankings(*sizes)
    settings = SMALL | sparse(rankings, device=device, swa_full_tokens_ratio=0.75)
    prompts = [distinct_ids(25), distinct_ids(31, start=5)] if name == "phi3" else PROMPTS  # past its short factors
    rig = LogitRig(model_path, **settings)
    answers = rig.generate(prompts, 7)
    prompts = [*prompts, [*prompts[0][:24], 9, 8, 7]]
    answers += rig.generate(prompts[-1:], 7)
    assert answers[-1].num_cached_tokens == 24
    assert sparse_error(model_path, rankings, prompts, answers) < 1e-4
    assert dense_error(model_path, prompts, answers) > 0.01

    token_ids, cached_tokens = hand_off(model_path, prompts[0], 7, **settings)
    assert (token_ids, cached_tokens.peer) == (answers[0].token_ids, 25)


@pytest.mark.parametrize("device", DEVICES)
def test_a_full_budget_is_dense_attention(device, tiny_model, sparse):
    rig = LogitRig(tiny_model, device=device, **SMALL | sparse(ds_heavy_token_num=4000, ds_sparse_decode_threshold=0))
    assert dense_error(tiny_model, PROMPTS, rig.generate(PROMPTS, 7)) < 1e-4


@pytest.mark.parametrize("device", DEVICES)
def test_an_fp8_cache_has_fp8_labels(device, tiny_model, sparse):
    rig = LogitRig(tiny_model, device=device, kv_cache_dtype="fp8_e4m3", **SMALL | sparse())
    assert [group.page_bytes for group in rig.runner.capacity.groups] == [2 * 2 * 4 * 32, 2 * 2 * 4 * NUM_CHANNELS]
    # A value on the edge between two codes may round either way, so the bound is not float32's own.
    assert sparse_error(tiny_model, random_rankings(), PROMPTS, rig.generate(PROMPTS, 7), torch.float8_e4m3fn) < 5e-3


def test_the_kernels_together_match_beside_dense_decodes_and_prompts(sparse, tmp_path):
    model_path = write_tiny_model(tmp_path, hidden_size=32, num_attention_heads=2, num_key_value_heads=1)
    kernels, rankings = dataclasses.replace(triton_suite(), warm_up_sizes=()), random_rankings(num_heads=1)
    prompts = [[7], distinct_ids(22), distinct_ids(3, 1)]
    answers = LogitRig(model_path, kernels, **SMALL | sparse(rankings, context_length=32)).generate(prompts, 2)
    assert sparse_error(model_path, rankings, prompts, answers) < 1e-4


def test_labels_come_back_from_the_host_tier(tiny_model, sparse):
    started = start(tiny_model, **sparse(max_total_tokens=128))
    runner, options = started.runner, TierOptions(enable_hierarchical_cache=True, hicache_ratio=8)
    tiers = functools.partial(make_tiers, options, started, None, lambda: None)
    scheduler = Scheduler(runner.capacity, started.model, SchedulerOptions(), NO_TRANSFERS, FakeGuides(), tiers)

    def ask(prompt):
        request = GenerationRequest(prompt_ids=prompt, sampling=Sampling(), max_new_tokens=8)
        answer, deadline_s = Answer(Submit(rid="", attempt=0, request=request)), time.monotonic() + 120
        scheduler.add(b"", answer.submit)
        while not scheduler.is_idle or scheduler.tiers.is_copying:
            assert time.monotonic() < deadline_s
            scheduler.on_tiers(scheduler.tiers.poll())
            if plan := scheduler.plan_step():
                scheduler.commit(runner.submit(plan).result())
            for output in scheduler.take_outputs().get(b"", []):
                answer.hear(output)
            time.sleep(0.001)
        return answer

    first, _, again = ask(distinct_ids(70)), ask(distinct_ids(119, start=1)), ask(distinct_ids(70))
    assert (again.token_ids, again.cached_tokens.host) == (first.token_ids, 64)


def test_pages_move_only_between_engines_with_the_same_channels_and_budget(tiny_model, sparse):
    def kv_fingerprint(*content, **changes):
        return start(tiny_model, **sparse(*content, **changes)).model.kv_fingerprint

    usual = kv_fingerprint()
    others = [
        start(tiny_model).model.kv_fingerprint,
        kv_fingerprint(random_rankings(seed=1)),
        kv_fingerprint(ds_heavy_token_num=7),
        kv_fingerprint(ds_sparse_decode_threshold=21),
    ]
    assert len({usual, *others}) == 5
    assert kv_fingerprint(json.dumps({"version": 1} | random_rankings(), indent=1).encode("utf-16")) == usual


def test_the_rankings_of_query_heads_that_share_keys_are_merged(tiny_model, sparse):
    forwards, shifted = list(range(16)), [*range(4, 16), 3, 2, 1, 0]
    content = {key(layer): [forwards, shifted, forwards[::-1], forwards[::-1]] for layer in range(2)}
    layer = start(tiny_model, **sparse(content)).runner.forward.model.layers[0].self_attn.attention
    # Channel c has the sum 2c - 4 from 4 on, and the first four have 15.
    assert layer.labels.channels.tolist() == [[0, 1, 4, 5, 6, 7, 8, 9], list(range(8, 16))]


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        (b"", "cannot read .* as JSON"),
        (b"[" * 100_000, "cannot read .* as JSON"),
        (b"[1]", "not a JSON object"),
        (random_rankings() | {"version": 2}, "the version 2, and not the number 1"),
        ({"model_type": "llama"}, r"it has no model\.layers\.0\.self_attn\.qk_proj"),
        (random_rankings(num_layers=3), "it has 3 layers, and the model 2"),
        (random_rankings(num_heads=3), "has 3 heads, and the model 4 with 2 KV heads"),
        (random_rankings(head_dim=32), "has 32 channels, and the model's 16"),
        (random_rankings() | {key(1): [[0] * 16] * 2}, "head 0 of .*1.* lacks the channel 1"),
        (random_rankings() | {key(1): [[0.5] * 16] * 2}, "not a list of channels for each head"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_that_does_not_fit_is_refused(content, reason, tiny_model, sparse):
    with pytest.raises(StartupError, match=reason):
        start(tiny_model, **sparse(content))


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"ds_channel_config_path": None}, "needs a --ds-channel-config-path"),
        ({"ds_channel_config_path": "/no/such.json"}, "No such file"),
        ({"enable_double_sparsity": False}, "--ds-channel-config-path needs --enable-double-sparsity"),
        ({"ds_heavy_channel_num": 12}, "12 is not a multiple of 8"),
        ({"ds_heavy_channel_num": 24}, "24 is more than a head's 16 channels"),
        ({"ds_heavy_channel_type": "k"}, r"it has no model\.layers\.0\.self_attn\.k_proj"),
    ],
    ids=str,
)
def test_options_that_cannot_work_are_refused(changes, reason, tiny_model, sparse):
    with pytest.raises((OptionError, StartupError), match=reason):
        start(tiny_model, **sparse(**changes))


def run_calibrate(monkeypatch, model_path, text_file, output, *flags):
    monkeypatch.setattr("signal.signal", lambda *_: None)
    monkeypatch.setattr(calibrate, "configure_logging", lambda _: None)
    files = ["--model-path", model_path, "--text-file", text_file, "--output", output]
    return calibrate.main([*map(str, files), *flags])


def test_calibration_ranks_channels_by_the_moments_that_transformers_has(family_folder, sparse, tmp_path, monkeypatch):
    model_path, text = family_folder("phi3"), " ".join(a + b for a in "bdfgklmnprstvz" for b in ("a", "o", "ibu", "e"))
    (tmp_path / "text").write_text(text, encoding="utf-8-sig")
    flags = ("--max-tokens", "60", "--piece-tokens", "30")
    assert run_calibrate(monkeypatch, model_path, tmp_path / "text", tmp_path / "out", *flags) == 0
    written, seen = json.loads((tmp_path / "out").read_text()), []

    def watch(module, queries, keys, *arguments, **options):
        seen.append([each.detach().transpose(1, 2).flatten(0, 1) for each in (queries, keys)])
        return sdpa_attention_forward(module, queries, keys, *arguments, **options)

    monkeypatch.setitem(transformers.AttentionInterface._global_mapping, "sdpa", watch)
    pieces = torch.tensor(tiny_tokenizer().encode(text)[:60]).view(2, 30)
    transformers.AutoModelForCausalLM.from_pretrained(model_path)(pieces)
    expected = {"version": 1}
    for layer, (queries, keys) in enumerate(seen):
        energy = queries.square().mean(0).view(2, 2, 16).sum(1)
        for name, weights in {"qk": energy * keys.var(0), "q": energy, "k": keys.square().mean(0)}.items():
            expected[key(layer, name)] = weights.argsort(descending=True).tolist()
    assert written == expected
    assert len(start(model_path, **sparse(written)).runner.capacity.groups) == 2


@pytest.mark.parametrize(
    ("text", "output", "reason"),
    [(b"ba", "out", "needs at least 16"), (b"\xff\xfe", "out", "as UTF-8 text"), (b"ba", "no/out", "--output")],
)
def test_calibration_says_what_is_wrong_with_its_files(text, output, reason, tiny_model, tmp_path, monkeypatch, capsys):
    (tmp_path / "text").write_bytes(text)
    assert run_calibrate(monkeypatch, tiny_model, tmp_path / "text", tmp_path / output)
    assert reason in capsys.readouterr().err
    assert not (tmp_path / output).exists()
