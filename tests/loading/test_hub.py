"""Models on a hub mirror, and the command that pins a branch to its commit."""

import shutil
import socket
import subprocess
import sys

import pytest
import trustme

import fake_hub
from model_origins import digests_from, wait_for_line
from servers import PATIENCE_S
from splitserve.loading.fingerprint import weight_file_digests
from tiny_models import write_tiny_model

DRAFT_LAYERS = """
import sys
from splitserve.loading.checkpoint import Checkpoint
from splitserve.loading.drafts import Draft
from splitserve.options import ServeOptions, from_mapping
for revision in ("main", "older"):
    draft = {"speculative_draft_model_path": "acme/chat", "speculative_draft_model_revision": revision}
    options = from_mapping(ServeOptions, {"model_path": sys.argv[1], **draft})
    fetched = Draft.fetch(options.speculation, options.model, Checkpoint.fetch(options.model), set())
    print(fetched.checkpoint.outline().shape.num_layers)
"""


def resolve(hub, revision="main", *flags, name="acme/chat", python_flags=(), **variables):
    """The output file's content, or None, and the result."""
    output = hub.folder / "termination-log"
    output.unlink(missing_ok=True)
    command = [sys.executable, *python_flags, "-m", "splitserve.loading.resolve", name, revision, output, *flags]
    result = subprocess.run(
        command, env=hub.environment | variables, capture_output=True, text=True, timeout=PATIENCE_S
    )
    assert result.returncode == (0 if output.exists() else 1), result.stderr
    return output.read_text() if output.exists() else None, result


def test_a_branch_resolves_to_where_it_is_now_with_no_heavy_import(hub):
    hub.publish_version(1)
    first = hub.commit
    hub.publish(hub.folder / "version-1", "release/v1")
    commit, result = resolve(hub, python_flags=["-X", "importtime"])
    assert commit == first
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert imported & {"huggingface_hub", "torch", "transformers", "boto3"} == {"huggingface_hub"}
    hub.publish_version(2)
    assert [resolve(hub, revision)[0] for revision in ("main", "release/v1", first)] == [hub.commit, first, first]


def test_a_draft_comes_from_the_revision_that_is_named(hub, tiny_model, tmp_path):
    for branch, num_layers in (("older", 1), ("main", 3)):
        write_tiny_model(tmp_path / branch, num_hidden_layers=num_layers)
        hub.publish(tmp_path / branch, branch)
    command = [sys.executable, "-c", DRAFT_LAYERS, tiny_model]
    assert subprocess.check_output(command, env=hub.environment, text=True, timeout=PATIENCE_S).split() == ["3", "1"]


def test_a_gguf_file_resolves_to_the_commit_of_its_repository(hub):
    hub.publish_version(1)
    assert resolve(hub, name="acme/chat/q4/model.gguf")[0] == hub.commit


def test_a_rollout_needs_no_hub_once_its_commit_is_cached(hub, tmp_path):
    digests, cache = hub.publish_version(1), tmp_path / "claim"
    commit, _ = resolve(hub, "main", "--download-dir", cache)
    hub.publish_version(2)
    assert hub.fetch(revision=commit, download_dir=cache) == digests
    num_connections = hub.proxy.num_connections
    assert hub.fetch(revision=commit, download_dir=cache) == digests
    assert resolve(hub, "main", "--download-dir", cache, HF_HUB_OFFLINE="1")[0] == commit
    assert hub.proxy.num_connections == num_connections
    hub.proxy.close()
    assert resolve(hub, "main", "--download-dir", cache)[0] == commit


def test_a_cache_that_another_program_filled_works_offline(hub):
    digests = hub.publish_version(1)
    cached = hub.home / ".cache/huggingface/hub/models--acme--chat"
    shutil.copytree(hub.folder / "version-1", cached / "snapshots" / hub.commit)
    (cached / "refs").mkdir()
    (cached / "refs/main").write_text(hub.commit)
    assert resolve(hub, HF_HUB_OFFLINE="1")[0] == hub.commit
    hub.proxy.close()
    assert hub.fetch(revision=hub.commit) == digests


def test_a_branch_that_moves_during_a_start_changes_nothing(hub):
    digests = hub.publish_version(1)
    filler = hub.start(between="print('opened'); input()")
    wait_for_line(filler, "opened")
    hub.publish_version(2)
    print(file=filler.stdin, flush=True)
    assert digests_from(filler) == digests


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"name": "acme/typo"}, "acme/typo is neither a folder nor on the hub"),
        ({"name": "a/b/c"}, "nor a valid name for a hub repository"),
        ({"revision": "v9"}, "acme/chat has no revision 'v9'"),
        ({"revision": "f" * 40}, "has no revision 'ffff"),
        ({"revision": "../main"}, "is not the name of a branch"),
        ({"HF_TOKEN": ""}, "a private one needs HF_TOKEN"),
        ({"HF_TOKEN": "expired"}, "the hub refuses HF_TOKEN"),
        ({"HF_HUB_OFFLINE": "1"}, "cannot download acme/chat from the hub: HF_HUB_OFFLINE is set"),
    ],
)
def test_resolving_fails_with_the_line_of_a_worker(hub, settings, cause):
    hub.publish_version(1)
    hub.hub.token = hub.environment["HF_TOKEN"] = "sesame"
    commit, result = resolve(hub, **settings)
    assert commit is None
    assert cause in result.stderr.splitlines()[-1] == hub.refusal(**settings)


def test_a_gated_model_says_what_to_do(hub):
    hub.publish_version(1)
    (hub.hub.root / hub.name / "gated").touch()
    assert "is gated; accept its terms" in hub.refusal()


def test_a_silent_hub_is_given_up_on(hub):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        url = f"http://127.0.0.1:{silent.getsockname()[1]}"
        assert f"{url}: timed out" in hub.refusal(HF_ENDPOINT=url, HF_HUB_ETAG_TIMEOUT="1")


def test_a_mirror_with_a_private_ca_and_a_token(hub, private_ca, tmp_path, stack):
    digests, stranger = hub.publish_version(1), trustme.CA().cert_pem.bytes().decode()
    command = [sys.executable, "-S", fake_hub.__file__, "serve", hub.hub.root, "--token", "sesame"]
    mirror = stack.enter_context(
        subprocess.Popen([*command, "--certfile", private_ca.server_file], stdout=subprocess.PIPE, text=True)
    )
    stack.callback(mirror.kill)
    hub.environment |= {"HF_ENDPOINT": mirror.stdout.readline().strip(), "HF_TOKEN": "sesame"}
    assert "for a private CA, set SPLITSERVE_CA_CERTS" in hub.refusal(SPLITSERVE_CA_CERTS=stranger)
    assert resolve(hub, SPLITSERVE_CA_CERTS=private_ca.text)[0] == hub.commit
    assert hub.fetch(SPLITSERVE_CA_CERTS=stranger + private_ca.text) == digests
    (tmp_path / "system.pem").write_text(private_ca.text)
    system = {"SSL_CERT_FILE": str(tmp_path / "system.pem"), "download_dir": tmp_path / "second"}
    assert hub.fetch(SPLITSERVE_CA_CERTS=stranger, **system) == digests


def test_weights_in_the_store_that_repositories_share_keep_the_hubs_digest(tmp_path):
    stored, blob = tmp_path / "blobs/ee" / ("e" * 64), tmp_path / "repository/blobs" / ("a" * 64)
    file = tmp_path / "repository/snapshots/commit/model.safetensors"
    for path in (stored, blob, file):
        path.parent.mkdir(parents=True)
    stored.write_bytes(b"weights")
    blob.symlink_to(f"../../blobs/ee/{stored.name}")
    file.symlink_to(f"../../blobs/{blob.name}")
    assert weight_file_digests([file]) == [blob.name]
