import pytest

from chat_families import QWEN, write_chat_model
from stage import Stage


@pytest.fixture(scope="session")
def qwen_model(tmp_path_factory):
    return write_chat_model(tmp_path_factory.mktemp("qwen"), QWEN)


@pytest.fixture(scope="module")
def stage(qwen_model):
    with Stage(qwen_model) as stage:
        yield stage
