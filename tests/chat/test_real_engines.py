"""The three dialects on real engines: one server, and a router over prefill and decode. The model only babbles."""

import anthropic
import jsonschema
import pydantic
import pytest
import transformers

from chat_families import TOOLS
from servers import Server
from stage import anthropic_client, openai_client
from tiny_models import reference_greedy

QUESTION = [{"role": "user", "content": "Pour some."}]
POUR = TOOLS[1]


class Order(pydantic.BaseModel):
    is_hot: bool


@pytest.fixture(scope="module")
def servers(qwen_model):
    with (
        Server.worker(qwen_model, "--api-key", "none") as plain,
        Server.worker(qwen_model, role="prefill") as prefill,
        Server.worker(qwen_model, role="decode") as decode,
        Server.router("--prefill", prefill.url, "--decode", decode.url) as router,
    ):
        yield {"plain": plain.wait_ready(), "router": router.wait_for_workers(2)}


@pytest.fixture(params=["plain", "router"])
def server(request, servers):
    return servers[request.param]


@pytest.fixture
def openai_sdk(server):
    with openai_client(server) as client:
        yield client


@pytest.fixture
def anthropic_sdk(server):
    with anthropic_client(server) as client:
        yield client


def test_all_three_say_what_transformers_says_and_report_the_cache(openai_sdk, anthropic_sdk, qwen_model):
    tokenizer = transformers.AutoTokenizer.from_pretrained(qwen_model)
    prompt_ids = tokenizer.apply_chat_template(
        QUESTION, add_generation_prompt=True, enable_thinking=False, return_dict=False
    )
    expected = tokenizer.decode(reference_greedy(qwen_model, prompt_ids, 12), skip_special_tokens=True)
    common = {"model": "any", "extra_body": {"temperature": 0}}
    chat = openai_sdk.chat.completions.create(**common, messages=QUESTION, max_tokens=12, reasoning_effort="none")
    response = openai_sdk.responses.create(**common, input=QUESTION, max_output_tokens=12, reasoning={"effort": "none"})
    message = anthropic_sdk.messages.create(**common, messages=QUESTION, max_tokens=12)
    assert chat.choices[0].message.content == response.output_text == message.content[0].text == expected
    assert response.usage.input_tokens_details.cached_tokens == message.usage.cache_read_input_tokens >= 16
    assert message.usage.input_tokens + message.usage.cache_read_input_tokens == len(prompt_ids)


def test_each_sdk_parses_an_answer_into_its_own_class(openai_sdk, anthropic_sdk):
    chat = openai_sdk.chat.completions.parse(
        model="any", messages=QUESTION, response_format=Order, reasoning_effort="none"
    )
    response = openai_sdk.responses.parse(model="any", input=QUESTION, text_format=Order, reasoning={"effort": "none"})
    message = anthropic_sdk.messages.parse(model="any", messages=QUESTION, output_format=Order, max_tokens=500)
    assert {type(each) for each in (chat.choices[0].message.parsed, response.output_parsed, message.parsed_output)} == {
        Order
    }


def test_a_forced_call_comes_after_thinking_that_keeps_to_its_budget(anthropic_sdk):
    with anthropic_sdk.messages.stream(
        model="any",
        messages=QUESTION,
        max_tokens=500,
        tools=[{"name": "pour", "input_schema": POUR["parameters"]}],
        tool_choice={"type": "tool", "name": "pour"},
        thinking={"type": "enabled", "budget_tokens": 10},
        extra_body={"seed": 1},
    ) as stream:
        message = stream.get_final_message()
    assert ([block.type for block in message.content], message.stop_reason) == (["thinking", "tool_use"], "tool_use")
    jsonschema.validate(message.content[1].input, POUR["parameters"])
    assert message.usage.output_tokens_details.thinking_tokens == 10 + 1  # and the token that ends it


def test_a_response_makes_the_call_that_it_must(openai_sdk):
    tools = [{"type": "function", **tool} for tool in TOOLS]
    choice = {"type": "function", "name": "pour"}
    response = openai_sdk.responses.create(
        model="any", input=QUESTION, tools=tools, tool_choice=choice, reasoning={"effort": "none"}
    )
    (call,) = response.output
    assert (call.type, call.name, response.status) == ("function_call", "pour", "completed")


def test_anthropics_header_carries_the_api_key(servers):
    with anthropic_client(servers["plain"], api_key="wrong") as client, pytest.raises(anthropic.AuthenticationError):
        client.messages.create(model="any", messages=QUESTION, max_tokens=1)
