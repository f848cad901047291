"""Grammars and processors as a client sees them: on a plain server, and through a router over prefill and decode."""

import contextlib
import json
import re
import socket
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import psutil
import pytest

from grammar_cases import JUDGED, PET, check_call, check_pet, nested_choices
from processor_package import installed_for_children
from servers import Server, generate_body, wait_until
from stage import openai_client
from tiny_models import distinct_ids, reference_greedy, tiny_tokenizer

DEADLINE_S = 8
SAMPLED = {"temperature": 1, "max_new_tokens": 700, "skip_special_tokens": False}


@pytest.fixture(scope="module")
def servers(tiny_model, tmp_path_factory):
    """The plain server has xgrammar, and the others llguidance. Every pool is small enough for a crowd to outgrow."""
    folder = tmp_path_factory.mktemp("site")
    (folder / "secret").write_text("a secret of enough bytes")
    secret = ("--cluster-secret-file", folder / "secret")
    flags = ("--max-total-tokens", 1024, "--page-size", 4, "--enable-custom-logit-processor", *secret)
    xgrammar = ("--grammar-backend", "xgrammar", "--grammar-compile-timeout", DEADLINE_S)
    with contextlib.ExitStack() as stack:
        with installed_for_children(folder):
            plain = stack.enter_context(Server.worker(tiny_model, *flags, *xgrammar))
            prefill = stack.enter_context(
                Server.worker(tiny_model, *flags, "--grammar-backend=outlines", role="prefill")
            )
            decode = stack.enter_context(Server.worker(tiny_model, *flags, role="decode"))
        router = stack.enter_context(Server.router("--prefill", prefill.url, "--decode", decode.url, *secret))
        servers = {"plain": plain, "prefill": prefill, "decode": decode, "router": router}
        for server in servers.values():
            server.wait_ready()
        router.wait_for_workers(2)
        yield servers
        assert not any("Traceback" in server.log for server in servers.values())


@pytest.fixture(params=["plain", "router"])
def server(request, servers):
    return servers[request.param]


@pytest.fixture
def worker(server, servers):
    """The one that gives the server's answers."""
    return servers["decode"] if server is servers["router"] else server


def post(server, fields=(), prompt="ba", **sampling_params):
    return server.http.post("/generate", json=generate_body(prompt, **sampling_params) | dict(fields))


def refusal(response):
    assert response.status_code == 400, response.text
    return response.json()["error"]["message"]


def fresh_prompt(start):
    """Long enough to be handed off."""
    return distinct_ids(150, start)


def test_outlines_gives_the_default_backend_with_a_warning(servers):
    assert "outlines is not available, so grammars use llguidance" in servers["prefill"].log
    assert servers["prefill"].generate("ba", regex="one")["text"] == "one"


def test_the_metrics_count_compilations_hits_and_refusals(servers):
    def counts():
        names = ["grammar_compilation_time_seconds_count", "num_grammar_cache_hit_total", "num_grammar_aborted_total"]
        return [server.metric(f"sglang:{name}") for name in names]

    server = servers["decode"]
    compilations, hits, refusals = counts()
    for pattern in ("counted", "counted", "(", "counted"):
        post(server, regex=pattern)
    wait_until(lambda: counts() == [compilations + 1, hits + 2, refusals + 1], "they are counted")
    assert server.metric("sglang:grammar_compilation_time_seconds_sum") > 0


@pytest.mark.parametrize(("grammar", "judge"), JUDGED, ids=[grammar.kind for grammar, _ in JUDGED])
def test_every_kind_of_grammar_holds_streamed_or_not(server, worker, grammar, judge):
    prompt, params = fresh_prompt(len(grammar.source)), SAMPLED | {grammar.kind: grammar.source, "sampling_seed": 3}
    reply = server.generate(prompt, **params)
    judge(reply["text"])
    assert reply["meta_info"]["finish_reason"]["type"] == "stop"
    assert (reply["meta_info"]["cached_tokens_details"]["peer"] > 0) == (worker is not server)
    assert list(server.stream_generate(prompt, **params))[-1]["text"] == reply["text"]


def test_the_openai_client_gets_its_response_format(server):
    with openai_client(server) as client:
        reply = client.chat.completions.create(
            model="any",
            messages=[{"role": "user", "content": "ba"}],
            response_format={"type": "json_schema", "json_schema": {"name": "pet", "schema": PET}},
            max_tokens=700,
            n=3,
            seed=1,
        )
    for choice in reply.choices:
        check_pet(choice.message.content)
    assert len({choice.message.content for choice in reply.choices}) == 3


def test_a_tag_with_structures_and_triggers_leaves_text_free_and_holds_after_a_trigger(server):
    begin = "<|im_start|>adopt\n"
    tag = {"structures": [{"begin": begin, "schema": PET, "end": "\n</call>"}], "triggers": ["<|im_start|>"]}
    params = SAMPLED | {"structural_tag": json.dumps(tag), "sampling_seed": 0, "stop": "</call>", "no_stop_trim": True}
    text = server.generate("ba", **params, logit_bias={"1": 3, "2": -100})["text"]
    assert text.index(begin) > 0
    check_call(text[text.index(begin) :])


def test_preemption_changes_no_answer(server):
    def body_of(index):
        params = {"regex": "([0-9]{9}-){35}", "sampling_seed": index, "custom_params": {"token_ids": sevens}}
        return generate_body(distinct_ids(70, start=300 + index), **SAMPLED | params)

    sevens = server.generate("ba", regex="7")["output_ids"][:1]
    bodies, processor = [body_of(index) for index in range(4)], {"custom_logit_processor": "disallowed_tokens"}
    batch = {key: [body[key] for body in bodies] for key in bodies[0]}
    replies = server.http.post("/generate", json=batch | processor).json()
    assert all(re.fullmatch("([0-689]{9}-){35}", reply["text"]) for reply in replies)
    index = next(index for index, reply in enumerate(replies) if reply["meta_info"]["num_retractions"])
    assert server.http.post("/generate", json=bodies[index] | processor).json()["text"] == replies[index]["text"]


@pytest.mark.parametrize(
    ("field", "source", "cause"),
    [
        ("json_schema", '{"type":"teapot"}', "teapot"),
        ("json_schema", '{"$ref":"#/$defs/absent"}', "absent"),
        ("regex", "(ab[", "unclosed"),
    ],
)
def test_a_grammar_that_does_not_compile_is_refused_every_time(server, tiny_model, field, source, cause):
    neighbour = server.stream_generate([5, 9], max_new_tokens=60, ignore_eos=True)
    next(neighbour)
    for prompt in ("ba", fresh_prompt(400)):
        for stream in (False, False, True, True):
            message = refusal(post(server, {"stream": stream}, prompt, **{field: source}))
            assert message.startswith(f"sampling_params.{field}: ")
            assert cause in message
    assert list(neighbour)[-1]["output_ids"] == reference_greedy(tiny_model, [5, 9], 60)
    assert server.http.get("/health").status_code == 200
    wait_until(lambda: not any(row["running"] for row in server.workers()), "nothing runs")


def test_a_schema_that_compiles_for_minutes_holds_up_nobody_and_stops_at_its_deadline(servers):
    server = servers["plain"]
    server.generate("ba", regex="the compiler has started")
    processes = set(server.children)
    with ThreadPoolExecutor(4) as threads:
        slow = [threads.submit(post, server, json_schema=json.dumps(nested_choices(12))) for _ in range(4)]
        wait_until(lambda: set(server.children) - processes, "it compiles")
        assert server.generate("ba", json_schema='{"type":"boolean"}')["text"] in ("true", "false")
        assert not any(reply.done() for reply in slow)
        wait_until(lambda: server.metric("sglang:num_grammar_queue_reqs") == 4, "all four wait")
        forks = set(server.children) - processes
        for reply in slow:
            assert f"did not compile within {DEADLINE_S} s" in refusal(reply.result())
    assert not psutil.wait_procs(forks, DEADLINE_S / 2)[1]  # by itself, a fork would go on for longer than that
    wait_until(lambda: server.metric("sglang:num_grammar_timeout_total") == 1, "the timeout is counted")
    assert server.generate("ba", regex="alive")["text"] == "alive"


def test_the_default_backend_compiles_ten_levels_of_choices(servers):
    schema, closing = nested_choices(10), dict.fromkeys(tiny_tokenizer().convert_tokens_to_ids(["]", "}"]), 20)
    params = SAMPLED | {"json_schema": json.dumps(schema), "n": 4, "logit_bias": closing, "sampling_seed": 0}
    for reply in servers["router"].generate(fresh_prompt(410), **params):
        jsonschema.validate(json.loads(reply["text"]), schema)


def test_a_schema_may_be_a_hundred_levels_deep(server):
    def nested(depth):
        return '{"$defs":{"unused":' + '{"items":' * (depth - 2) + "true" + "}" * (depth - 1) + ',"type":"null"}'

    assert server.generate("ba", json_schema=nested(100))["text"] == "null"
    for depth in (101, 50_000):
        assert "nested more than 100 deep" in refusal(post(server, json_schema=nested(depth)))


def test_a_reference_to_a_url_is_not_fetched(server):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setblocking(False)
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/schema.json"
        assert url in refusal(post(server, json_schema=json.dumps({"$ref": url})))
        with pytest.raises(BlockingIOError):
            listener.accept()


def test_a_package_s_processor_steers_each_prompt_of_a_batch_with_its_own_params(server, worker):
    prompts = [[*fresh_prompt(420 + index), 9] for index in range(2)]
    params = [{"max_new_tokens": 4, "custom_params": {"step": step}} for step in (3, 5)]
    body = {"input_ids": prompts, "sampling_params": params, "custom_logit_processor": "count_on"}
    replies = server.http.post("/generate", json=body).json()
    assert [reply["output_ids"] for reply in replies] == [[12, 15, 18, 21], [14, 19, 24, 29]]
    assert (replies[0]["meta_info"]["cached_tokens_details"]["peer"] > 0) == (worker is not server)


def test_the_openai_client_names_a_processor(server, tiny_model):
    prompt, params = [*fresh_prompt(430), 400], {"thinking_budget": 2, "start_token_id": 400, "end_token_id": 1}
    extras = {"custom_logit_processor": "thinking_budget", "custom_params": params}
    with openai_client(server) as client:
        reply = client.completions.create(
            model="any", prompt=prompt, max_tokens=3, temperature=0, extra_body=extras | {"skip_special_tokens": False}
        )
    assert reply.choices[0].text == tiny_tokenizer().decode([*reference_greedy(tiny_model, prompt, 2), 1])


@pytest.mark.parametrize(
    ("processor", "params", "pattern"),
    [
        (json.dumps({"callable": "80" * 999}), {}, "custom_logit_processor: .*pickled.*splitserve.logit_processors"),
        ("absent", {}, "custom_logit_processor: 'absent' .*splitserve.logit_processors.*count_on"),
        ("disallowed_tokens", {"token_ids": [512]}, "sampling_params.custom_params: token_ids: 512 is outside"),
    ],
    ids=["pickled", "unknown", "params"],
)
def test_a_refused_processor_says_what_to_do(server, processor, params, pattern):
    response = post(server, {"custom_logit_processor": processor}, fresh_prompt(440), custom_params=params)
    assert re.match(pattern, refusal(response))
