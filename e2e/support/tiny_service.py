"""A service of the tiny model, whose every answer is compared with transformers'."""

import base64
import contextlib
import functools
import json
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx

from kube import PATIENCE_S, label, name_of, wait_for
from service_resources import service_resource
from tiny_models import distinct_ids, reference_greedy

PROMPT_IDS = distinct_ids(40)
NUM_TOKENS = 8
LONG_STREAM_TOKENS = 2000


def merged(ours, theirs):
    if not (isinstance(ours, dict) and isinstance(theirs, dict)):
        return theirs
    return {
        key: value
        for key, value in (ours | {key: merged(ours.get(key), theirs[key]) for key in theirs}).items()
        if value is not None
    }


def request_for(num_tokens, **fields):
    parameters = {"temperature": 0, "max_new_tokens": num_tokens, "ignore_eos": True}
    return {"input_ids": PROMPT_IDS, "sampling_params": parameters, **fields}


@functools.cache
def expected_ids(folder, num_tokens):
    return reference_greedy(folder, PROMPT_IDS, num_tokens)


class TinyService:
    """With `gpu`, each worker takes one of that fake resource, so that a test decides whether there is a spare one."""

    def __init__(self, namespace, weights, name, *, gpu=None, num_gpus=0, **sections):
        self.name, self.models = name, ["tiny"]  # an answer may be any of theirs
        self._namespace, self._weights, self._gpu, self._num_gpus = namespace, weights, gpu, num_gpus
        limits = {"cpu": "1", "memory": "2Gi"} | ({gpu: 1} if gpu else {})
        role = {"pod": {"resources": {"requests": {"cpu": "0.01", "memory": "64Mi"}, "limits": limits}}}
        usual = {
            "model": {"uri": "pvc://weights/tiny"},
            "runtime": {"options": {"skip-tokenizer-init": True, "max-total-tokens": 8192}},
            "prefill": role,
            "decode": role,
            "router": {"minRemotePrefillTokens": 0},  # the one prompt of these tests is soon cached
        }
        self._sections, self._stack = {"prefill": None} | merged(usual, sections), contextlib.ExitStack()

    def __enter__(self):
        if self._gpu:
            self.provide_gpus(self._num_gpus)
        self.apply()
        self.reconnect()
        return self

    def __exit__(self, *exception):
        self._stack.close()

    def reconnect(self):
        self._stack.close()
        self.url = self._stack.enter_context(self._namespace.connect(self.name))

    def resource(self, **changes):
        return service_resource(self.name, **{"prefill": None} | merged(self._sections, changes))

    def apply(self, **changes):
        self._namespace.apply(self.resource(**changes))

    def delete(self):
        self._namespace.kubectl("delete", "ssvc", self.name)

    def status(self):
        return self._namespace.get("ssvc", self.name)["status"]

    def provide_gpus(self, count):
        """In all, over the nodes. Each keeps at least those that its pods hold."""
        namespace = self._namespace
        counts = dict.fromkeys(namespace.nodes(), 0)
        for pod in namespace.pods(self.name):
            counts[pod["spec"]["nodeName"]] += 1
        while sum(counts.values()) < count:
            counts[min(counts, key=counts.get)] += 1
        for node, share in counts.items():
            patch = json.dumps({"status": {"capacity": {self._gpu: str(share)}}})
            namespace.kubectl("patch", "node", node, "--subresource=status", "--type=merge", "-p", patch)

        def allocatable():
            return {
                node: int(namespace.get("node", node)["status"]["allocatable"].get(self._gpu, -1)) for node in counts
            }

        wait_for("the GPUs", lambda: allocatable() == counts)

    def check_answer(self, url=None, client=httpx):
        """Gives its meta_info, with the name of the model that has answered."""
        response = client.post(f"{url or self.url}/generate", json=request_for(NUM_TOKENS), timeout=PATIENCE_S)
        assert response.status_code == 200, response.text
        answer = response.json()
        models = [
            each for each in self.models if answer["output_ids"] == expected_ids(self._weights / each, NUM_TOKENS)
        ]
        assert models, answer
        return answer["meta_info"] | {"model": models[0]}

    @contextlib.contextmanager
    def traffic(self, pause_s=0.5, **options):
        """Keeps asking for as long as the block runs. One failed or wrong answer fails the test."""
        done, answers = threading.Event(), [self.check_answer(**options)]

        def keep_asking():
            while not done.wait(pause_s):
                answers.append(self.check_answer(**options))

        with ThreadPoolExecutor(1) as pool:
            asking = pool.submit(keep_asking)
            try:
                yield answers
            finally:
                done.set()
            asking.result()

    @contextlib.contextmanager
    def worker(self, pod):
        """A client of that worker's own routes."""
        key = base64.b64decode(self._namespace.get("secret", f"{self.name}-cluster")["data"]["worker-api-key"]).decode()
        with (
            self._namespace.forward(name_of(pod), 30000) as url,
            httpx.Client(base_url=url, headers={"authorization": f"Bearer {key}"}, timeout=PATIENCE_S) as client,
        ):
            yield client

    def kill(self, pod):
        with self.worker(pod) as worker:
            pid = worker.get("/engines").json()["pid"]
        # The container can end before the command has returned.
        self._namespace.kubectl("exec", name_of(pod), "--", "sh", "-c", f"kill -KILL {pid}", check=False)

    @contextlib.contextmanager
    def stream_held_on(self, pod):
        """A stream that stands still in its middle, with that pod paused. After the block it must end undisturbed."""
        expected = expected_ids(self._weights / self.models[0], LONG_STREAM_TOKENS)
        request = request_for(LONG_STREAM_TOKENS, stream=True, routed_dp_rank=int(label(pod, "dp-rank")))
        request["sampling_params"]["stream_interval"] = 50

        def is_usable():
            rows = httpx.get(f"{self.url}/workers", timeout=60).json()["workers"]
            return any(f"//{pod['status']['podIP']}:" in row["url"] and row["state"] == "ready" for row in rows)

        wait_for("the router to have the pod", is_usable)
        with (
            self.worker(pod) as worker,
            httpx.stream("POST", f"{self.url}/generate", json=request, timeout=PATIENCE_S) as response,
        ):
            events = (line.removeprefix("data: ") for line in response.raise_for_status().iter_lines() if line)
            next(events)
            worker.post("/pause_generation", json={"mode": "in_place"}).raise_for_status()
            assert worker.get("/get_load").json()[0]["num_reqs"] >= 1
            yield lambda: worker.post("/continue_generation", json={}).raise_for_status()
            *_, last, end = events
        assert (json.loads(last).get("output_ids"), end) == (expected, "[DONE]")
