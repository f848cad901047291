import functools

import pytest

from tiny_families import OWN, write_family
from tiny_models import write_tiny_model


@pytest.fixture(scope="session")
def model_of(tmp_path_factory):
    @functools.cache
    def model_of(name, **overrides):
        write = write_family if name in OWN else write_tiny_model
        return write(tmp_path_factory.mktemp("model"), name, **overrides)

    return model_of
