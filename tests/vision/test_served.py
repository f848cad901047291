"""Images through a router that has no model files, a prefill worker and a decode worker."""

import contextlib
from types import SimpleNamespace

import pytest
from PIL import Image

from image_host import ImageHost
from otlp_receiver import OtlpReceiver, caller
from servers import Server
from stage import anthropic_client, openai_client
from tiny_vision import QWEN_IMAGE, base64_of, data_url, file_of, noise_image, reference_answer

FIRST, SECOND = noise_image(56, 40, seed=1), noise_image(24, 64, seed=2)
INTRO = "ba be bi bo bu da de di do du fa fe fi fo fu ga ge gi go gu "
GREEDY = {"temperature": 0, "max_new_tokens": 8, "ignore_eos": True}


@pytest.fixture(scope="module")
def service(vision_model):
    path = vision_model("qwen2_5_vl")
    with contextlib.ExitStack() as stack:
        allowed, other = (stack.enter_context(ImageHost(file_of(FIRST))) for _ in range(2))
        flags = "--allowed-media-hosts", allowed.place, "--image-fetch-timeout", 120, "--chunked-prefill-size", 48
        flags += "--limit-mm-data-per-request", '{"image": 3}'
        prefill, decode = (
            stack.enter_context(Server.worker(path, *flags, role=role)) for role in ("prefill", "decode")
        )
        collector = stack.enter_context(OtlpReceiver())
        router = stack.enter_context(Server.router("--prefill", prefill.url, "--decode", decode.url, *collector.flags))
        router.wait_for_workers(2)
        yield SimpleNamespace(
            path=path, router=router, decode=decode, allowed=allowed, other=other, collector=collector
        )
        assert "Traceback" not in router.log + prefill.log + decode.log


def generate(service, **body):
    return service.router.http.post("/generate", json={"sampling_params": GREEDY} | body)


def expected_ids(service, text, *images, num_tokens=8):
    return reference_answer(service.path, text, list(images), num_tokens)[1]


def test_different_images_never_share_kv_and_the_same_one_does(service):
    text = f"{INTRO}{QWEN_IMAGE} {INTRO}"
    images = [
        *(Image.new("RGB", (64, 64), color) for color in ("green", "orange")),
        noise_image(32, 128),
        noise_image(128, 32),
    ]
    expected = [expected_ids(service, text, image) for image in images]
    assert len(set(map(tuple, expected))) == 4
    for is_repeated in (False, True):
        for index, image in enumerate(images):
            reply = generate(service, text=text, image_data=data_url(image)).json()
            assert reply["output_ids"] == expected[index]
            num_tokens, cached = reply["meta_info"]["prompt_tokens"], reply["meta_info"]["cached_tokens_details"]
            assert cached["device"] == ((num_tokens - 1) // 16 * 16 if is_repeated else 16 * bool(index))
            assert cached["peer"] == num_tokens - cached["device"]


def test_a_batch_has_one_image_for_all_or_its_own_for_each_prompt(service):
    one, two = f"ka {QWEN_IMAGE}", f"{QWEN_IMAGE} ke {QWEN_IMAGE}"
    images = [base64_of(FIRST), [{"url": data_url(SECOND)}, f"{service.allowed.url}/image"], None]
    replies = generate(service, text=[one, two, "ki"], image_data=images).json()
    replies += generate(service, text=[one, f"ko {one}"], image_data=data_url(SECOND)).json()
    cases = (one, FIRST), (two, SECOND, FIRST), ("ki",), (one, SECOND), (f"ko {one}", SECOND)
    assert [reply["output_ids"] for reply in replies] == [expected_ids(service, *case) for case in cases]


def test_a_trace_counts_an_images_tokens_and_holds_nothing_of_it(service):
    trace_id, headers = caller()
    body = {"text": f"ku {QWEN_IMAGE}", "image_data": f"{service.allowed.url}/image", "sampling_params": GREEDY}
    reply = service.router.http.post("/generate", json=body, headers=headers).json()
    root, spans = service.collector.trace(trace_id)
    assert root.attributes["gen_ai.usage.input_tokens"] == reply["meta_info"]["prompt_tokens"]
    assert [span.name for span in spans if span.name != "transfer"] == ["prepare", "queue", "prefill", "decode"]
    assert service.allowed.url not in repr([root, *spans])


def test_ids_from_transformers_own_processor_are_taken_as_they_are(service):
    prompt_ids, token_ids, _ = reference_answer(service.path, f"{QWEN_IMAGE} la {QWEN_IMAGE}", [FIRST, SECOND], 8)
    reply = generate(service, input_ids=prompt_ids, image_data=[data_url(FIRST), data_url(SECOND)]).json()
    assert (reply["meta_info"]["prompt_tokens"], reply["output_ids"]) == (len(prompt_ids), token_ids)


def test_each_dialect_shows_the_model_the_same_chat_and_counts_its_tokens(service):
    prompt = f"<|im_start|>system\nba<|im_end|>\n<|im_start|>user\n{QWEN_IMAGE}be\nbi{QWEN_IMAGE}<|im_end|>\n"
    prompt_ids, token_ids, _ = reference_answer(service.path, prompt + "<|im_start|>assistant\n", [FIRST, SECOND], 8)
    text = service.router.http.post("/detokenize", json={"tokens": token_ids}).json()["text"]
    urls, extras = (f"{service.allowed.url}/image", data_url(SECOND)), {"ignore_eos": True, "temperature": 0}

    def messages(first, second, text_type="text"):
        return [
            {"role": "user", "content": [first, *({"type": text_type, "text": word} for word in ("be", "bi")), second]}
        ]

    with openai_client(service.router) as openai, anthropic_client(service.router) as anthropic:
        chat = [
            {"role": "system", "content": "ba"},
            *messages(*({"type": "image_url", "image_url": {"url": url}} for url in urls)),
        ]
        reply = openai.chat.completions.create(model="any", messages=chat, max_tokens=8, n=2, extra_body=extras)
        assert [choice.message.content for choice in reply.choices] == [text] * 2
        assert service.router.http.post("/tokenize", json={"messages": chat}).json()["tokens"] == prompt_ids

        parts = ({"type": "input_image", "image_url": url, "detail": "auto"} for url in urls)
        fields = {"model": "any", "instructions": "ba", "input": messages(*parts, "input_text")}
        assert openai.responses.create(**fields, max_output_tokens=8, extra_body=extras).output_text == text
        assert openai.responses.input_tokens.count(**fields).input_tokens == len(prompt_ids)

        sources = (
            {"type": "url", "url": urls[0]},
            {"type": "base64", "media_type": "image/png", "data": base64_of(SECOND)},
        )
        fields = {
            "model": "any",
            "system": "ba",
            "messages": messages(*({"type": "image", "source": each} for each in sources)),
        }
        assert anthropic.messages.create(**fields, max_tokens=8, extra_body=extras).content[0].text == text
        assert anthropic.messages.count_tokens(**fields).input_tokens == len(prompt_ids)
    assert service.router.http.get("/model_info").json()["has_image_understanding"]


def test_a_tools_result_may_be_an_image(service):
    result = [{"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": base64_of(FIRST)}}]
    messages = [
        {"role": "user", "content": "ba"},
        {"role": "assistant", "content": [{"type": "tool_use", "id": "a", "name": "look", "input": {}}]},
    ]
    counts = [
        service.router.http.post("/v1/messages/count_tokens", json={"messages": [*messages, last]}).json()[
            "input_tokens"
        ]
        for content in (result, "")
        for last in [{"role": "user", "content": [{"type": "tool_result", "tool_use_id": "a", "content": content}]}]
    ]
    assert counts[0] - counts[1] == 2 + 7 * 5


def test_a_url_reaches_no_other_host_no_file_and_no_more_than_the_cap(service, tmp_path):
    (file := tmp_path / "image.png").write_bytes(file_of(FIRST))
    problems = {
        f"{service.other.url}/image": "not among --allowed-media-hosts",
        f"{service.allowed.url}/redirect?{service.other.url}/image": "not among --allowed-media-hosts",
        f"{service.allowed.url}/endless": "larger than --max-image-bytes",
        file.as_uri(): "--allowed-local-media-path",
        str(file): "--allowed-local-media-path",
    }
    for url, problem in problems.items():
        response = generate(service, text=QWEN_IMAGE, image_data=url)
        assert response.status_code == 400
        assert problem in response.json()["error"]["message"]
    assert service.other.num_connections == 0
    assert generate(service, text=QWEN_IMAGE, image_data=f"{service.allowed.url}/image").status_code == 200


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ({"text": "ba"}, "text: has the image token (id 517) 0 times, for 1 images"),
        ({"input_ids": [517, 3] * 35}, "input_ids: must have 35 image tokens in a row"),
        ({"text": QWEN_IMAGE * 4, "image_data": [data_url(FIRST)] * 4}, "image_data[3]: a prompt may have 3 images"),
        ({"text": ["a", "b"], "image_data": ["a"]}, "image_data: has 1 entries for 2 prompts"),
        ({"text": QWEN_IMAGE, "image_data": [7]}, "image_data[0]: must be a URL"),
        ({"text": QWEN_IMAGE, "image_data": "AAAA"}, "image_data: it is not an image"),
        ({"input_embeds": [[0.0] * 64]}, "image_data: a prompt of embeddings"),
    ],
)
def test_a_mistake_names_its_field(service, body, message):
    response = generate(service, **{"image_data": data_url(FIRST)} | body)
    assert response.status_code == 400
    assert response.json()["error"]["message"].startswith(message)


def test_an_answer_about_an_image_outlives_its_worker(service):
    """The last test, since the service has one worker less after it."""
    text, params = f"mu {QWEN_IMAGE} mo", GREEDY | {"max_new_tokens": 40}
    assert service.decode.http.post("/slow_down", json={"forward_sleep_time": 1}).status_code == 200
    events = service.router.stream(
        "/generate", {"text": text, "image_data": data_url(SECOND), "sampling_params": params}
    )
    while len(next(events)["output_ids"]) < 2:
        pass
    for process in (*service.decode.children, service.decode.process):
        process.kill()
    assert list(events)[-1]["output_ids"] == expected_ids(service, text, SECOND, num_tokens=40)
    assert service.router.metric("splitserve:resumed_requests_total") == 1
