"""What clients see of an exact output, which a scripted worker plays to a real router."""

import pytest

from splitserve.protocol.messages import Abort
from stage import Stage
from tiny_models import EOS_ID, tiny_tokenizer


@pytest.fixture(scope="module")
def stage(tiny_model):
    with Stage(tiny_model) as stage:
        yield stage


def encode(text):
    return tiny_tokenizer().encode(text)


def complete(stage, *, stream, **extra_body):
    def call():
        settings = {"model": "any", "prompt": "ba", "extra_body": extra_body, "max_tokens": 99}
        if not stream:
            reply = stage.openai.completions.create(**settings)
            return reply.choices[0].text, reply.choices[0].finish_reason, reply.usage.completion_tokens
        *chunks, last = stage.openai.completions.create(**settings, stream=True, stream_options={"include_usage": True})
        text = "".join(chunk.choices[0].text for chunk in chunks)
        return text, chunks[-1].choices[0].finish_reason, last.usage.completion_tokens

    return call


@pytest.mark.parametrize("per_output", [1, 100])
@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("settings", "text", "reason", "counted"),
    [
        ({"stop": ["x<END>"]}, "red fo", "stop", "red fox<END>"),
        ({"stop": "x<END>", "no_stop_trim": True}, "red fox<END>", "stop", "red fox<END>"),
        ({"stop": ["blue sky"]}, "red fox<END>blue", "length", "red fox<END>blue"),
        ({"stop": ["blue"]}, "red fox<END>", "stop", "red fox<END>blue"),
    ],
)
def test_a_stop_string_spread_over_tokens_never_leaks(stage, stream, per_output, settings, text, reason, counted):
    result = stage.play(complete(stage, stream=stream, **settings), encode("red fox<END>blue"), per_output)
    assert result == (text, reason, len(encode(counted)))


def test_output_ids_end_at_the_token_that_completes_the_stop_and_the_engine_is_told(stage):
    reply, attempt = stage.start(lambda: stage.router.generate("ba", stop="<END>"))
    attempt.emit(encode("red fox<END>blue"))
    assert reply.result()["output_ids"] == encode("red fox<END>")
    assert reply.result()["meta_info"]["finish_reason"] == {"type": "stop", "matched": "<END>"}
    assert stage.worker.next_message() == Abort(attempt.submit.rid, 0)


def test_characters_split_between_tokens_arrive_whole_wherever_the_answer_is_cut(stage):
    text = "ø🦩🦩🦩鱻𠮷é"
    token_ids = encode(text)
    assert len(token_ids) > 2 * len(text)
    assert stage.play(complete(stage, stream=True), token_ids)[0] == text
    for length in range(1, len(token_ids)):
        expected = (tiny_tokenizer().decode(token_ids[:length]), "length", length)
        assert stage.play(complete(stage, stream=True), token_ids[:length]) == expected
        assert stage.play(complete(stage, stream=False), token_ids[:length], per_output=100) == expected


@pytest.mark.parametrize(
    ("settings", "text"),
    [
        ({}, "ab"),
        ({"skip_special_tokens": False}, "a<|im_start|>b"),
        ({"skip_special_tokens": False, "no_stop_trim": True}, "a<|im_start|>b<|im_end|>"),
        ({"skip_special_tokens": False, "ignore_eos": True}, "a<|im_start|>b<|im_end|>"),
    ],
)
def test_special_tokens_show_only_when_asked_for(stage, settings, text):
    token_ids = [*encode("a<|im_start|>b"), EOS_ID]
    reply = stage.play(lambda: stage.router.generate("ba", **settings), token_ids)
    assert (reply["text"], reply["output_ids"]) == (text, token_ids)
    assert reply["meta_info"]["finish_reason"]["type"] == ("length" if "ignore_eos" in settings else "stop")
