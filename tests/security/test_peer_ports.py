"""Where the ports for peers would listen. Nothing is bound here."""

from types import SimpleNamespace

import pytest

from splitserve.engine import assembly
from splitserve.engine.group import secret_of
from splitserve.errors import OptionError
from splitserve.launch import serve
from splitserve.options import ServeOptions, from_mapping

PARSER = serve.build_parser()


@pytest.fixture
def read(tmp_path):
    (secret := tmp_path / "secret").write_text("a secret of some length")
    return lambda line: from_mapping(ServeOptions, PARSER.read(f"--model m {line}".format(secret).split())[1])


@pytest.mark.parametrize(
    ("line", "address"),
    [
        ("--host 0.0.0.0", "127.0.0.1"),
        ("--host 0.0.0.0 --allow-unauthenticated-peers", "0.0.0.0"),
        ("--host 0.0.0.0 --cluster-secret-file {}", "0.0.0.0"),
        ("--allow-unauthenticated-peers", "127.0.0.1"),
    ],
)
def test_only_a_secret_or_the_opt_out_takes_the_peer_ports_beyond_loopback(read, line, address, monkeypatch):
    chosen = []
    router = SimpleNamespace(listen_to_peers=lambda host, *_: chosen.append(host))
    monkeypatch.setattr(assembly, "RouterSocket", lambda endpoint: router)
    monkeypatch.setattr(assembly, "open_bootstrap_listener", lambda host, _: chosen.append(host))
    assembly._open_ports(SimpleNamespace(options=read(line), endpoint="", serve_peers=True), None)
    assert chosen == [address, address]


def test_nodes_meet_beyond_loopback_only_with_a_secret_or_the_opt_out(read):
    nodes = "--tp 2 --nnodes 2 --dist-init-addr node-0.invalid:1"
    with pytest.raises(OptionError, match="--cluster-secret-file, or else --allow-unauthenticated-peers"):
        secret_of(read(nodes))
    secret_of(read(nodes + " --allow-unauthenticated-peers"))
    secret_of(read(nodes + " --cluster-secret-file {}"))
