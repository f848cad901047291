"""The manual's Python and curl examples, run as they are printed. Only models, addresses and paths are replaced."""

import ast
import contextlib
import copy
import gzip
import json
import os
import re
import shlex
import signal
import subprocess
import tomllib
from itertools import takewhile
from pathlib import Path
from unittest import mock

import pytest
import torch
from safetensors.torch import save_file

from manual import PAGES, ROOT, blocks
from processor_package import install
from programs import find_program
from servers import PATIENCE_S, Server
from tiny_adapters import peft_model, write_adapter
from tiny_models import EOS_ID, distinct_ids, reference_greedy, reference_model, tiny_tokenizer, write_tiny_model
from tiny_poolers import framing_tokenizer, hidden_states, unit, write_modules, write_pooler
from tiny_vision import noise_image, reference_answer, write_vision_model

# An example is named by its page and by words that no other example of that page has.
RUN = []  # filled by `runs`
NOT_RUN: dict[tuple[str, str], str] = {}  # with the reason for each

CODE = re.compile(r"^ *(```|~~~) *(\w*)[^\n]*\n(.*?)^ *\1|`(curl\s[^`]+)`", re.MULTILINE | re.DOTALL)
ADDRESS = re.compile(r"\w+://[^/\s'\"]+|(?:localhost|[\w-]+(?:\.[\w-]+)+):\d+")
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
# For requests that do not say: answers that are the same on each run, and short.
PLAIN_ANSWERS = ("--preferred-sampling-params", '{"temperature": 0, "max_new_tokens": 16}')


def examples_in(text):
    return [
        inline or block
        for _, language, block, inline in CODE.findall(text)
        if inline or language.startswith("py") or re.search(r"\bcurl\b", block)
    ]


def find_example(page, words):
    found = [text for text in examples_in((ROOT / page).read_text()) if words in text]
    assert len(found) == 1, f"{page} has {len(found)} examples with {words!r}, and should have one"
    return found[0]


def runs(page, words):
    """Gives a test that example as `example`."""
    RUN.append((page, words))
    return pytest.mark.parametrize("example", [(page, words)], ids=[page], indirect=True)


def replaced(text, replacements):
    for shown, actual in replacements.items():
        assert shown in text, f"the example no longer has {shown!r}"
        text = text.replace(shown, str(actual))
    return text


def text_of(token_ids):
    return tiny_tokenizer().decode(list(takewhile(lambda each: each != EOS_ID, token_ids)), skip_special_tokens=True)


class Reader:
    """Types examples in, in a folder of its own. They may name no address but those of `servers`."""

    def __init__(self, stack, folder):
        self.servers = {}  # by the port that the manual shows
        self._stack, self._folder = stack, folder
        (folder / ".curlrc").write_text('fail-with-body\nnoproxy = "*"\n')

    def serve(self, line):
        """It listens on a free port, which stands for the line's."""
        port = re.search(r" --port (\d+)|$", line)
        program, command, flag, model, *flags = shlex.split(line.replace(port[0], ""), comments=True)
        assert (program, command, flag) == ("splitserve", "serve", "--model-path")
        assert Path(model).is_dir(), f"give a tiny model in place of {model}"
        self.servers[int(port[1] or 30000)] = self._stack.enter_context(Server.worker(model, *flags, *PLAIN_ANSWERS))

    def lines(self, text):
        """What each line prints. Servers start first, as if in other terminals."""
        lines = list(filter(None, text.replace("\\\n", " ").splitlines()))
        for line in lines:
            if line.startswith("splitserve "):
                self.serve(line)
        return [self.shell(line) for line in lines if not line.startswith("splitserve ")]

    def shell(self, script):
        for program in set(re.findall(r"\b(curl|jq) ", script)):
            find_program(program)
        assert len(ADDRESS.findall(script)) >= script.count("curl "), f"a host has no port or scheme: {script}"
        result = subprocess.run(
            ["bash", "-e", "-o", "pipefail", "-c", self._addressed(script)],
            cwd=self._folder,
            env=os.environ | {"CURL_HOME": str(self._folder)},
            capture_output=True,
            text=True,
            timeout=PATIENCE_S,
        )
        assert result.returncode == 0, (script, result.stdout, result.stderr)
        return result.stdout

    def python(self, program, **names):
        """What it prints, and the names that it leaves."""
        printed = []
        names["print"] = lambda value: printed.append(str(value))
        with contextlib.chdir(self._folder), mock.patch.dict(os.environ, no_proxy="*"):
            try:
                exec(self._addressed(program), names)
            finally:
                if "engine" in names:
                    self._stack.callback(names["engine"].shutdown)
        return printed, names

    def _addressed(self, text):
        def own(address):
            shown = re.fullmatch(r"(http://)?(?:localhost|127\.0\.0\.1):(\d+)", address[0])
            assert shown, f"replace {address[0]} with a server of the test's own"
            return f"{shown[1] or ''}127.0.0.1:{self.servers[int(shown[2])].wait_ready().port}"

        return ADDRESS.sub(own, text)


@pytest.fixture
def example(request):
    return find_example(*request.param)


@pytest.fixture
def reader(stack, tmp_path):
    return Reader(stack, tmp_path)


@pytest.fixture(scope="module")
def chat_server(real_model, tmp_path_factory):
    """The model that the manual names, with the manual's logit processor installed."""
    page = "docs/structured-output.md"
    (settings,) = blocks("toml", [ROOT / page])
    ((name, target),) = tomllib.loads(settings)["project"]["entry-points"]["splitserve.logit_processors"].items()
    folder = tmp_path_factory.mktemp("package")
    (folder / f"{target.partition(':')[0]}.py").write_text(find_example(page, "class Favour"))
    search_path = os.pathsep.join(filter(None, [install(folder, f"{name} = {target}"), os.environ.get("PYTHONPATH")]))
    flags = ("--served-model-name", "chat", "--enable-custom-logit-processor", *PLAIN_ANSWERS)
    with mock.patch.dict(os.environ, PYTHONPATH=search_path):
        server = Server.worker(real_model, *flags)
    with server:
        yield server.wait_ready()


@pytest.fixture
def chat(chat_server, reader):
    reader.servers[30000] = chat_server
    return chat_server


@pytest.fixture(scope="module")
def other_model(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("other"), seed=1)


@pytest.fixture(scope="module")
def reranker(tmp_path_factory):
    """Its folder, and transformers' score for a pair."""
    folder = tmp_path_factory.mktemp("reranker")
    model = write_pooler(folder, "BertForSequenceClassification", num_labels=1)
    return folder, lambda *pair: model(**framing_tokenizer()(*pair, return_tensors="pt")).logits.item()


def test_every_example_is_run_or_has_a_reason_not_to_be():
    shown = {(str(page.relative_to(ROOT)), text) for page in PAGES for text in examples_in(page.read_text())}
    known = {(page, find_example(page, words)) for page, words in [*RUN, *NOT_RUN]}
    assert shown - known == set(), "give each a test with @runs, or a reason in NOT_RUN"
    assert all(reason and name not in RUN for name, reason in NOT_RUN.items())


def test_examples_are_found_however_they_are_set():
    page = "```py\na\n```\n- b\n  ```bash\n  x=$(curl c)\n  ```\n```sh\nls\n```\nA `curl` line: `curl d`.\n"
    assert examples_in(page) == ["a\n", "  x=$(curl c)\n", "curl d"]


@pytest.mark.hub
@runs("README.md", "openai.OpenAI")
def test_the_first_client_prints_an_answer(example, reader, chat):
    (answer,), names = reader.python(example)
    assert answer.strip()
    assert names["reply"].model == "chat"


@pytest.mark.hub
@runs("docs/openai.md", "anthropic.Anthropic")
def test_each_client_prints_an_answer(example, reader, chat):
    answers, _ = reader.python(example)
    assert ["Paris" in answer for answer in answers] == [True] * 3


@pytest.mark.hub
@runs("docs/api.md", "The lighthouse keeper")
def test_a_prompt_is_continued(example, reader, chat):
    start = "splitserve serve --model-path HuggingFaceTB/SmolLM2-135M-Instruct\n"  # which `chat` has done
    (reply,) = map(json.loads, reader.lines(replaced(example, {start: ""})))
    assert 0 < len(reply["output_ids"]) == reply["meta_info"]["completion_tokens"] <= 16


@pytest.mark.hub
@runs("docs/api.md", "/v1/score")
def test_each_item_gets_a_probability_for_each_label(example, reader, chat):
    (reply,) = map(json.loads, reader.lines(example))
    assert [len(row) for row in reply["scores"]] == [2, 2]
    assert all(min(row) > 0 and sum(row) < 1 for row in reply["scores"])


@pytest.mark.hub
@runs("docs/api.md", "/open_session")
def test_a_session_remembers_its_first_turn(example, reader, chat):
    opened, *turns, _ = reader.lines(example)
    first, second = (json.loads(turn)["meta_info"] for turn in turns)
    assert json.loads(opened) == "s"
    assert second["prompt_tokens"] > first["prompt_tokens"] + first["completion_tokens"]
    assert chat.http.post("/generate", json={"text": "Hi", "session_params": {"id": "s"}}).is_client_error


@pytest.mark.hub
@runs("docs/structured-output.md", '"regex"')
def test_an_answer_follows_the_pattern(example, reader, chat):
    (reply,) = map(json.loads, reader.lines(example))
    assert reply["text"] in ("France", "Spain")


@pytest.mark.hub
def test_the_example_of_a_logit_processor_is_answered(chat):
    (body,) = [text for text in blocks("json") if "custom_logit_processor" in text]
    reply = chat.http.post("/generate", content=body).raise_for_status().json()
    assert not set(reply["output_ids"]) & set(json.loads(body)["sampling_params"]["custom_params"]["token_ids"])


@pytest.mark.hub
@runs("docs/structured-output.md", "class Favour")
def test_the_installed_processor_favours_its_token(example, chat):
    def ask(params, **fields):
        body = {"text": "My cat is", "sampling_params": {"max_new_tokens": 1} | params}
        return chat.http.post("/generate", json=body | fields)

    def favour(token_id):
        return ask({"custom_params": {"token_id": token_id}}, custom_logit_processor="favour")

    plain = ask({}, return_logprob=True, top_logprobs_num=2).json()
    ((_, (_, second_id, _)),) = plain["meta_info"]["output_top_logprobs"]
    assert favour(second_id).json()["output_ids"] == [second_id] != plain["output_ids"]
    assert favour(10**6).status_code == 400


@runs("docs/api.md", "splitserve.Engine")
def test_the_offline_engine_prints_what_transformers_would(example, reader, tiny_model):
    def continued(prompt):
        return text_of(reference_greedy(tiny_model, tiny_tokenizer().encode(prompt), 32))

    (texts,), _ = reader.python(replaced(example, {"HuggingFaceTB/SmolLM2-135M-Instruct": tiny_model}))
    assert ast.literal_eval(texts) == [continued("Once upon a time"), continued("def main():")]


@runs("docs/training.md", "release_memory_occupation")
def test_the_engine_wakes_with_the_trainers_weights(example, reader, tiny_model, other_model):
    model, trained_on = copy.deepcopy(reference_model(tiny_model)), []

    def train(answers):
        trained_on.extend(answers)
        model.load_state_dict(reference_model(other_model).state_dict())

    program = replaced(example, {"acme/chat": tiny_model})
    _, names = reader.python(program, prompts=["One", "Two"], train=train, model=model)
    assert [bool(answer["output_ids"]) for answer in trained_on] == [True, True]
    params = {"temperature": 0, "max_new_tokens": 8, "ignore_eos": True}
    reply = names["engine"].generate(input_ids=distinct_ids(20), sampling_params=params)
    assert reply["output_ids"] == reference_greedy(other_model, distinct_ids(20), 8)


@runs("docs/embeddings.md", "/v1/embeddings")
def test_embeddings_and_rankings_are_those_of_transformers(example, reader, reranker, tmp_path):
    embedder = write_pooler(tmp_path / "embedder", "BertModel")
    write_modules(tmp_path / "embedder", ["mean_tokens"], "Normalize")
    folder, score = reranker
    models = {"sentence-transformers/all-MiniLM-L6-v2": tmp_path / "embedder", RERANKER: folder}
    embeddings, ranking = map(json.loads, reader.lines(replaced(example, models)))
    for row, text in zip(embeddings["data"], ["A lighthouse", "A loaf of bread"], strict=True):
        expected = unit(hidden_states(embedder, framing_tokenizer().encode(text)).mean(0))
        assert row["embedding"] == pytest.approx(expected.tolist(), abs=1e-4)
    scores = {text: score("Who keeps the light?", text) for text in ("Bread rises.", "Ada keeps it.")}
    assert [row["document"] for row in ranking] == sorted(scores, key=scores.get, reverse=True)
    assert {row["document"]: row["score"] for row in ranking} == pytest.approx(scores, abs=1e-4)


@runs("docs/embeddings.md", "engine.rerank")
def test_the_offline_engine_prints_a_pairs_score(example, reader, reranker):
    folder, score = reranker
    (printed,), _ = reader.python(replaced(example, {RERANKER: folder}))
    assert ast.literal_eval(printed) == pytest.approx([score("Who keeps the light?", "Ada keeps it.")], abs=1e-4)


@runs("docs/vision.md", "photo.png")
def test_a_photo_is_described_as_by_transformers(example, reader, tmp_path):
    model = write_vision_model(tmp_path / "model", "idefics3")
    start = blocks("sh", [ROOT / "docs/vision.md"])[0]
    reader.lines(replaced(start, {"HuggingFaceTB/SmolVLM-256M-Instruct": model}))
    (photo := noise_image(90, 60)).save(tmp_path / "photo.png")
    prompt = "<|im_start|>user\n<image>What is this?<|im_end|>\n<|im_start|>assistant\n"
    _, token_ids, _ = reference_answer(model, prompt, [photo], 40)
    (printed,), _ = reader.python(example)
    assert printed == text_of(token_ids) != ""


@runs("docs/adapters.md", "--lora-paths")
def test_the_model_field_chooses_the_adapter(example, reader, tiny_model, tmp_path):
    adapter = write_adapter(tiny_model, tmp_path / "adapter")
    paths = {"acme/chat": tiny_model, "acme/support-lora": adapter}
    (reply,) = map(json.loads, reader.lines(replaced(example, paths)))
    prompt_ids = tiny_tokenizer().encode("Hi")
    (token_ids,) = peft_model(tiny_model, adapter).generate(torch.tensor([prompt_ids]), max_new_tokens=16).tolist()
    base_text = text_of(reference_greedy(tiny_model, prompt_ids, 16))
    assert reply["choices"][0]["text"] == text_of(token_ids[len(prompt_ids) :]) != base_text


@runs("docs/control.md", "/start_profile")
def test_a_profile_is_written_where_the_reply_says(example, reader, tiny_model, tmp_path):
    with mock.patch.dict(os.environ, SGLANG_TORCH_PROFILER_DIR=str(tmp_path / "traces")):
        reader.serve(f"splitserve serve --model-path {tiny_model}")
    _, stopped = reader.lines(example)
    (trace,) = (tmp_path / "traces").iterdir()
    assert stopped.splitlines()[1:] == [str(trace)]
    assert json.loads(gzip.decompress(trace.read_bytes()))["traceEvents"]


@runs("docs/control.md", "/update_weights_from_disk")
def test_weights_come_from_a_folder_and_then_from_a_file(example, reader, tiny_model, other_model, tmp_path):
    reader.serve(f"splitserve serve --model-path {tiny_model}")
    mixed = copy.deepcopy(reference_model(other_model))
    mixed.lm_head = reference_model(tiny_model).lm_head
    mixed.save_pretrained(tmp_path / "mixed")
    save_file({"lm_head.weight": mixed.lm_head.weight}, tmp_path / "some-tensors.safetensors")
    replies = reader.lines(replaced(example, {"/models/step-200": other_model}))
    assert [json.loads(reply)["success"] for reply in replies] == [True, True]
    reply = reader.servers[30000].generate(distinct_ids(20), max_new_tokens=8, ignore_eos=True)
    assert reply["meta_info"]["weight_version"] == "201"
    assert reply["output_ids"] == reference_greedy(tmp_path / "mixed", distinct_ids(20), 8)


@runs("docs/failover.md", "kill -KILL")
def test_a_stream_outlives_its_decode_worker(example, reader, stack, tiny_model):
    prefill, decode = (
        stack.enter_context(Server.worker(tiny_model, *PLAIN_ANSWERS, role=role)) for role in ("prefill", "decode")
    )
    router = stack.enter_context(Server("router", "--prefill", prefill.url, "--decode", decode.url))
    reader.servers[30000] = router.wait_for_workers(2)
    assert {row["pid"] for row in router.workers()} == {prefill.process.pid, decode.process.pid}
    # The tiny model would be done before the blow.
    decode.wait_ready().http.post("/slow_down", json={"forward_sleep_time": 0.2}).raise_for_status()
    *events, end = re.findall(r"^data: (.*)", reader.shell(example), re.MULTILINE)
    assert decode.wait_exit() == -signal.SIGKILL
    assert router.metric("splitserve:resumed_requests_total") == 1
    choices = [json.loads(event)["choices"][0] for event in events]
    assert (choices[-1]["finish_reason"], end) == ("length", "[DONE]")
    token_ids = reference_greedy(tiny_model, tiny_tokenizer().encode("Once"), 300)
    assert "".join(each["text"] for each in choices) == tiny_tokenizer().decode(token_ids, skip_special_tokens=True)
