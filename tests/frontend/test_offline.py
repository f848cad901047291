"""`splitserve.Engine`."""

import asyncio
import json
import math
import subprocess
import sys

import psutil
import pytest
import torch

import splitserve
from servers import PATIENCE_S, wait_until
from tiny_models import VOCAB_SIZE, distinct_ids, reference_greedy, reference_model, tiny_tokenizer

GREEDY = {"temperature": 0, "max_new_tokens": 12, "ignore_eos": True}
LONG = GREEDY | {"max_new_tokens": 4000}


@pytest.fixture(scope="module")
def engine(tiny_model):
    async def start_inside_a_running_loop():
        return splitserve.Engine(model_path=tiny_model, device="cpu", max_total_tokens=8192)

    with asyncio.run(start_inside_a_running_loop()) as engine:
        yield engine


def test_text_and_batches_answer_as_transformers_does(engine, tiny_model):
    expected = reference_greedy(tiny_model, tiny_tokenizer().encode("bada kilo"), 12)
    assert engine.generate("bada kilo", GREEDY)["text"] == tiny_tokenizer().decode(expected, skip_special_tokens=True)
    prompts = [distinct_ids(5 + 20 * index, index) for index in range(6)]
    replies = engine.generate(input_ids=prompts, sampling_params=GREEDY)
    assert [reply["output_ids"] for reply in replies] == [reference_greedy(tiny_model, ids, 12) for ids in prompts]


def test_a_batch_too_large_for_one_message_is_answered_in_full(engine, tiny_model):
    prompt = distinct_ids(1025)
    replies = engine.generate(input_ids=[prompt] * 100, sampling_params=GREEDY | {"max_new_tokens": 1})
    assert [reply["output_ids"] for reply in replies] == [reference_greedy(tiny_model, prompt, 1)] * 100


def test_arrays_of_embeddings_are_answered_like_their_tokens(engine, tiny_model):
    prompt = distinct_ids(255)
    embeds = reference_model(tiny_model).get_input_embeddings().weight[prompt].detach().numpy()
    replies = engine.generate(input_embeds=[embeds, torch.from_numpy(embeds)], sampling_params=GREEDY | {"n": 2})
    assert [reply["output_ids"] for reply in replies] == [reference_greedy(tiny_model, prompt, 12)] * 4


def test_a_stream_keeps_each_events_logprobs_and_scores_agree_with_them(engine, tiny_model):
    prompt, labels = distinct_ids(9), [7, 300]
    with torch.inference_mode():
        expected = reference_model(tiny_model)(torch.tensor([prompt])).logits[0, -1].softmax(0)[labels].tolist()
    stream = engine.generate(None, GREEDY, prompt, stream=True, return_logprob=True, token_ids_logprob=labels)
    events = list(stream)
    for event in events:
        assert [token_id for _, token_id, _ in event["meta_info"]["output_token_logprobs"]] == event["output_ids"]
    first = events[0]["meta_info"]["output_token_ids_logprobs"][0]
    assert [math.exp(logprob) for logprob, _, _ in first] == pytest.approx(expected, rel=1e-3)
    assert engine.score(prompt[:5], [prompt[5:]], labels) == [pytest.approx(expected, rel=1e-3)]
    scores = asyncio.run(engine.async_score(prompt[5:], [prompt[:5]], labels, item_first=True))
    assert scores == [pytest.approx(expected, rel=1e-3)]


def test_every_way_of_calling_gives_the_same_answer(engine):
    async def from_a_loop():
        stream = await engine.async_generate("vuvu", GREEDY, stream=True)
        streamed = [event async for event in stream][-1]
        return [streamed, await engine.async_generate("vuvu", GREEDY), engine.generate("vuvu", GREEDY)]

    replies = [*asyncio.run(from_a_loop()), list(engine.generate("vuvu", GREEDY, stream=True))[-1]]
    assert [reply["output_ids"] for reply in replies] == [engine.generate("vuvu", GREEDY)["output_ids"]] * 4


def test_a_dropped_stream_and_a_cancelled_call_are_aborted(engine):
    async def cancel_a_call():
        call = asyncio.create_task(engine.async_generate(["a"] * 2000, LONG))  # far more work than the test waits for
        await asyncio.to_thread(wait_until, lambda: not engine.flush_cache(), "the call runs")
        call.cancel()

    stream = engine.generate(["a"] * 2000, LONG, stream=True)
    next(stream)
    assert not engine.flush_cache()
    stream.close()
    wait_until(engine.flush_cache, "the engine is idle")
    asyncio.run(cancel_a_call())
    wait_until(engine.flush_cache, "the engine is idle")


def test_mistakes_raise_with_the_fields_name(engine):
    with pytest.raises(ValueError, match=rf"input_ids\[1\]: token id {VOCAB_SIZE}"):
        engine.generate(input_ids=[[5], [VOCAB_SIZE]])
    with pytest.raises(ValueError, match="text: holds a lone surrogate"):
        engine.generate("\ud800")
    with pytest.raises(ValueError, match=r"sampling_params\.temperature"):
        engine.generate("a", {"temperature": float("nan")})
    with pytest.raises(ValueError, match="lora_path: no adapter is loaded"):
        engine.generate("a", lora_path="tone")
    with pytest.raises(ValueError, match=r"sampling_params\.custom_params: must be JSON"):
        engine.generate("a", {"custom_params": {"set": object()}}, custom_logit_processor="any")
    with pytest.raises(ValueError, match="cache_salt: holds a lone surrogate"):
        engine.generate("a", cache_salt="\ud800")
    with pytest.raises(ValueError, match="image_data: this model takes no images"):
        engine.generate("a", None, None, "a.png")
    with pytest.raises(RuntimeError, match="no profile is under way"):
        engine.stop_profile()
    assert engine.update_weights_from_tensor([("a", [1.0])]) == (False, "named_tensors: 'a' is not a torch tensor")
    with pytest.raises(TypeError, match="sampling_param"):
        engine.generate("a", sampling_param={})
    with pytest.raises(ValueError, match="port is an option of servers"):
        splitserve.Engine(model_path="m", port=1)


def test_server_info_has_the_options_and_the_pool(engine, tiny_model):
    info = engine.get_server_info()
    assert (info["model_path"], info["log_level"], info["max_total_num_tokens"]) == (tiny_model, "error", 8192)


def test_a_script_needs_no_main_guard_no_shutdown_and_no_heavy_import(tiny_model, tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        f"""
import json, sys, psutil, splitserve
assert "zmq" not in sys.modules
engine = splitserve.Engine(model_path={tiny_model!r}, device="cpu", max_total_tokens=4096, skip_tokenizer_init=True)
reply = engine.generate(input_ids=[5, 6], sampling_params={GREEDY!r})
unfinished = engine.generate(input_ids=[5], sampling_params={LONG!r}, stream=True)
next(unfinished)
heavy = sorted({{"fastapi", "uvicorn", "torch", "transformers"}} & sys.modules.keys())
print(json.dumps([reply["output_ids"], heavy, psutil.Process().children()[0].pid]))
"""
    )
    result = subprocess.run([sys.executable, script], capture_output=True, text=True, timeout=PATIENCE_S)
    assert (result.returncode, result.stderr) == (0, "")
    output_ids, heavy_modules, engine_pid = json.loads(result.stdout)
    assert (output_ids, heavy_modules) == (reference_greedy(tiny_model, [5, 6], 12), [])
    assert not psutil.pid_exists(engine_pid)


def test_shutdown_fails_calls_on_other_threads_and_later_ones(tiny_model, background):
    engine = splitserve.Engine(model_path=tiny_model, device="cpu", max_total_tokens=4096, skip_tokenizer_init=True)
    call = background(engine.generate, input_ids=[[5]] * 2000, sampling_params=LONG)
    wait_until(lambda: not engine.flush_cache(), "the call runs")
    engine.shutdown()
    engine.shutdown()
    with pytest.raises(RuntimeError, match="shut down"):
        call.result(PATIENCE_S)
    with pytest.raises(RuntimeError, match="shut down"):
        engine.generate(input_ids=[5])
