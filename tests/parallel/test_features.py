"""What a single process can do, several ranks do alike."""

import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from drafting_engine import drafting
from gguf_files import write_gguf
from quantized_models import edit_checkpoint
from servers import wait_until
from shape_exam import (
    GREEDY,
    QUESTIONS,
    TIGHT,
    ask_all,
    assert_alike,
    assert_shape_changes_nothing,
    pass_exam,
    plain_replies,
)
from small_engines import small_engine
from splitserve.loading.channels import format_channel_file
from splitserve.runner.offload import choose_layers
from tiny_adapters import ALL_LINEAR, is_greedy_by_peft, write_adapter
from tiny_drafts import PlainEagle, PlainEagle3, PlainNextToken, write_cousin
from tiny_families import write_family
from tiny_models import VOCAB_SIZE, distinct_ids, reference_greedy, write_tiny_model
from tiny_poolers import write_pooler
from tiny_vision import data_url, image_text, noise_image, reference_answer, write_vision_model

BOTH = {"tp_size": 2, "pp_size": 2}
SHARED = {"tp_size": 2, "dp_size": 2, "ep_size": 2, "enable_dp_attention": True, "load_balance_method": "round_robin"}
WRITTEN = Path(__file__).parents[1] / "quantization" / "written"


def drafts_of(engine):
    """How many passes some answers took, one at a time, which tells whether the drafts were the same."""
    return [engine.generate(**QUESTIONS[index])["meta_info"]["spec_verify_ct"] for index in (1, 2, 4, 6)]


def assert_drafts_alike(folder, shape, settings):
    with small_engine(folder, **settings) as one, small_engine(folder, **TIGHT | settings | shape) as several:
        counts = drafts_of(several)
        assert counts == drafts_of(one)
        pass_exam(several, plain_replies(folder))
    return counts


@pytest.mark.parametrize(
    ("shape", "draft_shape"), [({"tp_size": 2}, (3, 2, 6)), (BOTH, (3, 1, 4))], ids=["tree", "stages"]
)
def test_a_draft_model_is_divided_too(model_of, tmp_path, shape, draft_shape):
    folder = model_of("llama")
    counts = assert_drafts_alike(folder, shape, drafting(write_cousin(folder, tmp_path / "draft", 0.1), draft_shape))
    assert counts[0] < 15  # of 20 tokens


def test_a_head_gets_the_states_of_earlier_stages(model_of, tmp_path):
    folder = model_of("llama", num_hidden_layers=4, vocab_size=VOCAB_SIZE)
    head = PlainEagle3(folder, tmp_path, hot_ids=list(range(0, VOCAB_SIZE, 3)), outputs=[0, 1, 3])
    settings = drafting(head.path, (2, 1, 3), enable_hierarchical_cache=True, hicache_storage_backend="file")
    question = {"input_ids": distinct_ids(65), "sampling_params": GREEDY}
    pages = {}
    for name, shape in {"one": {}, "several": BOTH}.items():
        with small_engine(folder, **settings | shape, hicache_storage_dir=str(tmp_path / name)) as engine:
            assert engine.generate(**question)["output_ids"] == reference_greedy(folder, distinct_ids(65), 10)
            (file,) = wait_until(lambda: stored_files(tmp_path / name), "a block is stored")  # noqa: B023
        pages[name] = torch.frombuffer(bytearray(file.read_bytes()[-64 * 5 * 64 * 4 :]), dtype=torch.float32)
    torch.testing.assert_close(pages["several"], pages["one"], atol=1e-3, rtol=1e-3)  # the head's KV is among them


def test_a_head_borrows_rows_of_a_divided_output_layer(model_of, tmp_path):
    folder = model_of("llama")
    torch.save(list(range(5, VOCAB_SIZE, 2)), tmp_path / "map.pt")
    settings = drafting(
        PlainEagle(folder, tmp_path / "head").path, (2, 2, 4), speculative_token_map=str(tmp_path / "map.pt")
    )
    assert_drafts_alike(folder, {"tp_size": 2}, settings)


def test_engines_that_share_experts_draft_at_their_own_times(tmp_path):
    folder = PlainNextToken(tmp_path, VOCAB_SIZE).path
    settings = {"speculative_algorithm": "NEXTN", "disable_adaptive_speculation": True}
    assert_drafts_alike(folder, SHARED | {"enable_two_batch_overlap": True}, settings)


def stored_files(folder):
    return [
        path for path in folder.rglob("*") if path.is_file() and path.stat().st_size > 10_000 and path.name[0] != "."
    ]


@pytest.mark.parametrize(
    ("family", "writer", "reader"),
    [("gemma3", {"tp_size": 4}, {"pp_size": 3}), ("deepseek-v3", SHARED | {"pp_size": 2}, {"tp_size": 2})],
)
def test_kv_that_one_shape_stored_serves_another(model_of, tmp_path, family, writer, reader):
    tiers = {"enable_hierarchical_cache": True, "hicache_storage_backend": "file", "hicache_storage_dir": str(tmp_path)}
    tiers["hicache_storage_prefetch_policy"] = "wait_complete"
    folder, question = model_of(family), QUESTIONS[0]
    with small_engine(folder, **tiers | writer) as engine:
        engine.generate(**question)
        wait_until(lambda: stored_files(tmp_path), "a block is stored")
    with small_engine(folder, **tiers | reader) as engine:
        reply = engine.generate(**question)
    assert reply["meta_info"]["cached_tokens_details"]["storage"] == 64
    assert_alike([reply], plain_replies(folder)[:1])


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("gpt2", {"tp_size": 2, "quantization": "fp8"}),
        ("mixtral", {"tp_size": 2, "ep_size": 2, "pp_size": 2, "quantization": "fp8"}),
    ],
)
def test_weights_are_quantized_whole_and_then_cut(model_of, family, settings):
    assert_shape_changes_nothing(model_of(family), **settings)


def test_gguf_is_cut(tmp_path):
    source = write_tiny_model(tmp_path / "source", intermediate_size=192)
    write_gguf(source, tmp_path / "model.gguf", ["Q4_0", "Q8_0"])
    prompt = distinct_ids(20)
    with small_engine(tmp_path / "model.gguf", dtype="float32", **BOTH) as engine:
        reply = engine.generate(input_ids=prompt, sampling_params=GREEDY)
    with small_engine(tmp_path / "model.gguf", dtype="float32") as engine:
        assert reply["output_ids"] == engine.generate(input_ids=prompt, sampling_params=GREEDY)["output_ids"]


def test_gptq_with_channels_out_of_order_is_cut(tmp_path):
    def shuffle(tensors):
        for name in [name for name in tensors if name.endswith(("down_proj.g_idx", "o_proj.g_idx"))]:
            tensors[name] = tensors[name][torch.randperm(len(tensors[name]), generator=torch.manual_seed(0))]

    folder = edit_checkpoint(shutil.copytree(WRITTEN / "gptq-4", tmp_path / "model"), shuffle, desc_act=True)
    question = {"input_ids": list(range(3, 30)), "sampling_params": GREEDY, "return_logprob": True}
    replies, rows = [], []
    for size in (1, 2):
        with small_engine(folder, tp_size=size, dtype="float32", skip_tokenizer_init=True) as engine:
            replies.append(engine.generate(**question))
            rows.append(engine.get_weights_by_name("model.layers.0.mlp.down_proj.weight", 2))
    assert_alike(replies[1:], replies[:1])
    assert rows[1] == rows[0]


def test_adapters_are_cut_as_their_layers_are(model_of, tmp_path):
    folder, prompt = model_of("llama"), distinct_ids(30)
    paths = {
        "first": write_adapter(folder, tmp_path / "first", target_modules=ALL_LINEAR),
        "later": write_adapter(
            folder, tmp_path / "later", 1, target_modules=["o_proj", "k_proj"], layers_to_transform=[0]
        ),
    }
    with small_engine(folder, lora_paths=[f"first={paths['first']}"], **BOTH) as engine:
        assert engine.load_lora_adapter("later", paths["later"]).success
        assert not engine.load_lora_adapter("absent", str(tmp_path / "absent")).success
        names = [*paths, None]
        replies = ask_all(
            engine, [{"input_ids": prompt, "sampling_params": GREEDY, "lora_path": name} for name in names]
        )
    for name, reply in zip(names, replies, strict=True):
        assert is_greedy_by_peft(folder, paths.get(name), prompt, reply["output_ids"])


@pytest.mark.parametrize(("family", "shape"), [("idefics3", BOTH), ("qwen2_5_vl", BOTH), ("mllama", {"tp_size": 2})])
def test_images_reach_every_rank(tmp_path, family, shape):
    folder, image = write_vision_model(tmp_path, family), noise_image(60, 40)
    text = f"<|im_start|>ba {image_text(family)} ko mi"
    _, expected, _ = reference_answer(folder, text, [image], 10)
    with small_engine(folder, page_size=16, context_length=1024, chunked_prefill_size=16, **shape) as engine:
        for salt in ("first", "the embeddings are kept"):
            reply = engine.generate(text, GREEDY, image_data=data_url(image), cache_salt=salt)
            assert reply["output_ids"] == expected


@pytest.mark.parametrize(
    ("architecture", "shape"), [("BertModel", {"tp_size": 2}), ("Qwen3ForSequenceClassification", BOTH)]
)
def test_vectors_are_those_of_one_process(tmp_path, architecture, shape):
    write_pooler(tmp_path, architecture)
    vectors = []
    for settings in ({}, shape):
        with small_engine(tmp_path, context_length=64, **settings) as engine:
            vectors.append([reply["embedding"] for reply in engine.encode(["ba ko mi", "za"])])
    torch.testing.assert_close(*map(torch.tensor, vectors), atol=1e-4, rtol=1e-4)


def test_sparse_attention_keeps_each_heads_own_channels(model_of, tmp_path):
    rankings = torch.stack([torch.randperm(16, generator=torch.manual_seed(head)) for head in range(2)])
    (tmp_path / "channels.json").write_text(format_channel_file([{"qk": rankings}, {"qk": rankings.flip(1)}]))
    sparse = {"enable_double_sparsity": True, "ds_channel_config_path": str(tmp_path / "channels.json")}
    sparse |= {"ds_heavy_channel_num": 8, "ds_heavy_token_num": 16, "ds_sparse_decode_threshold": 0}
    folder = model_of("llama")
    with small_engine(folder, **sparse | BOTH) as engine:
        assert_alike(ask_all(engine, QUESTIONS), plain_replies(folder, **sparse))
    assert plain_replies(folder, **sparse)[0]["output_ids"] != plain_replies(folder)[0]["output_ids"]


def test_weights_change_on_every_rank(model_of, tmp_path):
    old, new, prompt = model_of("qwen2"), write_tiny_model(tmp_path, "qwen2", seed=1), distinct_ids(20)
    tensors = load_file(Path(old, "model.safetensors"))
    with small_engine(old, **BOTH) as engine:
        assert engine.update_weights_from_disk(new)[0]
        assert engine.generate(input_ids=prompt, sampling_params=GREEDY)["output_ids"] == reference_greedy(
            new, prompt, 10
        )
        flawed = tensors["model.layers.0.mlp.up_proj.weight"].clone()
        flawed[-1, 0] = torch.inf
        succeeded, message = engine.update_weights_from_tensor(tensors | {"model.layers.0.mlp.up_proj.weight": flawed})
        assert (succeeded, "rank 3 (PP 0, TP 1): layers.0.mlp.up_proj.weight has values" in message) == (False, True)
        assert engine.update_weights_from_tensor(tensors)[0]
        assert engine.generate(input_ids=prompt, sampling_params=GREEDY)["output_ids"] == reference_greedy(
            old, prompt, 10
        )
        for name in (
            "model.layers.0.self_attn.o_proj.weight",
            "model.layers.1.self_attn.q_proj.bias",
            "model.embed_tokens.weight",
        ):
            assert engine.get_weights_by_name(name, 300) == tensors[name][:300].tolist()


def test_engines_that_share_experts_sleep_and_wake_together(model_of):
    folder = model_of("mixtral")
    with small_engine(folder, enable_memory_saver=True, **SHARED | {"pp_size": 2}) as engine:
        engine.generate(**QUESTIONS[0])
        engine.release_memory_occupation()
        engine.resume_memory_occupation()
        pass_exam(engine, plain_replies(folder))


def test_engines_that_share_experts_change_and_show_them_together(model_of, tmp_path):
    new, name = write_family(tmp_path, "mixtral", seed=1), "model.layers.1.block_sparse_moe.experts.3.w2.weight"
    with small_engine(model_of("mixtral"), **SHARED) as engine:
        engine.generate(**QUESTIONS[1])
        assert engine.update_weights_from_disk(new)[0]
        assert engine.generate(**QUESTIONS[0])["output_ids"] == reference_greedy(new, distinct_ids(70), 10)
        assert engine.get_weights_by_name(name, 2) == load_file(tmp_path / "model.safetensors")[name][:2].tolist()


def test_a_stage_offloads_only_its_own_layers():
    assert choose_layers([0] * 4 + [10] * 4, 10) == [4, 5, 7]
