"""`/generate`'s fields and `/v1/score` against transformers: on one server, and across prefill and decode.

Prompts are computed in chunks of 32 tokens, and the pools are so small that a crowd is preempted.
"""

import itertools
import random
import socket
from collections import Counter

import pytest
import torch

from servers import Server, generate_body, wait_until
from tiny_models import EOS_ID, VOCAB_SIZE, distinct_ids, reference_greedy, reference_model, tiny_tokenizer

POOL_TOKENS = 256
CHOSEN_IDS = [9, VOCAB_SIZE - 1, 0]
ALL_LOGPROBS = {"return_logprob": True, "logprob_start_len": 0, "top_logprobs_num": 3, "token_ids_logprob": CHOSEN_IDS}

_starts = itertools.count()


@pytest.fixture(scope="module")
def servers(tiny_model):
    flags = ("--chunked-prefill-size", 32, "--max-total-tokens", POOL_TOKENS, "--max-queued-requests", 64)
    with (
        Server.worker(tiny_model, *flags) as plain,
        Server.worker(tiny_model, *flags, role="prefill") as prefill,
        Server.worker(tiny_model, *flags, "--replica-slot", 3, role="decode") as decode,
        Server.router("--prefill", prefill.url, "--decode", decode.url) as router,
    ):
        for server in (plain, prefill, decode, router):
            server.wait_ready()
        yield {"plain": plain, "prefill": prefill, "decode": decode, "router": router.wait_for_workers(2)}
        assert not any("Traceback" in server.log for server in (plain, prefill, decode, router))


def fresh_ids(length):
    """A prompt that no cache has seen."""
    return distinct_ids(length, next(_starts))


def body_of(prompt, fields=None, **params):
    return generate_body(prompt, **{"max_new_tokens": 5, "ignore_eos": True} | params) | (fields or {})


def post(server, body, path="/generate"):
    response = server.http.post(path, json=body)
    assert response.status_code == 200, response.text
    return response.json()


def forward(model_path, token_ids):
    """The logprobs and the hidden state after each token."""
    with torch.inference_mode():
        outputs = reference_model(model_path)(torch.tensor([token_ids]), output_hidden_states=True)
    return outputs.logits[0].log_softmax(1), outputs.hidden_states[-1][0]


def assert_logprobs(model_path, prompt, fields, reply):
    """Every list of the reply, and no other, is what transformers makes of the prompt and the answer."""
    token_ids = prompt + reply["output_ids"]
    logprobs, _ = forward(model_path, token_ids)
    start = fields.get("logprob_start_len", len(prompt))

    def triples(position, ids):
        return [[pytest.approx(logprobs[position - 1, id].item(), abs=1e-3), id, None] for id in ids]

    kinds = {"token_logprobs": lambda position: triples(position, [token_ids[position]])[0]}
    if count := fields.get("top_logprobs_num"):
        kinds["top_logprobs"] = lambda position: triples(position, logprobs[position - 1].topk(count).indices.tolist())
    if chosen_ids := fields.get("token_ids_logprob"):
        kinds["token_ids_logprobs"] = lambda position: triples(position, chosen_ids)
    expected = {}
    for kind, entry in kinds.items():
        unscored = [[None, token_id, None] if kind == "token_logprobs" else None for token_id in prompt[start:][:1]]
        expected[f"input_{kind}"] = unscored + [entry(position) for position in range(start + 1, len(prompt))]
        expected[f"output_{kind}"] = [entry(position) for position in range(len(prompt), len(token_ids))]
    assert {key: value for key, value in reply["meta_info"].items() if key.endswith("_logprobs")} == expected
    assert reply["meta_info"]["output_token_logprobs_length"] == len(reply["output_ids"])


def test_prompt_logprobs_are_whole_when_cold_cached_and_partly_cached(server, tiny_model):
    prompt, partly_cached = fresh_ids(97), fresh_ids(97)
    post(server, body_of(partly_cached[:64]))
    for token_ids in (prompt, prompt, partly_cached):
        reply = post(server, body_of(token_ids, ALL_LOGPROBS))
        assert reply["output_ids"] == reference_greedy(tiny_model, token_ids, 5)
        assert_logprobs(tiny_model, token_ids, ALL_LOGPROBS, reply)


@pytest.mark.parametrize("max_new_tokens", [0, 3])
@pytest.mark.parametrize("start", [None, 1, 50, 68, 69, 70])
def test_the_prompts_logprobs_begin_where_asked(server, tiny_model, start, max_new_tokens):
    prompt = distinct_ids(70, 400)
    fields = {"return_logprob": True, "top_logprobs_num": 2} | ({} if start is None else {"logprob_start_len": start})
    reply = post(server, body_of(prompt, fields, max_new_tokens=max_new_tokens))
    assert reply["meta_info"]["finish_reason"] == {"type": "length", "length": max_new_tokens}
    assert_logprobs(tiny_model, prompt, fields, reply)


def test_each_event_of_each_sample_has_all_logprobs_so_far_and_the_samples_share_their_prompt(server, tiny_model):
    prompt, last_events = fresh_ids(70), {}
    for event in server.stream("/generate", body_of(prompt, ALL_LOGPROBS, n=3, temperature=2, max_new_tokens=4)):
        assert_logprobs(tiny_model, prompt, ALL_LOGPROBS, event)
        last_events[event["index"]] = event
    assert len({tuple(event["output_ids"]) for event in last_events.values()}) == 3
    hits = [event["meta_info"]["cached_tokens_details"]["device"] for event in last_events.values()]
    assert sorted(hits) == [0, 64, 64]  # any of their handoffs may be the first to pair


def test_each_prompt_of_a_batch_has_its_own_options(server, tiny_model):
    prompts = [fresh_ids(length) for length in (1, 20, 40)]
    fields = {
        "return_logprob": [True, False, True],
        "logprob_start_len": [0, 0, 30],
        "top_logprobs_num": [1, 1, 0],
        "token_ids_logprob": [None, [5], [6, 7]],
        "return_prompt_token_ids": True,
    }
    replies = post(server, body_of(prompts, fields, n=2))
    assert [reply["prompt_token_ids"] for reply in replies[::2]] == prompts
    assert_logprobs(tiny_model, prompts[0], {"logprob_start_len": 0, "top_logprobs_num": 1}, replies[1])
    assert "output_token_logprobs" not in replies[2]["meta_info"]
    assert_logprobs(tiny_model, prompts[2], {"logprob_start_len": 30, "token_ids_logprob": [6, 7]}, replies[5])


def test_logprobs_carry_their_text_and_end_at_a_stop_string(server, tiny_model):
    fields = {"return_logprob": True, "logprob_start_len": 0, "top_logprobs_num": 1, "return_text_in_logprobs": True}
    reply = post(server, body_of("bada kilo", fields, regex="red fox<END>blue", stop="x<END>", max_new_tokens=32))
    info, decode = reply["meta_info"], tiny_tokenizer().decode
    assert reply["text"] == "red fo"
    assert "".join(text for _, _, text in info["input_token_logprobs"]) == "bada kilo"
    assert "".join(text for _, _, text in info["output_token_logprobs"]) == "red fox<END>"
    assert len(info["output_top_logprobs"]) == len(reply["output_ids"])
    assert all(text == decode([token_id]) for ((_, token_id, text),) in info["output_top_logprobs"])


@pytest.mark.parametrize("max_new_tokens", [0, 4])
def test_hidden_states_are_the_prompts_matrix_and_then_one_for_each_step(server, tiny_model, max_new_tokens):
    prompt = fresh_ids(40)
    fields = {"return_hidden_states": True, "return_logprob": True, "logprob_start_len": 35}
    reply = post(server, body_of(prompt, fields, max_new_tokens=max_new_tokens))
    matrix, *vectors = reply["meta_info"]["hidden_states"]
    assert (len(reply["output_ids"]), len(matrix)) == (max_new_tokens, len(prompt))
    _, expected = forward(tiny_model, prompt + reply["output_ids"][:-1])
    torch.testing.assert_close(torch.tensor(matrix + vectors), expected, atol=1e-3, rtol=0)
    assert_logprobs(tiny_model, prompt, fields, reply)


def test_no_tokens_with_chosen_ids_tells_what_would_follow_the_prompt(server, tiny_model):
    prompt = fresh_ids(40)
    reply = post(server, body_of(prompt, {"return_logprob": True, "token_ids_logprob": CHOSEN_IDS}, max_new_tokens=0))
    (triples,) = reply["meta_info"]["output_token_ids_logprobs"]
    expected = forward(tiny_model, prompt)[0][-1, CHOSEN_IDS].tolist()
    assert [logprob for logprob, _, _ in triples] == pytest.approx(expected, abs=1e-3)
    assert (reply["text"], reply["output_ids"], reply["meta_info"]["completion_tokens"]) == ("", [], 0)


def test_embeddings_are_answered_like_their_tokens_and_never_from_anothers_cache(server, tiny_model):
    prompts = [fresh_ids(40), fresh_ids(40)]
    embeds = reference_model(tiny_model).get_input_embeddings().weight[torch.tensor(prompts)].tolist()
    expected = [reference_greedy(tiny_model, prompt, 5) for prompt in prompts]
    single = post(server, body_of("ignored", {"input_embeds": embeds[0]}))
    batch = post(server, body_of("ignored", {"input_embeds": embeds}))
    assert [reply["output_ids"] for reply in (single, *batch)] == [expected[0], *expected]
    assert [reply["meta_info"]["cached_tokens_details"]["device"] for reply in batch] == [32, 0]


def test_only_equal_salts_share_a_cache(server):
    prompt = fresh_ids(40)
    salts = [{}, {"cache_salt": "ab"}, {"extra_key": "ab"}, {"cache_salt": "a", "extra_key": "b"}, {"cache_salt": "ab"}]
    replies = [post(server, body_of(prompt, salt, max_new_tokens=1)) for salt in salts]
    assert [reply["meta_info"]["cached_tokens_details"]["device"] for reply in replies] == [0, 0, 0, 0, 32]


def shaped_greedy(model_path, prompt, num_tokens, params):
    token_ids, repetition = list(prompt), params.get("repetition_penalty", 1)
    for _ in range(num_tokens):
        with torch.inference_mode():
            logits = reference_model(model_path)(torch.tensor([token_ids])).logits[0, -1].tolist()
        for token_id in set(token_ids):
            logits[token_id] *= 1 / repetition if logits[token_id] > 0 else repetition
        for token_id, count in Counter(token_ids[len(prompt) :]).items():
            logits[token_id] -= count * params.get("frequency_penalty", 0) + params.get("presence_penalty", 0)
        for token_id, bias in params.get("logit_bias", {}).items():
            logits[int(token_id)] += bias
        token_ids.append(logits.index(max(logits)))
    return token_ids[len(prompt) :]


@pytest.mark.parametrize(
    "params",
    [{"repetition_penalty": 0.3}, {"frequency_penalty": -2}, {"presence_penalty": -2}, {"logit_bias": {"77": 4.5}}],
)
def test_each_penalty_and_bias_shapes_the_answer(server, tiny_model, params):
    prompt = distinct_ids(20, 300)
    expected = shaped_greedy(tiny_model, prompt, 12, params)
    assert expected != reference_greedy(tiny_model, prompt, 12)
    assert post(server, body_of(prompt, max_new_tokens=12, **params))["output_ids"] == expected


def test_stop_tokens_wait_for_the_least_number_of_tokens(server):
    reply = server.generate("ba", logit_bias={EOS_ID: 100}, min_new_tokens=3)
    assert [token_id == EOS_ID for token_id in reply["output_ids"]] == [False, False, False, True]


@pytest.mark.parametrize(
    ("stops", "text", "matched"),
    [
        ({"stop": ["x<END>"]}, "red fo", "x<END>"),
        ({"stop": ["blue sky"]}, "red fox<END>blue", EOS_ID),
        ({"stop_regex": r"<[A-Z]+>", "stop": "blue"}, "red fox<END>", r"<[A-Z]+>"),
    ],
)
def test_forced_text_is_cut_alike_streamed_or_not_and_a_grammar_ends_despite_ignore_eos(server, stops, text, matched):
    body = body_of("ba", regex="red fox<END>blue", max_new_tokens=32, **stops)
    events = list(server.stream("/generate", body))
    assert all(text.startswith(event["text"]) for event in events)
    for reply in (events[-1], post(server, body)):
        assert (reply["text"], reply["meta_info"]["finish_reason"]) == (text, {"type": "stop", "matched": matched})


def test_split_characters_stream_whole_beside_their_logprobs_wherever_the_answer_is_cut(servers):
    text, server = "ø🦩🦩🦩鱻𠮷é", servers["router"]
    chat = {"messages": [{"role": "user", "content": "ba"}], "regex": text, "logprobs": True, "max_tokens": 64}
    choices = [chunk["choices"][0] for chunk in server.stream("/v1/chat/completions", chat)]
    entries = [entry for choice in choices if choice.get("logprobs") for entry in choice["logprobs"]["content"]]
    assert "".join(choice["delta"].get("content") or "" for choice in choices) == text
    assert b"".join(bytes(entry["bytes"]) for entry in entries).decode() == text

    fields = {"return_logprob": True, "return_text_in_logprobs": True}
    events = list(server.stream("/generate", body_of("ba", fields, regex=text, max_new_tokens=64)))
    assert all(text.startswith(event["text"]) for event in events)
    assert events[-1]["text"] == text
    for length in range(1, len(events[-1]["output_ids"])):
        body = body_of("ba", fields, regex=text, max_new_tokens=length)
        for reply in (list(server.stream("/generate", body))[-1], post(server, body)):
            assert reply["text"] == tiny_tokenizer().decode(events[-1]["output_ids"][:length])
            assert len(reply["meta_info"]["output_token_logprobs"]) == length


def test_neighbours_with_different_options_leave_each_other_alone(server, tiny_model, background):
    kinds = [
        ({}, {}),
        ({"return_logprob": True, "top_logprobs_num": 4}, {}),
        ({"return_logprob": True, "token_ids_logprob": CHOSEN_IDS, "logprob_start_len": 2}, {}),
        ({}, {"logit_bias": {"77": 4.5}}),
        ({"return_logprob": True}, {"frequency_penalty": -1.5}),
        ({}, {"regex": "[a-f]{99}"}),
    ]
    cases = [(fresh_ids(length), *kind) for length, kind in zip((3, 9, 17, 25, 33, 41), kinds, strict=True)]
    bodies = [body_of(prompt, fields, max_new_tokens=8, **params) for prompt, fields, params in cases]
    alone = [post(server, body)["output_ids"] for body in bodies]
    assert alone[:5] == [shaped_greedy(tiny_model, prompt, 8, params) for prompt, _, params in cases[:5]]
    for seed in range(20):
        order = random.Random(seed).sample(range(6), 6)
        for index, call in [(index, background(post, server, bodies[index])) for index in order]:
            prompt, fields, _ = cases[index]
            assert call.result()["output_ids"] == alone[index]
            if fields:
                assert_logprobs(tiny_model, prompt, fields, call.result())


def test_logprobs_survive_preemption(server, tiny_model):
    prompts = [fresh_ids(40) for _ in range(3)]
    replies = post(server, body_of(prompts, ALL_LOGPROBS, max_new_tokens=64))
    assert any(reply["meta_info"]["num_retractions"] for reply in replies)
    for prompt, reply in zip(prompts, replies, strict=True):
        assert_logprobs(tiny_model, prompt, ALL_LOGPROBS, reply)


def test_a_request_that_fits_the_context_but_not_the_pool_is_refused_and_holds_up_nobody(server, servers, background):
    too_long = background(server.http.post, "/generate", json=body_of(fresh_ids(240), max_new_tokens=64))
    assert len(post(server, body_of(fresh_ids(5)))["output_ids"]) == 5
    assert too_long.result().status_code == 400
    assert f"the KV pool holds {POOL_TOKENS}, so ask for at most 16" in too_long.result().text
    assert len(post(server, body_of(fresh_ids(240), max_new_tokens=16))["output_ids"]) == 16
    for worker in (servers[name] for name in ("plain", "prefill", "decode")):
        wait_until(lambda worker=worker: is_clean(worker), "nothing runs, waits or holds KV")


def is_clean(worker):
    gauges = ("num_running_reqs", "num_queue_reqs", "num_used_tokens")
    assert worker.metric("sglang:max_total_num_tokens") == POOL_TOKENS
    return not any(worker.metric(f"sglang:{name}") for name in gauges)


def test_a_higher_priority_goes_first(servers, background):
    """Whichever comes second finds the prompt in the cache."""
    server, prompt = servers["plain"], fresh_ids(40)
    post(server, {"mode": "in_place"}, "/pause_generation")
    calls = []
    for priority in (-1, 3):
        calls.append(background(post, server, body_of(prompt, {"priority": priority})))
        wait_until(lambda: server.metric("sglang:num_queue_reqs") == len(calls), "the request is queued")
    post(server, {}, "/continue_generation")
    assert [call.result()["meta_info"]["cached_tokens"] for call in calls] == [32, 0]


@pytest.mark.parametrize("stream", [False, True])
def test_a_full_queue_is_a_503_that_says_when_to_retry(server, stream, background):
    post(server, {"mode": "in_place"}, "/pause_generation")
    queued = background(post, server, body_of([[5]] * 60, max_new_tokens=1))
    wait_until(lambda: server.workers()[-1]["running"] == 60, "the queue is nearly full")
    response = server.http.post("/generate", json=body_of([[5]] * 5, {"stream": stream}))
    post(server, {}, "/continue_generation")
    assert len(queued.result()) == 60
    assert (response.status_code, response.headers["retry-after"]) == (503, "1")
    assert "the queue is full" in response.json()["error"]["message"]
    wait_until(lambda: not any(row["running"] for row in server.workers()), "the rest of the batch is aborted")
    assert len(post(server, body_of([5]))["output_ids"]) == 5


def test_a_request_that_no_queue_could_ever_hold_is_a_400(server):
    for field, body in {"input_ids": body_of([[5]] * 65), "sampling_params.n": body_of([5], n=65)}.items():
        response = server.http.post("/generate", json=body)
        assert (response.status_code, response.json()["param"]) == (400, field)
    assert len(post(server, body_of([5], n=64, max_new_tokens=1))) == 64


@pytest.mark.parametrize("apply_softmax", [False, True])
def test_scores_are_the_labels_probabilities_and_the_items_share_the_querys_kv(server, tiny_model, apply_softmax):
    query, items = fresh_ids(64), [[5], [6, 7, 8], []]
    body = {"query": query, "items": items, "label_token_ids": CHOSEN_IDS, "apply_softmax": apply_softmax}
    reply = post(server, body, "/v1/score")
    for item, scores in zip(items, reply["scores"], strict=True):
        logprobs = forward(tiny_model, query + item)[0][-1, CHOSEN_IDS]
        assert scores == pytest.approx((logprobs.softmax(0) if apply_softmax else logprobs.exp()).tolist(), rel=1e-3)
    assert (reply["object"], reply["usage"]["prompt_tokens"]) == ("scoring", 3 * 64 + 4)
    assert reply["usage"]["prompt_tokens_details"]["cached_tokens"] == 64 + 48


def test_a_score_joins_text_in_either_order(server, tiny_model):
    for item_first, text in ((False, "bada kilo"), (True, " kilobada")):
        body = {"query": "bada", "items": [" kilo"], "label_token_ids": [9], "item_first": item_first}
        expected = forward(tiny_model, tiny_tokenizer().encode(text))[0][-1, 9].exp().item()
        assert post(server, body, "/v1/score")["scores"] == [[pytest.approx(expected, rel=1e-3)]]


def test_a_worker_counts_its_ranks_from_zero_and_a_router_uses_the_services(servers):
    def status(name, rank):
        return servers[name].http.post("/generate", json=body_of([5], {"routed_dp_rank": rank})).status_code

    assert [status(name, rank) for name in ("decode", "router") for rank in (0, 3)] == [200, 400, 400, 200]


@pytest.fixture
def pair(servers, background):
    """Posts a body to both workers, as SGLang's router does. Gives prefill's reply and decode's."""
    address = {"bootstrap_host": "127.0.0.1", "bootstrap_port": servers["prefill"].workers()[0]["bootstrap_port"]}

    def pair(body, decode_changes=None, path="/generate", **bootstrap):
        body = body | address | {"bootstrap_room": random.getrandbits(62)} | bootstrap
        prefilled = background(post, servers["prefill"], body, path)
        decoded = post(servers["decode"], body | (decode_changes or {}), path)
        return prefilled.result(), decoded

    return pair


def test_another_router_gets_the_prompts_logprobs_from_prefill_and_the_answer_from_decode(pair, tiny_model):
    prompt = fresh_ids(70)
    prefilled, decoded = pair(body_of(prompt, ALL_LOGPROBS), bootstrap_room=2**63 - 1)
    assert prefilled["meta_info"]["finish_reason"] == {"type": "length", "length": 0}
    assert_logprobs(tiny_model, prompt, ALL_LOGPROBS, prefilled)
    assert decoded["output_ids"] == reference_greedy(tiny_model, prompt, 5)
    assert_logprobs(tiny_model, prompt, ALL_LOGPROBS | {"logprob_start_len": 70}, decoded)
    assert decoded["meta_info"]["cached_tokens_details"]["peer"] == 70


@pytest.mark.parametrize(
    ("num_prompts", "n", "rooms"), [(1, 2, 10), (2, 2, 20), (2, 1, [30, 31]), (2, 2, [40, 41]), (1, 2, [50, 51])]
)
def test_every_sample_is_handed_off_however_its_rooms_are_given(pair, tiny_model, num_prompts, n, rooms):
    prompts = [fresh_ids(10) for _ in range(num_prompts)]
    hosts = ["127.0.0.1"] * len(rooms) if isinstance(rooms, list) else "127.0.0.1"
    _, replies = pair(body_of(prompts, n=n), bootstrap_room=rooms, bootstrap_host=hosts)
    expected = [reference_greedy(tiny_model, prompt, 5) for prompt in prompts for _ in range(n)]
    assert [reply["output_ids"] for reply in replies] == expected
    assert {reply["meta_info"]["cached_tokens_details"]["peer"] for reply in replies} == {10}


def test_decode_computes_the_prompts_records_that_no_router_merges(pair, tiny_model):
    prompt = fresh_ids(20)
    prefilled, decoded = pair(body_of(prompt, ALL_LOGPROBS | {"return_hidden_states": True}))
    assert prefilled["meta_info"]["input_token_logprobs"] == []
    assert_logprobs(tiny_model, prompt, ALL_LOGPROBS, decoded)
    matrix = torch.tensor(decoded["meta_info"]["hidden_states"][0])
    torch.testing.assert_close(matrix, forward(tiny_model, prompt)[1], atol=1e-3, rtol=0)


@pytest.mark.parametrize("fields", [{"return_logprob": True, "logprob_start_len": 0}, ALL_LOGPROBS])
def test_a_pair_answers_a_request_that_only_prefills(pair, tiny_model, fields):
    prompt = fresh_ids(40)
    prefilled, decoded = (reply["meta_info"] for reply in pair(body_of(prompt, fields, max_new_tokens=0)))
    expected = forward(tiny_model, prompt)[0][range(39), prompt[1:]].tolist()
    assert [logprob for logprob, _, _ in prefilled["input_token_logprobs"][1:]] == pytest.approx(expected, abs=1e-3)
    assert (decoded["finish_reason"], decoded["input_token_logprobs"]) == ({"type": "length", "length": 0}, [])


def test_both_workers_answer_when_their_handoff_fails(pair, tiny_model):
    prompt, other = fresh_ids(40), fresh_ids(40)
    prefilled, decoded = pair(body_of(prompt, ALL_LOGPROBS), {"input_ids": other})
    assert_logprobs(tiny_model, prompt, ALL_LOGPROBS, prefilled)
    assert (prefilled["output_ids"], decoded["output_ids"]) == ([], reference_greedy(tiny_model, other, 5))
    assert decoded["meta_info"]["cached_tokens"] == 0


def test_decode_prefills_by_itself_when_nothing_listens_for_it(servers, tiny_model):
    prompt = fresh_ids(10)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        fields = {"bootstrap_host": "127.0.0.1", "bootstrap_port": closed.getsockname()[1], "bootstrap_room": 1}
        assert post(servers["decode"], body_of(prompt, fields))["output_ids"] == reference_greedy(tiny_model, prompt, 5)


@pytest.mark.parametrize(
    ("name", "fields", "fault"),
    [
        ("router", {"bootstrap_host": "127.0.0.1", "bootstrap_room": 1}, "bootstrap_room"),
        ("plain", {"bootstrap_host": "127.0.0.1", "bootstrap_room": 1}, "bootstrap_room"),
        ("prefill", {"bootstrap_host": "127.0.0.1"}, "bootstrap_room"),
        ("prefill", {"bootstrap_room": [1, 2]}, "bootstrap_room"),
        ("decode", {"bootstrap_room": 1}, "bootstrap_host"),
        ("decode", {"bootstrap_host": "127.0.0.1", "bootstrap_room": 1}, "bootstrap_port"),
    ],
)
def test_bootstrap_fields_that_cannot_pair_are_refused(servers, name, fields, fault):
    response = servers[name].http.post("/generate", json=body_of([5], fields))
    assert (response.status_code, response.json()["error"]["param"]) == (400, fault)
