import pytest

from tiny_models import write_tiny_model


@pytest.fixture(scope="session")
def deep_model(tmp_path_factory):
    """Deep enough to have three features."""
    return write_tiny_model(tmp_path_factory.mktemp("deep-llama"), num_hidden_layers=8)
