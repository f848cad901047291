"""A real chat model, on one server and behind a router with prefill and decode. Prompts go in chunks of 32 tokens.

With `-rP`, each test of logprobs prints its largest difference from transformers.
"""

import functools

import pytest
import torch
import transformers

from servers import Server, generate_body
from stage import openai_client
from tiny_models import reference_greedy, reference_model

pytestmark = pytest.mark.hub

MESSAGES = [{"role": "user", "content": "What is the capital of France?"}]
PROMPT = "The lighthouse keeper wrote in his log:"
LONG_IDS = [1000 + 37 * index % 9000 for index in range(97)]
TOLERANCE = 1e-3


@pytest.fixture(scope="module")
def servers(real_model):
    flags = ("--max-total-tokens", 2048, "--chunked-prefill-size", 32)
    with (
        Server.worker(real_model, *flags) as plain,
        Server.worker(real_model, *flags, role="prefill") as prefill,
        Server.worker(real_model, *flags, role="decode") as decode,
        Server.router("--prefill", prefill.url, "--decode", decode.url) as router,
    ):
        yield {"plain": plain.wait_ready(), "router": router.wait_for_workers(2)}


@pytest.fixture
def router(servers):
    return servers["router"]


@pytest.fixture(scope="module")
def tokenizer(real_model):
    return transformers.AutoTokenizer.from_pretrained(real_model)


@functools.cache
def reference_logprobs(model_path, token_ids):
    """[position, token]: what follows each position."""
    with torch.inference_mode():
        return reference_model(model_path)(torch.tensor([token_ids])).logits[0].log_softmax(1)


def assert_close(pairs):
    difference = max(abs(ours - float(theirs)) for ours, theirs in pairs)
    print(f"{len(pairs)} logprobs, largest difference {difference:.1e}")
    assert difference < TOLERANCE


def post(server, path, body):
    response = server.http.post(path, json=body)
    assert response.status_code == 200, response.text
    return response.json()


def flush(server):
    assert server.http.post("/flush_cache?timeout=60").status_code == 200


def test_every_kind_of_logprob_is_that_of_transformers(server, real_model, tokenizer):
    prompt, chosen_ids = tokenizer.encode(f"{PROMPT} the lamp held, and no ship came. " * 4), [0, 260, 49151]
    fields = {"return_logprob": True, "top_logprobs_num": 5, "token_ids_logprob": chosen_ids}
    pairs = []
    flush(server)
    for start in (0, 40):
        body = generate_body(prompt, max_new_tokens=8, ignore_eos=True) | fields | {"logprob_start_len": start}
        reply = post(server, "/generate", body)
        info, token_ids = reply["meta_info"], prompt + reply["output_ids"]
        own, top, chosen = (
            info[f"input_{kind}"][1:] + info[f"output_{kind}"]
            for kind in ("token_logprobs", "top_logprobs", "token_ids_logprobs")
        )
        assert [token_id for _, token_id, _ in own] == token_ids[start + 1 :]
        rows = reference_logprobs(real_model, tuple(token_ids))[start:-1]
        for row, own_triple, top_triples, chosen_triples in zip(rows, own, top, chosen, strict=True):
            assert [token_id for _, token_id, _ in chosen_triples] == chosen_ids
            pairs += [(logprob, row[token_id]) for logprob, token_id, _ in (own_triple, *top_triples, *chosen_triples)]
            pairs += zip([logprob for logprob, _, _ in top_triples], row.topk(5).values, strict=True)
    assert info["cached_tokens_details"]["device"] >= 32
    assert_close(pairs)


def test_an_echoed_prompt_has_every_logprob_when_cold_cached_and_partly_cached(server, real_model):
    def echo():
        body = {"prompt": LONG_IDS, "echo": True, "logprobs": 2, "max_tokens": 1, "temperature": 0}
        return post(server, "/v1/completions", body)["choices"][0]["logprobs"]

    flush(server)
    runs = [echo(), echo()]
    flush(server)
    server.generate(LONG_IDS[:64], max_new_tokens=1)
    runs.append(echo())
    rows, pairs = reference_logprobs(real_model, tuple(LONG_IDS)), []
    expected = [*rows[range(96), LONG_IDS[1:]], rows[-1].max()]
    for run in runs:
        assert (run["token_logprobs"][0], run["top_logprobs"][0]) == (None, None)
        pairs += zip(run["token_logprobs"][1:], expected, strict=True)
        pairs += zip([max(top.values()) for top in run["top_logprobs"][1:]], rows.max(1).values, strict=True)
    assert_close(pairs)


def test_scores_are_those_of_transformers(server, real_model, tokenizer):
    query, items = f"{PROMPT} the lamp held, and no ship came. Is that good news?", [" Answer:", " I would say"]
    labels = [tokenizer.encode(word)[0] for word in (" yes", " no")]
    scores = post(server, "/v1/score", {"query": query, "items": items, "label_token_ids": labels})["scores"]
    rows = [reference_logprobs(real_model, tuple(tokenizer.encode(query + item)))[-1, labels] for item in items]
    assert_close(list(zip(torch.tensor(scores).log().flatten().tolist(), torch.cat(rows), strict=True)))


def test_seeds_give_different_names_and_each_repeats_in_any_company(router, background):
    def sample(**settings):
        body = {"messages": [{"role": "user", "content": "Invent a name for a boat."}], "temperature": 1}
        choices = post(router, "/v1/chat/completions", body | {"max_tokens": 32} | settings)["choices"]
        return [choice["message"]["content"] for choice in choices]

    def together(*all_settings):
        return [call.result() for call in [background(sample, **settings) for settings in all_settings]]

    *texts, four = together(*({"seed": seed} for seed in range(8)), {"seed": 5, "n": 4})
    again, four_again, _ = together({"seed": 0}, {"seed": 5, "n": 4}, {"n": 3})
    assert len({text for (text,) in texts}) >= 6
    assert len(set(four)) > 1
    assert (again, four_again) == (texts[0], four)


def test_the_sdk_streams_a_chat_that_ends_where_transformers_ends_it(router, real_model, tokenizer):
    flush(router)
    with openai_client(router) as client:
        extras = {"return_cached_tokens_details": True}
        chunks = list(
            client.chat.completions.create(
                model="any", messages=MESSAGES, temperature=0, stream=True, extra_body=extras
            )
        )
    prompt_ids = tokenizer.apply_chat_template(MESSAGES, add_generation_prompt=True, return_dict=False)
    expected = reference_greedy(real_model, prompt_ids, 16)
    expected_text = tokenizer.decode(expected[: expected.index(tokenizer.eos_token_id)])
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == expected_text
    assert chunks[-1].choices[0].finish_reason == "stop"
    assert chunks[-1].sglext["cached_tokens_details"]["peer"] == len(prompt_ids)


def test_a_stop_string_cuts_real_text(router, real_model, tokenizer):
    expected = reference_greedy(real_model, tokenizer.encode(PROMPT), 12)
    text = tokenizer.decode(expected)
    stop = tokenizer.decode(expected[5:8])[1:]
    reply = router.generate(PROMPT, stop=stop)
    assert (reply["text"], reply["output_ids"]) == (text[: text.index(stop)], expected[:8])
