"""Models in a real S3 server."""

import shutil
import socket

import pytest
import trustme

from fake_hub import FakeHub
from model_origins import SHARD_BYTES, SHARDS, refusal_from, wait_for_line, write_version
from s3_server import PUBLIC_BUCKET, SECRET_KEY

NO_KEYS = {"AWS_ACCESS_KEY_ID": None, "AWS_SECRET_ACCESS_KEY": None}


def test_a_public_bucket_needs_no_keys_and_a_path_may_be_empty_or_odd(bucket, tmp_path):
    digests = write_version(tmp_path / "model", 1)
    odd = bucket.server.upload(tmp_path / "model", f"s3://{PUBLIC_BUCKET}/modèle v1+2")
    assert bucket.fetch(name=f"{odd}/", **NO_KEYS) == digests
    assert bucket.fetch(name=bucket.server.upload(tmp_path / "model", f"s3://{PUBLIC_BUCKET}")) == digests


def test_the_folders_of_sentence_transformers_are_read_and_no_others(bucket, tmp_path):
    write_version(tmp_path / "model", 1)
    for name in ("1_Pooling", "checkpoint-9"):
        (tmp_path / "model" / name).mkdir()
        (tmp_path / "model" / name / "config.json").write_text(f'"{name}"')
    bucket.publish(tmp_path / "model")
    reading = (
        "print(source.fetch(['1_Pooling/config.json'])[0].read_text()); source.fetch(['checkpoint-9/config.json'])"
    )
    filler = bucket.start(between=reading)
    wait_for_line(filler, '"1_Pooling"')
    assert "has no checkpoint-9/config.json" in refusal_from(filler)


def test_only_a_changed_object_is_downloaded_again(bucket, tmp_path):
    first, second = bucket.publish_version(1), write_version(tmp_path / "other", 2)
    bucket.fetch()
    before = bucket.proxy.served_bytes
    shutil.copy(tmp_path / "other" / SHARDS[1], tmp_path / "version-1")
    bucket.publish(tmp_path / "version-1")
    assert bucket.fetch() == first | {SHARDS[1]: second[SHARDS[1]]}
    assert (bucket.proxy.served_bytes - before) // SHARD_BYTES == 1


@pytest.mark.parametrize("changed", [SHARDS[1], "config.json"])
def test_an_object_that_changes_during_a_download_is_never_mixed_with_old_ones(bucket, tmp_path, changed):
    first, second = bucket.publish_version(1), write_version(tmp_path / "other", 2)
    filler = bucket.start(between="print('opened'); input()")
    wait_for_line(filler, "opened")
    shutil.copy(tmp_path / "other" / changed, tmp_path / "version-1")
    bucket.publish(tmp_path / "version-1")
    print(file=filler.stdin, flush=True)
    assert "changed during its download" in refusal_from(filler)
    assert not list(bucket.home.rglob("snapshots/*/*.safetensors"))
    assert bucket.fetch() == first | {changed: second[changed]}


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"name": "s3://nowhere/chat"}, "there is no bucket 'nowhere' at http://127.0.0.1"),
        ({"name": "s3://models/typo"}, "there are no files directly under s3://models/typo"),
        ({"name": "s3://"}, "does not have the form s3://bucket/path"),
        ({"revision": "main"}, "--revision applies to hub repositories"),
        ({"AWS_SECRET_ACCESS_KEY": "wrong"}, "(SignatureDoesNotMatch); check the right"),
        ({"AWS_ACCESS_KEY_ID": "nobody"}, "(InvalidAccessKeyId)"),
        ({"AWS_SECRET_ACCESS_KEY": None}, "missing: AWS_SECRET_ACCESS_KEY"),
        (NO_KEYS, "(AccessDenied); set AWS_ACCESS_KEY_ID"),
        ({"AWS_ENDPOINT_URL": "127.0.0.1:1"}, "AWS_ENDPOINT_URL must be a URL"),
        ({"SPLITSERVE_CA_CERTS": "/etc/ca.crt"}, "must hold the text of PEM certificates"),
    ],
)
def test_a_mistake_is_named_in_one_line(bucket, settings, cause):
    bucket.publish_version(1)
    assert cause in (refusal := bucket.refusal(**settings))
    assert SECRET_KEY not in refusal


def test_an_endpoint_that_is_closed_silent_or_not_s3_is_named(bucket, tmp_path):
    with FakeHub(tmp_path) as other:
        assert "it answers 404, Not Found; check AWS_ENDPOINT_URL" in bucket.refusal(AWS_ENDPOINT_URL=other.url)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        url = f"http://127.0.0.1:{silent.getsockname()[1]}"
        assert "Read timeout" in bucket.refusal(AWS_ENDPOINT_URL=url, before="s3.READ_TIMEOUT_S = 0.1")
    bucket.proxy.close()
    assert f"from {bucket.proxy.url}: Could not connect" in bucket.refusal()


def test_a_refused_key_is_not_hidden_by_a_cached_copy(bucket):
    bucket.publish_version(1)
    bucket.fetch()
    assert "refuses access" in bucket.refusal(AWS_SECRET_ACCESS_KEY="wrong")


def test_a_private_ca_is_trusted_beside_the_others(bucket, private_ca, tmp_path):
    digests, stranger = bucket.publish_version(1), trustme.CA().cert_pem.bytes().decode()
    bucket.environment["AWS_ENDPOINT_URL"] = bucket.server.tls_url
    assert "for a private CA, set SPLITSERVE_CA_CERTS" in bucket.refusal(SPLITSERVE_CA_CERTS=stranger)
    assert bucket.fetch(SPLITSERVE_CA_CERTS=private_ca.text) == digests
    (tmp_path / "system.pem").write_text(private_ca.text)
    system = {"SSL_CERT_FILE": str(tmp_path / "system.pem"), "download_dir": tmp_path / "second"}
    assert bucket.fetch(SPLITSERVE_CA_CERTS=stranger, **system) == digests
