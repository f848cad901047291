"""A tokenizer made from an engine's files, against the same one loaded by transformers."""

import json
from pathlib import Path

import pytest
import transformers
from tokenizers import processors

from splitserve.errors import StartupError
from splitserve.frontend.chat import Chat, Message
from splitserve.frontend.chat_style import ChatStyle
from splitserve.frontend.errors import BadRequestError
from splitserve.frontend.query import FieldNames, Query
from splitserve.frontend.sampling import SamplingFields
from splitserve.frontend.tokenizer import Tokenizer
from splitserve.options import FrontendOptions

MESSAGES = [{"role": "user", "content": "bada"}]


def files_of(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir() if path.suffix in (".json", ".jinja")}


def encode_chat(tokenizer, **variables):
    query = Query(
        rid="r",
        prompt=Chat([Message(**message) for message in MESSAGES], False, variables),
        sampling=SamplingFields(),
        seed=None,
        max_new_tokens=1,
        default_max_new_tokens=None,
        is_streaming=False,
        names=FieldNames("messages", "max_tokens"),
    )
    return ChatStyle(tokenizer, FrontendOptions()).settle(query, 100)[1]


@pytest.fixture
def with_template(tiny_model):
    return lambda template: Tokenizer.from_files(files_of(tiny_model) | {"chat_template.jinja": template.encode()})


def test_text_gets_a_bos_token_a_chat_gets_no_second_one_and_nothing_is_truncated(tiny_model, tmp_path):
    original = transformers.AutoTokenizer.from_pretrained(tiny_model)
    backend = original.backend_tokenizer
    backend.post_processor = processors.TemplateProcessing("<|im_start|> $A", special_tokens=[("<|im_start|>", 1)])
    backend.enable_truncation(3)
    original.save_pretrained(tmp_path)
    reference, tokenizer = (
        transformers.AutoTokenizer.from_pretrained(tmp_path),
        Tokenizer.from_files(files_of(tmp_path)),
    )
    text_ids = tokenizer.encode("bada kilo mesa vuvu", "text", 100)
    assert (text_ids[0], text_ids) == (1, reference.encode("bada kilo mesa vuvu"))
    expected = reference.apply_chat_template(MESSAGES, add_generation_prompt=True, return_dict=False)
    assert encode_chat(tokenizer) == expected


@pytest.mark.parametrize("family", ["llama", "qwen3"])
def test_a_model_without_tokenizer_files_is_refused(family):
    with pytest.raises(StartupError, match="--skip-tokenizer-init"):
        Tokenizer.from_files({"config.json": json.dumps({"model_type": family}).encode()})


def test_a_template_sees_the_clients_variables_as_text(with_template):
    tokenizer = with_template("{{ mood }}")
    token_ids = encode_chat(tokenizer, mood="{{ 6 * 7 }}")
    assert tokenizer.backend.decode(token_ids) == "{{ 6 * 7 }}"


@pytest.mark.parametrize(
    ("template", "cause"),
    [("{{ raise_exception('no users') }}", "no users"), ("{{ messages.__class__.__name__ }}", "unsafe")],
)
def test_a_template_that_objects_or_leaves_its_sandbox_gives_a_400(with_template, template, cause):
    tokenizer = with_template(template)
    tokenizer.check_chat_template()
    with pytest.raises(BadRequestError, match=cause):
        encode_chat(tokenizer)


def test_a_template_that_does_not_compile_is_found_at_the_start(with_template):
    with pytest.raises(StartupError, match="--chat-template: line 2"):
        with_template("fine\n{% for %}").check_chat_template()
