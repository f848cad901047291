"""SGLang's own router, from PyPI, in front of our workers."""

import contextlib
import json
import os
import subprocess
import sys

import httpx
import openai
import pytest
import torch

from servers import END_WITH_STDIN, Server, generate_body, plain_client, wait_until
from splitserve_operator.local.machine import claim_port
from tiny_models import distinct_ids, reference_greedy, reference_model, tiny_tokenizer

PROGRAM = END_WITH_STDIN + "from sglang_router.launch_router import main; main()"
MESSAGES = [{"role": "user", "content": "ba be bi " * 8}]


@contextlib.contextmanager
def sglang_router(*flags):
    port = claim_port()
    listeners = ["--host", "127.0.0.1", "--port", port, "--prometheus-host", "127.0.0.1"]
    command = [sys.executable, "-c", PROGRAM, *listeners, "--prometheus-port", claim_port(), *flags]
    command += ["--worker-startup-check-interval", 1, "--disable-retries", "--log-level", "warn"]
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "NO_PROXY": "127.0.0.1"}
    with (
        subprocess.Popen(list(map(str, command)), stdin=subprocess.PIPE, env=environment) as process,
        plain_client(f"http://127.0.0.1:{port}") as client,
    ):

        def is_ready():
            assert process.poll() is None, "sglang-router exited"
            with contextlib.suppress(httpx.TransportError):
                return client.get("/readiness").status_code == 200

        try:
            wait_until(is_ready, "sglang-router is ready")
            yield client
        finally:
            process.kill()


@pytest.fixture(scope="module")
def workers(tiny_model):
    with (
        Server.worker(tiny_model) as plain,
        Server.worker(tiny_model, role="prefill") as prefill,
        Server.worker(tiny_model, role="decode") as decode,
    ):
        yield {"plain": plain.wait_ready(), "prefill": prefill.wait_ready(), "decode": decode.wait_ready()}
        assert not any("Traceback" in worker.log for worker in (plain, prefill, decode))
        assert decode.metric("sglang:num_transfer_failed_reqs_total") == 0


@pytest.fixture(scope="module", params=["regular", "pd"])
def mode(request):
    return request.param


@pytest.fixture(scope="module")
def router(mode, workers):
    if mode == "regular":
        flags = ["--worker-urls", workers["plain"].url, "--dp-aware"]
    else:
        bootstrap_port = workers["prefill"].workers()[0]["bootstrap_port"]
        flags = ["--pd-disaggregation", "--prefill", workers["prefill"].url, bootstrap_port]
        flags += ["--decode", workers["decode"].url]
    with sglang_router(*flags) as client:
        yield client


@pytest.fixture
def client(router):
    with openai.OpenAI(base_url=str(router.base_url.join("/v1")), api_key="none", max_retries=0) as client:
        yield client


def greedy_text(model, prompt_ids, num_tokens):
    return tiny_tokenizer().decode(reference_greedy(model, prompt_ids, num_tokens), skip_special_tokens=True)


def test_generate_gives_transformers_tokens_and_in_pd_mode_the_prefill_worker_computes_the_prompt(
    router, mode, tiny_model
):
    prompt = distinct_ids(70)
    reply = router.post("/generate", json=generate_body(prompt, max_new_tokens=12, ignore_eos=True)).json()
    assert reply["output_ids"] == reference_greedy(tiny_model, prompt, 12)
    assert reply["meta_info"]["cached_tokens_details"]["peer"] == (70 if mode == "pd" else 0)


def test_a_stream_ends_with_the_same_tokens(router, tiny_model):
    prompt = distinct_ids(40, start=1)
    body = generate_body(prompt, max_new_tokens=9, ignore_eos=True) | {"stream": True}
    *_, last, done = filter(None, router.post("/generate", json=body).text.split("\n"))
    assert done == "data: [DONE]"
    assert json.loads(last.removeprefix("data: "))["output_ids"] == reference_greedy(tiny_model, prompt, 9)


def test_the_logprobs_of_prompt_and_answer_come_once_each_and_are_transformers(router, tiny_model):
    prompt = distinct_ids(33, start=2)
    body = generate_body(prompt, max_new_tokens=3, ignore_eos=True) | {"return_logprob": True, "logprob_start_len": 0}
    meta_info = router.post("/generate", json=body).json()["meta_info"]
    logprobs, token_ids, _ = zip(*meta_info["input_token_logprobs"], *meta_info["output_token_logprobs"], strict=True)
    assert list(token_ids) == prompt + reference_greedy(tiny_model, prompt, 3)
    with torch.no_grad():
        reference = reference_model(tiny_model)(torch.tensor([token_ids])).logits[0].log_softmax(-1)
    assert logprobs[0] is None
    assert logprobs[1:] == pytest.approx(reference[range(35), list(token_ids[1:])].tolist(), abs=1e-3)


def test_a_batch_of_ids_is_answered_in_order(router, tiny_model):
    prompts = [distinct_ids(20, start) for start in (3, 4, 5)]
    replies = router.post("/generate", json=generate_body(prompts, max_new_tokens=4, ignore_eos=True)).json()
    assert [reply["output_ids"] for reply in replies] == [reference_greedy(tiny_model, ids, 4) for ids in prompts]


def test_openais_sdk_chats_and_completes_through_it(client, tiny_model):
    settings = {"model": tiny_model, "temperature": 0, "max_tokens": 6, "extra_body": {"ignore_eos": True}}
    chat_ids = tiny_tokenizer().apply_chat_template(MESSAGES, add_generation_prompt=True, return_dict=False)
    expected = greedy_text(tiny_model, chat_ids, 6)
    samples = client.chat.completions.create(messages=MESSAGES, n=2, **settings).choices
    assert [sample.message.content for sample in samples] == [expected] * 2
    chunks = client.chat.completions.create(messages=MESSAGES, stream=True, **settings)
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == expected
    completion = client.completions.create(prompt="do re mi", **settings)
    assert completion.choices[0].text == greedy_text(tiny_model, tiny_tokenizer().encode("do re mi"), 6)


def test_a_clients_mistake_stays_a_400(router):
    response = router.post("/generate", json=generate_body([10**6], max_new_tokens=1))
    assert (response.status_code, "input_ids" in response.text) == (400, True)


def test_it_understands_what_the_workers_say_about_themselves(router, mode, tiny_model):
    num_workers = 1 if mode == "regular" else 2
    assert [worker["model_id"] for worker in router.get("/workers").json()["workers"]] == [tiny_model] * num_workers
    assert router.get("/health_generate").status_code == 200
    if mode == "pd":  # with --dp-aware it sends these to `URL@RANK`, which is no address
        assert router.get("/get_model_info").json()["architectures"] == ["LlamaForCausalLM"]
        assert [worker["load"] for worker in router.get("/get_loads").json()["workers"]] == [0, 0]
        assert "max_total_num_tokens" in router.get("/engine_metrics").text
        wait_until(lambda: router.post("/flush_cache").json()["status"] == "success", "the caches are flushed")
