"""Speculation changes no token and no record, whatever else a request or its engine does."""

import dataclasses

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from drafting_engine import DraftingEngine, drafting, request
from in_process_handoff import hand_off
from splitserve.protocol.records import record_type
from splitserve.protocol.requests import Inspection, NamedProcessor, Sampling, Shaping
from splitserve.runner.speculation import offers
from splitserve.runner.speculation.rounds import Round
from splitserve.scheduler.guides import Guide, Prepared
from splitserve_kernels.suite import torch_suite, triton_suite
from tiny_adapters import write_adapter
from tiny_drafts import PlainEagle, PlainEagle3, PlainNextToken, write_cousin
from tiny_families import write_family, write_t5
from tiny_models import distinct_ids, reference_greedy, reference_model, write_tiny_model

CHAIN, TREE = (3, 1, 4), (4, 3, 10)
PROMPTS = [distinct_ids(23), distinct_ids(9, 40), [7], [*distinct_ids(21), 3]]
SAMPLINGS = [
    Sampling(),
    Sampling(temperature=1.5, seed=1),
    Sampling(temperature=2, top_k=40, top_p=0.9, seed=2),
    Sampling(),
]
MIXED = [request(prompt, 19 + index, each) for index, (prompt, each) in enumerate(zip(PROMPTS, SAMPLINGS, strict=True))]


@pytest.fixture(scope="module")
def plain(tiny_model):
    return DraftingEngine(tiny_model)


@pytest.fixture(scope="module")
def cousin(tiny_model, tmp_path_factory):
    return write_cousin(tiny_model, tmp_path_factory.mktemp("drafts") / "cousin")


@pytest.fixture(scope="module")
def head(tiny_model, tmp_path_factory):
    return PlainEagle3(tiny_model, tmp_path_factory.mktemp("head"), outputs=[0, 1]).path


@pytest.fixture(scope="module", params=["chain", "tree", "head", "ngrams"])
def engine(request, tiny_model, cousin, head):
    choices = {"chain": (cousin, CHAIN), "tree": (cousin, TREE), "head": (head, TREE), "ngrams": (None, CHAIN)}
    return DraftingEngine(tiny_model, chunked_prefill_size=40, **drafting(*choices[request.param]))


def assert_some_drafts_were_right(engine):
    assert 0 < engine.drafts.num_accepted < engine.drafts.num_proposed


def test_greedy_and_seeded_answers_stay_the_same_also_after_a_prefix_hit(engine, plain, tiny_model):
    expected = plain.ids(MIXED)
    assert expected[0] == reference_greedy(tiny_model, PROMPTS[0], 19)
    assert engine.ids(MIXED) == expected
    next_turns = [request([*prompt, *ids, 5], 9) for prompt, ids in zip(PROMPTS, expected, strict=True)]
    answers = engine.answer(next_turns)
    assert [answer.token_ids for answer in answers] == plain.ids(next_turns)
    assert answers[0].cached_tokens.device == 40
    assert engine.drafts.num_proposed > 50


def test_a_resumed_answer_goes_on_as_it_would_have(engine, plain):
    (whole,) = plain.ids([MIXED[1]])
    assert engine.ids([request(PROMPTS[1], 20, SAMPLINGS[1], output_ids=whole[:7])]) == [whole[7:]]


def test_penalties_biases_and_records_stay_the_same(engine, plain):
    inspection = Inspection(num_top=2, chosen_ids=[4], hidden_states=True)
    few = dict.fromkeys(range(10, 16), 2.0)
    requests = [
        request(PROMPTS[0], 25, shaping=Shaping(repetition_penalty=1.2, frequency_penalty=0.3, presence_penalty=0.2)),
        request(
            PROMPTS[1], 25, SAMPLINGS[1], shaping=Shaping(frequency_penalty=0.5, logit_bias=few), inspection=inspection
        ),
        request(PROMPTS[2], 25, shaping=Shaping(logit_bias={9: 50.0}, min_new_tokens=11), stop_token_ids=[9]),
        request(PROMPTS[3], 25, SAMPLINGS[2], inspection=inspection),
    ]
    requests += MIXED[:2]  # which begin while the others are in their rounds
    for ours, theirs in zip(engine.answer(requests), plain.answer(requests), strict=True):
        assert ours.token_ids == theirs.token_ids
        records, expected = (np.frombuffer(each.records, record_type(inspection, 64)) for each in (ours, theirs))
        for field in expected.dtype.names:
            np.testing.assert_allclose(records[field], expected[field], atol=1e-4)


def test_a_stop_or_a_limit_inside_an_accepted_run_ends_the_answer_there(tiny_model, plain):
    engine, (whole,) = DraftingEngine(tiny_model, **drafting(tiny_model, CHAIN)), plain.ids([request(PROMPTS[0], 10)])
    for length in range(1, 10):
        requests = [request(PROMPTS[0], length), request(PROMPTS[0], 99, stop_token_ids=[whole[length - 1]])]
        assert engine.ids(requests) == [whole[:length], whole[: whole.index(whole[length - 1]) + 1]]
    assert engine.drafts.accept_rate == 1


def test_a_processor_sees_only_real_answers_and_fails_only_where_it_would_have(tiny_model, plain, monkeypatch):
    engine, (whole,) = DraftingEngine(tiny_model, **drafting(tiny_model, TREE)), plain.ids([request(PROMPTS[0], 9)])
    seen, prepared = [], []

    def process(logits, output_ids):
        seen.append(list(output_ids))
        if len(output_ids) >= 7:
            raise ValueError("too long")

    monkeypatch.setattr(
        engine.guides, "prepare", lambda each: prepared.append(Prepared(each, Guide(processor=process)))
    )
    monkeypatch.setattr(engine.guides, "poll", lambda: [prepared.pop() for _ in range(len(prepared))])
    shaping = Shaping(processor=NamedProcessor(name="any"))
    stopped, failed = engine.answer(
        [request(PROMPTS[0], 30, shaping=shaping, stop_token_ids=ids) for ids in (whole[6:7], [])]
    )
    assert (stopped.token_ids, stopped.finish.reason) == (whole[:7], "stop")
    assert (failed.token_ids, failed.finish.reason) == (whole[:7], "error")
    assert all(ids == whole[: len(ids)] for ids in seen)
    assert engine.drafts.num_accepted


def four_token_model(algorithm, folder):
    """Its path, and the settings that make `algorithm` draft for it."""
    if algorithm == "NEXTN":
        return PlainNextToken(folder, 4).path, drafting(shape=(2, 1, 3), speculative_algorithm=algorithm)
    model_path = write_tiny_model(folder / "model", vocab_size=4, num_hidden_layers=2, hidden_size=16)
    write_draft = {
        "STANDALONE": lambda: write_cousin(model_path, folder / "draft", noise=0.6),
        "EAGLE": lambda: PlainEagle(model_path, folder / "draft").path,
        "EAGLE3": lambda: PlainEagle3(model_path, folder / "draft", outputs=[0, 1]).path,
        "NGRAM": lambda: None,
    }
    shape = (2, 1, 3) if algorithm == "NGRAM" else (2, 2, 4)
    return model_path, drafting(write_draft[algorithm](), shape, speculative_algorithm=algorithm)


@pytest.mark.parametrize("algorithm", ["STANDALONE", "EAGLE", "EAGLE3", "NEXTN", "NGRAM"])
def test_sampled_tokens_have_the_targets_distribution(algorithm, tmp_path):
    model_path, settings = four_token_model(algorithm, tmp_path)
    engine, num_samples = DraftingEngine(model_path, max_running_requests=64, **settings), 800
    answers = torch.tensor(
        engine.ids([request([1, 3], 3, Sampling(temperature=2, seed=seed)) for seed in range(num_samples)])
    )
    assert_some_drafts_were_right(engine)

    outcomes = torch.cartesian_prod(*[torch.arange(4)] * 3)
    logits = reference_model(model_path)(torch.cat([torch.tensor([[1, 3]]).expand(64, 2), outcomes], dim=1)).logits
    expected = num_samples * (logits[:, 1:4] / 2).softmax(2).gather(2, outcomes[:, :, None]).prod(1)[:, 0]
    counts = (answers[:, None] == outcomes).all(2).sum(0)
    assert ((counts - expected) ** 2 / expected).sum() < 103.4  # chi-squared with 63 degrees of freedom, at 0.001


@pytest.mark.parametrize("name", ["gemma2", "mistral", "gpt2", "qwen3-moe", "deepseek-v2", "granite"])
def test_other_families_verify_trees(name, tmp_path):
    model_path = write_family(tmp_path / "model", name)
    engine = DraftingEngine(model_path, **drafting(write_cousin(model_path, tmp_path / "draft", 0.1), TREE))
    assert engine.ids(MIXED[:3]) == DraftingEngine(model_path).ids(MIXED[:3])
    assert_some_drafts_were_right(engine)


def test_an_encoder_decoder_verifies_ngrams(tmp_path):
    engine = DraftingEngine(write_t5(tmp_path), **drafting())
    assert engine.ids(MIXED) == DraftingEngine(str(tmp_path)).ids(MIXED)
    assert_some_drafts_were_right(engine)


@pytest.mark.parametrize(
    "settings", [{"kv_cache_dtype": "fp8_e4m3"}, {"torchao_config": "int8wo"}, {"enable_memory_saver": True}]
)
def test_other_kinds_of_memory(tiny_model, head, settings):
    engine = DraftingEngine(tiny_model, **drafting(head, TREE), **settings)
    assert engine.ids(MIXED[:3]) == DraftingEngine(tiny_model, **settings).ids(MIXED[:3])
    assert_some_drafts_were_right(engine)


def test_preempted_answers_and_those_that_fill_the_context_stay_the_same(tiny_model, cousin, plain):
    requests = [request(distinct_ids(8, start), 56, SAMPLINGS[1]) for start in range(3)]
    engine = DraftingEngine(tiny_model, max_total_tokens=112, context_length=64, **drafting(cousin, TREE))
    assert engine.ids(requests) == plain.ids(requests)
    assert engine.scheduler.counters.num_preemptions
    assert_some_drafts_were_right(engine)


def test_adapters_share_rounds_with_the_base_model(tiny_model, cousin, tmp_path):
    settings = {"lora_paths": [write_adapter(tiny_model, tmp_path)]}
    engine = DraftingEngine(tiny_model, **drafting(cousin, TREE), **settings)
    requests = [
        request(PROMPTS[0], 20, SAMPLINGS[1], adapter=each) for each in ("", *engine.scheduler.adapters.offered)
    ]
    base, adapted = engine.ids(requests)
    assert [base, adapted] == DraftingEngine(tiny_model, **settings).ids(requests)
    assert base != adapted
    assert_some_drafts_were_right(engine)


def test_a_handoff_brings_the_drafts_kv(tiny_model, tmp_path):
    """A draft that is the model itself is always right, unless its KV is wrong."""
    counts = []
    token_ids, cached = hand_off(
        tiny_model,
        distinct_ids(37),
        14,
        on_output=lambda output: counts.append(output.drafts),
        **drafting(tiny_model, CHAIN),
    )
    assert (token_ids, cached.peer) == (reference_greedy(tiny_model, distinct_ids(37), 14), 37)
    assert [each.num_accepted for each in counts if each] == [0, 3, 3, 3]


@pytest.mark.parametrize("speculates", [False, True])
def test_nan_fails_its_request_alone(tiny_model, plain, tmp_path, speculates):
    (first, second), model_path = plain.ids(MIXED[:2]), write_cousin(tiny_model, tmp_path / "model", noise=0)
    weights = load_file(f"{tiny_model}/model.safetensors")
    weights["model.embed_tokens.weight"] = weights["model.embed_tokens.weight"].index_fill(
        0, torch.tensor(first[6]), torch.nan
    )
    save_file(weights, f"{model_path}/model.safetensors")
    engine = DraftingEngine(model_path, enable_nan_detection=True, **drafting(tiny_model, CHAIN) if speculates else {})
    spoilt, sound = engine.answer(MIXED[:2])
    assert (spoilt.finish.status_code, spoilt.finish.is_final) == (500, True)
    assert "NaN" in spoilt.finish.message
    assert 4 <= len(spoilt.token_ids) <= 7
    assert spoilt.token_ids == first[: len(spoilt.token_ids)]
    assert sound.token_ids == second


def test_the_triton_kernels_together_give_the_same_answer(tmp_path):
    model_path = write_tiny_model(
        tmp_path / "model",
        num_hidden_layers=1,
        vocab_size=8,
        hidden_size=32,
        num_attention_heads=2,
        num_key_value_heads=1,
    )
    head, kernels = (
        PlainEagle3(model_path, tmp_path / "head", outputs=[0]),
        dataclasses.replace(triton_suite(), warm_up_sizes=()),
    )
    engine = DraftingEngine(model_path, kernels, **drafting(head.path, (2, 3, 9)))
    assert engine.ids([request([1, 5, 3], 7)]) == [reference_greedy(model_path, [1, 5, 3], 7)]
    assert engine.drafts.num_accepted


@pytest.mark.parametrize("kind", ["head", "windows", "t5"])
def test_warming_up_runs_every_shape_and_changes_no_answer(tiny_model, head, tmp_path, kind, monkeypatch):
    """The CPU's kernels ask for no warm-up by themselves."""
    if kind == "head":
        model_path, settings = tiny_model, drafting(head, TREE, disable_adaptive_speculation=False)
        monkeypatch.setattr(offers, "BEST_ACCEPTANCE", 99)
    elif kind == "windows":
        model_path = write_family(tmp_path, "gemma2")
        settings = drafting(model_path, TREE)
    else:
        model_path, settings = write_t5(tmp_path), drafting()
    shapes, compute = set(), Round.compute
    monkeypatch.setattr(Round, "compute", lambda self, entries: shapes.add(self.shape) or compute(self, entries))
    engine = DraftingEngine(model_path, dataclasses.replace(torch_suite(), warm_up_sizes=[2, 300]), **settings)
    assert shapes == {offer.shape for offer in engine.started.runner.capacity.rounds}
    assert engine.ids(MIXED[1:3]) == DraftingEngine(model_path).ids(MIXED[1:3])


@pytest.mark.gpu
def test_rounds_replay_graphs(engine):
    before = dataclasses.replace(engine.scheduler.counters)
    engine.ids(MIXED[1:3])
    after = engine.scheduler.counters
    assert after.num_graph_steps - before.num_graph_steps == after.num_steps - before.num_steps
