"""`/v1/responses` through OpenAI's SDK, with a scripted model. The SDK's own types judge each reply and event."""

import openai
import pytest

from chat_families import QWEN, TOOLS

FUNCTIONS = [{"type": "function", "strict": False, **tool} for tool in TOOLS]
ANSWER = f"<think>A moment.</think>At once.{QWEN.ring_then_pour}"


def respond(stage, **settings):
    return lambda: stage.openai.responses.create(**{"model": "any", "input": "Well?"} | settings)


def validate(parsed):
    type(parsed).model_validate(parsed.model_dump(exclude_unset=True, warnings=False, by_alias=True))


def summarize(response):
    return [
        (item.name, item.arguments) if item.type == "function_call" else (item.type, item.content[0].text)
        for item in response.output
    ]


def test_an_answer_is_the_same_items_streamed_or_not(stage):
    def assemble():
        with stage.openai.responses.stream(model="any", input="Well?", tools=FUNCTIONS) as stream:
            return stream.get_final_response()

    whole = stage.say(ANSWER, respond(stage, tools=FUNCTIONS))
    validate(whole)
    expected = [("reasoning", "A moment."), ("message", "At once."), ("ring", "{}"), ("pour", '{"ml": 250}')]
    assert summarize(whole) == summarize(stage.say(ANSWER, assemble, per_output=1)) == expected
    assert (whole.status, whole.output_text) == ("completed", "At once.")
    assert whole.usage.total_tokens == len(stage.request.prompt_ids) + len(stage.encode(ANSWER)) + 1


def test_events_are_numbered_and_their_deltas_join_to_the_items(stage):
    events = stage.say(ANSWER, lambda: list(respond(stage, tools=FUNCTIONS, stream=True)()), per_output=1)
    for event in events:
        validate(event)
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert (events[0].type, events[-1].type) == ("response.created", "response.completed")
    deltas = [event for event in events if event.type.endswith(".delta")]
    joined = ["".join(each.delta for each in deltas if each.item_id == item.id) for item in events[-1].response.output]
    assert joined == [text for _, text in summarize(events[-1].response)]


def test_items_sent_back_make_the_prompt_that_the_chat_route_makes(stage):
    output = stage.say(ANSWER, respond(stage, tools=FUNCTIONS)).output
    results = [{"type": "function_call_output", "call_id": call.call_id, "output": "done"} for call in output[2:]]
    items = [{"role": "user", "content": [{"type": "input_text", "text": "Well?"}]}, *output, *results]
    settings = {"input": items, "instructions": "Be brief.", "tools": FUNCTIONS}
    stage.say("Done.", respond(stage, **settings))
    prompt, num_tokens = stage.prompt, len(stage.request.prompt_ids)
    assert stage.openai.responses.input_tokens.count(**settings).input_tokens == num_tokens

    calls = [{"id": call.call_id, "function": {"name": call.name, "arguments": call.arguments}} for call in output[2:]]
    messages = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "Well?"},
        {"role": "assistant", "content": "At once.", "reasoning_content": "A moment.", "tool_calls": calls},
        *({"role": "tool", "tool_call_id": call["id"], "content": "done"} for call in calls),
    ]
    tools = [{"type": "function", "function": tool} for tool in TOOLS]
    stage.say("Done.", lambda: stage.openai.chat.completions.create(model="any", messages=messages, tools=tools))
    assert prompt == stage.prompt


def test_an_answer_that_the_limit_cuts_is_incomplete(stage):
    token_ids = stage.encode("At on")
    last = stage.play(lambda: list(respond(stage, max_output_tokens=len(token_ids), stream=True)()), token_ids)[-1]
    validate(last)
    assert (last.type, last.response.incomplete_details.reason) == ("response.incomplete", "max_output_tokens")
    assert (last.response.output_text, stage.request.max_new_tokens) == ("At on", len(token_ids))


def test_a_failure_in_mid_stream_is_its_last_event(stage):
    result, attempt = stage.start(respond(stage, stream=True))
    attempt.emit(stage.encode("At on"))
    stream = result.result()
    attempt.emit([], "error", status_code=400, message="no token can follow")
    last = list(stream)[-1]
    validate(last)
    assert (last.type, last.response.output_text) == ("response.failed", "At on")
    assert "no token can follow" in last.response.error.message


@pytest.mark.parametrize(
    ("settings", "field"),
    [
        ({"previous_response_id": "a"}, "previous_response_id"),
        ({"store": True}, "store"),
        ({"input": [{"type": "item_reference", "id": "a"}]}, "input[0].type"),
        ({"input": [{"role": "user", "content": [{"type": "input_image", "image_url": "a"}]}]}, "input[0].content[0]"),
        ({"tools": [{"type": "web_search"}]}, "tools[0].type"),
        ({"truncation": "auto"}, "truncation"),
    ],
)
def test_what_needs_storage_or_a_hosted_tool_is_refused_by_name(stage, settings, field):
    with pytest.raises(openai.BadRequestError) as raised:
        respond(stage, **settings)()
    assert raised.value.param == field


def test_no_response_can_be_fetched_later(stage):
    with pytest.raises(openai.NotFoundError, match="stores no responses"):
        stage.openai.responses.retrieve(stage.say("Yes.", respond(stage)).id)
