"""`splitserve train-draft`, on a tiny model."""

import json
import signal
import tempfile

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from transformers import LlamaConfig
from transformers.models.llama import modeling_llama as llama

from drafting_engine import DraftingEngine, drafting, request
from splitserve.loading.config import read_config
from splitserve.loading.source import ModelSource
from splitserve.options import ModelOptions
from splitserve.training import command
from splitserve.training import head as head_module
from splitserve.training.output import write_head
from splitserve.training.samples import Sample, Samples
from splitserve.training.start import new_head
from splitserve.training.teacher import Lessons, Teacher, hot_vocabulary
from splitserve.training.unrolling import unroll
from tiny_models import VOCAB_SIZE, distinct_ids, reference_greedy, reference_model, tiny_tokenizer

HOT_IDS = torch.arange(3, VOCAB_SIZE, 2)
SAMPLES = [Sample(distinct_ids(12), 5), Sample(distinct_ids(9, 100), 1)]
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.fixture
def train_draft(monkeypatch):
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    monkeypatch.setattr(command, "_log_progress", lambda: None)
    return lambda *flags: command.main(list(map(str, flags)))


@pytest.fixture(scope="module")
def teacher(deep_model):
    return Teacher(ModelSource.open(deep_model, None, None), HOT_IDS, torch.device("cpu"))


@torch.no_grad()
def published_logits(folder, model_path, token_ids, num_known):
    """For each token from `num_known` on, what a checkpoint drafts after it. Only the known ones have features.

    It is a Llama layer of transformers, changed as the EAGLE-3 layout says, and run anew on the whole text each time.
    """
    weights, target = load_file(folder / "model.safetensors"), reference_model(model_path)
    config = LlamaConfig.from_pretrained(folder, attn_implementation="sdpa")
    layer, rotary = llama.LlamaDecoderLayer(config, 0), llama.LlamaRotaryEmbedding(config)
    layer.hidden_norm, norm = (llama.LlamaRMSNorm(config.hidden_size, config.rms_norm_eps) for _ in range(2))
    for name, parameter in layer.named_parameters():
        parameter.data = weights[f"midlayer.{name}"]
    norm.weight.data = weights["norm.weight"]
    entering = target(torch.tensor([token_ids[:num_known]]), output_hidden_states=True).hidden_states
    states = F.linear(torch.cat([entering[2], entering[4], entering[5]], 2).bfloat16().float(), weights["fc.weight"])
    for length in range(num_known, len(token_ids)):
        embeddings = target.get_input_embeddings()(torch.tensor([token_ids[1 : length + 1]]))
        inputs = torch.cat([layer.input_layernorm(embeddings), layer.hidden_norm(states)], 2)
        output = states + layer.self_attn(inputs, rotary(states, torch.arange(length)[None]), None)[0]
        output = output + layer.mlp(layer.post_attention_layernorm(output))
        yield F.linear(norm(output[0, -1]), weights["lm_head.weight"])
        states = torch.cat([states, output[:, -1:]], 1)


def test_a_lesson_holds_the_models_own_distribution_over_the_hot_tokens(teacher, deep_model):
    lesson = teacher.lesson(SAMPLES[0])
    best = reference_model(deep_model)(lesson.token_ids[None]).logits[0, 5:, HOT_IDS].topk(32)
    assert torch.equal(lesson.choices, best.indices)
    torch.testing.assert_close(lesson.probabilities, best.values.softmax(1))


@pytest.mark.parametrize("is_grouped", [False, True])
def test_every_step_of_training_computes_what_the_checkpoint_does(
    teacher, deep_model, tmp_path, monkeypatch, is_grouped
):
    shape = head_module.HeadShape(64, 16, 4, 2 if is_grouped else 4, 96)
    monkeypatch.setattr(head_module.HeadShape, "for_width", lambda _: shape)
    torch.manual_seed(0)
    lessons = [teacher.lesson(sample) for sample in SAMPLES]
    head = new_head(teacher, lessons).requires_grad_(False)
    for parameter in head.parameters():
        parameter += 0.1 * torch.randn_like(parameter)
    source = ModelSource.open(deep_model, None, None)
    write_head(head, HOT_IDS, read_config(source, ModelOptions(deep_model)), tmp_path, tmp_path)
    chains = [
        (
            lesson,
            known - sample.num_prompt_tokens,
            list(published_logits(tmp_path, deep_model, sample.token_ids[: known + 3], known)),
        )
        for sample, lesson in zip(SAMPLES, lessons, strict=True)
        for known in range(sample.num_prompt_tokens, len(sample.token_ids))
    ]
    # A chain goes on only while it is right. So each step in turn gets a teacher that agrees with a few chains.
    for offset in range(3):
        for lesson in lessons:
            lesson.choices[:, 0] = 0
        for lesson, row, drafts in chains:
            for step, logits in enumerate(drafts if row % 3 == offset else ()):
                lesson.choices[row + step, 0] = logits.argmax()
        alive, steps = chains, list(unroll(head, teacher.embed, lessons, 3))
        assert len(steps) == 3
        for index, step in enumerate(steps):
            expected = torch.stack([drafts[index] for *_, drafts in alive])
            torch.testing.assert_close(step.logits, expected, atol=1e-3, rtol=1e-3)
            labels = [(lesson.choices[row + index], lesson.probabilities[row + index]) for lesson, row, _ in alive]
            losses = [
                -logits.log_softmax(0)[ids] @ weights for logits, (ids, weights) in zip(expected, labels, strict=True)
            ]
            assert step.loss.item() == pytest.approx(sum(losses).item(), rel=1e-4)
            alive = [
                (lesson, row, drafts)
                for lesson, row, drafts in alive
                if len(drafts) > index + 1 and drafts[index].argmax() == lesson.choices[row + index, 0]
            ]


def test_features_are_kept_only_while_there_is_room(teacher, tmp_path):
    with tempfile.TemporaryFile() as file:
        samples = Samples(file)
        for sample in SAMPLES:
            samples.append(sample)
        lessons = Lessons(teacher, samples, tmp_path, room_bytes=8000)
        for index in (0, 1, 0, 1):
            assert all(map(torch.equal, lessons[index], teacher.lesson(SAMPLES[index])))
        assert [path.name for path in tmp_path.iterdir()] == ["0.safetensors"]
        learned = {*SAMPLES[0].token_ids[5:], *SAMPLES[1].token_ids[1:]}
        assert hot_vocabulary(samples, VOCAB_SIZE, len(learned) + 2).tolist() == [0, 1, *sorted(learned)]


@pytest.mark.parametrize("device", DEVICES)
def test_a_head_learns_the_models_own_answers_and_drafts_them_in_the_engine(train_draft, deep_model, tmp_path, device):
    chats = [[{"role": "user", "content": word}] for word in ("bada", "kilo", "vuvu", "zeze")]
    (tmp_path / "chats").write_text("".join(json.dumps({"messages": chat}) + "\n" for chat in chats))
    folder = tmp_path / "head"
    flags = ["--max-new-tokens=24", "--draft-vocab-size=200", "--epochs=40", "--batch-tokens=64", f"--device={device}"]
    assert train_draft("--model-path", deep_model, "--chats", tmp_path / "chats", "--output", folder, *flags) == 0

    assert sorted(path.name for path in folder.iterdir()) == ["config.json", "model.safetensors"]
    config, weights = json.loads((folder / "config.json").read_text()), load_file(folder / "model.safetensors")
    assert (config["architectures"], config["splitserve_draft_version"]) == (["LlamaForCausalLMEagle3"], 1)
    hot_ids = torch.arange(config["draft_vocab_size"]) + weights["d2t"]
    assert weights["t2d"].shape == (VOCAB_SIZE,)
    assert torch.equal(weights["t2d"].nonzero()[:, 0], hot_ids)
    prompt = tiny_tokenizer().apply_chat_template(chats[0], add_generation_prompt=True)["input_ids"]
    engine = DraftingEngine(deep_model, **drafting(str(folder), (4, 1, 5), device=device))
    assert engine.ids([request(prompt, 24)]) == [reference_greedy(deep_model, prompt, 24)]
    assert engine.drafts.accept_length > 2.5


def test_text_gives_the_same_head_each_time_and_may_replace_it(train_draft, deep_model, tmp_path):
    (tmp_path / "text").write_text("bada kilo, vuvu zeze: mo pi ru. " * 8)
    flags = ["--model", deep_model, "--text", tmp_path / "text", "--output", tmp_path, "--max-length=16", "--epochs=1"]
    written = []
    for extra in ("--cache-gb=1", "--cache-gb=0", "--seed=1"):
        assert train_draft(*flags, "--device=cpu", extra) == 0
        written.append((tmp_path / "model.safetensors").read_bytes())
    assert written[0] == written[1] != written[2]


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ([], "give the data to train on, with --chats or --text"),
        (["--text={folder}/absent"], "absent: No such file or directory"),
        (["--chats={folder}/empty"], "there is nothing to learn in"),
        (["--text={folder}/empty", "--epochs=0"], "--epochs"),
        (["--text={folder}/empty", "--output={model}"], "holds a model that train-draft did not write"),
        (["--text={folder}/empty", "--output={folder}/empty"], "--output: cannot write in"),
        (["--text={folder}/empty", "--model={shallow}"], "has 2 layers, and an EAGLE-3 head needs at least 7"),
    ],
)
def test_a_mistake_is_one_line(train_draft, deep_model, tiny_model, tmp_path, capsys, flags, expected):
    (tmp_path / "empty").write_text("\n \n")
    flags = [flag.format(folder=tmp_path, model=deep_model, shallow=tiny_model) for flag in flags]
    capsys.readouterr()
    assert train_draft("--model", deep_model, "--output", tmp_path / "head", *flags) != 0
    (line,) = capsys.readouterr().err.splitlines()
    assert expected in line
