"""How engines and routers name a cached prefix to each other, without sending its tokens.

A prefix of whole blocks has a *mark*: the XXH3-64 of its namespace and its ids as little-endian 32-bit integers. Marks
only steer requests. A collision costs a cache miss, since an engine's own cache compares the tokens.
"""

import hashlib
from array import array
from collections.abc import Sequence

import xxhash

from splitserve.protocol.requests import GenerationRequest, Picture

BLOCK_TOKENS = 64
DIGEST_TOKENS = 8  # whose ids take as many bytes as a SHA-256


def namespace_of(request: GenerationRequest) -> bytes:
    """Stands for all besides its tokens that a request's KV depends on, or that keeps it apart."""
    if not (request.cache_salt or request.prompt_embeds or request.adapter):
        return b""
    # A salt keeps tenants apart, so the hash must withstand a search for collisions.
    digest = hashlib.sha256(hashlib.sha256(request.cache_salt.encode()).digest())
    digest.update(request.prompt_embeds)
    return digest.digest() + request.adapter.encode()


def key_ids_of(token_ids: "array[int]", pictures: Sequence[Picture]) -> "array[int]":
    """The ids by which caches know a sequence. Where a picture begins, a digest replaces an aligned run of them.

    So the pages before a picture are shared, and the first page that has any of it has the whole digest in its key.
    """
    key_ids = token_ids[:]
    for picture in pictures:
        index, offset = divmod(picture.position, DIGEST_TOKENS)
        run = slice(index * DIGEST_TOKENS, (index + 1) * DIGEST_TOKENS)
        if run.stop <= len(key_ids):  # until then it is in no full page
            digest = hashlib.sha256(key_ids[run].tobytes() + bytes([offset]) + picture.digest)
            key_ids[run] = array("I", digest.digest())
    return key_ids


def marks_of(namespace: bytes, token_ids: "array[int]", blocks: range) -> list[int]:
    """Of the prefixes that end with each of `blocks`."""
    marks = []
    with memoryview(token_ids) as tokens:
        digest = xxhash.xxh3_64(namespace)
        digest.update(tokens[: blocks.start * BLOCK_TOKENS])
        for block in blocks:
            digest.update(tokens[block * BLOCK_TOKENS : (block + 1) * BLOCK_TOKENS])
            marks.append(digest.intdigest())
    return marks
