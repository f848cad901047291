"""Handoffs through windows, over the real NIXL and Mooncake, between engine processes on the fake runner."""

import contextlib
import importlib
import os
import signal
import subprocess
import sys

import pytest

from engine_client import DEADLINE_S, fake_engine, wait_until
from fake_runner import reference_output
from servers import listening_addresses
from splitserve.errors import StartupError
from splitserve.transfer.transports import choice

IS_ISOLATED = "SPLITSERVE_TEST_HAS_OWN_NETWORK"
RAISE_LOOPBACK = "import fcntl, socket, struct; fcntl.ioctl(socket.socket(), 0x8914, struct.pack('16sH22x', b'lo', 1))"


@contextlib.contextmanager
def pair(prefill_backend, decode_backend, **decode_options):
    with (
        fake_engine(disaggregation_mode="prefill", disaggregation_transfer_backend=prefill_backend) as prefill,
        fake_engine(disaggregation_transfer_backend=decode_backend, **decode_options) as decode,
    ):
        yield prefill, decode


def begin(prefill, decode, first_token):
    prompt_ids, (send, receive) = [first_token, *(index % 50 for index in range(1, 300))], prefill.handoff()
    prefill.client.submit(prompt_ids, 6, handoff=send)
    return decode.client.submit(prompt_ids, 6, handoff=receive)


def count_peer_tokens(decode, answer):
    assert decode.client.finish(answer).token_ids == reference_output(answer.submit.request.prompt_ids, 6)
    return answer.cached_tokens.peer


def check_transport(prefill, decode, transport):
    answers = [begin(prefill, decode, first_token) for first_token in range(5)]
    assert [count_peer_tokens(decode, answer) for answer in answers] == [300] * 5
    assert transport in decode.client.status().handoffs.received_bytes


def test_nixl_moves_pages_to_a_smaller_window_and_listens_on_loopback_only():
    with pair("nixl", "nixl", max_total_tokens=1024) as (prefill, decode):
        check_transport(prefill, decode, "nixl")
        addresses = listening_addresses(prefill.process)
        assert len(addresses) > 2
        assert {each.ip for each in addresses} == {"127.0.0.1"}


@pytest.mark.parametrize("backends", [("nixl", "tcp"), ("tcp", "nixl")])
def test_a_pair_with_no_transport_in_common_uses_tcp(backends):
    with pair(*backends) as (prefill, decode):
        check_transport(prefill, decode, "tcp")
        assert len(decode.client.status().handoffs.received_bytes) == 1


@pytest.mark.parametrize("blow", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "frozen"])
def test_nixl_goes_on_with_the_next_peer_after_losing_one_midway(blow):
    with pair("nixl", "nixl", disaggregation_timeout=10) as (prefill, decode):
        prefill.hold(after_steps=5)
        answer = begin(prefill, decode, 9)
        wait_until(lambda: prefill.client.status().num_steps == 5)
        os.kill(prefill.process.pid, blow)
        assert count_peer_tokens(decode, answer) <= 80
        os.kill(prefill.process.pid, signal.SIGKILL)
        with fake_engine(disaggregation_mode="prefill", disaggregation_transfer_backend="nixl") as successor:
            check_transport(successor, decode, "nixl")


def test_mooncake_moves_pages_and_listens_on_every_interface(request):
    """So this test runs itself again in a network that has only loopback."""
    if os.environ.get(IS_ISOLATED):
        subprocess.run([sys.executable, "-c", RAISE_LOOPBACK], check=True)
        with pair("mooncake", "mooncake") as (prefill, decode):
            check_transport(prefill, decode, "mooncake")
            assert {"0.0.0.0", "::"} & {each.ip for each in listening_addresses(prefill.process)}
        return
    try:
        importlib.import_module("mooncake.engine")
        subprocess.run(["unshare", "-rn", "true"], check=True)
    except (ImportError, OSError, subprocess.CalledProcessError) as error:
        pytest.skip(f"needs libibverbs and a network namespace: {error}")
    command = ["unshare", "-rn", sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", request.node.nodeid]
    environment = os.environ | {IS_ISOLATED: "1"}
    subprocess.run(command, env=environment, cwd=request.config.rootpath, check=True, timeout=2 * DEADLINE_S)


@pytest.mark.parametrize(
    ("backend", "address", "is_on_gpu", "installed", "expected", "num_warnings"),
    [
        ("auto", "0.0.0.0", True, ["nixl", "mooncake"], ["cuda_ipc", "nixl"], 0),
        ("auto", "0.0.0.0", False, [], [], 0),
        ("auto", "127.0.0.1", True, ["nixl"], ["cuda_ipc"], 0),
        ("tcp", "0.0.0.0", True, ["nixl"], [], 0),
        ("mooncake", "0.0.0.0", True, ["nixl"], ["nixl"], 1),
        ("mooncake", "0.0.0.0", True, [], ["cuda_ipc"], 2),
    ],
)
def test_the_flag_and_what_is_installed_decide(
    monkeypatch, caplog, backend, address, is_on_gpu, installed, expected, num_warnings
):
    monkeypatch.setattr(choice, "_is_installed", installed.__contains__)
    assert choice.transport_names(backend, address, is_on_gpu=is_on_gpu) == expected
    assert len(caplog.records) == num_warnings


def test_a_transport_that_was_named_and_cannot_work_ends_the_start():
    with pytest.raises(StartupError, match="cuda_ipc: the KV is not on an NVIDIA GPU"), pair("cuda_ipc", "tcp"):
        pass
