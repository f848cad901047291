"""Mllama in a real server, with a host tier."""

from servers import Server, wait_until
from stage import openai_client
from tiny_models import distinct_ids
from tiny_vision import MLLAMA_IMAGE, data_url, noise_image, reference_answer

IMAGES = [noise_image(100, 40), noise_image(70, 70)]
GREEDY = {"temperature": 0, "max_new_tokens": 8, "ignore_eos": True}


def test_images_come_in_a_chat_and_then_back_from_the_host_tier(vision_model):
    path, urls = vision_model("mllama"), list(map(data_url, IMAGES))
    text = f"<|im_start|>user\n{MLLAMA_IMAGE}ba{MLLAMA_IMAGE}<|im_end|>\n<|im_start|>assistant\n"
    prompt_ids, token_ids, _ = reference_answer(path, text, IMAGES, 8)
    flags = "--enable-hierarchical-cache", "--max-total-tokens", 256, "--hicache-ratio", 8
    with Server.worker(path, *flags) as server, openai_client(server.wait_ready()) as openai:
        first, second = ({"type": "image_url", "image_url": {"url": url}} for url in urls)
        chat = [{"role": "user", "content": [first, {"type": "text", "text": "ba"}, second]}]
        reply = openai.chat.completions.create(
            model="any", messages=chat, max_tokens=8, temperature=0, extra_body={"ignore_eos": True}
        )
        assert reply.usage.prompt_tokens == 2 * 64 + len(prompt_ids)
        answer = server.http.post("/detokenize", json={"tokens": token_ids}).json()["text"]
        assert reply.choices[0].message.content == answer

        wait_until(lambda: server.metric("sglang:hicache_host_used_tokens") >= 128, "the host has the images")
        server.generate(distinct_ids(250), max_new_tokens=1)  # which takes every page
        body = {"text": text, "image_data": urls, "sampling_params": GREEDY}
        again = server.http.post("/generate", json=body | {"return_logprob": True, "logprob_start_len": 128}).json()
        assert (again["output_ids"], again["meta_info"]["cached_tokens_details"]["host"]) == (token_ids, 128)
        assert [token_id for _, token_id, _ in again["meta_info"]["input_token_logprobs"]] == prompt_ids

        for fields, message in (
            ({"return_logprob": True, "logprob_start_len": 127}, "logprob_start_len: must be at least 128"),
            ({"return_hidden_states": True}, "return_hidden_states: "),
            ({"text": MLLAMA_IMAGE}, "text: has the image token (id 512) 1 times, for 2 images"),
        ):
            assert server.http.post("/generate", json=body | fields).json()["error"]["message"].startswith(message)
