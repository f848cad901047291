"""A real chat model behind a router with prefill and decode."""

import openai
import pytest
import transformers

from servers import PATIENCE_S, Server
from tiny_models import reference_greedy

pytestmark = pytest.mark.hub

MESSAGES = [{"role": "user", "content": "What is the capital of France?"}]
PROMPT = "The lighthouse keeper wrote in his log:"


@pytest.fixture(scope="module")
def router(real_model):
    with (
        Server.worker(real_model, "--max-total-tokens", 1024, role="prefill") as prefill,
        Server.worker(real_model, "--max-total-tokens", 1024, role="decode") as decode,
        Server.router("--prefill", prefill.url, "--decode", decode.url) as router,
    ):
        yield router.wait_for_workers(2)


@pytest.fixture(scope="module")
def tokenizer(real_model):
    return transformers.AutoTokenizer.from_pretrained(real_model)


def test_the_sdk_streams_a_chat_that_ends_where_transformers_ends_it(router, real_model, tokenizer):
    with openai.OpenAI(base_url=f"{router.url}/v1", api_key="none", timeout=PATIENCE_S) as client:
        extras = {"return_cached_tokens_details": True}
        chunks = list(
            client.chat.completions.create(
                model="any", messages=MESSAGES, temperature=0, stream=True, extra_body=extras
            )
        )
    prompt_ids = tokenizer.apply_chat_template(MESSAGES, add_generation_prompt=True, return_dict=False)
    expected = reference_greedy(real_model, prompt_ids, 16)
    expected_text = tokenizer.decode(expected[: expected.index(tokenizer.eos_token_id)])
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == expected_text
    assert chunks[-1].choices[0].finish_reason == "stop"
    assert chunks[-1].sglext["cached_tokens_details"]["peer"] == len(prompt_ids)


def test_a_stop_string_cuts_real_text(router, real_model, tokenizer):
    expected = reference_greedy(real_model, tokenizer.encode(PROMPT), 12)
    text = tokenizer.decode(expected)
    stop = tokenizer.decode(expected[5:8])[1:]
    reply = router.generate(PROMPT, stop=stop)
    assert (reply["text"], reply["output_ids"]) == (text[: text.index(stop)], expected[:8])
