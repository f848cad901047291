"""Real checkpoints behind real servers, and the offline engine, against transformers."""

import asyncio

import pytest
import torch
import transformers

import splitserve
from otlp_receiver import OtlpReceiver, caller
from servers import Server, wait_until
from stage import openai_client
from tiny_poolers import MAX_TOKENS, framing_tokenizer, write_pooler

EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
RANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
QUERY = "Who keeps the lighthouse?"
TEXTS = ["Bread rises in a warm place.", "Ada is the keeper of the lighthouse.", "灯台 [SEP] née 🙂", "tide " * 70]


@pytest.fixture(scope="module")
def servers():
    with (
        OtlpReceiver() as collector,
        Server.worker(EMBEDDER, "--allow-auto-truncate", *collector.flags) as embedder,
        Server.worker(RANKER, role="decode") as ranker,
    ):
        yield {"embedder": embedder.wait_ready(), "ranker": ranker.wait_ready(), "collector": collector}
        assert "Traceback" not in embedder.log + ranker.log


def assert_close(values, expected):
    torch.testing.assert_close(torch.tensor(values), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.hub
@torch.inference_mode()
def test_embeddings_are_the_normalised_mean_that_the_checkpoint_asks_for(servers):
    server, texts = servers["embedder"], [*TEXTS, "", "the long sea wall " * 2000, " " * 9000 + "at last"]
    tokenizer = transformers.AutoTokenizer.from_pretrained(EMBEDDER)
    inputs = tokenizer(texts, padding=True, truncation=True, max_length=256, return_tensors="pt")
    states = transformers.AutoModel.from_pretrained(EMBEDDER)(**inputs).last_hidden_state
    sums = (states * inputs.attention_mask[..., None]).sum(1)
    expected = torch.nn.functional.normalize(sums)
    with openai_client(server) as client:
        for settings in ({}, {"encoding_format": "float"}):  # by default, the client asks for base64
            reply = client.embeddings.create(model="any", input=texts, **settings)
            assert_close([each.embedding for each in reply.data], expected)
            assert reply.usage.prompt_tokens == inputs.attention_mask.sum()
        short = client.embeddings.create(model="any", input=tokenizer(texts[0]).input_ids, dimensions=32)
    assert_close([short.data[0].embedding], torch.nn.functional.normalize(sums[:1, :32]))
    reply = server.http.post("/encode", json={"text": texts[1], "rid": "mine"}).json()
    assert_close(reply["embedding"], expected[1])
    assert reply["meta_info"]["id"] == "mine"


@pytest.mark.hub
def test_a_pooled_prompt_is_traced_and_counted_for_the_page(servers):
    (trace_id, headers), http = caller(), servers["embedder"].http
    usage = http.post("/v1/embeddings", json={"input": TEXTS[:2]}, headers=headers).json()["usage"]
    root, spans = servers["collector"].trace(trace_id)
    assert (root.name, root.attributes["gen_ai.usage.input_tokens"]) == ("POST /v1/embeddings", usage["prompt_tokens"])
    answers = [span.span_id for span in spans if span.name == "answer"]
    stages = [[span.name for span in spans if span.parent_id == answer] for answer in answers]
    assert stages == [["prepare", "queue", "prefill"]] * 2
    wait_until(lambda: http.get("/ui/state").json()["engines"][0]["load"]["num_tokens"], "the prompts are counted")


@pytest.mark.hub
@torch.inference_mode()
def test_documents_are_ranked_by_the_cross_encoders_scores(servers):
    http, tokenizer = servers["ranker"].http, transformers.AutoTokenizer.from_pretrained(RANKER)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(RANKER)
    scores = model(**tokenizer([QUERY] * len(TEXTS), TEXTS, padding=True, return_tensors="pt")).logits[:, 0]
    ranking = http.post("/v1/rerank", json={"query": QUERY, "documents": TEXTS}).json()
    order = scores.argsort(descending=True).tolist()
    assert [(each["index"], each["document"]) for each in ranking] == [(index, TEXTS[index]) for index in order]
    assert_close([each["score"] for each in ranking], scores[order])
    body = {"query": QUERY, "documents": TEXTS, "top_n": 1, "return_documents": False}
    assert [(each["index"], "document" in each) for each in http.post("/v1/rerank", json=body).json()] == [(1, False)]

    logits = model(**tokenizer(TEXTS[0], return_tensors="pt")).logits[0]
    assert_close(http.post("/classify", json={"text": TEXTS[0]}).json()["embedding"], logits)
    (result,) = http.post("/v1/classify", json={"input": TEXTS[0]}).json()["data"]
    assert (result["label"], result["probs"]) == ("LABEL_0", pytest.approx(logits.sigmoid().tolist(), rel=1e-3))
    assert http.post("/classify", json={"input_ids": [1000] * 512}).json()["meta_info"]["prompt_tokens"] == 512


@pytest.mark.hub
def test_a_model_that_cannot_generate_is_healthy_and_says_what_it_is(servers):
    for server in (servers["embedder"], servers["ranker"]):
        assert server.http.get("/health_generate").status_code == 200
        assert server.http.get("/model_info").json()["is_generation"] is False


@pytest.mark.hub
@pytest.mark.parametrize(
    ("name", "path", "body", "words"),
    [
        ("embedder", "/generate", {"text": "a"}, "cannot generate; use /v1/embeddings"),
        ("embedder", "/v1/chat/completions", {"messages": [{"role": "user", "content": "a"}]}, "cannot generate"),
        ("embedder", "/v1/completions", {"prompt": "a", "stream": True}, "cannot generate"),
        ("embedder", "/v1/score", {"query": "a", "items": ["b"], "label_token_ids": [5]}, "cannot generate"),
        ("embedder", "/classify", {"text": "a"}, "cannot classify"),
        ("embedder", "/v1/rerank", {"query": "a", "documents": ["b"]}, "cannot rerank"),
        (
            "embedder",
            "/v1/embeddings",
            {"input": "a", "dimensions": 385},
            "dimensions: this model's embeddings have 384",
        ),
        ("embedder", "/v1/embeddings", {"input": "a", "encoding_format": "hex"}, "encoding_format"),
        ("embedder", "/v1/embeddings", {"input": []}, "input: the prompt is empty"),
        ("embedder", "/v1/embeddings", {"input": ["a", 5]}, "of one kind"),
        ("embedder", "/v1/embeddings", {"input": [[5], [40000]]}, "input[1]: token id 40000"),
        ("embedder", "/v1/embeddings", {"input": [{"text": "a", "image": "b"}]}, "input[0].image"),
        ("embedder", "/encode", {"text": "a", "image_data": "b"}, "image_data: not supported"),
        ("embedder", "/encode", {}, "give one of text and input_ids"),
        ("ranker", "/v1/embeddings", {"input": "a"}, "cannot embed; use /v1/rerank"),
        ("ranker", "/encode", {"text": "a", "dimensions": 1}, "only an embedding can be shortened"),
        ("ranker", "/classify", {"text": "a", "bootstrap_room": 1}, "bootstrap_room: not supported"),
        ("ranker", "/v1/rerank", {"query": "a", "documents": []}, "documents"),
        ("ranker", "/v1/rerank", {"query": "a", "documents": ["b"], "instruct": "c"}, "instruct: not supported"),
        ("ranker", "/v1/rerank", {"query": "a", "documents": ["b", "c " * 509]}, "documents[1]: 513 tokens"),
    ],
)
def test_a_request_that_does_not_suit_the_model_is_refused(servers, name, path, body, words):
    response = servers[name].http.post(path, json=body)
    assert (response.status_code, words in response.json()["message"]) == (400, True), response.text


def test_the_offline_engine_encodes_and_cuts_long_pairs_as_transformers_does(tmp_path):
    model = write_pooler(tmp_path, "BertForSequenceClassification", num_labels=1)
    tokenizer, short, long, longer = framing_tokenizer(), "ba be", "do di da " * 20, "ku ki " * 60
    pairs = [[short, long], [short, longer], [longer, short], [long, longer], [longer, long], [longer, longer]]

    def expected(*texts):
        return model(**tokenizer(*texts, truncation=True, max_length=MAX_TOKENS, return_tensors="pt")).logits[0]

    with splitserve.Engine(model_path=str(tmp_path), device="cpu", allow_auto_truncate=True) as engine:
        scores = [reply["embedding"] for reply in engine.rerank(pairs)]
        assert_close(scores, torch.stack([expected(*pair) for pair in pairs]))
        assert_close(engine.encode(longer)["embedding"], expected(longer))
        assert_close(asyncio.run(engine.async_encode([short]))[0]["embedding"], expected(short))
        with pytest.raises(ValueError, match="pairs"):
            engine.rerank([short, long])
        with pytest.raises(ValueError, match="cannot generate"):
            engine.generate(short)
