"""Cross-attention to images, from the processor to the logits, against transformers."""

import dataclasses
import shutil

import peft
import pytest
import torch
import transformers
from msgspec.structs import replace

from in_process_handoff import hand_off
from logit_rig import worst_error
from splitserve.errors import StartupError
from splitserve.protocol.messages import Submit
from splitserve.protocol.requests import GenerationRequest, Inspection, Sampling, Shaping
from splitserve.runner import builder
from splitserve.runner.layout import StepLayout, StepSize
from splitserve.runner.memory import Memory
from splitserve.runner.vision import Vision
from splitserve_kernels.suite import torch_suite, triton_suite
from tiny_vision import MLLAMA_IMAGE, noise_image, reference_answer, reference_inputs, write_vision_model
from vision_rig import NUM_TOKENS, VisionRig

SMALL, WIDE, TALL, LARGE = noise_image(30, 22), noise_image(120, 40), noise_image(40, 120), noise_image(200, 150, 1)
START = "<|im_start|>ba be bi bo bu da de di do du fa fe "
POSITIONS = 64  # of an image
MIXED = (
    (START + "@ ka", [WIDE]),
    ("@@<|im_start|> la @ le li @@ lo", [TALL, SMALL, LARGE, SMALL, WIDE]),
    (START + "ma", []),
    ("<|im_start|>mo @", [LARGE]),
)


@pytest.fixture(scope="module")
def path(vision_model):
    return vision_model("mllama")


@pytest.fixture(scope="module")
def short_path(tmp_path_factory):
    """Its one layer of cross-attention is its last."""
    folder = tmp_path_factory.mktemp("short")
    return write_vision_model(folder, "mllama", num_hidden_layers=5, cross_attention_layers=[4])


def expected_logits(path, text, images, num_tokens):
    return reference_answer(path, text.replace("@", MLLAMA_IMAGE), images, num_tokens)[2]


def test_a_mixed_batch_matches_in_chunks_after_prefix_hits_and_after_preemption(path, monkeypatch):
    rig, encoded, encode = VisionRig(path, "mllama", chunked_prefill_size=19), [], Vision._encode
    monkeypatch.setattr(Vision, "_encode", lambda self, picture: encoded.append(picture) or encode(self, picture))
    rig.check(*MIXED)
    assert len(encoded) == 4
    cases = (
        (START + "@ ka ke", [WIDE]),
        ("<|im_start|>ki @ @", [WIDE, TALL]),
        (START + "@ ka", [noise_image(120, 40, 2)]),
    )
    again, other_text, other_image = rig.check(*cases)
    assert again.num_cached_tokens > POSITIONS
    assert (other_text.num_cached_tokens, other_image.num_cached_tokens) == (POSITIONS, 0)

    rig.scheduler.flush()
    plan_step, counters = rig.scheduler.plan_step, rig.scheduler.counters
    first_step = counters.num_steps

    def preempt_within_an_image_and_within_an_answer():
        if counters.num_steps - first_step in (2, 20):
            rig.scheduler.retract(lambda request: True)
            rig.scheduler.flush()
        return plan_step()

    rig.scheduler.plan_step = preempt_within_an_image_and_within_an_answer
    assert rig.check(MIXED[0], MIXED[3])[0].num_preemptions == 2


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_an_image_is_handed_off_with_its_request(path, device, monkeypatch):
    text, images = START + "@ ka @", [TALL, SMALL]
    prompt, pictures = VisionRig(path, "mllama").prompt(text, images)
    encoded, encode = [], Vision._encode
    monkeypatch.setattr(Vision, "_encode", lambda self, picture: encoded.append(picture) or encode(self, picture))
    settings = {"device": device, "max_total_tokens": 512, "chunked_prefill_size": 48}
    token_ids, cached = hand_off(path, prompt, 8, {"pictures": pictures}, **settings)
    assert token_ids == expected_logits(path, text, images, 8).argmax(1).tolist()
    assert cached.peer == len(prompt)
    # On a GPU, each engine also encodes a blank picture at its start, to measure the memory that this takes.
    assert [each.digest for each in encoded if each.digest] == [each.digest for each in pictures]


@pytest.mark.parametrize("size", [(9, 7), (80, 39), (33, 150), (160, 30), (41, 100), (300, 290)])
@pytest.mark.parametrize("is_low_detail", [False, True])
def test_the_encoder_gets_the_tiles_of_transformers_processor(seeing_rig, size, is_low_detail):
    rig, seen = seeing_rig
    image = noise_image(*size).convert("RGBA" if size[0] % 2 else "L")
    _, (picture,) = rig.prompt("@", [image], is_low_detail)
    rig.runner.vision._encode(picture)
    processor = transformers.MllamaImageProcessorPil.from_pretrained(rig.model_path)
    expected = processor([[image]], max_image_tiles=1 if is_low_detail else 4, return_tensors="pt")
    pixels, grid_id, is_filled = seen.pop()
    num_tiles = expected["pixel_values"].shape[2]
    torch.testing.assert_close(pixels[:, :, :num_tiles], expected["pixel_values"])
    assert torch.equal(grid_id, expected["aspect_ratio_ids"])
    assert is_filled.sum() == expected["aspect_ratio_mask"].sum()


@pytest.fixture(scope="module")
def seeing_rig(short_path):
    rig, seen = VisionRig(short_path, "mllama"), []
    rig.runner.forward.model.vision_model.register_forward_pre_hook(lambda _, inputs: seen.append(inputs))
    return rig, seen


def test_logprobs_and_penalties_know_the_text_from_the_images_before_it(short_path):
    rig, text = VisionRig(short_path, "mllama", chunked_prefill_size=70), START + "@ ka ke ki"
    (first, pictures), (second, others) = rig.prompt(text, [WIDE]), rig.prompt(text, [TALL])
    fields = [
        {"pictures": pictures, "inspection": Inspection(prompt_position=POSITIONS + 1)},
        {"pictures": others, "shaping": Shaping(repetition_penalty=1.5)},
    ]
    inspected, penalised = rig.generate([first, second], 6, fields)
    model = transformers.AutoModelForImageTextToText.from_pretrained(short_path)
    inputs = reference_inputs(short_path, text.replace("@", MLLAMA_IMAGE), [WIDE])
    token_ids, logprobs = inputs["input_ids"][0, 1:], model(**inputs).logits[0, :-1].log_softmax(1).detach()
    is_text, actual = token_ids < 512, torch.tensor(inspected.records["logprob"][: len(token_ids)].copy())
    torch.testing.assert_close(actual[is_text], logprobs[is_text, token_ids[is_text]], atol=1e-4, rtol=0)
    assert actual[~is_text] < -1000

    logits = expected_logits(short_path, text, [TALL], 1)[0]
    seen = [token_id for token_id in set(second) if token_id < 512]
    logits[seen] = torch.where(logits[seen] > 0, logits[seen] / 1.5, logits[seen] * 1.5)
    assert worst_error([penalised.logits[:1, :512]], [logits[None]]) < 1e-4


@pytest.mark.parametrize(
    ("settings", "tolerance"),
    [
        ({"dtype": "bfloat16"}, 0.1),
        ({"kv_cache_dtype": "fp8_e4m3"}, 0.5),
        ({"quantization": "fp8"}, 0.5),
        ({"cpu_offload_gb": 1}, 1e-4),
    ],
    ids=str,
)
def test_other_types_and_offloading_work_with_images(short_path, settings, tolerance):
    rig = VisionRig(short_path, "mllama", **settings)
    cases = ("<|im_start|>@ ba", [WIDE]), ("<|im_start|>@ ba", [TALL]), ("<|im_start|> ba", [])
    prompts, pictures = zip(*(rig.prompt(*case) for case in cases), strict=True)
    answers = rig.generate(prompts, 1, [{"pictures": each} for each in pictures])
    expected = [expected_logits(short_path, *case, 1) for case in cases]
    for index, answer in enumerate(answers):
        errors = [worst_error([answer.logits[:, :512]], [each]) for each in expected]
        assert errors[index] == min(errors) < tolerance


def test_tritons_kernels_match_in_steps_that_are_padded_as_a_graphs_are(short_path, monkeypatch):
    def padded(layout, device):
        size = StepSize(4, 4, 4, 0) if layout.size.num_prefills == 0 else StepSize(16, 4, 4, 2)
        return size.entries(torch.from_numpy(layout.words(size)).to(device))

    kernels = dataclasses.replace(triton_suite(), warm_up_sizes=())
    if not torch.cuda.is_available():  # the interpreter is slow, and other tests have the other kernels
        kernels = dataclasses.replace(torch_suite(), plan_tiles=kernels.plan_tiles)
    rig = VisionRig(short_path, "mllama", kernels=kernels, device="auto", page_size=16, disable_cuda_graph=True)
    monkeypatch.setattr(StepLayout, "upload", padded)
    cases = ("<|im_start|>@@ ba", [SMALL, WIDE]), ("<|im_start|> be", [])
    prompts, pictures = zip(*(rig.prompt(*case) for case in cases), strict=True)
    for case, answer in zip(cases, rig.generate(prompts, 2, [{"pictures": each} for each in pictures]), strict=True):
        assert worst_error([answer.logits[:, :512].cpu()], [expected_logits(short_path, *case, 2)]) < 1e-3


@pytest.mark.gpu
def test_a_mixed_batch_matches_on_the_gpu_and_its_steps_replay_graphs(path):
    rig = VisionRig(path, "mllama", device="cuda", page_size=16, chunked_prefill_size=64)
    rig.check(*MIXED, tolerance=1e-2)
    assert rig.scheduler.counters.num_graph_steps >= NUM_TOKENS


def test_an_adapter_changes_the_keys_and_values_of_images_too(short_path, tmp_path):
    adapter, merged, text = tmp_path / "adapter", tmp_path / "merged", "<|im_start|>@ ba"
    torch.manual_seed(0)
    config = peft.LoraConfig(target_modules=r".*language_model.*\.[qkv]_proj", init_lora_weights=False)
    model = peft.get_peft_model(transformers.AutoModelForImageTextToText.from_pretrained(short_path), config)
    model.save_pretrained(adapter)
    model.merge_and_unload().save_pretrained(shutil.copytree(short_path, merged))
    rig = VisionRig(short_path, "mllama", lora_paths=[f"a={adapter}"], chunked_prefill_size=48)
    prompt, pictures = rig.prompt(text, [WIDE])
    fields = [{"pictures": pictures, "adapter": each} for each in ("", rig.digests["a"])]
    for answer, weights in zip(rig.generate([prompt] * 2, 4, fields), (short_path, str(merged)), strict=True):
        assert worst_error([answer.logits[:, :512]], [expected_logits(weights, text, [WIDE], 4)]) < 1e-4


def test_the_pool_has_pages_for_self_attention_alone_and_leaves_room_for_the_encoder(path, monkeypatch):
    monkeypatch.setattr(builder, "device_memory", lambda device: Memory(2**26, 2**26))
    runner = VisionRig(path, "mllama", max_total_tokens=2**24, chunked_prefill_size=64).runner
    (group,), peak_bytes = runner.capacity.groups, runner.vision.peak_bytes()
    assert group.page_bytes == 8 * (2 * 8 * 32 * 4)
    assert peak_bytes > 16384 * 64 * 4
    monkeypatch.setattr(Vision, "peak_bytes", lambda self: 0)
    (whole,) = VisionRig(path, "mllama", max_total_tokens=2**24, chunked_prefill_size=64).runner.capacity.groups
    assert (whole.num_pages - group.num_pages) * group.page_bytes == pytest.approx(peak_bytes / 2, rel=0.01)


def test_an_engine_refuses_what_would_fail_on_the_device(seeing_rig):
    rig, _ = seeing_rig
    prompt, (picture,) = rig.prompt(START + "@", [WIDE])
    assert rig.prompt(MLLAMA_IMAGE * POSITIONS + START + "@", [WIDE]) == (prompt, [picture])
    problems = [
        ({"pictures": [replace(picture, position=8)]}, "does not come before all text"),
        ({"prompt_ids": prompt[:POSITIONS]}, "does not come before all text"),
        ({"pictures": [replace(picture, num_positions=0)]}, "positions for cross-attention"),
        ({"pictures": [replace(picture, rows=2, pixels=2 * picture.pixels)]}, "2 by 3 tiles"),
        ({"inspection": Inspection(prompt_position=POSITIONS)}, "prompt_position"),
        ({"prompt_embeds": bytes(4 * 64 * len(prompt))}, "no place for an image"),
    ]
    request = GenerationRequest(prompt_ids=prompt, sampling=Sampling(), max_new_tokens=1, pictures=[picture])
    for fields, problem in problems:
        rig.scheduler.add(b"", Submit(rid="", attempt=0, request=replace(request, **fields)))
        assert problem in rig.scheduler.take_outputs()[b""][0].finish.message


@pytest.mark.parametrize(
    ("settings", "problem"),
    [
        ({"page_size": 128}, "takes 64 positions"),
        ({"enable_double_sparsity": True, "ds_channel_config_path": "any.json"}, "double sparsity cannot go with"),
        ({"max_image_tokens": 4}, "tiles have one size"),
        ({"mm_process_config": '{"image": {"max_image_tiles": 6}}'}, "up to 4 tiles"),
        (
            {"json_model_override_args": '{"text_config": {"cross_attention_layers": [1, 2], "num_hidden_layers": 5}}'},
            "names 2 of 5",
        ),
    ],
)
def test_settings_that_cannot_work_are_refused_at_the_start(short_path, settings, problem):
    with pytest.raises(StartupError, match=problem):
        VisionRig(short_path, "mllama", **settings)
