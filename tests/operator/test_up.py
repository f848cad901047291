"""`splitserve up`, with real workers and a real router."""

import contextlib
import os
import re
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import sysconfig
import time
import venv
from pathlib import Path

import httpx
import psutil
import pytest
import yaml

from servers import generate_body, listening_addresses, plain_client
from service_resources import service_resource
from splitserve_operator.local.machine import Machine
from tiny_adapters import is_greedy_by_peft, write_adapter
from tiny_models import distinct_ids, reference_greedy

ROOT = Path(__file__).parents[2]
SPLITSERVE = [sys.executable, "-m", "splitserve_operator"]


def wait_for(probe):
    deadline_s = time.monotonic() + 240
    while not (value := probe()):
        assert time.monotonic() < deadline_s, "timed out"
        time.sleep(0.2)
    return value


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


class Up:
    def __init__(self, folder, resource, flags, command):
        self.folder, self.http = folder, plain_client()
        self.http.timeout = 240  # a request may wait for a new worker
        (folder / "service.yaml").write_text(yaml.safe_dump(resource))
        with (folder / "out").open("w") as out, (folder / "err").open("w") as err:
            argv = [*command, "up", "-f", "service.yaml", "--port", "0", *flags]
            self.process = subprocess.Popen(argv, cwd=folder, stdout=out, stderr=err)

    def text(self, stream):
        return (self.folder / stream).read_text()

    def wait_until_serving(self):
        def announcement():
            assert self.process.poll() is None, self.text("err")
            return re.search(r"Serving .* at (\S+)", self.text("out"))

        self.http.base_url = wait_for(announcement)[1]

    def descendants(self):
        return psutil.Process(self.process.pid).children(recursive=True)

    def ready_workers(self):
        workers = self.http.get("/workers", timeout=60).json()["workers"]
        return {(each["role"], each["dp_rank"]): each["pid"] for each in workers if each["state"] == "ready"}

    def check_answer(self, model, start=0):
        """Compare an answer with transformers', and return how many tokens' KV came from a peer."""
        prompt_ids = distinct_ids(80, start)
        request = {
            "input_ids": prompt_ids,
            "sampling_params": {"temperature": 0, "max_new_tokens": 8, "ignore_eos": True},
        }
        answer = self.http.post("/generate", json=request).raise_for_status().json()
        assert answer["output_ids"] == reference_greedy(model, prompt_ids, 8)
        return answer["meta_info"]["cached_tokens_details"]["peer"]


@pytest.fixture
def up(tmp_path, tiny_model):
    started = []

    def start(*flags, command=SPLITSERVE, **sections):
        resource = service_resource(**{"model": {"uri": f"file://{tiny_model}"}} | sections)
        started.append(Up(tmp_path, resource, flags, command))
        return started[-1]

    yield start
    for each in started:
        each.http.close()
        each.process.terminate()
        each.process.wait(timeout=60)


def test_it_serves_the_resources_adapters_and_draft(up, tiny_model, tmp_path):
    model = shutil.copytree(tiny_model, tmp_path / "model")
    adapter, prompt_ids = write_adapter(tiny_model, model / "tone"), distinct_ids(80)
    adapters = [{"name": "tone", "uri": f"file://{adapter}"}]
    sources = {"uri": f"file://{model}", "adapters": adapters, "draft": {"uri": f"file://{tiny_model}"}}
    running = up(model=sources, prefill=None)
    running.wait_until_serving()
    request = generate_body(prompt_ids, max_new_tokens=8) | {"lora_path": "tone"}
    answer = running.http.post("/generate", json=request).raise_for_status().json()
    assert is_greedy_by_peft(tiny_model, adapter, prompt_ids, answer["output_ids"])
    assert answer["meta_info"]["spec_verify_ct"] > 0
    assert running.check_answer(tiny_model) == 0


def test_it_serves_replaces_what_dies_and_stops_cleanly(up, tiny_model):
    name = "it's $(tiny)"
    running = up("--ask", "Hi", model={"uri": f"file://{tiny_model}", "name": name}, runtime={"image": "unused"})
    running.wait_until_serving()
    assert running.check_answer(tiny_model) == 80
    assert "these apply only in a cluster: runtime.image" in running.text("err")
    assert "\n> Hi\n" in running.text("out")
    assert "(no answer" not in running.text("out")
    assert "<title>Splitserve" in running.http.get(re.search(r"\S+/ui", running.text("out"))[0]).text
    _, endpoint, _, header, _, body = shlex.split(running.text("out").rpartition("Try:")[2])
    assert running.http.post(endpoint, headers=[header.split(": ")], content=body).json()["model"] == name
    assert {each.ip for each in listening_addresses(*running.descendants())} == {"127.0.0.1"}

    before = running.ready_workers()
    (router,) = [child for child in running.descendants() if "router" in child.cmdline()]
    os.kill(before["prefill", 0], signal.SIGKILL)
    router.kill()

    def replaced():
        with contextlib.suppress(httpx.TransportError):
            return running.ready_workers().get(("prefill", 0)) not in (None, before["prefill", 0])

    wait_for(replaced)
    assert running.ready_workers()["decode", 0] == before["decode", 0]
    assert running.check_answer(tiny_model, start=1) == 80

    descendants = running.descendants()
    running.process.send_signal(signal.SIGINT)
    assert running.process.wait(timeout=60) == 0
    wait_for(lambda: not any(map(is_alive, descendants)))
    assert "Traceback" not in running.text("err")


def test_a_group_meets_on_loopback_and_is_replaced_whole(up, tiny_model):
    def nodes():
        return [child for child in psutil.Process(running.process.pid).children() if "--nnodes=2" in child.cmdline()]

    running = up(prefill=None, decode={"parallelism": {"data": 2}, "gpusPerPod": 1})
    running.wait_until_serving()
    assert sorted(running.ready_workers()) == [("decode", 0), ("decode", 1)]
    assert {each.ip for each in listening_addresses(*running.descendants())} == {"127.0.0.1"}

    before = nodes()
    next(node for node in before if "--node-rank=1" in node.cmdline()).kill()
    wait_for(lambda: not any(map(is_alive, before)) and len(running.ready_workers()) == 2)
    assert len(nodes()) == 2
    assert running.check_answer(tiny_model) == 0


def test_nothing_outlives_it_even_when_it_is_killed_while_workers_load(up):
    running = up(prefill=None)
    descendants = wait_for(lambda: len(found := running.descendants()) >= 3 and found)  # router, worker and engine
    argv = [word for child in descendants for word in child.cmdline()]
    secret_file = Path(next(word for word in argv if word.startswith("--cluster-secret-file=")).partition("=")[2])
    assert secret_file.parent.stat().st_mode & 0o077 == 0
    running.process.kill()
    wait_for(lambda: not any(map(is_alive, descendants)))
    assert not secret_file.parent.exists()


def test_a_worker_that_cannot_load_ends_it_with_one_line(up, tmp_path):
    running = up(model={"uri": f"file://{tmp_path}/absent"}, prefill=None)
    assert running.process.wait(timeout=240) == 1
    assert running.text("err").splitlines()[-1] == f"error: decode-0 could not start: {tmp_path}/absent is not a folder"
    assert "Traceback" not in running.text("err")


def test_a_port_in_use_ends_it_before_anything_starts(up):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        running = up("--port", str(port))
        assert running.process.wait(timeout=240) == 1
    assert running.text("err") == f"error: --port: cannot listen on {port}: Address already in use; choose another\n"


def test_workers_split_the_cores_and_take_the_gpus_in_turn():
    shares = [
        Machine(num_cores=16, num_gpus=2).share(index, [1] * 3, on_gpu=True, memory_fraction=None) for index in range(3)
    ]
    assert [(each.gpu_id, each.memory_fraction, each.num_threads) for each in shares] == [
        (0, 0.4, 5),
        (1, 0.8, 5),
        (0, 0.4, 5),
    ]
    share = Machine(num_cores=2, num_gpus=0).share(3, [1] * 4, on_gpu=True, memory_fraction=0.6)
    assert (share.gpu_id, share.memory_fraction, share.num_threads) == (0, 0.15, 1)


def test_a_workers_ranks_get_a_row_of_gpus_or_all_share_one():
    machine = Machine(num_cores=26, num_gpus=4)
    shares = [machine.share(index, [3, 2, 8], on_gpu=True, memory_fraction=None) for index in range(3)]
    assert [(each.gpu_id, each.gpu_id_step, each.memory_fraction, each.num_threads) for each in shares] == [
        (0, 1, 0.8 / 9, 2),
        (0, 1, 0.4, 2),
        (2, 0, 0.8 / 9, 2),
    ]


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_it_serves_when_installed_outside_the_checkout(up, tmp_path, tiny_model, source):
    repository, environment = tmp_path / "repository", tmp_path / "venv"
    shutil.copytree(ROOT, repository, ignore=shutil.ignore_patterns(".*", "__pycache__", "dist"))
    if source == "wheel":
        subprocess.run([sys.executable, "-m", "build", "--outdir", tmp_path, repository], check=True)
        (requirement,) = tmp_path.glob("*.whl")
    else:
        git = ["git", "-C", repository, "-c", "user.name=test", "-c", "user.email=test@localhost"]
        for arguments in (["init", "-q"], ["add", "."], ["commit", "-q", "--no-gpg-sign", "-m", "Snapshot"]):
            subprocess.run([*git, *arguments], check=True)
        requirement = f"git+{repository.as_uri()}"

    venv.create(environment, symlinks=True)
    install = [sys.executable, "-m", "pip", "--python", environment / "bin/python", "install", "-q", "--no-deps"]
    subprocess.run([*install, requirement], check=True)
    shutil.rmtree(repository)
    # Borrow the dependencies. A folder named in a .pth file has its own .pth files ignored, so the checkout stays out.
    (site_packages,) = environment.glob("lib/*/site-packages")
    (site_packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    where = [environment / "bin/python", "-c", "import splitserve_kernels as package; print(package.__file__)"]
    assert subprocess.check_output(where, cwd=tmp_path, text=True).startswith(str(site_packages))

    running = up(command=[environment / "bin/splitserve"])
    running.wait_until_serving()
    assert running.check_answer(tiny_model) == 80
