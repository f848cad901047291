import functools

import pytest

from tiny_families import write_family, write_t5


@pytest.fixture(scope="session")
def family_folder(tmp_path_factory):
    @functools.cache
    def folder_of(name):
        folder = tmp_path_factory.mktemp("family")
        return write_t5(folder) if name == "t5" else write_family(folder, name)

    return folder_of
