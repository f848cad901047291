"""Each family's calls through OpenAI's SDK, with no flag that names the format."""

import json

import jsonschema
import pytest

from chat_families import FAMILIES, TOOLS, write_chat_model
from servers import Server
from stage import Stage, openai_client

REQUEST = {
    "model": "any",
    "messages": [{"role": "user", "content": "Ring, then pour."}],
    "tools": [{"type": "function", "function": tool} for tool in TOOLS],
}


@pytest.fixture(scope="module", params=FAMILIES)
def family(request):
    return FAMILIES[request.param]


@pytest.fixture(scope="module")
def model_path(family, tmp_path_factory):
    return write_chat_model(tmp_path_factory.mktemp("family"), family)


@pytest.fixture(scope="module")
def stage(model_path):
    with Stage(model_path) as stage:
        yield stage


def calls_of(message):
    return [(call.function.name, json.loads(call.function.arguments)) for call in message.tool_calls or ()]


@pytest.mark.parametrize("per_output", [1, 3, 100])
def test_a_stream_has_both_calls_however_it_is_cut(stage, family, per_output):
    def stream():
        return [chunk.choices[0] for chunk in stage.openai.chat.completions.create(**REQUEST, stream=True)]

    choices = stage.say(family.ring_then_pour, stream, per_output)
    deltas = [delta for choice in choices for delta in choice.delta.tool_calls or ()]
    assert [(delta.index, delta.function.name) for delta in deltas if delta.id] == [(0, "ring"), (1, "pour")]
    arguments = ["".join(delta.function.arguments for delta in deltas if delta.index == index) for index in (0, 1)]
    assert list(map(json.loads, arguments)) == [{}, {"ml": 250}]
    assert not any(choice.delta.content for choice in choices)
    assert [choice.finish_reason for choice in choices if choice.finish_reason] == ["tool_calls"]


def test_a_reply_and_its_results_go_back_into_the_prompt(stage, family):
    choice = stage.say(family.ring_then_pour, lambda: stage.openai.chat.completions.create(**REQUEST)).choices[0]
    assert (calls_of(choice.message), choice.message.content) == ([("ring", {}), ("pour", {"ml": 250})], None)
    assert "Pours water." in stage.prompt

    results = [
        {"role": "tool", "tool_call_id": call.id, "content": result}
        for call, result in zip(choice.message.tool_calls, ("rang", "poured"), strict=True)
    ]
    request = REQUEST | {"messages": [*REQUEST["messages"], choice.message, *results]}
    choice = stage.say("Done.", lambda: stage.openai.chat.completions.create(**request)).choices[0]
    assert (choice.message.content, choice.message.tool_calls, choice.finish_reason) == ("Done.", None, "stop")
    places = [stage.prompt.rindex(part) for part in ("Ring, then pour.", '{"ml": 250}', "rang", "poured")]
    assert places == sorted(places)


def test_a_model_that_babbles_is_held_to_the_calls_that_are_required(model_path):
    schemas = {tool["name"]: tool["parameters"] for tool in TOOLS}
    with Server.worker(model_path) as server, openai_client(server.wait_ready()) as client:

        def sample(**settings):
            reply = client.chat.completions.create(
                **REQUEST, **settings, n=16, seed=0, temperature=2, max_tokens=2000, reasoning_effort="none"
            )
            assert {(choice.finish_reason, choice.message.content) for choice in reply.choices} == {
                ("tool_calls", None)
            }
            answers = [calls_of(choice.message) for choice in reply.choices]
            for name, arguments in (call for calls in answers for call in calls):
                jsonschema.validate(arguments, schemas[name])
            return {tuple(name for name, _ in calls) for calls in answers}

        assert max(map(len, sample(tool_choice="required"))) > 1
        assert sample(tool_choice="required", parallel_tool_calls=False) == {("ring",), ("pour",)}
        assert sample(tool_choice={"type": "function", "function": {"name": "pour"}}) == {("pour",)}
