import pytest

from fake_service import fake_service


@pytest.fixture(scope="module")
def shared_service(tmp_path_factory):
    flags = ("--chunked-prefill-size", 16, "--max-total-tokens", 8192, "--max-sessions", 8)
    with fake_service(tmp_path_factory.mktemp("service"), *flags) as service:
        yield service


@pytest.fixture
def service(shared_service):
    yield shared_service
    shared_service.reset()
