"""What clients see of an exact output, which a scripted worker plays to a real router."""

import openai
import pytest

from scripted_engine import ScriptedWorker
from servers import Server
from splitserve.protocol.messages import Abort
from tiny_models import EOS_ID, tiny_tokenizer


@pytest.fixture(scope="module")
def stage(tiny_model):
    with ScriptedWorker(tiny_model) as worker, Server.router("--worker-urls", worker.url) as router:
        yield worker, router.wait_ready()


@pytest.fixture
def play(stage, background):
    """Gives the result of `call(router)`, while the worker answers with `token_ids`."""
    worker, router = stage

    def play(call, token_ids, per_output=1):
        result = background(call, router)
        while isinstance(attempt := worker.next_message(), Abort):
            pass
        last_start = (len(token_ids) - 1) // per_output * per_output
        for start in range(0, last_start, per_output):
            attempt.emit(token_ids[start : start + per_output])
            router.http.get("/health")  # a turn for the router, so that it rarely sees two outputs as one
        if token_ids[-1] in attempt.request.stop_token_ids:
            attempt.emit(token_ids[last_start:], "stop", matched_token_id=token_ids[-1])
        else:
            attempt.emit(token_ids[last_start:], "length")
        return result.result()

    return play


def encode(text):
    return tiny_tokenizer().encode(text)


def complete(*, stream, **extra_body):
    def call(router):
        with openai.OpenAI(base_url=f"{router.url}/v1", api_key="none", max_retries=0) as client:
            settings = {"model": "any", "prompt": "ba", "extra_body": extra_body, "max_tokens": 99}
            if not stream:
                reply = client.completions.create(**settings)
                return reply.choices[0].text, reply.choices[0].finish_reason, reply.usage.completion_tokens
            *chunks, last = client.completions.create(**settings, stream=True, stream_options={"include_usage": True})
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
def test_a_stop_string_spread_over_tokens_never_leaks(play, stream, per_output, settings, text, reason, counted):
    result = play(complete(stream=stream, **settings), encode("red fox<END>blue"), per_output)
    assert result == (text, reason, len(encode(counted)))


def test_output_ids_end_at_the_token_that_completes_the_stop_and_the_engine_is_told(stage, background):
    worker, router = stage
    reply = background(router.generate, "ba", stop="<END>")
    while isinstance(attempt := worker.next_message(), Abort):
        pass
    attempt.emit(encode("red fox<END>blue"))
    assert reply.result()["output_ids"] == encode("red fox<END>")
    assert reply.result()["meta_info"]["finish_reason"] == {"type": "stop", "matched": "<END>"}
    assert worker.next_message() == Abort(attempt.submit.rid, 0)


def test_characters_split_between_tokens_arrive_whole_wherever_the_answer_is_cut(play):
    text = "ø🦩🦩🦩鱻𠮷é"
    token_ids = encode(text)
    assert len(token_ids) > 2 * len(text)
    assert play(complete(stream=True), token_ids)[0] == text
    for length in range(1, len(token_ids)):
        expected = (tiny_tokenizer().decode(token_ids[:length]), "length", length)
        assert play(complete(stream=True), token_ids[:length]) == expected
        assert play(complete(stream=False), token_ids[:length], per_output=100) == expected


@pytest.mark.parametrize(
    ("settings", "text"),
    [
        ({}, "ab"),
        ({"skip_special_tokens": False}, "a<|im_start|>b"),
        ({"skip_special_tokens": False, "no_stop_trim": True}, "a<|im_start|>b<|im_end|>"),
        ({"skip_special_tokens": False, "ignore_eos": True}, "a<|im_start|>b<|im_end|>"),
    ],
)
def test_special_tokens_show_only_when_asked_for(play, settings, text):
    token_ids = [*encode("a<|im_start|>b"), EOS_ID]
    reply = play(lambda router: router.generate("ba", **settings), token_ids)
    assert (reply["text"], reply["output_ids"]) == (text, token_ids)
    assert reply["meta_info"]["finish_reason"]["type"] == ("length" if "ignore_eos" in settings else "stop")
