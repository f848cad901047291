"""GGUF files, against transformers on the weights that llama.cpp's own package dequantized."""

import json
import os
import shutil
from pathlib import Path

import gguf
import numpy as np
import pytest
import tokenizers
import torch
import transformers

import splitserve
from gguf_files import stored_as, write_gguf
from logit_rig import transformers_logits, worst_error
from quantized_models import assert_matches, load, rig_for
from splitserve.errors import StartupError
from splitserve.frontend.tokenizer import Tokenizer
from splitserve.layers.quantized import held_bytes
from splitserve.loading.checkpoint import Checkpoint
from splitserve.loading.gguf.tokenizer import tokenizer_texts
from splitserve.options import ModelOptions
from tiny_models import distinct_ids, reference_greedy, tiny_tokenizer, write_tiny_model

SIZES = {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 1}
TEXTS = ["kaba kabamu", "  I'll say 12345 times:\n\n\t'naïve' 🦙!  ", "<|im_start|>user\nda<|im_end|>"]
DOWN = "blk.0.ffn_down.weight"


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("llama"), **SIZES)


@pytest.mark.parametrize("type_name", ["F16", "BF16", "Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q4_K", "Q5_K", "Q6_K"])
def test_each_type_matches_its_dequantized_copy(type_name, llama, device, tmp_path):
    dequantized = write_gguf(llama, tmp_path / "model.gguf", [type_name])
    assert_matches(tmp_path / "model.gguf", dequantized, device, is_quantized=type_name.startswith("Q"))


LLAMA3_ROPE = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
SHORT = {"rope_theta": 1000.0, "original_max_position_embeddings": 32}


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {"rope_parameters": LLAMA3_ROPE | SHORT, "attention_bias": True, "mlp_bias": True}),
        ("qwen2", {"rope_parameters": {"rope_type": "yarn", "factor": 128.0} | SHORT}),
        ("qwen3", {"rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 500.0}}),
    ],
)
def test_each_family_matches_with_mixed_types_in_a_split_file(family, settings, device, tmp_path):
    source = write_tiny_model(tmp_path / "source", family, **SIZES | settings | {"num_attention_heads": 8})
    dequantized = write_gguf(source, tmp_path / "model.gguf", ["Q4_K", "Q6_K", "F16"], split_max_tensors=5)
    assert len(list(tmp_path.glob("model-0000?-of-0000?.gguf"))) > 2
    assert_matches(tmp_path, dequantized, device)


@pytest.mark.gpu
def test_a_file_of_mixed_types_matches_in_bfloat16(llama, tmp_path):
    dequantized = write_gguf(llama, tmp_path / "model.gguf", ["Q4_K", "Q6_K", "Q4_0", "Q8_0"])
    sizes = {"chunked_prefill_size": 512, "max_total_tokens": 1024}
    rig, prompts = rig_for(tmp_path, "cuda", dtype="bfloat16", **sizes), [distinct_ids(400), distinct_ids(100, 1), [7]]
    answers = rig.generate(prompts, 5)
    exact, theirs = (
        transformers_logits(dequantized, prompts, answers, each, "cuda") for each in (torch.float32, rig.dtype)
    )
    assert worst_error([answer.logits for answer in answers], exact) < 1.5 * worst_error(theirs, exact)


def test_projections_stay_quantized(llama, tmp_path):
    write_gguf(llama, tmp_path / "model.gguf", ["Q4_K"])
    assert held_bytes(load(tmp_path)[0]) < 0.45 * held_bytes(load(llama, dtype="bfloat16")[0])


def tokenizer_of(model_path, **settings):
    files = Checkpoint.fetch(ModelOptions(str(model_path), **settings)).tokenizer_files
    return Tokenizer.from_files({name: path.read_bytes() for name, path in files.items()})


def assert_same_tokens(tokenizer, original):
    for text in TEXTS:
        token_ids = tokenizer.encode(text, "text", 100)
        assert token_ids == original.encode(text)
        for skips in (False, True):
            assert tokenizer.decode(token_ids, skip_special_tokens=skips) == original.decode(token_ids, skips)


def test_an_engine_chats_and_follows_grammars_from_the_file_alone(llama, tmp_path):
    dequantized = write_gguf(llama, tmp_path / "model.gguf")
    messages, tokenizer = [{"role": "user", "content": TEXTS[0]}], tokenizer_of(tmp_path / "model.gguf")
    prompt = tokenizer.render(messages, tools=(), continues=False, variables={})
    assert prompt == tiny_tokenizer().apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
    assert_same_tokens(tokenizer, tiny_tokenizer())
    with splitserve.Engine(model_path=str(tmp_path / "model.gguf"), dtype="float32", device="cpu") as engine:
        reply = engine.generate(prompt, {"temperature": 0, "max_new_tokens": 6, "ignore_eos": True})
        assert reply["output_ids"] == reference_greedy(dequantized, tiny_tokenizer().encode(prompt), 6)
        assert engine.generate(prompt, {"regex": "yes|no"})["text"] in ("yes", "no")


def from_metadata(**vocabulary):
    texts = tokenizer_texts({f"tokenizer.ggml.{key}": value for key, value in vocabulary.items()})
    return Tokenizer.from_files({name: text.encode() for name, text in texts.items()})


def test_a_sentencepiece_vocabulary_is_read_as_transformers_reads_it():
    pieces = ["▁k", "ab", "▁ka", "ba", "am", "▁kaba", "▁▁", "▁", *"kabmu"]
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *pieces]
    scores = [-float(rank) for rank in range(len(tokens))]
    kinds = [2, 3, 3] + [6] * 256 + [1] * len(pieces)
    ours = from_metadata(model="llama", tokens=tokens, scores=scores, token_type=kinds, bos_token_id=1)
    ids = {token: index for index, token in enumerate(tokens)}
    merges = transformers.tokenization_utils_base.generate_merges(ids, dict(zip(tokens, scores, strict=True)))
    original = transformers.LlamaTokenizer(vocab=ids, merges=merges, add_bos_token=True)
    for text in (TEXTS[0], TEXTS[1].strip()):
        assert ours.encode(text, "text", 100) == original.encode(text)
        assert ours.decode(original.encode(text), skip_special_tokens=True) == text


def test_a_qwen_vocabulary_splits_words_as_qwens_own_tokenizer_does():
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    alphabet = tokenizers.pre_tokenizers.ByteLevel.alphabet()
    backend.train_from_iterator(TEXTS[:2], tokenizers.trainers.BpeTrainer(initial_alphabet=alphabet))
    model = json.loads(backend.to_str())["model"]
    tokens = [*sorted(model["vocab"], key=model["vocab"].get), "<|im_start|>", "<|im_end|>", "[PAD]"]
    original = transformers.Qwen2Tokenizer(
        vocab={token: index for index, token in enumerate(tokens[:-1])},
        merges=list(map(tuple, model["merges"])),
        extra_special_tokens=tokens[-3:-1],
    )
    merges, kinds = list(map(" ".join, model["merges"])), [1] * (len(tokens) - 3) + [3, 3, 5]
    ours = from_metadata(model="gpt2", pre="qwen2", tokens=tokens, merges=merges, token_type=kinds)
    assert_same_tokens(ours, original)
    assert ours.marker_id("[PAD]") is None


def test_an_unknown_tokenizer_can_be_replaced(llama, tmp_path):
    write_gguf(llama, tmp_path / "model.gguf", edit=lambda metadata, _: metadata.update({"tokenizer.ggml.pre": "new"}))
    with pytest.raises(StartupError, match=r"pre is 'new', and supported are: llama-bpe.*with --tokenizer-path"):
        tokenizer_of(tmp_path)
    assert_same_tokens(tokenizer_of(tmp_path, tokenizer_path=llama), tiny_tokenizer())


def test_the_path_and_the_load_format_choose_the_file(llama, tmp_path):
    folder = Path(shutil.copytree(llama, tmp_path / "both"))
    write_gguf(llama, folder / "a.gguf")
    assert load(folder)[1] == load(llama)[1] != load(folder / "a.gguf")[1] == load(folder, load_format="gguf")[1]
    write_gguf(llama, folder / "b.gguf", ["Q4_0"])
    assert load(folder / "b.gguf", quantization="gguf")[1] != load(folder / "a.gguf")[1]
    for model_path, settings, message in [
        (folder, {"load_format": "gguf"}, "several GGUF files; add one of these to the path: a.gguf, b.gguf"),
        (llama, {"load_format": "gguf"}, "has no .gguf file"),
        (folder / "c.gguf", {}, "has no c.gguf"),
        (folder / "a.gguf", {"load_format": "safetensors"}, "is a GGUF file"),
        (folder / "a.gguf", {"quantization": "fp8"}, "already quantized, as gguf"),
    ]:
        with pytest.raises(StartupError, match=message):
            load(model_path, **settings)


def test_a_read_only_cache_will_do(llama, tmp_path):
    write_gguf(llama, tmp_path / "model.gguf")
    (tmp_path / "cache").write_text("in the way")
    assert_same_tokens(tokenizer_of(tmp_path), tiny_tokenizer())


def with_metadata(key, value):
    return lambda metadata, _: metadata.update({key: value})


def with_tensor(name, data, type_name):
    return lambda _, tensors: tensors.update({name: (data, gguf.GGMLQuantizationType[type_name])})


DAMAGE = {
    "architecture 'gemma3' is not supported; these are: llama": with_metadata("general.architecture", "gemma3"),
    "mixtures of experts": with_metadata("llama.expert_count", 8),
    "rotate only a part": with_metadata("llama.rope.dimension_count", 8),
    "longrope": with_metadata("llama.rope.scaling.type", "longrope"),
    "lacks block_count": lambda metadata, _: metadata.pop("llama.block_count"),
    "metadata of .* is not valid": with_metadata("tokenizer.ggml.token_type", [1, 1]),
    "tokenizer.ggml.model is 'bert'": with_metadata("tokenizer.ggml.model", "bert"),
    r"is \[512, 256\], but the file's metadata implies \[768, 256\]": with_metadata("llama.feed_forward_length", 768),
    f"lacks the tensor {DOWN}": lambda _, tensors: tensors.pop(DOWN),
    "blk.7.attn_norm.weight, for which": with_tensor("blk.7.attn_norm.weight", np.ones(256, np.float32), "F32"),
    "has the type Q3_K; supported are: F32, F16": with_tensor(DOWN, np.zeros((256, 220), np.uint8), "Q3_K"),
    f"{DOWN} has weights or scales that are not finite": with_tensor(DOWN, np.full((256, 544), 255, np.uint8), "Q8_0"),
    "only matrices may be quantized": with_tensor("output_norm.weight", stored_as("Q8_0", np.ones(256))[0], "Q8_0"),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_a_file_that_does_not_fit_is_refused_with_the_reason(message, llama, tmp_path):
    write_gguf(llama, tmp_path / "model.gguf", edit=DAMAGE[message])
    with pytest.raises(StartupError, match=message):
        load(tmp_path / "model.gguf")


def test_a_damaged_file_is_refused(llama, tmp_path):
    path = tmp_path / "model.gguf"
    write_gguf(llama, path)
    whole = path.read_bytes()
    for content, message in [
        (whole[:-100], "is cut short: it ends before"),
        (whole[:2000], "header of .* is damaged or cut short"),
        (whole[:24] + b"\xff" * 8 + whole[32:], "header of .* is damaged"),
        (whole[:4] + (3).to_bytes(4, "big") + whole[8:], "supported are 2 and 3, in little-endian order"),
        (os.urandom(100), "is not a GGUF file"),
        (b"", "is not a GGUF file"),
    ]:
        path.write_bytes(content)
        with pytest.raises(StartupError, match=message):
            load(path)
