"""What each token spells. Both backends get the same table, so they agree on what an answer says."""

import json
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

import msgspec

from splitserve.guidance.errors import GuideError

VOCABULARY_FILES = frozenset({"tokenizer.json", "tokenizer.model", "vocab.json"})


class AddedToken(msgspec.Struct, frozen=True):
    content: str
    special: bool = False
    id: int = -1


class _AddedTokens(msgspec.Struct):
    """The part of tokenizer.json, and that of tokenizer_config.json, which lists them."""

    added_tokens: list[AddedToken] = []
    added_tokens_decoder: dict[int, AddedToken] = {}


class Vocabulary(msgspec.Struct, frozen=True):
    spellings: list[bytes]  # one for each of the model's logits; empty for end tokens and for ids that are no token
    special_ids: list[int]  # spelled like any other, but dropped from an answer's text
    end_ids: list[int]


def read_added_tokens(files: Mapping[str, str]) -> dict[int, AddedToken]:
    tokens: dict[int, AddedToken] = {}
    for name in ("tokenizer.json", "tokenizer_config.json"):
        if name in files:
            listed = msgspec.json.decode(Path(files[name]).read_bytes(), type=_AddedTokens)
            tokens |= {token.id: token for token in listed.added_tokens} | listed.added_tokens_decoder
    return tokens


def read_vocabulary(files: Mapping[str, str], vocab_size: int, end_ids: Sequence[int]) -> Vocabulary:
    import llguidance

    if not end_ids:
        raise GuideError("the model has no end token, so an answer could not end with its grammar")
    description = Path(files["tokenizer.json"]).read_text("utf-8") if "tokenizer.json" in files else _convert(files)
    tokenizer, content = llguidance.LLTokenizer(description, eos_token=0, slices=[]), json.loads(description)
    added = {token["id"]: msgspec.convert(token, AddedToken) for token in content.get("added_tokens", ())}
    added |= read_added_tokens(files)
    pieces = content["model"]["vocab"]
    piece_ids = pieces.values() if isinstance(pieces, dict) else range(len(pieces))
    spellings = {token_id: tokenizer.decode_bytes([token_id]) for token_id in piece_ids}
    # No text has this byte, and llguidance marks its own special tokens with it.
    spellings = {token_id: spelling for token_id, spelling in spellings.items() if b"\xff" not in spelling}
    spellings |= {token_id: token.content.encode() for token_id, token in added.items()} | dict.fromkeys(end_ids, b"")
    return Vocabulary(
        [spellings.get(token_id, b"") for token_id in range(vocab_size)],
        [token_id for token_id, token in added.items() if token.special and token_id < vocab_size],
        list(end_ids),
    )


def _convert(files: Mapping[str, str]) -> str:
    """The tokenizer.json of a model that comes with older files only."""
    from transformers import AutoTokenizer

    with tempfile.TemporaryDirectory() as folder:  # with --tokenizer-path, the files are in two folders
        for name, path in files.items():
            Path(folder, name).symlink_to(path)
        tokenizer = AutoTokenizer.from_pretrained(folder, local_files_only=True, trust_remote_code=False)
    return str(tokenizer.backend_tokenizer.to_str())
