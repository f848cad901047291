"""Reasoning, tools and tokenizing on OpenAI's chat route, with a scripted model."""

import openai
import pytest

from chat_families import QWEN, TOOLS
from stage import Stage

QUESTION = [{"role": "user", "content": "Well?"}]
FUNCTIONS = [{"type": "function", "function": tool} for tool in TOOLS]
THOUGHT = "<think>\nA moment.\n</think>"
ANSWER = f"{THOUGHT}\n\nYes."


def chat(stage, **settings):
    return lambda: stage.openai.chat.completions.create(**{"model": "any", "messages": QUESTION} | settings)


def deltas(stage, **settings):
    return lambda: [chunk.choices[0].delta for chunk in chat(stage, stream=True, **settings)()]


def thoughts_in(deltas):
    return [thought for delta in deltas if (thought := getattr(delta, "reasoning_content", None))]


def test_reasoning_is_set_apart_and_counted(stage):
    reply = stage.say(ANSWER, chat(stage))
    assert (reply.choices[0].message.reasoning_content, reply.choices[0].message.content) == ("A moment.", "Yes.")
    assert reply.usage.completion_tokens_details.reasoning_tokens == len(stage.encode(THOUGHT))
    assert reply.usage.completion_tokens == len(stage.encode(ANSWER)) + 1
    assert reply.metadata == {"weight_version": "default"}


def test_reasoning_streams_unless_it_is_wanted_whole_or_left_in_the_text(stage):
    streamed = stage.say(ANSWER, deltas(stage), per_output=1)
    assert "".join(thoughts_in(streamed)) == "A moment."
    assert "".join(delta.content or "" for delta in streamed) == "Yes."
    held = stage.say(ANSWER, deltas(stage, extra_body={"stream_reasoning": False}), per_output=1)
    assert thoughts_in(held) == ["A moment."]
    message = stage.say(ANSWER, chat(stage, extra_body={"separate_reasoning": False})).choices[0].message
    assert (message.reasoning_content, message.content) == (None, ANSWER)


@pytest.mark.parametrize(
    "settings", [{"reasoning_effort": "none"}, {"extra_body": {"chat_template_kwargs": {"enable_thinking": False}}}]
)
def test_reasoning_can_be_switched_off_in_the_template(stage, settings):
    assert stage.say("Yes.", chat(stage, **settings)).choices[0].message.content == "Yes."
    assert stage.prompt.endswith("<think>\n\n</think>\n\n")


def test_a_flag_names_a_model_that_reasons_without_saying_so(qwen_model):
    with Stage(qwen_model, reasoning_parser="deepseek-r1") as stage:
        message = stage.say("A moment.</think>Yes.", chat(stage)).choices[0].message
    assert (message.reasoning_content, message.content) == ("A moment.", "Yes.")


def test_the_sdk_assembles_reasoning_text_and_calls(stage):
    def assemble():
        with stage.openai.chat.completions.stream(model="any", messages=QUESTION, tools=FUNCTIONS) as stream:
            return stream.get_final_completion().choices[0]

    choice = stage.say(f"{ANSWER}\n{QWEN.ring_then_pour}", assemble, per_output=2)
    calls = [(call.function.name, call.function.arguments) for call in choice.message.tool_calls]
    assert calls == [("ring", "{}"), ("pour", '{"ml": 250}')]
    assert (choice.message.reasoning_content, choice.message.content) == ("A moment.", "Yes.")
    assert len({call.id for call in choice.message.tool_calls}) == 2


def test_a_call_that_the_limit_cuts_ends_with_length(stage):
    choice = stage.play(chat(stage, tools=FUNCTIONS), stage.encode(QWEN.ring_then_pour.partition("50")[0])).choices[0]
    assert (choice.finish_reason, choice.message.tool_calls[-1].function.arguments) == ("length", '{"ml": 2')


def test_with_no_choice_of_tools_the_model_neither_sees_nor_begins_one(stage):
    stage.say("No.", chat(stage, tools=FUNCTIONS, tool_choice="none"))
    assert "Pours water." not in stage.prompt
    assert stage.request.shaping.logit_bias[stage.encode("<tool_call>")[0]] <= -100


def test_a_template_that_knows_no_tools_is_told_of_them_in_words(tiny_model):
    call = {"id": "a", "type": "function", "function": {"name": "pour", "arguments": '{"ml": 9}'}}
    history = [
        *QUESTION,
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "a", "content": "poured"},
    ]
    with Stage(tiny_model) as stage:
        message = stage.say(QWEN.ring_then_pour, chat(stage, tools=FUNCTIONS, messages=history)).choices[0].message
    assert [call.function.name for call in message.tool_calls] == ["ring", "pour"]
    assert all(part in stage.prompt for part in ("Pours water.", '{"name": "pour", "arguments": {"ml": 9}}', "poured"))


@pytest.mark.parametrize(
    ("settings", "field"),
    [
        ({"tool_choice": "required"}, "tool_choice"),
        ({"tools": FUNCTIONS, "tool_choice": {"type": "function", "function": {"name": "fly"}}}, "tool_choice"),
        ({"tools": FUNCTIONS * 2}, "tools[2]"),
        ({"tools": [{"type": "function", "function": {"name": "a", "parameters": {"type": "array"}}}]}, "tools[0]"),
        ({"tools": [{"type": "function", "function": {"name": 'a"b'}}]}, "tools[0].function.name"),
        ({"tools": [{"type": "custom", "custom": {"name": "a"}}]}, "tools[0].type"),
        ({"tools": FUNCTIONS, "tool_choice": "required", "extra_body": {"regex": "a"}}, "regex"),
        ({"functions": TOOLS}, "functions"),
        ({"extra_body": {"session_params": {"id": "a"}}}, "session_params"),
        ({"top_logprobs": 2}, "top_logprobs"),
    ],
)
def test_a_mistake_is_a_400_that_names_its_field(stage, settings, field):
    with pytest.raises(openai.BadRequestError) as raised:
        chat(stage, stream=True, **settings)()
    assert raised.value.param == field


def test_tokenizing_gives_the_ids_that_a_model_would_get(stage):
    def post(path, **body):
        return stage.router.http.post(path, json=body).json()

    stage.say("Yes.", chat(stage, tools=FUNCTIONS))
    assert post("/v1/tokenize", messages=QUESTION, tools=FUNCTIONS)["tokens"] == stage.request.prompt_ids
    texts = ["ø🦩 ba", "<think>do"]
    batch = post("/v1/tokenize", prompt=texts)
    assert batch["tokens"] == stage.tokenizer(texts)["input_ids"]
    assert batch["count"] == list(map(len, batch["tokens"]))
    assert post("/v1/detokenize", tokens=batch["tokens"], skip_special_tokens=False) == {"text": texts}
    assert post("/detokenize", tokens=post("/tokenize", prompt=texts[1])["tokens"]) == {"text": "do"}
    assert post("/v1/detokenize", tokens=[2**40])["param"] == "tokens"
