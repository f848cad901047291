"""The manual's requests, as they are printed, against the model that it names."""

import json

import httpx
import pytest

from manual import ROOT, blocks, commands
from servers import Server

pytestmark = pytest.mark.hub


def pages(*names):
    return [ROOT / name for name in names]


@pytest.fixture(scope="module")
def server(real_model):
    with Server.worker(real_model, "--served-model-name", "chat", "--enable-custom-logit-processor") as server:
        yield server.wait_ready()


def test_each_curl_line_is_answered(server):
    lines = [words for words in commands(pages("docs/api.md", "docs/structured-output.md")) if words[0] == "curl"]
    assert len(lines) > 5
    for _, address, flag, body in lines:
        assert flag == "-d"
        headers = {"content-type": "application/x-www-form-urlencoded"}  # as curl sends it
        response = server.http.post(httpx.URL(f"http://{address}").path, content=body, headers=headers)
        assert response.status_code == 200, (address, response.text)


def test_the_example_of_a_logit_processor_is_answered(server):
    (body,) = [text for text in blocks("json") if "custom_logit_processor" in text]
    reply = server.http.post("/generate", content=body).raise_for_status().json()
    assert not set(reply["output_ids"]) & set(json.loads(body)["sampling_params"]["custom_params"]["token_ids"])


@pytest.mark.parametrize("page", ["README.md", "docs/openai.md"])
def test_the_clients_print_an_answer(page, server, capsys):
    (program,) = blocks("python", pages(page))
    exec(program.replace("http://127.0.0.1:30000", server.url), {})
    assert len(capsys.readouterr().out.split()) >= program.count("print(")
