"""`--tool-call-parser`, on a model whose template has another format."""

from pathlib import Path

import pytest

from chat_families import MISTRAL, QWEN, TOOLS
from splitserve.frontend.chat import Chat, Message, Tool, ToolUse
from splitserve.frontend.chat_style import ChatStyle
from splitserve.frontend.parsers.parser import AnswerParser
from splitserve.frontend.query import FieldNames, Query
from splitserve.frontend.sampling import SamplingFields
from splitserve.frontend.tokenizer import Tokenizer
from splitserve.launch import serve
from splitserve.options import ServeOptions, from_mapping

ANSWERS = {"qwen25": QWEN.ring_then_pour, "mistral": MISTRAL.ring_then_pour, "pythonic": "[ring(), pour(ml=250)]"}


@pytest.fixture(scope="module")
def tokenizer(qwen_model):
    files = (path for path in Path(qwen_model).iterdir() if path.suffix in (".json", ".jinja"))
    return Tokenizer.from_files({path.name: path.read_bytes() for path in files})


@pytest.mark.parametrize("name", [None, "mistral", "pythonic"])
def test_the_flag_beats_the_template_in_choosing_which_calls_are_read(tokenizer, name):
    _, values = serve.build_parser().read(["--model", "m", *(["--tool-call-parser", name] if name else [])])
    tools = ToolUse(offered=tuple(Tool(**tool, is_strict=False) for tool in TOOLS))
    query = Query(
        rid="r",
        prompt=Chat([Message("user", "Ring, then pour.")], tools=tools),
        sampling=SamplingFields(),
        seed=None,
        max_new_tokens=1,
        default_max_new_tokens=None,
        is_streaming=False,
        names=FieldNames("messages", "max_tokens"),
    )
    settled, _ = ChatStyle(tokenizer, from_mapping(ServeOptions, values).frontend).settle(query, 1000)

    def calls_in(answer):
        pieces = AnswerParser(settled.layout).feed(answer, is_last=True)
        return [piece.text for piece in pieces if piece.kind == "call"]

    calls = {written_as: calls_in(answer) for written_as, answer in ANSWERS.items()}
    assert calls == {written_as: [] for written_as in ANSWERS} | {name or "qwen25": ["ring", "pour"]}
