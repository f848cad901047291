import pytest

from tiny_models import write_tiny_model


@pytest.fixture(scope="session")
def source(tmp_path_factory):
    """An unquantized Qwen2, which has biases and a tied head."""
    return write_tiny_model(tmp_path_factory.mktemp("source"), "qwen2", hidden_size=128, intermediate_size=192)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture(autouse=True)
def own_digest_cache(tmp_path, monkeypatch):
    monkeypatch.setattr("platformdirs.user_cache_path", lambda name: tmp_path / "cache")
