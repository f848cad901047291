import functools

import pytest

from tiny_vision import write_vision_model


@pytest.fixture(scope="session")
def vision_model(tmp_path_factory):
    """Gives the folder of a family's tiny model."""
    return functools.cache(lambda family: write_vision_model(tmp_path_factory.mktemp(family), family))
