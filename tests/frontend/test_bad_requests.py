"""A client's mistake is a 4xx that names the field, before any stream starts, and it disturbs nobody."""

import json
import os

import openai
import pytest
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

from api_schema import ROUTES, body_of, extreme_fields, openapi_document, tamed
from splitserve.api.body import MAX_BODY_BYTES, MAX_BODY_COMMAS, MAX_BODY_PARTS, count_parts
from splitserve.api.openai_requests import ChatFields, CompletionFields
from splitserve.frontend.native import GenerateFields
from splitserve.frontend.sampling import SamplingParams
from splitserve.frontend.serving import ServingFields
from tiny_models import VOCAB_SIZE, distinct_ids, reference_greedy

GENERATE, COMPLETIONS, CHAT = "/generate", "/v1/completions", "/v1/chat/completions"
GOOD = {
    GENERATE: {"text": "ba", "sampling_params": {"max_new_tokens": 1}},
    COMPLETIONS: {"prompt": "ba", "max_tokens": 1},
    CHAT: {"messages": [{"role": "user", "content": "ba"}], "max_tokens": 1},
}

BAD_SAMPLING = [
    *[("temperature", value) for value in (-1, "hot", float("nan"), float("inf"), "nan", "inf", 1e300, [1], True)],
    *[("top_p", value) for value in (0, 1.5)],
    *[("top_k", value) for value in (0, -2, 1.5)],
    *[("n", value) for value in (0, 200000, 10**30)],
    *[("stop", value) for value in ("", [""], [3], ["x"] * 33, "x" * 257, "\ud800")],
    *[("stop_token_ids", value) for value in ([VOCAB_SIZE], [-7], 5, [10**30])],
    ("min_p", 2),
    ("ignore_eos", "perhaps"),
    ("frequency_penalty", 2.5),
    ("repetition_penalty", 0),
    *[("logit_bias", {token_id: 1}) for token_id in (str(VOCAB_SIZE), "-7")],
    ("stop_regex", "(ab["),
]

MISTAKES = [
    *[(GENERATE, {"sampling_params": {name: value}}, f"sampling_params.{name}") for name, value in BAD_SAMPLING],
    *[(path, {name: value}, name) for name, value in BAD_SAMPLING for path in (COMPLETIONS, CHAT)],
    *[(GENERATE, {"text": value}, "text") for value in (None, "", [], [""], 5, "\udc00", "ba " * 5000, ["a"] * 4097)],
    *[(GENERATE, {"input_ids": ids}, "input_ids") for ids in ([], [[]], [VOCAB_SIZE], [-7], [1.5], [1, [2]], [10**30])],
    *[(COMPLETIONS, {"prompt": value}, "prompt") for value in (None, "", [], [VOCAB_SIZE], [-7], ["a", 1], [5] * 4096)],
    *[(COMPLETIONS, {"max_tokens": value}, "max_tokens") for value in (-1, 4096, 10**30)],
    *[(path, {name: 1}, name) for name in ("bootstrap_room", "data_parallel_rank", "cache_salt") for path in GOOD],
    *[
        (COMPLETIONS, {"stop_token_ids": [token_id], "min_tokens": 3, "max_tokens": 5}, "stop_token_ids")
        for token_id in (VOCAB_SIZE, -7)
    ],
    (GENERATE, {"text": "ba " * 2**21}, "text"),
    (GENERATE, {"text": ["a"] * 64, "sampling_params": {"n": 128}}, "sampling_params.n"),
    (GENERATE, {"sampling_params": {"max_tokens": 5}}, "sampling_params.max_tokens"),
    (GENERATE, {"sampling_params": {"max_new_tokens": 4096}}, "sampling_params.max_new_tokens"),
    (GENERATE, {"sampling_params": [{}, {}]}, "sampling_params"),
    (GENERATE, {"text": ["a", "b"], "sampling_params": [{}, {"top_k": 0}]}, "sampling_params[1].top_k"),
    (CHAT, {"messages": GOOD[CHAT]["messages"] * 16385}, "messages"),
    (GENERATE, {"rid": ["a", "b"]}, "rid"),
    (GENERATE, {"return_logprob": [False, True]}, "return_logprob"),
    (GENERATE, {"lora_path": "tone"}, "lora_path"),
    (GENERATE, {"image_data": "x"}, "image_data"),
    (GENERATE, {"require_reasoning": True}, "require_reasoning"),
    (GENERATE, {"return_logprob": True, "top_logprobs_num": 60000}, "top_logprobs_num"),
    (COMPLETIONS, {"logprobs": 60000}, "logprobs"),
    (CHAT, {"logprobs": True, "top_logprobs": 60000}, "top_logprobs"),
    (CHAT, {"tools": [{"type": "function"}]}, "tools"),
    (CHAT, {"max_completion_tokens": 4096}, "max_completion_tokens"),
    (CHAT, {"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, "chat_template_kwargs"),
    (CHAT, {"messages": []}, "messages"),
    (CHAT, {"messages": [{"content": "a"}]}, "messages[0].role"),
    (CHAT, {"messages": [{"role": "pirate", "content": "a"}]}, "messages[0].role"),
    (CHAT, {"messages": [{"role": "user"}]}, "messages[0].content"),
    (CHAT, {"messages": [{"role": "user", "content": "\ud800"}]}, "messages[0].content"),
    (CHAT, {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "messages[0].content[0]"),
]


def post(server, path, changes):
    return server.http.post(path, content=json.dumps(GOOD[path] | changes))


def test_each_mistake_is_refused_by_name_while_a_stream_goes_on(server, tiny_model):
    bystander = server.stream_generate(distinct_ids(20), max_new_tokens=300, ignore_eos=True)
    events = [next(bystander)]
    for path, changes, field in MISTAKES:
        for stream in (False, True):
            response = post(server, path, changes | {"stream": stream})
            case = f"{path} {str(changes)[:200]!a}: {response.text[:200]}"
            assert response.status_code == 400, case
            error = response.json()["error"] if path == GENERATE else response.json()
            assert error["param"].startswith(field), case
            assert error["message"].startswith(field), case
    events += bystander
    assert events[-1]["output_ids"] == reference_greedy(tiny_model, distinct_ids(20), 300)
    assert server.http.get("/health").status_code == 200


@pytest.mark.parametrize(
    ("path", "changes"),
    [
        (COMPLETIONS, {"prompt": [VOCAB_SIZE - 1], "stop_token_ids": [VOCAB_SIZE - 1]}),
        (COMPLETIONS, {"logit_bias": {str(VOCAB_SIZE - 1): 100}, "logprobs": 128}),
        (COMPLETIONS, {"top_k": 2**40, "temperature": 1e6, "seed": 10**30}),
        (COMPLETIONS, {"best_of": 1, "logprobs": None, "presence_penalty": "0.0", "top_p": "0.5", "model": None}),
        (
            CHAT,
            {"tools": [], "tool_choice": "auto", "logprobs": False, "response_format": {"type": "text"}, "user": "x"},
        ),
        (GENERATE, {"lora_path": None, "return_logprob": False, "logprob_start_len": -1, "invented": {"a": 1}}),
    ],
)
def test_neutral_values_unknown_fields_and_extremes_are_served(server, path, changes):
    assert post(server, path, changes).status_code == 200


@pytest.mark.parametrize("body", [b"", b"{", b"[]", b'{"text": "\xff"}', b"[" * 10**5, b'{"n": ' + b"9" * 5000 + b"}"])
def test_a_malformed_body_is_a_400(servers, body):
    assert [servers["plain"].http.post(path, content=body).status_code for path in GOOD] == [400] * 3


def test_an_oversized_body_is_a_413_with_or_without_a_length(servers):
    chunks = [b" " * 2**20] * (MAX_BODY_BYTES // 2**20 + 1)
    for content in (b"".join(chunks), iter(chunks)):
        assert servers["plain"].http.post(GENERATE, content=content).status_code == 413


def test_a_body_of_countless_small_lists_is_a_413_but_brackets_in_text_are_only_text(servers):
    assert post(servers["plain"], GENERATE, {"input_ids": [[5]] * MAX_BODY_PARTS}).status_code == 413
    assert post(servers["plain"], GENERATE, {"label": '\\"[{' * MAX_BODY_PARTS}).status_code == 200


def test_so_is_a_body_of_countless_numbers_but_commas_in_text_are_only_text(servers):
    assert post(servers["plain"], GENERATE, {"input_embeds": [[[1]], *[1] * MAX_BODY_COMMAS]}).status_code == 413
    assert post(servers["plain"], GENERATE, {"label": "," * MAX_BODY_COMMAS}).status_code == 200


def test_a_native_error_is_both_flat_and_nested(servers):
    body = post(servers["plain"], GENERATE, {"text": 5}).json()
    assert body.pop("error") == body
    assert (body["object"], body["param"], body["code"]) == ("error", "text", 400)


def test_the_sdk_reads_the_error(client):
    with pytest.raises(openai.BadRequestError) as refusal:
        client.completions.create(model="tiny", prompt="ba", top_p=7, stream=True)
    assert (refusal.value.param, refusal.value.type) == ("top_p", "BadRequestError")


any_text = st.text(max_size=3) | st.text('\\"[{a', max_size=5)
any_json = st.recursive(
    st.none() | st.booleans() | st.integers(-2, 3) | st.sampled_from([2**63, -(2**70)]) | st.floats() | any_text,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(any_text, inner, max_size=2),
    max_leaves=4,
)


def commas_of(value):
    members = list(value.values()) if isinstance(value, dict) else value if isinstance(value, list) else []
    return max(len(members) - 1, 0) + sum(map(commas_of, members))


def parts_of(value):
    match value:
        case dict():
            return 1 + len(value) + sum(map(parts_of, value.values()))
        case list():
            return 1 + sum(map(parts_of, value))
    return int(isinstance(value, str))


@settings(deadline=None, derandomize=True, database=None, suppress_health_check=list(HealthCheck))
@given(any_json)
def test_the_parts_of_a_body_are_counted_as_a_parser_would(value):
    assert count_parts(json.dumps(value).encode()) == (parts_of(value), commas_of(value))


@settings(deadline=None, max_examples=300, derandomize=True, database=None, suppress_health_check=list(HealthCheck))
@given(data=st.data())
def test_no_value_in_any_field_is_a_server_error(servers, data):
    path, struct = data.draw(
        st.sampled_from(
            [
                (GENERATE, GenerateFields),
                (GENERATE, ServingFields),
                (GENERATE, SamplingParams),
                (COMPLETIONS, CompletionFields),
                (CHAT, ChatFields),
            ]
        )
    )
    names = [name for name in struct.__struct_fields__ if (path, name) != (CHAT, "max_tokens")]  # null runs for long
    changes = {data.draw(st.sampled_from(names)): data.draw(any_json)}
    if struct is GenerateFields:
        changes = {"return_logprob": True} | changes
    if struct is SamplingParams:
        changes = {"sampling_params": {"max_new_tokens": 1} | changes}
    assert post(servers["plain"], path, changes).status_code in (200, 400)


# The rest changes the settings of the plain server, so it comes last.
EXAMPLES_PER_FIELD = float(os.environ.get("FUZZ_EXAMPLES_PER_FIELD", 0.3))
UNDO = {"/pause_generation": "/continue_generation", "/slow_down": "/slow_down"}


@pytest.fixture(scope="module")
def schema():
    import schemathesis  # it takes seconds, which only this file's worker should spend

    return schemathesis.openapi.from_dict(openapi_document())


def post_without_fault(server, path, generated):
    response = server.http.post(path, content=body_of(path, generated))
    if path in UNDO:
        server.http.post(UNDO[path]).raise_for_status()
    case = f"{path} {response.request.content}: {response.text}"
    assert response.status_code < 500, case
    assert '"code":500' not in response.text, case  # in a stream
    return response


@pytest.mark.parametrize("path", ROUTES)
def test_no_extreme_value_is_a_server_error(servers, path):
    """Random values seldom pass 64 bits, which is where MessagePack and the device end."""
    assert '"param":"' not in post_without_fault(servers["plain"], path, {}).text  # or no other field would be read
    for fields in extreme_fields()[path]:
        post_without_fault(servers["plain"], path, fields)


@pytest.mark.parametrize("mode", ["positive", "negative"])
@pytest.mark.parametrize("path", [*ROUTES, "/v1/loads"])
def test_no_request_of_schemathesis_is_a_server_error(servers, schema, path, mode):
    from schemathesis import GenerationMode

    (operation,) = schema[path].values()
    num_fields = sum(len(body.definition["schema"]["properties"]) for body in operation.body)

    @settings(
        max_examples=round(EXAMPLES_PER_FIELD * (num_fields + 8)),
        derandomize=True,
        database=None,
        deadline=None,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    @given(operation.as_strategy(generation_mode=GenerationMode(mode)))
    def check(case):
        if path in ROUTES:
            post_without_fault(servers["plain"], path, case.body)
        else:
            assert servers["plain"].http.get(path, params=tamed(case.query)).status_code < 500

    check()


def test_the_server_answers_as_before_after_all_that(servers, tiny_model):
    answer = servers["plain"].generate(distinct_ids(9), max_new_tokens=5, ignore_eos=True)
    assert answer["output_ids"] == reference_greedy(tiny_model, distinct_ids(9), 5)
