"""What holds for the hub and for S3 alike, with real processes that share one cache."""

import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from model_origins import MODEL_BYTES, SHARD_BYTES, clean_environment, digests_from, wait_for_line
from servers import PATIENCE_S, Server, wait_until
from tiny_models import distinct_ids, reference_greedy

OVERHEAD_BYTES = 100_000  # headers and listings


def start_and_hold_midway(origin, **settings):
    origin.proxy.hold_after(SHARD_BYTES // 2)
    filler = origin.start(**settings)
    wait_until(lambda: origin.proxy.is_holding, "a part of the weights has been served")
    return filler


def test_a_download_that_stalls_shows_how_far_it_has_come(origin):
    origin.publish_version(1)
    filler = start_and_hold_midway(origin, before="from splitserve import progress; progress.LINE_INTERVAL_S = 0.05")
    wait_for_line(filler, f" of {MODEL_BYTES / 2**20:.1f} MiB (")
    origin.proxy.release()
    wait_for_line(filler, f" s, for {MODEL_BYTES / 2**20:.1f} MiB")


def in_own_mounts(script, folder):
    """A command's prefix, which first runs `script` on the folder `$0` in a mount namespace of its own."""
    wrapper = ["unshare", "--map-root-user", "--mount", "sh", "-c", f'{script} && exec "$@"', str(folder)]
    if not shutil.which("unshare") or subprocess.run([*wrapper, "true"], capture_output=True).returncode:
        pytest.skip("needs a mount namespace")
    return wrapper


def test_a_server_answers_from_a_remote_model_as_transformers_does(origin, tiny_model, monkeypatch):
    origin.publish(tiny_model)
    monkeypatch.setattr("os.environ", origin.environment)
    prompt = distinct_ids(12)
    with Server.worker(origin.name) as server:
        answer = server.wait_ready().generate(prompt, max_new_tokens=8, ignore_eos=True)
        assert server.http.get("/v1/models").json()["data"][0]["id"] == origin.name
    assert answer["output_ids"] == reference_greedy(tiny_model, prompt, 8)


def test_concurrent_starts_download_only_the_needed_files_and_only_once(origin):
    digests = origin.publish_version(1)
    others = [origin.start(between="print('opened'); input()") for _ in range(3)]
    for process in others:
        wait_for_line(process, "opened")
    filler = start_and_hold_midway(origin)
    for process in others:
        print(file=process.stdin, flush=True)
        wait_for_line(process, "Waiting for another process")
    origin.proxy.release()
    assert [digests_from(process) for process in (filler, *others)] == [digests] * 4
    assert MODEL_BYTES < origin.proxy.served_bytes < MODEL_BYTES + OVERHEAD_BYTES


def test_a_waiter_takes_over_from_a_killed_filler_and_clears_what_it_left(origin):
    digests = origin.publish_version(1)
    waiter = origin.start(between="print('opened'); input()")
    wait_for_line(waiter, "opened")
    filler = start_and_hold_midway(origin)
    print(file=waiter.stdin, flush=True)
    wait_for_line(waiter, "Waiting for another process")
    drafts = [path for path in origin.home.rglob("*") if path.suffix in (".incomplete", ".draft")]
    assert drafts
    filler.kill()
    filler.wait()
    origin.proxy.release()
    assert digests_from(waiter) == digests
    assert not any(map(Path.exists, drafts))
    assert origin.cached_bytes() < MODEL_BYTES + OVERHEAD_BYTES


def test_a_frozen_filler_is_waited_for_only_so_long(hub):
    hub.publish_version(1)
    start_and_hold_midway(hub).send_signal(signal.SIGSTOP)
    impatient = "from splitserve.loading import fill_lock; fill_lock.SILENCE_TIMEOUT_S = 0.5"
    assert "has been silent for 0.5 s" in hub.refusal(revision=hub.commit, before=impatient)


def test_a_slow_filler_shows_that_it_lives(hub):
    hub.publish_version(1)
    start_and_hold_midway(hub, before="from splitserve.loading import fill_lock; fill_lock.HEARTBEAT_INTERVAL_S = 0.05")
    (lock,) = hub.home.rglob("splitserve.lock")
    before = lock.stat().st_mtime_ns
    wait_until(lambda: lock.stat().st_mtime_ns != before, "the lock is touched")


def test_a_file_system_with_no_locks_still_gets_whole_files(bucket):
    digests = bucket.publish_version(1)
    no_locks = "import errno, fcntl\ndef flock(*_): raise OSError(errno.ENOSYS, 'no locks')\nfcntl.flock = flock"
    assert [*map(digests_from, [bucket.start(before=no_locks) for _ in range(3)])] == [digests] * 3


def test_a_cut_connection_is_taken_up_again(origin):
    digests = origin.publish_version(1)
    filler = start_and_hold_midway(origin)
    origin.proxy.cut_connections()
    origin.proxy.release()
    assert digests_from(filler) == digests


def test_a_new_version_is_fetched_and_the_last_whole_one_serves_while_the_server_is_away(origin):
    origin.publish_version(1)
    origin.fetch()
    second = origin.publish_version(2)
    assert origin.fetch() == second
    origin.publish_version(3)
    filler = start_and_hold_midway(origin)
    filler.kill()
    filler.wait()
    origin.proxy.close()
    assert origin.fetch() == second


def test_a_part_of_a_model_does_not_pass_for_all_of_it(origin):
    origin.publish_version(1)
    origin.fetch()
    next(origin.home.rglob("snapshots/*/tokenizer.json")).unlink()
    origin.proxy.close()
    refusal = origin.refusal()
    assert refusal.startswith(f"cannot download {origin.name} from ")
    assert refusal.endswith("the cached copy lacks tokenizer.json")


def test_a_full_cache_may_be_read_only(origin, tmp_path):
    digests, cache = origin.publish_version(1), tmp_path / "claim"
    assert origin.fetch(download_dir=cache) == digests
    assert origin.cached_bytes() < OVERHEAD_BYTES
    read_only = in_own_mounts('mount --bind "$0" "$0" && mount -o remount,bind,ro "$0"', cache)
    assert origin.fetch(download_dir=cache, wrapper=read_only) == digests
    origin.publish_version(2)
    assert f"in {cache}" in (refusal := origin.refusal(download_dir=cache, wrapper=read_only))
    assert "Read-only file system" in refusal


def test_a_full_disk_is_named(origin, tmp_path):
    origin.publish_version(1)
    (disk := tmp_path / "disk").mkdir()
    refusal = origin.refusal(download_dir=disk, wrapper=in_own_mounts('mount -t tmpfs -o size=4m small "$0"', disk))
    assert refusal.startswith(f"cannot store {origin.name} in {disk}")
    assert "No space left on device; free some space" in refusal


COMPILE = """
import torch, triton, compile_for_hopper as rig
rig.compile_instead_of_launching()
hits = []
triton.knobs.compilation.listener = lambda *, cache_hit, **_: hits.append(cache_hit)
step = rig.Step([(5, 1)])
rig.triton_suite().prepare_batch(step.entries, step.rows)
print(all(hits), [kernel.hash + str(hash(tuple(kernel.asm["cubin"]))) for kernel in rig.compiled.values()])
"""


def test_kernels_that_are_compiled_at_once_land_under_the_home_and_are_reused(tmp_path):
    environment = {name: value for name, value in clean_environment().items() if not name.startswith("TRITON_")}
    environment |= {"HOME": str(tmp_path), "CUDA_VISIBLE_DEVICES": ""}

    def compile_in(count):
        settings = {"cwd": Path(__file__).parents[1] / "support", "env": environment, "stdout": subprocess.PIPE}
        processes = [subprocess.Popen([sys.executable, "-c", COMPILE], text=True, **settings) for _ in range(count)]
        return [process.communicate(timeout=PATIENCE_S)[0].partition(" ")[::2] for process in processes]

    (first_hit, first), (second_hit, second) = compile_in(2)
    assert "False" in (first_hit, second_hit)
    assert list((tmp_path / ".triton").rglob("*.cubin"))
    assert compile_in(1) == [("True", first)] == [("True", second)]
