"""examples/chat.yaml, with its real model, from `kubectl apply` to tokens."""

import json

import httpx
import openai
import pytest
import yaml
from transformers import AutoTokenizer

from kube import PATIENCE_S, ROOT, label, metric, uids, wait_for
from tiny_models import distinct_ids, reference_greedy
from weights import REAL_MODEL, download

KV_BYTES_PER_TOKEN = 30 * 2 * 3 * 64 * 4  # layers, K and V, KV heads, head size, float32
QUESTION = [{"role": "user", "content": "What is the capital of France?"}]


def chat_resource():
    """The seven lines, plus float32 and a hub cache that is already filled."""
    resource = yaml.safe_load((ROOT / "examples/chat.yaml").read_text())
    spec = resource["spec"]
    spec["model"]["secretRef"] = {"name": "hub"}
    spec["runtime"] = {"options": {"dtype": "float32"}}
    for role in ("prefill", "decode"):
        spec[role]["pod"] = {
            "env": [{"name": "OMP_NUM_THREADS", "value": "1"}],  # on shared cores, a second thread mostly spins
            "volumes": [{"name": "weights", "persistentVolumeClaim": {"claimName": "weights"}}],
            "volumeMounts": [{"name": "weights", "mountPath": "/weights", "readOnly": True}],
        }
    return resource


@pytest.fixture(scope="module")
def url(namespace, weights):
    namespace.claim_weights()
    offline = ["--from-literal=HF_HUB_OFFLINE=1", "--from-literal=HF_HUB_CACHE=/weights/hub"]
    namespace.kubectl("create", "secret", "generic", "hub", *offline)
    namespace.apply(chat_resource())
    namespace.kubectl("wait", "ssvc/chat", "--for=condition=Ready", f"--timeout={PATIENCE_S}s")
    with namespace.connect("chat") as url:
        yield url


def generate(url, input_ids, num_tokens):
    parameters = {"temperature": 0, "max_new_tokens": num_tokens, "ignore_eos": True}
    request = {"input_ids": input_ids, "sampling_params": parameters}
    return httpx.post(f"{url}/generate", json=request, timeout=300).raise_for_status().json()


def test_kubectl_shows_the_service_ready_with_its_counts_and_url(namespace, url):
    header, row = namespace.kubectl("get", "ssvc").stdout.splitlines()
    assert header.split() == ["NAME", "READY", "REASON", "PREFILL", "DECODE", "URL", "AGE"]
    assert row.split()[:-1] == ["chat", "True", "Complete", "1/1", "1/1", f"http://chat.{namespace.name}.svc"]


def test_the_openai_sdk_streams_what_transformers_says(url):
    client = openai.OpenAI(base_url=f"{url}/v1", api_key="none")
    assert [model.id for model in client.models.list()] == [REAL_MODEL]
    stream = client.chat.completions.create(
        model=REAL_MODEL, messages=QUESTION, temperature=0, max_tokens=7, stream=True
    )
    pieces = [chunk.choices[0].delta.content for chunk in stream if chunk.choices and chunk.choices[0].delta.content]

    tokenizer = AutoTokenizer.from_pretrained(download())
    prompt_ids = tokenizer.apply_chat_template(QUESTION, add_generation_prompt=True)["input_ids"]
    assert "".join(pieces) == tokenizer.decode(reference_greedy(download(), prompt_ids, 7))
    assert "Paris" in "".join(pieces)
    assert len(pieces) > 1


def test_greedy_ids_equal_transformers_and_the_kv_came_from_the_prefill_pod(url):
    text = "Prefill and decode run on separate pods, so that a long prompt never delays an answer. The reason is"
    prompt_ids = AutoTokenizer.from_pretrained(download()).encode(f"{text} simple.\n" * 3 + text)
    answer = generate(url, prompt_ids, 24)
    assert answer["output_ids"] == reference_greedy(download(), prompt_ids, 24)
    assert answer["meta_info"]["cached_tokens_details"] == {
        "device": 0,
        "host": 0,
        "storage": 0,
        "peer": len(prompt_ids),
    }


def test_a_worker_answers_probes_but_no_request_without_its_key(namespace, url):
    (pod,) = namespace.pods("chat", "decode")
    with namespace.forward(pod["metadata"]["name"], 30000) as worker:
        assert httpx.get(f"{worker}/health", timeout=60).status_code == 200
        assert httpx.post(f"{worker}/generate", json={"text": "Hi"}, timeout=60).status_code == 401


def test_scaling_to_two_and_two_gives_each_rank_traffic_and_scaling_in_removes_the_highest(namespace, url):
    first_pods = namespace.pods("chat")
    resource = chat_resource()
    resource["spec"]["prefill"]["replicas"] = 2
    namespace.apply(resource)
    namespace.kubectl("scale", "podset/chat-decode", "--replicas=2")
    # Git still says 1 for decode, and applying it again is no reason to undo the scaling.
    namespace.apply(resource)
    namespace.apply(resource, "--server-side")
    pods = namespace.wait_for_workers("chat", 4)
    namespace.kubectl("diff", "-f", "-", stdin=json.dumps(resource))
    assert len({pod["spec"]["nodeName"] for pod in pods}) == min(len(namespace.nodes()), 4)

    expected = [("decode", 0), ("decode", 1), ("prefill", 0), ("prefill", 1)]
    assert sorted((label(pod, "role"), int(label(pod, "dp-rank"))) for pod in pods) == expected

    def ready_at_the_router():
        workers = httpx.get(f"{url}/workers", timeout=60).json()["workers"]
        return sorted((each["role"], each["dp_rank"]) for each in workers if each["state"] == "ready")

    wait_for("the router to list every rank", lambda: ready_at_the_router() == expected)

    def bytes_moved(pod):
        """What the kernel has seen a prefill pod send, or a decode pod receive."""
        counter = "/sys/class/net/eth0/statistics/" + ("tx_bytes" if label(pod, "role") == "prefill" else "rx_bytes")
        return int(namespace.kubectl("exec", pod["metadata"]["name"], "--", "cat", counter).stdout)

    moved_before = [bytes_moved(pod) for pod in pods]
    answers = [generate(url, distinct_ids(80, start), 2)["meta_info"] for start in range(4)]
    assert {answer["dp_rank"] for answer in answers} == {0, 1}
    assert [answer["cached_tokens_details"]["peer"] for answer in answers] == [80] * 4
    for pod, before in zip(pods, moved_before, strict=True):
        assert bytes_moved(pod) - before > 80 * KV_BYTES_PER_TOKEN, pod["metadata"]["name"]

    namespace.kubectl("scale", "podset/chat-prefill", "podset/chat-decode", "--replicas=1")
    assert uids(namespace.wait_for_workers("chat", 2)) == uids(first_pods)


@pytest.mark.parametrize("flags", [["--force", "--grace-period=0"], []], ids=["forced", "drained"])
def test_deleting_the_decode_pod_in_mid_stream_goes_unnoticed(namespace, url, flags):
    def count_changes_of_worker():
        text = httpx.get(f"{url}/metrics", timeout=60).text
        return sum(metric(text, f"splitserve:{name}_requests_total", lambda _: True) for name in ("moved", "resumed"))

    def states():
        return [each["state"] for each in httpx.get(f"{url}/workers", timeout=60).json()["workers"]]

    wait_for("the router to have both workers", lambda: states() == ["ready"] * 2)
    (prefill,), (decode,) = (namespace.pods("chat", role) for role in ("prefill", "decode"))
    prompt_ids, num_changes, events = distinct_ids(40, start=10 + len(flags)), count_changes_of_worker(), []
    parameters = {"temperature": 0, "max_new_tokens": 200, "ignore_eos": True}
    request = {"input_ids": prompt_ids, "sampling_params": parameters, "stream": True}
    with httpx.stream("POST", f"{url}/generate", json=request, timeout=300) as response:
        for line in response.iter_lines():
            if line.startswith("data: {"):
                events.append(json.loads(line.removeprefix("data: ")))
                if len(events) == 5:
                    namespace.kubectl("delete", "pod", decode["metadata"]["name"], "--wait=false", *flags)
    expected = reference_greedy(download(), prompt_ids, 200)
    assert all(event["output_ids"] == expected[: len(event["output_ids"])] for event in events)
    assert (events[-1]["output_ids"], events[-1]["meta_info"]["completion_tokens"]) == (expected, 200)
    assert count_changes_of_worker() > num_changes
    if not flags:
        with namespace.forward(prefill["metadata"]["name"], 30000) as worker:
            text = lambda: httpx.get(f"{worker}/metrics", timeout=60).text  # noqa: E731
            wait_for("the moved KV to be counted", lambda: metric(text(), "splitserve:kv_received_bytes_total", bool))
    namespace.wait_for_workers("chat", 2, other_than=uids([decode]))
