"""Models from a private mirror of the hub and from S3, in a cluster that has no way out."""

import socket

import pytest
import trustme

from fake_hub import FakeHub, publish
from kube import NODE_FOLDER, name_of, uids
from s3_server import S3Server


@pytest.fixture(scope="module")
def address(namespace):
    """This machine's, as the nodes see it."""
    node_address = namespace.get("node", namespace.nodes()[0])["status"]["addresses"][0]["address"]
    with socket.socket(type=socket.SOCK_DGRAM) as route:
        route.connect((node_address, 1))
        return route.getsockname()[0]


@pytest.fixture(scope="module")
def tls(address, tmp_path_factory):
    """A certificate's file with its key, and the private authority that has signed it."""
    authority, path = trustme.CA(), tmp_path_factory.mktemp("tls") / "server.pem"
    authority.issue_cert(address).private_key_and_cert_chain_pem.write_to_path(path)
    return path, authority.cert_pem.bytes().decode()


def make_secret(namespace, name, entries):
    namespace.apply({"apiVersion": "v1", "kind": "Secret", "metadata": {"name": name}, "stringData": entries})


def test_a_branch_of_a_private_mirror_is_pinned_until_the_next_rollout(
    namespace, tiny, weights, address, tls, tmp_path
):
    first = publish(tmp_path, "acme/chat", weights / "tiny")
    with FakeHub(tmp_path, address, token="sesame", certfile=tls[0]) as hub:
        make_secret(namespace, "hub", {"HF_ENDPOINT": hub.url, "HF_TOKEN": "sesame", "ca.crt": tls[1]})
        service = tiny("mirrored", prefill=None, model={"uri": "hf://acme/chat", "secretRef": {"name": "hub"}})
        (pod,) = namespace.wait_for_workers("mirrored", 1)
        assert [each["commit"] for each in service.status()["revisions"]] == [first]

        publish(tmp_path, "acme/chat", weights / "other")
        namespace.kubectl("delete", "pod", name_of(pod), "--wait=false")
        pods = namespace.wait_for_workers("mirrored", 1, other_than=uids([pod]))
        service.check_answer()

        service.apply(model={"revision": "mian"})
        assert "has no revision 'mian'" in namespace.wait_for_stall("mirrored", "Crashed")
        service.apply(model={"revision": "main"})
        namespace.wait_for_workers("mirrored", 1, other_than=uids(pods))
        service.models = ["other"]
        service.check_answer()
    service.delete()


def test_both_roles_fill_one_cache_from_s3_and_start_from_it_when_that_is_gone(
    namespace, tiny, weights, address, tls, tmp_path
):
    namespace.claim("cache", f"{NODE_FOLDER}/cache", "ReadWriteMany")
    model = {"uri": "s3://models/tiny", "secretRef": {"name": "s3"}, "cache": {"claimName": "cache"}}
    one_disk = {"pod": {"nodeSelector": {"kubernetes.io/hostname": namespace.nodes()[0]}}}
    with S3Server(tmp_path, address, certfile=tls[0], keyfile=tls[0]) as s3:
        s3.upload(weights / "tiny", model["uri"])
        make_secret(namespace, "s3", s3.environment | {"AWS_ENDPOINT_URL": s3.tls_url, "ca.crt": tls[1]})
        service = tiny("stored", model=model, prefill=one_disk, decode=one_disk)
        first, _ = namespace.wait_for_workers("stored", 2)
    namespace.kubectl("delete", "pod", name_of(first))
    namespace.wait_for_workers("stored", 2, other_than=uids([first]))
    service.check_answer()
