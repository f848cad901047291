"""A prefill and a decode worker on one GPU, behind a router, against transformers on the CPU."""

import re

import pytest
import torch

from servers import Server, generate_body
from tiny_models import distinct_ids, reference_greedy, reference_model

pytestmark = pytest.mark.gpu


@pytest.fixture(scope="module")
def router(tiny_model):
    flags = ("--device", "cuda", "--chunked-prefill-size", 64, "--max-running-requests", 4)
    with (
        Server.worker(tiny_model, *flags, role="prefill") as prefill,
        Server.worker(tiny_model, *flags, role="decode") as decode,
        Server.router("--prefill", prefill.url, "--decode", decode.url) as router,
    ):
        yield router.wait_for_workers(2)


def test_decode_continues_from_the_pages_that_prefill_sent(router, tiny_model):
    prompts = [distinct_ids(length, start=length) for length in (300, 77, 130)]
    for prompt, reply in zip(prompts, router.generate(prompts, max_new_tokens=24, ignore_eos=True), strict=True):
        assert reply["output_ids"] == reference_greedy(tiny_model, prompt, 24)
        assert reply["meta_info"]["cached_tokens_details"]["peer"] == len(prompt)


def test_logprobs_from_both_workers_are_those_of_transformers(router, tiny_model):
    prompt = distinct_ids(150, start=5)
    body = generate_body(prompt, max_new_tokens=8, ignore_eos=True) | {"return_logprob": True, "logprob_start_len": 0}
    reply = router.http.post("/generate", json=body).json()
    token_ids = prompt + reply["output_ids"]
    triples = reply["meta_info"]["input_token_logprobs"][1:] + reply["meta_info"]["output_token_logprobs"]
    with torch.inference_mode():
        rows = reference_model(tiny_model)(torch.tensor([token_ids[:-1]])).logits[0].log_softmax(1)
    expected = rows[range(len(rows)), token_ids[1:]].tolist()
    assert [logprob for logprob, _, _ in triples] == pytest.approx(expected, abs=1e-3)


def test_a_grammar_holds_beside_a_request_that_has_none(router, tiny_model):
    pattern, prompts = r"zq[0-9]{12}-(left|right)", [distinct_ids(100, start=start) for start in (1, 2)]
    settings = [{"regex": pattern, "temperature": 1}, {"temperature": 0, "max_new_tokens": 30, "ignore_eos": True}]
    guided, free = router.http.post("/generate", json={"input_ids": prompts, "sampling_params": settings}).json()
    assert re.fullmatch(pattern, guided["text"])
    assert free["output_ids"] == reference_greedy(tiny_model, prompts[1], 30)
