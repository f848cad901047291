"""What the user's files become."""

import json
import tracemalloc

import pytest

from splitserve.errors import OptionError
from splitserve.frontend.tokenizer import Tokenizer
from splitserve.training import corpus
from splitserve.training.samples import Samples
from tiny_models import tiny_tokenizer

QUESTION, ANSWER = {"role": "user", "content": "bada kilo é"}, {"role": "assistant", "content": "vuvu zeze"}
LINE = json.dumps({"messages": [QUESTION]}, ensure_ascii=False)


@pytest.fixture
def read(tmp_path):
    def read(reader, content, max_length=64):
        path = tmp_path / "data"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return list(reader(path, Tokenizer(tiny_tokenizer()), max_length))

    return read


def prompt_ids():
    return tiny_tokenizer().apply_chat_template([QUESTION], add_generation_prompt=True)["input_ids"]


@pytest.mark.parametrize(
    "content",
    [
        LINE,
        f"\ufeff{LINE}\r\n\r\n",
        json.dumps({"id": 7, "messages": [QUESTION | {"content": [{"type": "text", "text": QUESTION["content"]}]}]}),
    ],
)
def test_an_open_chat_is_a_prompt_however_it_was_saved(read, content):
    assert read(corpus.read_chats, content) == [(prompt_ids(), len(prompt_ids()))]


def test_an_answered_chat_is_learned_from_its_first_answer(read):
    (sample,) = read(corpus.read_chats, json.dumps({"messages": [QUESTION, ANSWER] * 2}), max_length=200)
    assert sample.token_ids[: sample.num_prompt_tokens] == prompt_ids()
    learned = tiny_tokenizer().decode(sample.token_ids[sample.num_prompt_tokens :])
    assert learned == "vuvu zeze<|im_end|>\n<|im_start|>user\nbada kilo é<|im_end|>\n<|im_start|>assistant\nvuvu zeze"


def test_long_answers_are_cut_and_long_prompts_are_left_out_aloud(read, caplog):
    chats = [[QUESTION, ANSWER | {"content": "vuvu " * 5000}], [QUESTION | {"content": "bada " * 5000}, ANSWER]]
    samples = read(corpus.read_chats, "\n".join(json.dumps({"messages": chat}) for chat in chats))
    assert [len(sample.token_ids) for sample in samples] == [64]
    assert "Left out 1 chats whose prompts fill --max-length 64; the first is on line 2" in caplog.text


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        (LINE[:-1], "each line must be one JSON object"),
        (f"[{LINE}]", "Expected `object`, got `array`"),
        ('{"conversations": []}', "missing required field `messages`"),
        ('{"messages": []}', "length >= 1"),
        (LINE.replace("user", "human"), r"'human' - at `\$.messages\[0\].role`"),
        (LINE.replace("content", "text"), "a message needs `content`"),
        (LINE.replace("user", "system"), "ends on a system message"),
        ('{"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}', "image_url"),
        (LINE.encode("cp1252"), "not UTF-8"),
        (LINE.encode("utf-16-le"), "not UTF-8"),
        (LINE + " " * 1000, "longer than the limit of 999 characters"),
    ],
)
def test_a_bad_chat_is_named_by_its_line(read, monkeypatch, line, expected):
    monkeypatch.setattr(corpus, "MAX_LINE_CHARS", 1000)
    with pytest.raises(OptionError, match=f"data, line 3: .*{expected}"):
        read(corpus.read_chats, f"{LINE}\n\n".encode() + (line.encode() if isinstance(line, str) else line))


def test_text_is_cut_between_words_into_samples_that_fit(read):
    text = "babe babi babo babu\n" * 100 + "the end"
    samples = read(corpus.read_text, text.replace("\n", "\r\n").encode("utf-8-sig"))
    assert max(len(sample.token_ids) for sample in samples) <= 64
    assert [token_id for sample in samples for token_id in sample.token_ids] == tiny_tokenizer().encode(text)


def test_a_byte_that_is_not_text_is_named_by_its_line(read):
    with pytest.raises(OptionError, match="line 301: it is not UTF-8"):
        read(corpus.read_text, b"bada kilo\n" * 300 + b"caf\xe9\n")


def test_one_huge_line_of_text_is_never_in_memory(tmp_path):
    (tmp_path / "text").write_text("bada kilo " * 30_000)
    tokenizer = Tokenizer(tiny_tokenizer())
    with (tmp_path / "samples").open("w+b") as file:
        samples = Samples(file)
        tracemalloc.start()
        for sample in corpus.read_text(tmp_path / "text", tokenizer, 256):
            samples.append(sample)
        _, peak_bytes = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        assert samples[len(samples) - 1] == sample
    assert samples.num_learned_tokens > 55_000
    assert peak_bytes < 250_000
