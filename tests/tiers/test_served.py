"""Real servers with the tiny model, whose every answer is compared with transformers'."""

import json
import resource
import shutil
import signal

import pytest
from safetensors.torch import load_file, save_file

from servers import Server, generate_body, wait_until
from tiny_adapters import is_greedy_by_peft, write_adapter
from tiny_models import distinct_ids, reference_greedy

PROMPT = distinct_ids(513)
TIERS = ("--enable-hierarchical-cache", "--max-total-tokens", 1024, "--hicache-ratio", 8)
PATIENT = ("--hicache-storage-prefetch-policy", "wait_complete")


def ask(server, model, prompt=PROMPT):
    """Where its cached tokens came from."""
    answer = server.generate(prompt, max_new_tokens=8, ignore_eos=True)
    assert answer["output_ids"] == reference_greedy(model, prompt, 8)
    return {source: count for source, count in answer["meta_info"]["cached_tokens_details"].items() if count}


def flush(server):
    server.http.post("/flush_cache", params={"timeout": 60}).raise_for_status()


def wait_for_fault(server, fault):
    wait_until(lambda: server.metric("splitserve:kv_storage_faults_total", fault=fault), f"a fault {fault}")


class Filed:
    def __init__(self, server, folder):
        self.server, self.folder = server, folder

    def wait_for_files(self, count):
        wait_until(lambda: len(list(self.folder.rglob("*.kv"))) == count, f"{count} blocks are stored")
        return list(self.folder.rglob("*.kv"))


@pytest.fixture(scope="module")
def shared(tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("kv")
    flags = ("--hicache-storage-backend", "file", "--hicache-storage-dir", folder, "--enable-lora")
    with Server.worker(tiny_model, *TIERS, *PATIENT, *flags) as server:
        yield Filed(server.wait_ready(), folder)


@pytest.fixture
def filed(shared, tiny_model):
    """With the prompt in storage alone."""
    flush(shared.server)
    assert shared.server.http.post("/hicache/storage-backend/clear").text == "Storage cleared.\n"
    assert ask(shared.server, tiny_model) == {}
    shared.wait_for_files(8)
    flush(shared.server)
    return shared


def test_a_prompt_comes_back_from_each_tier_and_is_counted_there(filed, tiny_model):
    server = filed.server
    assert [ask(server, tiny_model) for _ in range(2)] == [{"storage": 512}, {"device": 512}]
    ask(server, tiny_model, distinct_ids(1010, start=1))
    filed.wait_for_files(8 + 15)
    assert ask(server, tiny_model) == {"host": 512}
    assert server.metric("sglang:cached_tokens_total", cache_source="host") == 512
    names = ("hicache_host_total_tokens", "hicache_host_used_tokens", "load_back_tokens_total")
    wait_until(lambda: [server.metric(f"sglang:{name}") for name in names] == [8192, 23 * 64, 1024], "all is counted")


@pytest.mark.parametrize("harm", [lambda data: data[: len(data) // 2], lambda data: b"", lambda data: data[:-1] + b"x"])
def test_a_damaged_file_is_a_miss_from_there_on_and_is_written_anew(filed, tiny_model, harm):
    path = filed.wait_for_files(8)[0]
    path.write_bytes(harm(sound := path.read_bytes()))
    assert ask(filed.server, tiny_model).get("storage", 0) in range(0, 512, 64)
    wait_for_fault(filed.server, "damaged")
    wait_until(lambda: path.exists() and path.stat().st_size == len(sound), "it is written anew")
    flush(filed.server)
    assert ask(filed.server, tiny_model) == {"storage": 512}


def test_a_full_disk_costs_only_the_hit(filed, tiny_model):
    pids, prompt = [child.pid for child in filed.server.children], distinct_ids(65, start=2)
    # Its log is a file too, and must stay shorter than a block of 32 KiB.
    limits = {pid: resource.prlimit(pid, resource.RLIMIT_FSIZE, (30_000, resource.RLIM_INFINITY)) for pid in pids}
    try:
        assert ask(filed.server, tiny_model, prompt) == {}
        wait_for_fault(filed.server, "full")
    finally:
        for pid, limit in limits.items():
            resource.prlimit(pid, resource.RLIMIT_FSIZE, limit)
    assert len(list(filed.folder.rglob("*.*"))) == 8


def test_stored_kv_follows_an_adapters_content_and_not_its_name(filed, tiny_model, tmp_path):
    http, tone, hits = filed.server.http, {"lora_name": "tone"}, []
    for seed, num_files in ((1, 16), (2, 24), (1, 24)):
        path = write_adapter(tiny_model, tmp_path / "tone", seed)
        assert http.post("/load_lora_adapter", json=tone | {"lora_path": path}).json()["success"]
        answer = http.post("/generate", json=generate_body(PROMPT, max_new_tokens=6) | {"lora_path": "tone"}).json()
        assert is_greedy_by_peft(tiny_model, path, PROMPT, answer["output_ids"])
        hits.append(answer["meta_info"]["cached_tokens_details"]["storage"])
        filed.wait_for_files(num_files)
        http.post("/unload_lora_adapter", json=tone).raise_for_status()
        flush(filed.server)
    assert hits == [0, 0, 512]


@pytest.mark.cold_start
def test_kv_of_other_weights_is_never_used_and_a_prefill_worker_hands_off_what_it_finds(
    filed, tiny_model, tmp_path, stack, monkeypatch
):
    changed = str(shutil.copytree(tiny_model, tmp_path / "changed"))
    tensors = load_file(f"{changed}/model.safetensors")
    tensors["model.layers.0.self_attn.v_proj.weight"] /= 2
    save_file(tensors, f"{changed}/model.safetensors", {"format": "pt"})
    monkeypatch.setenv("SGLANG_HICACHE_FILE_BACKEND_STORAGE_DIR", str(filed.folder))
    prefill = stack.enter_context(
        Server.worker(changed, *TIERS, *PATIENT, "--hicache-storage-backend", "file", role="prefill")
    )
    decode = stack.enter_context(Server.worker(changed, role="decode"))

    def update(model):
        filed.server.http.post("/update_weights_from_disk", json={"model_path": model}).raise_for_status()

    assert ask(filed.server, tiny_model) == {"storage": 512}
    update(changed)
    assert ask(filed.server, changed) == {}
    filed.wait_for_files(16)
    update(tiny_model)
    assert ask(filed.server, tiny_model) == {"storage": 512}

    router = stack.enter_context(Server.router("--prefill", prefill.url, "--decode", decode.url)).wait_for_workers(2)
    assert ask(router, changed) == {"peer": 513}
    wait_until(lambda: prefill.metric("sglang:load_back_tokens_total") == 512, "prefill has counted its hit")
    refusal = router.http.get("/clear_hicache_storage_backend")
    assert (refusal.status_code, "no --hicache-storage-backend" in refusal.text) == (400, True)


def test_valkey_serves_hits_and_no_request_suffers_when_it_hangs_or_dies(valkey, tiny_model, stack):
    flags = ("--hicache-storage-backend", "valkey", "--hicache-storage-backend-extra-config")
    server = stack.enter_context(Server.worker(tiny_model, *TIERS, *flags, json.dumps({"url": valkey.url})))

    def hits():
        flush(server)
        return ask(server, tiny_model) == {"storage": 512}

    server.wait_ready()
    wait_until(hits, "Valkey has the prompt")
    valkey.signal(signal.SIGSTOP)
    assert not hits()
    wait_for_fault(server, "timeout")
    valkey.stop()
    assert not hits()
    wait_for_fault(server, "error")
    valkey.start()
    wait_until(hits, "the new Valkey has the prompt")
