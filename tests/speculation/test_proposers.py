"""Each proposer drafts what a plain forward pass of it would, whatever was accepted before."""

import json
from pathlib import Path

import pytest
import torch
import transformers

from drafting_engine import DraftingEngine, drafting, request
from splitserve.errors import OptionError, StartupError
from splitserve.runner import builder
from splitserve.runner.graphs import StepGraphs
from splitserve.runner.layout import StepSize
from splitserve.runner.memory import Memory
from tiny_drafts import PlainEagle, PlainEagle3, PlainNextToken, PlainStandalone, best_paths, write_cousin
from tiny_families import write_family, write_t5
from tiny_models import reference_greedy, write_tiny_model

VOCAB_SIZE = 7  # so that even a random head is often right
PROMPT = [1, 5, 3, 3, 0, 6, 2, 4, 5, 1, 6]
CHAIN, TREE = (3, 1, 4), (3, 3, 9)


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    return write_tiny_model(
        tmp_path_factory.mktemp("target"), vocab_size=VOCAB_SIZE, num_hidden_layers=7, hidden_size=32
    )


def assert_drafts_as(draft, model_path, shape, **settings):
    engine = DraftingEngine(
        model_path, logs_trees=True, chunked_prefill_size=9, **drafting(draft.path, shape) | settings
    )
    (output_ids,) = engine.ids([request(PROMPT, 14)])
    assert output_ids == reference_greedy(model_path, PROMPT, 14)
    assert len(engine.trees) >= 3
    for position, paths in engine.trees:
        assert paths == best_paths(draft, (PROMPT + output_ids)[: position + 1], *shape)
    assert engine.drafts.num_accepted or shape == CHAIN


@pytest.mark.parametrize(("is_qwen", "shape"), [(False, TREE), (True, CHAIN)])
def test_eagle(target, tmp_path, is_qwen, shape):
    assert_drafts_as(PlainEagle(target, tmp_path, is_qwen), target, shape)


def test_eagle_with_a_map_of_hot_tokens(target, tmp_path):
    draft = PlainEagle(target, tmp_path)
    draft.token_ids = torch.tensor([6, 1, 0, 3, 4])
    torch.save(draft.token_ids.tolist(), tmp_path / "hot.pt")
    assert_drafts_as(draft, target, TREE, speculative_token_map=str(tmp_path / "hot.pt"))


@pytest.mark.parametrize(
    ("layout", "shape"),
    [
        ({}, CHAIN),
        ({"hot_ids": [0, 1, 3, 4, 6]}, TREE),
        ({"hot_ids": [0, 2, 3, 4, 5, 6], "width": 16, "outputs": [0, 4], "is_new": True}, TREE),
    ],
)
def test_eagle3(target, tmp_path, layout, shape):
    assert_drafts_as(PlainEagle3(target, tmp_path, **layout), target, shape)


def test_eagle3_from_the_speculators_library(target, tmp_path):
    draft = PlainEagle3(target, tmp_path, hot_ids=[0, 1, 3, 4, 6], outputs=[0, 2, 4])
    draft.save_as_speculator()
    assert_drafts_as(draft, target, TREE)


@pytest.mark.parametrize(("algorithm", "shape"), [("NEXTN", CHAIN), ("EAGLE", TREE)])
def test_deepseeks_own_layer(tmp_path, algorithm, shape):
    draft = PlainNextToken(tmp_path, VOCAB_SIZE)
    assert_drafts_as(draft, draft.path, shape, speculative_algorithm=algorithm, speculative_draft_model_path=None)


@pytest.mark.parametrize("shape", [CHAIN, TREE])
def test_a_small_model_of_another_family(target, tmp_path, shape):
    assert_drafts_as(PlainStandalone(write_family(tmp_path, "gemma3", vocab_size=VOCAB_SIZE)), target, shape)


def test_ngrams_continue_a_text_that_repeats(target):
    engine = DraftingEngine(target, **drafting())
    assert engine.ids([request(PROMPT, 60)]) == [reference_greedy(target, PROMPT, 60)]
    assert engine.drafts.num_accepted > 5


@pytest.mark.parametrize(
    ("change", "settings", "message"),
    [
        ({"vocab_size": 8}, {}, "vocabulary has 8 tokens, and the model's 7"),
        ({"splitserve_draft_version": 2}, {}, "splitserve_draft_version is 2, and this release reads 1"),
        ({"target_hidden_size": 48}, {}, "width 48, and the model's have 32"),
        (
            {"eagle_config": {"eagle_aux_hidden_state_layer_ids": [1, 2, 9]}},
            {},
            r"\[2, 3, 10\] of the model's 7 layers",
        ),
        ({"num_hidden_layers": 2}, {}, "lacks the tensor layers.1"),
        ({"intermediate_size": 50}, {}, r"gate_proj.weight is \[48, 32\], but config.json implies \[50, 32\]"),
        ({"draft_vocab_size": 3}, {}, "lacks the tensor d2t"),
        ({"draft_vocab_size": "5"}, {}, r"got `str` - at `\$.draft_vocab_size`"),
        ({"num_key_value_heads": 0}, {}, "num_key_value_heads"),
        ({"rope_theta": "500"}, {}, "rope_theta"),
        ({"model_type": "gpt2", "vocab_size": 8}, {}, "vocabulary has 8 tokens"),
        ({"norm_output": "false"}, {}, "norm_output"),
        ({"eagle_config": [1, 2, 3]}, {}, "eagle_config"),
        ({"architectures": 3}, {}, "must be a list"),
        ({"speculators_model_type": "dflash"}, {}, "only 'eagle3' is supported"),
        ({"speculators_model_type": "eagle3"}, {}, "transformer_layer_config"),
        ({}, {"speculative_algorithm": "EAGLE"}, "it is made for EAGLE3"),
        ({}, {"speculative_token_map": "hot.pt"}, "is for EAGLE and NEXTN"),
        (
            {},
            {"speculative_num_steps": 20, "speculative_eagle_topk": 8, "speculative_num_draft_tokens": 64},
            "at most 64",
        ),
    ],
)
def test_a_draft_that_does_not_fit_is_refused_with_the_mismatch(target, tmp_path, change, settings, message):
    config = Path(PlainEagle3(target, tmp_path).path, "config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | change))
    with pytest.raises(StartupError, match=message):
        DraftingEngine(target, **drafting(str(tmp_path)) | settings)


def test_a_head_that_calls_itself_a_llama_is_told_the_flag(target, tmp_path):
    config = Path(PlainEagle(target, tmp_path).path, "config.json")
    config.write_text(config.read_text().replace("LlamaForCausalLMEagle", "LlamaForCausalLM"))
    with pytest.raises(StartupError, match="pass --speculative-algorithm EAGLE"):
        DraftingEngine(target, **drafting(str(tmp_path)))
    DraftingEngine(target, **drafting(str(tmp_path)), speculative_algorithm="EAGLE")


def test_only_a_draft_with_rotary_positions_may_have_the_shorter_context(target, tmp_path, caplog):
    sizes = {"vocab_size": VOCAB_SIZE, "max_position_embeddings": 16, "num_hidden_layers": 1}
    engine = DraftingEngine(target, **drafting(write_tiny_model(tmp_path / "rotary", **sizes)))
    assert engine.ids([request(PROMPT, 14)]) == [reference_greedy(target, PROMPT, 14)]
    assert "--context-length" not in caplog.text

    learnt = transformers.OPTConfig(hidden_size=16, ffn_dim=16, num_attention_heads=2, **sizes)
    transformers.OPTForCausalLM(learnt).save_pretrained(tmp_path / "learnt")
    with pytest.raises(StartupError, match="pass --context-length 16"):
        DraftingEngine(target, **drafting(str(tmp_path / "learnt")))


class Trap:
    def __init__(self, file):
        self.file = file

    def __reduce__(self):
        return Path.touch, (self.file,)


@pytest.mark.parametrize("content", [[1, 7], [1, 1], [], [[1, 2]], [0.5], "text", Trap])
def test_a_token_map_is_only_ever_data(target, tmp_path, content):
    torch.save(Trap(tmp_path / "sprung") if content is Trap else content, tmp_path / "hot.pt")
    with pytest.raises(StartupError, match=r"hot\.pt"):
        DraftingEngine(
            target, **drafting(PlainEagle(target, tmp_path).path), speculative_token_map=str(tmp_path / "hot.pt")
        )
    assert not (tmp_path / "sprung").exists()


def test_what_has_no_meaning_is_refused(target, tmp_path):
    t5, windowed = write_t5(tmp_path / "t5"), write_family(tmp_path / "mistral", "mistral")
    for model_path, settings, message in [
        (target, {"speculative_algorithm": "NEXTN"}, "no next-token layer of its own"),
        (target, drafting(is_embedding=True), "generates no text"),
        (t5, drafting(windowed), "takes no draft model"),
        (windowed, drafting(t5), "must be a decoder of text alone"),
        (windowed, drafting(shape=[10]), "below the model's sliding window of 10"),
    ]:
        with pytest.raises(StartupError, match=message):
            DraftingEngine(model_path, **settings)
    with pytest.raises(OptionError, match="--speculative-num-steps needs --speculative-algorithm"):
        DraftingEngine(target, speculative_num_steps=3)


def test_the_pool_leaves_room_for_the_logits_in_each_shapes_graphs(tmp_path, monkeypatch):
    model_path = write_tiny_model(tmp_path, vocab_size=4096, num_hidden_layers=1, hidden_size=16)
    free_bytes = []
    monkeypatch.setattr(builder.RunnerBuilder, "_graph_sizes", lambda _: [StepSize(1, 1, 1, 0)])
    monkeypatch.setattr(StepGraphs, "capture", lambda *_: StepGraphs())
    monkeypatch.setattr(builder, "device_memory", lambda _: Memory(2**30, 2**30))
    monkeypatch.setattr(builder, "pool_bytes", lambda memory, *_: free_bytes.append(memory.free_bytes) or 2**20)
    DraftingEngine(model_path)
    offers = DraftingEngine(model_path, speculative_algorithm="NGRAM").started.runner.capacity.rounds
    assert free_bytes[0] == 2**30
    assert free_bytes[0] - free_bytes[1] >= len(offers) * 256 * 4096 * 4


def test_pages_move_only_between_engines_with_one_draft(target, tmp_path):
    drafts = [{}, drafting(), drafting(target), drafting(write_cousin(target, tmp_path / "cousin"))]
    models = [DraftingEngine(target, **settings).started.model for settings in drafts]
    assert len({model.model_fingerprint for model in models}) == 1
    assert models[0].kv_fingerprint == models[1].kv_fingerprint
    assert len({model.kv_fingerprint for model in models}) == 3
