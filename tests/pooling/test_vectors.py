"""The real scheduler and runner in this process, against transformers."""

import json
from collections import deque
from types import SimpleNamespace

import pytest
import torch
import transformers
from msgspec.structs import replace
from safetensors.torch import load_file, save_file

from logit_rig import NO_TRANSFERS
from scheduler_rig import FakeGuides
from sleeping import update_while_released
from splitserve.errors import StartupError
from splitserve.options import ServeOptions, from_mapping
from splitserve.protocol.messages import Submit
from splitserve.protocol.requests import GenerationRequest, PooledPrompt, Sampling
from splitserve.runner.residence import Residence
from splitserve.runner.startup import start_runner
from splitserve.scheduler.scheduler import Scheduler
from tiny_models import distinct_ids
from tiny_poolers import FLAGS, MAX_TOKENS, WIDTH, hidden_states, unit, write_modules, write_pooler
from tiny_vision import write_vision_model

# Lengths that share a bucket and that do not, the longest possible, and RoBERTa's padding token within a text.
PROMPTS = [distinct_ids(length, length) for length in (40, 1, MAX_TOKENS, 7, 37, 2, 33)] + [[5, 1, 6, 1, 1, 7]]
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


class Rig:
    def __init__(self, folder, **settings):
        defaults = {"device": "cpu", "max_running_requests": 6, "chunked_prefill_size": 24, "max_total_tokens": 1024}
        options = from_mapping(ServeOptions, {"model_path": str(folder)} | defaults | settings)
        self.started = start_runner(options.model, options.runner, options.scheduler, options.adapters)
        self.runner = self.started.runner
        self.scheduler = Scheduler(
            self.runner.capacity, self.started.model, options.scheduler, NO_TRANSFERS, FakeGuides()
        )

    def outputs(self, requests, after_step=lambda: None):
        for index, request in enumerate(requests):
            self.scheduler.add(b"rig", Submit(rid=str(index), attempt=0, request=request))
        in_flight = deque()
        while not self.scheduler.is_idle:
            if plan := self.scheduler.plan_step():
                in_flight.append(self.runner.submit(plan))
            if not plan or len(in_flight) == 2:
                self.scheduler.commit(in_flight.popleft().result())
                after_step()
        self.scheduler.check_idle()
        return sorted(self.scheduler.take_outputs()[b"rig"], key=lambda output: int(output.rid))

    def pool(self, prompts, after_step=lambda: None, **fields):
        outputs = self.outputs([replace(request_for(prompt), **fields) for prompt in prompts], after_step)
        return SimpleNamespace(
            vectors=torch.stack([torch.frombuffer(bytearray(each.vector), dtype=torch.float32) for each in outputs]),
            num_cached_tokens=sum(output.cached_tokens.device for output in outputs),
            num_preemptions=sum(output.finish.num_preemptions for output in outputs),
        )


def request_for(prompt):
    return GenerationRequest(prompt_ids=prompt, sampling=Sampling(), max_new_tokens=0, pooled=PooledPrompt())


def assert_close(result, expected, tolerance=2e-4):
    torch.testing.assert_close(result.vectors, torch.stack(expected), atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    "family", ["Bert", "DistilBert", "Roberta", "XLMRoberta", "Llama", "Qwen3", "Gemma2", "Gemma3Text", "GPT2"]
)
def test_a_classifier_has_transformers_logits_in_a_mixed_batch(tmp_path, family, device):
    model = write_pooler(tmp_path, f"{family}ForSequenceClassification", num_labels=3)
    result = Rig(tmp_path, device=device).pool(PROMPTS)
    assert_close(result, [model(torch.tensor([prompt])).logits[0] for prompt in PROMPTS])


@pytest.mark.parametrize(
    "architecture", ["BertModel", "BertForMaskedLM", "RobertaForMaskedLM", "DistilBertForMaskedLM"]
)
def test_an_encoder_embeds_its_first_token_and_holds_no_kv(tmp_path, architecture):
    model = write_pooler(tmp_path, architecture)
    rig = Rig(tmp_path)
    rig.pool(PROMPTS)
    again = rig.pool(PROMPTS)
    assert_close(again, [unit(hidden_states(model, prompt)[0]) for prompt in PROMPTS])
    assert (again.num_cached_tokens, rig.started.memory.kv_bytes) == (0, 0)


@pytest.mark.parametrize(
    ("architecture", "settings"),
    [
        ("MistralModel", {"sliding_window": 20}),
        ("Qwen2Model", {}),
        ("GPT2Model", {}),
        ("LlamaForCausalLM", {}),
        ("PhiForCausalLM", {}),  # through transformers, and its head has a bias
    ],
)
def test_a_decoder_embeds_its_last_token_and_reuses_prefixes(tmp_path, architecture, settings):
    model = write_pooler(tmp_path, architecture, **settings)
    rig = Rig(tmp_path, is_embedding=architecture.endswith("CausalLM"))
    first, again = rig.pool(PROMPTS), rig.pool(PROMPTS)
    for result in (first, again):
        assert_close(result, [unit(hidden_states(model, prompt)[-1]) for prompt in PROMPTS])
    assert (first.num_cached_tokens, again.num_cached_tokens) == (0, 32 + 80 + 32 + 32)


@pytest.mark.parametrize("family", ["idefics3", "qwen2_vl", "mllama"])
def test_a_model_for_images_embeds_text_alone(tmp_path, family):
    model = transformers.AutoModelForImageTextToText.from_pretrained(write_vision_model(tmp_path, family))
    rig = Rig(tmp_path, is_embedding=True)
    assert_close(rig.pool(PROMPTS), [unit(hidden_states(model, prompt)[-1]).detach() for prompt in PROMPTS])
    assert rig.started.model.vision is None


def test_qwens_reward_model_has_a_head_of_two_layers(tmp_path):
    model = write_pooler(tmp_path, "Qwen2Model")
    head = torch.nn.Sequential(torch.nn.Linear(WIDTH, WIDTH), torch.nn.ReLU(), torch.nn.Linear(WIDTH, 1))
    weights = load_file(tmp_path / "model.safetensors") | head.state_dict(prefix="score.")
    save_file({name: tensor.clone() for name, tensor in weights.items()}, tmp_path / "model.safetensors")
    rig = Rig(tmp_path, json_model_override_args=json.dumps({"architectures": ["Qwen2ForRewardModel"]}))
    assert_close(rig.pool(PROMPTS), [head(hidden_states(model, prompt)[-1]).detach() for prompt in PROMPTS])
    assert rig.started.model.pooling.size == 1


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("architecture", ["BertModel", "Qwen3Model"])
def test_every_pooling_mode_sees_each_token_once_despite_chunks_and_preemption(tmp_path, architecture, device):
    model = write_pooler(tmp_path, architecture)
    dense = torch.nn.Linear(len(FLAGS) * WIDTH, 20).requires_grad_(False)
    write_modules(tmp_path, FLAGS, "Normalize", dense)
    (tmp_path / "config_sentence_transformers.json").write_text(json.dumps({"truncate_dim": 18}))

    def expected(prompt):
        states, ranks = hidden_states(model, prompt), torch.arange(1.0, len(prompt) + 1)
        means = states.mean(0), states.sum(0) / len(prompt) ** 0.5, ranks @ states / ranks.sum()
        return dense(unit(torch.cat([states[0], states.amax(0), *means, states[-1]]))).tanh()[:18]

    rig, retractions = Rig(tmp_path, device=device), iter([False, True])
    first = rig.pool(PROMPTS, lambda: next(retractions, False) and rig.scheduler.retract(lambda request: True))
    again = rig.pool(PROMPTS)
    for result in (first, again):
        assert_close(result, list(map(expected, PROMPTS)), 2e-5)
    assert first.num_preemptions > 0
    assert again.num_cached_tokens == 0


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("settings", [{"dtype": "bfloat16"}, {"dtype": "float16"}, {"quantization": "fp8"}])
def test_an_encoder_stays_close_with_fewer_bits(tmp_path, settings, device):
    model = write_pooler(tmp_path, "BertModel")
    vectors = Rig(tmp_path, device=device, **settings).pool(PROMPTS).vectors
    expected = torch.stack([unit(hidden_states(model, prompt)[0]) for prompt in PROMPTS])
    assert 1e-5 < (vectors - expected).norm(dim=1).max() < (0.25 if "quantization" in settings else 0.05)


def test_an_adapter_changes_a_decoders_embedding_as_in_peft(tmp_path):
    import peft

    model = write_pooler(tmp_path, "LlamaModel")
    adapted = peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj", "up_proj"], init_lora_weights=False))
    adapted.requires_grad_(False).save_pretrained(tmp_path / "adapter")
    rig = Rig(tmp_path, lora_paths=[f"a={tmp_path / 'adapter'}"])
    (adapter,) = rig.started.adapters.initial.values()
    rig.scheduler.adapters.offered = {adapter.digest: adapter}
    assert_close(rig.pool(PROMPTS, adapter=adapter.digest), [unit(hidden_states(model, each)[-1]) for each in PROMPTS])


@pytest.mark.parametrize("architecture", ["BertModel", "Qwen2ForSequenceClassification"])
def test_offloaded_and_released_weights_take_a_trainers_parameters(tmp_path, architecture, monkeypatch):
    monkeypatch.setattr(Residence, "check_room", lambda *_: None)  # which refuses to offload on a CPU
    _, trained = (write_pooler(tmp_path / str(seed), architecture, seed, num_hidden_layers=3) for seed in (0, 1))
    rig = Rig(tmp_path / "0", enable_memory_saver=True, cpu_offload_gb=1)
    assert rig.started.saver.step_bytes > 0
    update_while_released(rig.started.saver, rig.started.weights, trained, tmp_path)
    assert_close(rig.pool(PROMPTS), list(Rig(tmp_path / "1").pool(PROMPTS).vectors))


def test_new_weights_must_pool_alike(tmp_path):
    write_pooler(tmp_path / "old", "BertModel")
    rig, model = Rig(tmp_path / "old"), write_pooler(tmp_path / "new", "BertModel", seed=1)
    rig.started.weights.stage_from_disk(str(tmp_path / "new"))(rig.started.model)
    assert_close(rig.pool(PROMPTS), [unit(hidden_states(model, prompt)[0]) for prompt in PROMPTS])

    plain = Rig(tmp_path / "new").started.model.model_fingerprint
    write_modules(tmp_path / "new", ["mean_tokens"])
    assert Rig(tmp_path / "new").started.model.model_fingerprint != plain
    with pytest.raises(StartupError, match="its pooling is mean, not cls"):
        rig.started.weights.stage_from_disk(str(tmp_path / "new"))


def test_an_engine_refuses_what_its_model_cannot_compute(tmp_path, tiny_model):
    write_pooler(tmp_path, "BertModel")
    sound = request_for([5, 6])
    cases = {
        "cannot generate": replace(sound, pooled=None, max_new_tokens=1),
        "neither an answer": replace(sound, max_new_tokens=1),
        "prompt_ids: 97": request_for([5] * (MAX_TOKENS + 1)),
        "prompt_ids: 0": request_for([]),
        "outside the vocabulary": request_for([9999]),
        "num_second_tokens": replace(sound, pooled=PooledPrompt(num_second_tokens=3)),
    }
    outputs = Rig(tmp_path).outputs(cases.values()) + Rig(tiny_model).outputs([sound])
    for words, output in zip([*cases, "can only generate"], outputs, strict=True):
        assert (output.finish.status_code, words in output.finish.message) == (400, True), output


@pytest.mark.parametrize(
    ("file_name", "change", "words"),
    [
        ("modules.json", lambda modules: [*modules, {"type": "my.Dense"}], "has Transformer, Pooling, Dense, my.Dense"),
        ("modules.json", lambda modules: [modules[0], modules[1] | {"path": "../x"}], "cannot read modules.json"),
        ("1_Pooling/config.json", lambda settings: {}, "must choose one or more"),
        ("1_Pooling/config.json", lambda settings: {"pooling_mode": "median"}, "median"),
        ("1_Pooling/config.json", lambda settings: {"pooling_mode": ["cls", "max"]}, "takes 32 values"),
        ("2_Dense/config.json", lambda settings: settings | {"activation_function": "os.Tanh"}, "activation os.Tanh"),
        ("2_Dense/config.json", lambda settings: settings | {"out_features": 9}, r"2_Dense of .*: weight is \[8, 32\]"),
        ("config.json", lambda settings: settings | {"position_embedding_type": "alibi"}, "position_embedding_type"),
    ],
)
def test_a_checkpoint_that_would_pool_otherwise_is_refused(tmp_path, file_name, change, words):
    write_pooler(tmp_path, "BertModel")
    write_modules(tmp_path, ["mean_tokens"], torch.nn.Linear(WIDTH, 8))
    (tmp_path / file_name).write_text(json.dumps(change(json.loads((tmp_path / file_name).read_text()))))
    with pytest.raises(StartupError, match=words):
        Rig(tmp_path)


@pytest.mark.parametrize(
    ("architecture", "settings", "words"),
    [
        ("RobertaModel", {"context_length": MAX_TOKENS + 1, "allow_longer_context": True}, "learnt 96 positions"),
        ("BertModel", {"enable_lora": True}, "takes no LoRA adapter"),
        ("Qwen2Model", {"max_image_tokens": 64}, "takes no images"),
        ("Qwen2Model", {"json_model_override_args": '{"is_causal": false}'}, "attend both ways"),
    ],
)
def test_an_option_that_cannot_apply_is_refused(tmp_path, architecture, settings, words):
    write_pooler(tmp_path, architecture)
    with pytest.raises(StartupError, match=words):
        Rig(tmp_path, **settings)
