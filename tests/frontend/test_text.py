"""Detokenizing and stop strings, against whole-text decoding and a naive search."""

import functools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, normalizers

from splitserve.frontend.detokenizer import MAX_PENDING_TOKENS, Detokenizer
from splitserve.frontend.stops import StopMatcher
from tiny_models import VOCAB_SIZE, tiny_tokenizer

untimed = settings(deadline=None, max_examples=300, derandomize=True, database=None, suppress_health_check=["too_slow"])
words = st.text(alphabet="ab é鱻🦩\n", max_size=20)


@functools.cache
def byte_level():
    return tiny_tokenizer().backend_tokenizer


@functools.cache
def sentencepiece_style():
    """As in Llama 2: a marker for spaces, the first of them dropped, and bytes for what the vocabulary lacks."""
    tokens = [f"<0x{byte:02X}>" for byte in range(256)] + ["▁", "a", "b", "▁a", "ab"]
    vocab = {token: index for index, token in enumerate(tokens)}
    tokenizer = Tokenizer(models.BPE(vocab, [("▁", "a"), ("a", "b")], byte_fallback=True))
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(steps)
    return tokenizer


def pieces_of(backend, prompt_ids, output_ids, skip_special_tokens=True):
    detokenizer = Detokenizer(backend, prompt_ids, skip_special_tokens=skip_special_tokens)
    return [*map(detokenizer.step, output_ids), detokenizer.flush()]


@untimed
@given(st.lists(st.integers(0, VOCAB_SIZE + 5), max_size=MAX_PENDING_TOKENS - 1), words, st.booleans())
def test_any_tokens_join_to_their_whole_decoding(token_ids, prompt, skip_special_tokens):
    backend = byte_level()
    pieces = pieces_of(backend, backend.encode(prompt).ids, token_ids, skip_special_tokens)
    assert "".join(pieces) == backend.decode(token_ids, skip_special_tokens=skip_special_tokens)


@pytest.mark.parametrize("make_backend", [byte_level, sentencepiece_style])
@untimed
@given(prompt=words, text=words)
def test_text_comes_back_whole_with_its_first_space(make_backend, prompt, text):
    backend, prompt, text = make_backend(), f"a{prompt}\n", f" {text}"
    prompt_ids, all_ids = backend.encode(prompt).ids, backend.encode(prompt + text).ids
    if all_ids[: len(prompt_ids)] == prompt_ids:
        assert "".join(pieces_of(backend, prompt_ids, all_ids[len(prompt_ids) :])) == text


@untimed
@given(st.lists(st.integers(0, 260), max_size=30))
def test_stray_bytes_lose_no_ordinary_token(token_ids):
    backend = sentencepiece_style()
    marker = backend.token_to_id("ab")
    text = "".join(pieces_of(backend, [marker], [*token_ids, marker]))
    assert text.endswith("ab")
    assert text.count("ab") > token_ids.count(marker)


def test_a_stray_byte_after_a_whole_character_is_one_replacement_mark():
    assert "".join(pieces_of(sentencepiece_style(), [257], [0xC3, 0xA9, 0xFF, 257])) == "é\ufffda"


def test_an_endless_run_of_invalid_bytes_is_not_held_for_ever():
    lead_byte = byte_level().encode("🦩").ids[0]
    pieces = pieces_of(byte_level(), [10], [lead_byte] * 3 * MAX_PENDING_TOKENS)
    assert "".join(pieces[:-1]) == "\ufffd" * 3 * MAX_PENDING_TOKENS


def first_stop(text, stops):
    for end in range(len(text) + 1):
        if ending := [stop for stop in stops if text[:end].endswith(stop)]:
            return end, max(ending, key=len)
    return None


@untimed
@given(
    st.lists(st.text("abc", max_size=4), max_size=10),
    st.lists(st.text("abc", min_size=1, max_size=5), min_size=1, max_size=3),
    st.booleans(),
)
def test_stops_are_found_however_the_text_is_cut_and_no_more_is_held_than_needed(pieces, stops, keep_stop):
    matcher, fed, shown = StopMatcher(stops, keep_stop=keep_stop), "", ""
    for piece in pieces:
        fed += piece
        shown += matcher.feed(piece)
        if found := first_stop(fed, stops):
            end, stop = found
            assert (shown + matcher.release(), matcher.matched) == (fed[: end if keep_stop else end - len(stop)], stop)
            return
        may_begin = min(start for start in range(len(fed) + 1) if any(stop.startswith(fed[start:]) for stop in stops))
        assert (shown, matcher.matched) == (fed[:may_begin], None)
    assert shown + matcher.release() == fed
