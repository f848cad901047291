"""The tokenizer's files that a GGUF file's metadata amounts to.

They are written out here, and not by a library, because their bytes are part of the model's fingerprint.
"""

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

from splitserve.errors import StartupError

NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED = range(1, 6)
ROLES = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}
# A file names one end token, where the model's generation_config.json had several. llama.cpp too goes by these names.
END_TOKENS = ("<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|im_end|>", "<|endoftext|>", "<|end|>")
SPACE = "▁"


class Splitting(NamedTuple):
    """How a byte-level vocabulary cuts text into words. A file has only a name for that."""

    patterns: tuple[str, ...]
    takes_whole_words: bool = False
    composes_accents: bool = False


GPT2_WORDS = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
LLAMA3_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
LLAMA3 = Splitting((LLAMA3_WORDS,), takes_whole_words=True)
QWEN2 = Splitting((LLAMA3_WORDS.replace("{1,3}", ""),), composes_accents=True)
SPLITTINGS = {
    **dict.fromkeys(("llama-bpe", "llama3", "llama-v3"), LLAMA3),
    **dict.fromkeys(("qwen2", "deepseek-r1-qwen"), QWEN2),
    "smollm": Splitting((r"\p{N}", GPT2_WORDS)),
    "gpt-2": Splitting((GPT2_WORDS,)),
}


def end_token_ids(metadata: Mapping[str, Any]) -> list[int]:
    vocabulary = _vocabulary(metadata)
    named = {vocabulary[key] for key in ("eos_token_id", "eot_token_id", "eom_token_id") if key in vocabulary}
    typed = enumerate(zip(vocabulary.get("tokens", ()), vocabulary.get("token_type", ()), strict=False))
    return sorted(named | {token_id for token_id, (token, kind) in typed if kind == CONTROL and token in END_TOKENS})


def tokenizer_texts(metadata: Mapping[str, Any]) -> dict[str, str]:
    """By file name. Empty if the file has no vocabulary."""
    vocabulary = _vocabulary(metadata)
    if "tokens" not in vocabulary:
        return {}
    tokens = vocabulary["tokens"]
    role_ids = {name: vocabulary[key] for name, role in ROLES.items() if (key := f"{role}_token_id") in vocabulary}
    roles = {name: tokens[token_id] for name, token_id in role_ids.items() if 0 <= token_id < len(tokens)}
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "clean_up_tokenization_spaces": False} | roles
    texts = {"tokenizer.json": json.dumps(_description(vocabulary, roles)), "tokenizer_config.json": json.dumps(config)}
    if template := metadata.get("tokenizer.chat_template"):
        texts["chat_template.jinja"] = str(template)
    return texts


def _vocabulary(metadata: Mapping[str, Any]) -> dict[str, Any]:
    prefix = "tokenizer.ggml."
    return {key.removeprefix(prefix): value for key, value in metadata.items() if key.startswith(prefix)}


def _description(vocabulary: dict[str, Any], roles: dict[str, str]) -> dict[str, Any]:
    tokens = vocabulary["tokens"]
    typed = list(zip(tokens, vocabulary.get("token_type") or [NORMAL] * len(tokens), strict=True))
    while typed[-1][1] == UNUSED:  # they only pad the embedding
        typed.pop()
    ids = {token: token_id for token_id, (token, _) in enumerate(typed)}
    if vocabulary["model"] == "gpt2":
        stages, adds_bos = _byte_level(vocabulary), SPLITTINGS[vocabulary["pre"]] is LLAMA3
    elif vocabulary["model"] == "llama":
        stages, adds_bos = _sentencepiece(vocabulary, {token for token, kind in typed if kind == NORMAL}), True
    else:
        raise _unsupported("model", vocabulary["model"], ["gpt2", "llama"])
    stages["model"] |= {"type": "BPE", "vocab": ids}
    unchanged = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False}
    added = [
        {"id": token_id, "content": token, "special": kind != USER_DEFINED} | unchanged
        for token_id, (token, kind) in enumerate(typed)
        if kind in (UNKNOWN, CONTROL, USER_DEFINED)
    ]
    before = [roles["bos_token"]] if vocabulary.get("add_bos_token", adds_bos) and "bos_token" in roles else []
    after = [roles["eos_token"]] if vocabulary.get("add_eos_token") else []
    return {"version": "1.0", "added_tokens": added, "post_processor": _framing(before, after, ids)} | stages


def _byte_level(vocabulary: dict[str, Any]) -> dict[str, Any]:
    if (splitting := SPLITTINGS.get(vocabulary.get("pre", ""))) is None:
        raise _unsupported("pre", vocabulary.get("pre"), list(SPLITTINGS))
    splits = [
        {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
        for pattern in splitting.patterns
    ]
    to_bytes = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
    merges = [merge.split(" ", 1) for merge in vocabulary["merges"]]
    return {
        "normalizer": {"type": "NFC"} if splitting.composes_accents else None,
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [*splits, to_bytes]},
        "decoder": to_bytes,
        "model": {"merges": merges, "ignore_merges": splitting.takes_whole_words},
    }


def _sentencepiece(vocabulary: dict[str, Any], pieces: set[str]) -> dict[str, Any]:
    """SentencePiece joins the two neighbours that make the piece with the best score, and merges can say the same."""
    ranked = sorted(zip(vocabulary["tokens"], vocabulary["scores"], strict=True), key=lambda pair: -pair[1])
    cuts = ([token[:cut], token[cut:]] for token, _ in ranked if token in pieces for cut in range(1, len(token)))
    normalizers: list[dict[str, Any]] = [{"type": "Replace", "pattern": {"String": " "}, "content": SPACE}]
    decoders: list[dict[str, Any]] = [{"type": "Replace", "pattern": {"String": SPACE}, "content": " "}]
    decoders += [{"type": "ByteFallback"}, {"type": "Fuse"}]
    if vocabulary.get("add_space_prefix", True):
        normalizers.insert(0, {"type": "Prepend", "prepend": SPACE})
        decoders.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
    return {
        "normalizer": {"type": "Sequence", "normalizers": normalizers},
        "pre_tokenizer": None,
        "decoder": {"type": "Sequence", "decoders": decoders},
        "model": {"merges": [pair for pair in cuts if pieces.issuperset(pair)], "byte_fallback": True},
    }


def _framing(before: list[str], after: list[str], ids: dict[str, int]) -> dict[str, Any]:
    def framed(text: str) -> list[dict[str, Any]]:
        first, last = ([{"SpecialToken": {"id": token, "type_id": 0}} for token in end] for end in (before, after))
        return [*first, {"Sequence": {"id": text, "type_id": 0}}, *last]

    return {
        "type": "TemplateProcessing",
        "single": framed("A"),
        "pair": framed("A") + framed("B"),
        "special_tokens": {token: {"id": token, "ids": [ids[token]], "tokens": [token]} for token in before + after},
    }


def _unsupported(key: str, value: object, supported: list[str]) -> StartupError:
    return StartupError(
        f"the GGUF file's tokenizer.ggml.{key} is {value!r}, and supported are: {', '.join(supported)}; "
        "name the original model with --tokenizer-path"
    )
