import contextlib
from types import SimpleNamespace

import pytest
import trustme

from fake_hub import FakeHub
from model_origins import BucketOrigin, HubOrigin
from s3_server import S3Server


@pytest.fixture(scope="session")
def private_ca(tmp_path_factory):
    """An authority's certificate as text, and a file with the key and certificate that it gave to 127.0.0.1."""
    authority, path = trustme.CA(), tmp_path_factory.mktemp("tls") / "server.pem"
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(path)
    return SimpleNamespace(text=authority.cert_pem.bytes().decode(), server_file=path)


@pytest.fixture(scope="session")
def s3_server(tmp_path_factory, private_ca):
    with S3Server(tmp_path_factory.mktemp("s3"), "127.0.0.1", private_ca.server_file, private_ca.server_file) as server:
        yield server


@pytest.fixture
def hub(tmp_path):
    with FakeHub(tmp_path / "hub") as server, contextlib.closing(HubOrigin(tmp_path, server)) as origin:
        yield origin


@pytest.fixture
def bucket(tmp_path, s3_server):
    with contextlib.closing(BucketOrigin(tmp_path, s3_server)) as origin:
        yield origin


@pytest.fixture(params=["hub", "bucket"])
def origin(request):
    return request.getfixturevalue(request.param)
