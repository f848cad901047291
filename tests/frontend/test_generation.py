"""Answers of the tiny model, from a plain server and through a router with prefill and decode, against transformers."""

import pytest

from servers import wait_until
from tiny_models import distinct_ids, reference_greedy, tiny_tokenizer

TEXT = "bada kilo mesa"
MESSAGES = [{"role": "system", "content": "dodo"}, {"role": "user", "content": "bada kilo"}]
GREEDY = {"model": "tiny", "temperature": 0, "extra_body": {"ignore_eos": True}}


@pytest.fixture
def reference(tiny_model):
    return lambda prompt_ids, num_tokens: reference_greedy(tiny_model, prompt_ids, num_tokens)


def encode(text):
    return tiny_tokenizer().encode(text)


def decode(token_ids):
    return tiny_tokenizer().decode(token_ids, skip_special_tokens=True)


def encode_chat(messages, **settings):
    return tiny_tokenizer().apply_chat_template(messages, return_dict=False, **settings)


def wait_idle(servers):
    for name in ("plain", "prefill", "decode"):
        wait_until(lambda name=name: servers[name].http.post("/flush_cache").status_code == 200, f"{name} is idle")


def test_generate_answers_as_transformers_does(server, reference):
    reply = server.generate(TEXT, max_new_tokens=100, ignore_eos=True)
    expected, meta_info = reference(encode(TEXT), 100), reply["meta_info"]
    assert (reply["output_ids"], reply["text"]) == (expected, decode(expected))
    assert meta_info["finish_reason"] == {"type": "length", "length": 100}
    assert (meta_info["prompt_tokens"], meta_info["completion_tokens"]) == (len(encode(TEXT)), 100)
    assert (meta_info["dp_rank"], meta_info["num_retractions"], len(meta_info["id"])) == (0, 0, 32)
    assert meta_info["e2e_latency"] > 0


def test_a_streamed_batch_is_cumulative_and_indexed(server, reference):
    prompts, lengths = [distinct_ids(40, 1), distinct_ids(3, 2)], [30, 9]
    params = [{"temperature": 0, "ignore_eos": True, "max_new_tokens": length} for length in lengths]
    events = list(server.stream("/generate", {"input_ids": prompts, "sampling_params": params, "rid": "r"}))
    for index, (prompt, length) in enumerate(zip(prompts, lengths, strict=True)):
        *earlier, last = [event for event in events if event["index"] == index]
        assert (last["output_ids"], last["meta_info"]["id"]) == (reference(prompt, length), f"r_{index}")
        for event in earlier:
            assert event["output_ids"] == last["output_ids"][: event["meta_info"]["completion_tokens"]]
            assert last["text"].startswith(event["text"])
            assert event["meta_info"]["finish_reason"] is None


def test_cached_tokens_name_their_source(servers):
    def details(name):
        meta_info = servers[name].generate(distinct_ids(70, 3), max_new_tokens=2)["meta_info"]
        assert meta_info["cached_tokens"] == sum(meta_info["cached_tokens_details"].values())
        return meta_info["cached_tokens_details"]

    wait_idle(servers)
    nothing = {"device": 0, "host": 0, "storage": 0, "peer": 0}
    assert details("plain") == nothing
    assert details("plain") == nothing | {"device": 64}
    assert details("router") == nothing | {"peer": 70}
    assert details("router") == nothing | {"device": 64, "peer": 6}
    assert servers["router"].http.post("/flush_cache?timeout=60").text.startswith("Cache flushed.")
    assert details("router") == nothing | {"peer": 70}


def test_a_stop_token_is_counted_but_not_shown(server, reference):
    expected = reference(encode(TEXT), 6)
    expected = expected[: expected.index(expected[-1]) + 1]
    reply = server.generate(TEXT, stop_token_ids=[expected[-1]])
    assert (reply["output_ids"], reply["text"]) == (expected, decode(expected[:-1]))
    assert reply["meta_info"]["finish_reason"] == {"type": "stop", "matched": expected[-1]}


def test_default_null_and_zero_lengths(server):
    def count(num_prompt_tokens, **params):
        return len(server.generate(distinct_ids(num_prompt_tokens), ignore_eos=True, **params)["output_ids"])

    assert count(5) == 128
    assert count(5, max_new_tokens=0) == 0
    assert count(4090) == count(4090, max_new_tokens=None) == count(4090, max_new_tokens="6") == 6


def test_completions_take_a_list_of_prompts(client, reference):
    prompts = [TEXT, "vuvu"]
    reply = client.completions.create(prompt=prompts, n=2, **GREEDY)
    expected = [decode(reference(encode(prompt), 16)) for prompt in prompts for _ in range(2)]
    assert [(choice.index, choice.text) for choice in reply.choices] == list(enumerate(expected))
    assert (reply.model, reply.object, reply.choices[0].finish_reason) == ("tiny", "text_completion", "length")
    num_prompt_tokens = sum(len(encode(prompt)) for prompt in prompts)
    assert (reply.usage.prompt_tokens, reply.usage.total_tokens) == (num_prompt_tokens, num_prompt_tokens + 64)


def test_a_stream_has_a_usage_chunk_only_on_request(client, reference):
    chunks = list(client.completions.create(prompt=distinct_ids(9), stream=True, **GREEDY))
    assert "".join(chunk.choices[0].text for chunk in chunks) == decode(reference(distinct_ids(9), 16))
    assert [chunk.choices[0].finish_reason for chunk in chunks] == [None] * (len(chunks) - 1) + ["length"]


def test_chat_uses_the_template_streamed_or_not(client, reference):
    prompt_ids = encode_chat(MESSAGES, add_generation_prompt=True)
    expected = decode(reference(prompt_ids, 20))
    whole = client.chat.completions.create(messages=MESSAGES, max_completion_tokens=20, **GREEDY)
    assert (whole.choices[0].message.content, whole.usage.prompt_tokens) == (expected, len(prompt_ids))
    in_parts = [{"role": "developer", "content": [{"type": "text", "text": "dodo"}]}, MESSAGES[1]]
    with client.chat.completions.stream(
        messages=in_parts, max_tokens=20, stream_options={"include_usage": True}, **GREEDY
    ) as stream:
        streamed = stream.until_done().current_completion_snapshot
    assert (streamed.choices[0].message.role, streamed.choices[0].message.content) == ("assistant", expected)
    assert streamed.usage.completion_tokens == 20
    assert streamed.usage.prompt_tokens_details.cached_tokens >= 16


def test_chat_can_continue_its_final_message_and_tell_the_cache_sources(client, reference):
    messages = [*MESSAGES, {"role": "assistant", "content": "pilo"}]
    extras = {"continue_final_message": True, "ignore_eos": True, "return_cached_tokens_details": True}
    reply = client.chat.completions.create(messages=messages, max_tokens=8, **GREEDY | {"extra_body": extras})
    assert reply.choices[0].message.content == decode(reference(encode_chat(messages, continue_final_message=True), 8))
    assert sum(reply.sglext["cached_tokens_details"].values()) == reply.usage.prompt_tokens_details.cached_tokens


def test_seeds_are_honoured(client, background):
    def sample(**settings):
        reply = client.chat.completions.create(
            model="tiny", messages=MESSAGES, temperature=1, max_tokens=32, **settings
        )
        return [choice.message.content for choice in reply.choices]

    texts = [sample(seed=seed)[0] for seed in range(8)]
    assert len(set(texts)) == 8
    unseeded = [background(sample) for _ in range(7)]
    assert sample(seed=0) == texts[:1]
    assert len({reply.result()[0] for reply in unseeded}) >= 6
    four = sample(seed=5, n=4)
    assert (len(set(four)), four[0], sample(seed=5, n=4)) == (4, texts[5], four)


def test_a_seed_gives_the_same_text_with_and_without_a_handoff(servers):
    params = {"temperature": 0.9, "top_k": 40, "top_p": 0.9, "min_p": 0.01, "sampling_seed": -3, "max_new_tokens": 40}
    assert servers["router"].generate(TEXT, **params)["text"] == servers["plain"].generate(TEXT, **params)["text"]


@pytest.mark.parametrize(
    "narrowing", [{"top_k": 1}, {"top_p": 1e-300}, {"min_p": 1}, {"temperature": 1e-9}, {"temperature": 1e-6}]
)
def test_each_filter_at_its_narrowest_is_greedy(servers, reference, narrowing):
    reply = servers["plain"].generate(TEXT, **{"temperature": 1, "max_new_tokens": 12, "ignore_eos": True} | narrowing)
    assert reply["output_ids"] == reference(encode(TEXT), 12)


def test_abort_ends_a_stream_in_good_order_and_frees_the_engines(server, servers):
    stream = server.stream_generate([TEXT] * 1000, max_new_tokens=4000, ignore_eos=True)  # far more than we wait for
    next(stream)
    assert server.http.post("/flush_cache").status_code == 400
    assert server.http.post("/abort_request", json={"abort_all": True}).status_code == 200
    assert list(stream)[-1]["meta_info"]["finish_reason"]["type"] == "abort"
    wait_idle(servers)


def test_metrics_count_what_was_served(server):
    names = ["num_requests_total", "prompt_tokens_total", "generation_tokens_total"]
    names += [f"{name}_seconds_count" for name in ("time_to_first_token", "e2e_request_latency", "inter_token_latency")]
    before = [server.metric(f"sglang:{name}", model_name="tiny") for name in names]
    first, *_ = server.stream_generate(distinct_ids(7), max_new_tokens=20, ignore_eos=True)
    gains = [server.metric(f"sglang:{name}", model_name="tiny") - old for name, old in zip(names, before, strict=True)]
    assert gains == [1, 7, 20, 1, 1, 20 - len(first["output_ids"])]


def test_only_workers_report_engine_metrics(servers):
    assert servers["decode"].metric("sglang:max_total_num_tokens", engine_type="decode", dp_rank="0") == 16384
    assert "max_total_num_tokens" not in servers["router"].http.get("/metrics").text


def test_models_and_workers_are_listed(client, servers):
    (card,) = client.models.list()
    assert (card.id, card.max_model_len, client.models.retrieve("tiny").id) == ("tiny", 4096, "tiny")
    rows = servers["router"].workers()
    assert [(row["role"], row["dp_rank"], row["url"], row["pid"], row["state"]) for row in rows] == [
        (role, 0, servers[role].url, servers[role].process.pid, "ready") for role in ("prefill", "decode")
    ]
    assert [row["bootstrap_port"] is None for row in rows] == [False, True]
