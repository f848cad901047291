import functools

import pytest

from tiny_families import write_family


@pytest.fixture(scope="session")
def family_folder(tmp_path_factory):
    return functools.cache(lambda name: write_family(tmp_path_factory.mktemp("family"), name))
