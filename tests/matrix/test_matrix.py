"""Every feature with every other, on real servers. Each row must answer as the plain run of the same weights does.

Run this file to write docs/compatibility.md's tables.
"""

import functools
import json
import re
import signal
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from covering import FEATURES, KINDS, covering_rows
from servers import Server, generate_body, wait_until
from splitserve.options.compatibility import REFUSED
from tiny_drafts import write_cousin
from tiny_families import write_family, write_t5
from tiny_models import distinct_ids, write_tiny_model
from tiny_vision import data_url, image_text, noise_image, write_vision_model

PAGE = Path(__file__).parents[2] / "docs" / "compatibility.md"
ROWS = covering_rows()
POOL_TOKENS, NUM_TOKENS = 512, 16
NEAR_TIE = 0.05  # a sum in another order can tip the rounding of FP8
WRITERS = {
    "dense": write_tiny_model,
    "sliding": functools.partial(write_family, name="gemma3"),
    "MoE": functools.partial(write_family, name="mixtral"),
    "MLA": functools.partial(write_family, name="deepseek-v3"),
    "vision": functools.partial(write_vision_model, family="qwen2_5_vl"),
    "encoder-decoder": functools.partial(write_t5, num_heads=4),
}


@pytest.fixture(scope="module")
def model_of(tmp_path_factory):
    return functools.cache(lambda kind: WRITERS[kind](tmp_path_factory.mktemp("model")))


def write_adapter(model_path, folder):
    generator, factors = torch.Generator().manual_seed(0), {}
    for name, weight in sorted(load_file(Path(model_path, "model.safetensors")).items()):
        if layer := re.search(r"(layers\.\d+\.self_attn\.o_proj|^\w+coder\.block.*Attention\.o)(?=\.weight)", name):
            prefix = "base_model.model." + "model." * layer[0].startswith("layers")
            for side, shape in (("A", (4, weight.shape[1])), ("B", (len(weight), 4))):
                factors[f"{prefix}{layer[0]}.lora_{side}.weight"] = 0.2 * torch.randn(shape, generator=generator)
    folder.mkdir()
    save_file(factors, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": 4, "lora_alpha": 4}))
    return folder


class Row:
    def __init__(self, kind, features, model_path, folder, device):
        self.kind, self.has, self.model_path = kind, features.__contains__, model_path
        self.plain_flags = ["--device", device, "--context-length", 256, "--max-running-requests", 8]
        self.plain_flags += ["--quantization", "fp8"] * self.has("quantized weights")
        self.plain_flags += ["--kv-cache-dtype", "fp8_e4m3"] * self.has("FP8 KV")
        if self.has("adapters"):
            self.plain_flags += ["--lora-paths", f"tuned={write_adapter(model_path, folder / 'adapter')}"]
        self.flags = [*self.plain_flags, "--max-total-tokens", POOL_TOKENS]
        self.flags += ["--disable-overlap-schedule"] * (not self.has("overlap"))
        self.flags += ["--chunked-prefill-size", 24] * self.has("chunking")
        self.flags += ["--disable-radix-cache"] * (not self.has("prefix cache"))
        self.flags += ["--enable-hierarchical-cache", "--hicache-ratio", 8] * self.has("host tier")
        if self.has("storage tier"):
            self.flags += ["--hicache-storage-backend", "file", "--hicache-storage-dir", folder / "store"]
            self.flags += ["--hicache-storage-prefetch-policy", "wait_complete"]
        if self.has("speculation"):
            draft = ["--speculative-algorithm", "NGRAM"]
            if kind not in ("vision", "encoder-decoder"):
                draft = ["--speculative-draft-model-path", write_cousin(model_path, folder / "draft", 0.1)]
            self.flags += [*draft, "--disable-adaptive-speculation"]
        num_engines = 1 + self.has("DP attention")
        self.shape = ["--tp", num_engines * (1 + self.has("TP")), "--pp", 1 + self.has("PP"), "--dp", num_engines]
        self.shape += ["--enable-dp-attention"] * self.has("DP attention")

    def worker(self, *flags, role=None):
        return Server.worker(self.model_path, *flags, role=role)

    def body(self, length, start, *, is_guided=False):
        body = generate_body(distinct_ids(length, start), max_new_tokens=NUM_TOKENS, ignore_eos=not is_guided)
        if self.kind == "vision":
            words = " ".join("bdfgklmnprstvz"[each % 14] + "aeiou"[each % 5] for each in body.pop("input_ids"))
            body |= {"text": f"{image_text('qwen2_5_vl')} {words}", "image_data": data_url(noise_image(56, 56, start))}
        if is_guided:
            body["sampling_params"]["regex"] = "[a-z]{160}"
        return (
            body
            | {"routed_dp_rank": 0, "return_logprob": self.has("logprobs")}
            | ({"lora_path": "tuned"} if self.has("adapters") else {})
        )


def post(server, path, body=None):
    response = server.http.post(path, json=body)
    assert response.status_code == 200, response.text
    return response.json() if response.headers.get("content-type") == "application/json" else None


def assert_as_plain(reply, ask_plain):
    """The same ids and logprobs, as far as no two tokens are all but tied."""
    expected = ask_plain({"return_logprob": True, "token_ids_logprob": sorted(set(reply["output_ids"]))})
    scores, own_scores = expected["meta_info"], reply["meta_info"].get("output_token_logprobs")
    for position, (own, other) in enumerate(zip(reply["output_ids"], expected["output_ids"], strict=True)):
        plain_logprob = next(each[0] for each in scores["output_token_ids_logprobs"][position] if each[1] == own)
        assert plain_logprob == pytest.approx(scores["output_token_logprobs"][position][0], abs=NEAR_TIE)
        assert not own_scores or own_scores[position][0] == pytest.approx(plain_logprob, abs=NEAR_TIE)
        if own != other:
            return


class Trial:
    """The servers of one row, and what shows that each feature took part."""

    def __init__(self, row, stack):
        self.row, start = row, stack.enter_context
        role = "decode" if row.has("disaggregation") else None
        self.plain = start(row.worker(*row.plain_flags, "--disable-radix-cache", "--disable-overlap-schedule"))
        self.worker = start(row.worker(*row.flags, *row.shape, role=role))
        others = [start(row.worker(*row.flags, "--replica-slot", 9, role=role))] if row.has("failover") else []
        others += [start(row.worker(*row.flags, role="prefill"))] if role else []
        self.front = start(Server.router("--worker-urls", *(each.url for each in (self.worker, *others))))
        for each in (self.plain, self.worker, *others):
            each.wait_ready()
        self.front.wait_for_workers(len(others) + 1 + row.has("DP attention"))
        self._ask_plain = functools.cache(lambda body: post(self.plain, "/generate", json.loads(body)))

    def check(self, reply, body):
        assert_as_plain(reply, lambda more: self._ask_plain(json.dumps(body | more)))
        assert ("output_token_logprobs" in reply["meta_info"]) == self.row.has("logprobs")
        return reply["meta_info"]

    def ask(self, server, *arguments, **settings):
        body = self.row.body(*arguments, **settings)
        return self.check(post(server, "/generate", body), body)

    def answer_once(self):
        facts = self.ask(self.front, 70, 0, is_guided=self.row.has("grammars"))
        assert (facts["cached_tokens_details"]["peer"] > 0) == self.row.has("disaggregation")
        assert ("spec_verify_ct" in facts) == self.row.has("speculation")

    def hit_the_caches(self):
        def repeat_comes_from(source):
            return self.ask(self.worker, 70, 1, is_guided=self.row.has("grammars"))["cached_tokens_details"][source] > 0

        self.ask(self.worker, 70, 1)
        assert repeat_comes_from("device") == self.row.has("prefix cache")
        if self.row.has("host tier"):
            name = "backuped" if self.row.has("storage tier") else "hicache_host_saved"
            wait_until(lambda: self.worker.metric(f"sglang:{name}_tokens_total"), "the prompt is in the last tier")
            for start in range(2, 2 + POOL_TOKENS // 64):
                post(self.worker, "/generate", self.row.body(70, start) | {"sampling_params": {"max_new_tokens": 1}})
            assert repeat_comes_from("host")
        if self.row.has("storage tier"):
            post(self.worker, "/flush_cache")
            assert repeat_comes_from("storage")

    def go_on_in_a_session(self):
        def second_turn(server, more):
            session = post(server, "/open_session", {"capacity_of_str_len": 1000})
            first = self.row.body(10, 30) | {"session_params": {"id": session}}
            first["sampling_params"]["logit_bias"] = {"70": 100}  # so that no near tie changes the history
            for body in (first, second := self.row.body(10, 31, is_guided=self.row.has("grammars"))):
                body.pop("routed_dp_rank")
            rid = post(server, "/generate", first)["meta_info"]["id"]
            return post(server, "/generate", second | more | {"session_params": {"id": session, "rid": rid}})

        assert_as_plain(second_turn(self.front, {}), functools.partial(second_turn, self.plain))

    def interrupt(self, start, disturb):
        body = self.row.body(8, start, is_guided=self.row.has("grammars"))
        # Far more steps than pass before the disturbance, even if every draft is accepted.
        body["sampling_params"]["max_new_tokens"] = 64 if self.row.has("speculation") else 32
        post(self.worker, "/slow_down", {"forward_sleep_time": 0.5})
        session = (
            {"id": post(self.worker, "/open_session", {"capacity_of_str_len": 0})} if self.row.has("sessions") else None
        )
        events = self.front.stream("/generate", body | {"session_params": session})
        next(events)
        disturb()
        return self.check(list(events)[-1], body)

    def preempt(self):
        def retract():
            post(self.worker, "/pause_generation", {"mode": "retract"})
            post(self.worker, "/slow_down", {"forward_sleep_time": None})
            post(self.worker, "/continue_generation", {})

        assert self.interrupt(40, retract)["num_retractions"] > 0

    def lose_the_worker(self):
        assert self.interrupt(41, lambda: self.worker.process.send_signal(signal.SIGKILL))["dp_rank"] == 9


def name_of(row):
    return "+".join([row[0], *(name for name in FEATURES if name in row[1])])


def fits_one_gpu(row):
    return row[0], row[1] - {"TP", "PP", "DP attention"}


@pytest.mark.parametrize(
    ("row", "device"),
    [
        *(pytest.param(row, "cpu", id=name_of(row)) for row in ROWS),
        *(
            pytest.param(row, "cuda", id=f"GPU {name_of(row)}", marks=pytest.mark.gpu)
            for row in map(fits_one_gpu, ROWS)
        ),
    ],
)
def test_features_work_together(row, device, model_of, tmp_path, stack):
    kind, features = row
    trial = Trial(Row(kind, features, model_of(kind), tmp_path, device), stack)
    trial.hit_the_caches()
    trial.answer_once()
    for feature, try_out in (
        ("sessions", trial.go_on_in_a_session),
        ("preemption", trial.preempt),
        ("failover", trial.lose_the_worker),
    ):
        if feature in features:
            try_out()


def test_a_worker_ends_with_the_reason_for_a_refused_pair(model_of):
    with Server.worker(model_of("encoder-decoder"), "--is-embedding") as worker:
        assert worker.wait_exit() == 1
        assert "--is-embedding cannot go with an encoder-decoder model" in worker.log.splitlines()[-1]


def markdown(header, lines):
    return "".join(f"| {' | '.join(line)} |\n" for line in (header, ["---"] * len(header), *lines))


def matrix_table():
    def cell(first, second):
        return "✓" if any({first, second} <= {kind, *features} for kind, features in ROWS) else "?"

    lines = [
        [f"{n}. {name}", *(cell(name, other) if k < n - 1 else "" for k, other in enumerate(FEATURES))]
        for n, name in enumerate(FEATURES, 1)
    ]
    lines += [[f"{kind} models", *(cell(kind, name) for name in FEATURES)] for kind in KINDS]
    return markdown(["", *map(str, range(1, len(FEATURES) + 1))], lines)


def refusals_table():
    lines = [(feature.value, other.value, reason, advice) for feature, other, reason, advice in REFUSED]
    return re.sub(r"--[a-z][a-z0-9-]+", r"`\g<0>`", markdown(["This", "cannot go with", "because", "so"], lines))


def written_page():
    tables = iter([matrix_table(), refusals_table()])
    return re.sub(r"(?m)(^\|.*\n)+", lambda _: next(tables), PAGE.read_text())


def test_the_rows_leave_no_pair_out_and_the_page_says_so():
    assert "?" not in matrix_table()
    assert PAGE.read_text() == written_page()


if __name__ == "__main__":
    PAGE.write_text(written_page())
