"""`/v1/messages` through Anthropic's SDK, with a scripted model."""

import anthropic
import pytest

from chat_families import QWEN, TOOLS

QUESTION = [{"role": "user", "content": "Well?"}]
REQUEST = {
    "model": "any",
    "max_tokens": 300,
    "messages": QUESTION,
    "tools": [{"name": t["name"], "description": t["description"], "input_schema": t["parameters"]} for t in TOOLS],
}
THINKING = {"type": "enabled", "budget_tokens": 50}
ANSWER = f"<think>A moment.</think>At once.{QWEN.ring_then_pour}"


def create(stage, **settings):
    return lambda: stage.anthropic.messages.create(**REQUEST | settings)


def assemble(stage, **settings):
    def call():
        with stage.anthropic.messages.stream(**REQUEST | settings) as stream:
            return stream.get_final_message()

    return call


def summarize(message):
    return [
        (block.name, block.input) if block.type == "tool_use" else (block.type, getattr(block, block.type))
        for block in message.content
    ]


@pytest.mark.parametrize(("read", "per_output"), [(create, 100), (assemble, 1), (assemble, 3), (assemble, 100)])
def test_an_answer_has_its_thinking_its_text_and_both_calls(stage, read, per_output):
    message = stage.say(ANSWER, read(stage, thinking=THINKING), per_output)
    anthropic.types.Message.model_validate(message.to_dict(warnings=False))
    assert summarize(message) == [("thinking", "A moment."), ("text", "At once."), ("ring", {}), ("pour", {"ml": 250})]
    assert message.stop_reason == "tool_use"
    usage = message.usage
    assert (usage.input_tokens, usage.output_tokens) == (len(stage.request.prompt_ids), len(stage.encode(ANSWER)) + 1)


@pytest.mark.parametrize("read", [create, assemble])
def test_each_ending_has_its_stop_reason(stage, read):
    endings = [
        stage.say("Yes. No.", read(stage)),
        stage.say("Yes. No.", read(stage, stop_sequences=[" No"])),
        stage.play(read(stage), stage.encode("Yes. No.")),
    ]
    assert [(each.stop_reason, each.stop_sequence, each.content[0].text) for each in endings] == [
        ("end_turn", None, "Yes. No."),
        ("stop_sequence", " No", "Yes."),
        ("max_tokens", None, "Yes. No."),
    ]


def test_blocks_sent_back_are_in_the_prompt_which_can_be_counted(stage):
    content = stage.say(ANSWER, create(stage, thinking=THINKING)).content
    results = [
        {"type": "tool_result", "tool_use_id": content[2].id, "content": "rang"},
        {"type": "tool_result", "tool_use_id": content[3].id, "content": "empty", "is_error": True},
    ]
    messages = [*QUESTION, {"role": "assistant", "content": content}, {"role": "user", "content": results}]
    settings = {"messages": messages, "system": [{"type": "text", "text": "Be brief."}]}
    stage.say("Done.", create(stage, **settings))
    parts = ("Pours water.", "Be brief.", "Well?", "A moment.", "At once.", '{"ml": 250}', "rang", "Error: empty")
    places = [stage.prompt.index(part) for part in parts]
    assert places == sorted(places)
    count = stage.anthropic.messages.count_tokens(model="any", tools=REQUEST["tools"], **settings)
    assert count.input_tokens == len(stage.request.prompt_ids)


def test_thinking_is_off_unless_asked_for_and_a_final_assistant_turn_is_continued(stage):
    stage.say("Yes.", create(stage))
    assert stage.prompt.endswith("<think>\n\n</think>\n\n")
    stage.say("ll.", create(stage, messages=[*QUESTION, {"role": "assistant", "content": "Very we"}]))
    assert stage.prompt.endswith("assistant\nVery we")


def test_a_failure_in_mid_stream_raises_in_the_sdk(stage):
    result, attempt = stage.start(create(stage, stream=True))
    attempt.emit(stage.encode("At on"))
    stream = result.result()
    attempt.emit([], "error", status_code=400, message="no token can follow")
    with pytest.raises(anthropic.APIStatusError, match="no token can follow"):
        list(stream)


@pytest.mark.parametrize(
    ("settings", "field"),
    [
        ({"max_tokens": 5000}, "max_tokens"),
        ({"messages": [{"role": "user", "content": [{"type": "document"}]}]}, "messages[0].content[0].type"),
        ({"tool_choice": {"type": "tool", "name": "fly"}}, "tool_choice"),
        ({"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "tools[0].type"),
    ],
)
def test_a_mistake_has_anthropics_shape_and_names_its_field(stage, settings, field):
    with pytest.raises(anthropic.BadRequestError) as raised:
        create(stage, **settings)()
    error = raised.value.body["error"]
    assert (error["type"], error["message"].partition(": ")[0]) == ("invalid_request_error", field)
