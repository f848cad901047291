"""From an image to logits, through the real processor, scheduler and runner, against transformers."""

import dataclasses
import shutil

import peft
import pytest
import torch
import transformers
from PIL import Image, ImageDraw

import splitserve
from in_process_handoff import hand_off
from logit_rig import worst_error
from sleeping import shapes_left_behind, update_while_released
from splitserve.errors import StartupError
from splitserve.loading.checkpoint import Checkpoint
from splitserve.options import ModelOptions
from splitserve.protocol.requests import Sampling
from splitserve.runner import builder
from splitserve.runner.layout import StepLayout, StepSize
from splitserve.runner.live_weights import LiveWeights
from splitserve.runner.memory import Memory
from splitserve.runner.vision import Vision
from splitserve.scheduler.step import RowSetup, StepPlan
from splitserve_kernels.suite import triton_suite
from tiny_vision import IMAGE_TEXT, noise_image, reference_answer, reference_inputs
from vision_rig import NUM_TOKENS, VisionRig

WIDE, TALL, LARGE = noise_image(72, 24), noise_image(24, 72), noise_image(200, 150, seed=1)
INTRO = "ba be bi bo bu da de di do du fa fe fi fo fu ga ge gi go gu "
MIXED = (INTRO + "@ ka", [WIDE]), ("@ la @ le li @", [TALL, LARGE, TALL]), (INTRO + "ma", []), ("mo @", [LARGE])


@pytest.mark.parametrize("family", IMAGE_TEXT)
def test_a_mixed_batch_matches_in_chunks_after_preemption_and_after_prefix_hits(vision_model, family):
    rig = VisionRig(vision_model(family), family, chunked_prefill_size=19)
    rig.check(*MIXED)
    again, other = rig.check((INTRO + "@ ka ke", [WIDE]), (INTRO + "@ ka", [TALL]))
    _, pictures = rig.prompt(INTRO + "@", [WIDE])
    first, last = pictures[0], pictures[-1]
    assert again.num_cached_tokens > last.position + last.num_tokens - 8
    assert other.num_cached_tokens == first.position // 8 * 8 > 0

    rig.scheduler.flush()
    plan_step = rig.scheduler.plan_step

    def preempt_now_and_then():
        if rig.scheduler.counters.num_steps % 17 == 0 and rig.scheduler.counters.num_preemptions < 12:
            rig.scheduler.retract(lambda request: True)
            rig.scheduler.flush()
        return plan_step()

    rig.scheduler.plan_step = preempt_now_and_then
    assert all(answer.num_preemptions for answer in rig.check(*MIXED[:2]))


@pytest.mark.parametrize("family", ["idefics3", "qwen2_5_vl", "mllama"])
def test_an_image_is_encoded_anew_by_weights_that_came_during_a_release(vision_model, family, tmp_path):
    old, case = vision_model(family), ("<|im_start|>ba @ ka", [WIDE])
    offload_gb = int(family == "mllama")  # the others have too few layers
    rig, options = VisionRig(old, family, enable_memory_saver=True, cpu_offload_gb=offload_gb), ModelOptions(old)
    model, saver = rig.runner.forward.model, rig.residence.saver
    assert not shapes_left_behind(model, saver)
    rig.check(case)
    trained = transformers.AutoModelForImageTextToText.from_pretrained(old)
    for name, parameter in trained.named_parameters():
        if "vis" in name:
            parameter.data = parameter.data.flip(0)
    rig.model_path = str(shutil.copytree(old, tmp_path / "new"))
    trained.save_pretrained(rig.model_path)
    weights = LiveWeights(model, Checkpoint.fetch(options), options, [], rig.residence.locate)
    update_while_released(saver, weights, trained, tmp_path)
    rig.scheduler.flush()
    rig.check(case)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("family", IMAGE_TEXT)
def test_an_answer_goes_on_from_a_peers_kv_of_its_images(vision_model, family, device):
    rig = VisionRig(vision_model(family), family)
    (prompt, pictures), (answer,) = rig.prompt(*MIXED[0]), rig.check(MIXED[0])
    settings = {"device": device, "max_total_tokens": 512, "chunked_prefill_size": 48}
    token_ids, cached_tokens = hand_off(rig.model_path, prompt, 8, {"pictures": pictures}, **settings)
    assert (token_ids, cached_tokens.peer) == (answer.token_ids[:8], len(prompt))


@pytest.fixture(autouse=True)
def _exact_convolutions(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


@pytest.mark.gpu
@pytest.mark.parametrize("family", IMAGE_TEXT)
def test_a_mixed_batch_matches_on_the_gpu_and_its_decode_steps_replay_graphs(vision_model, family):
    rig = VisionRig(vision_model(family), family, device="cuda", page_size=16, chunked_prefill_size=64)
    rig.check(*MIXED, tolerance=1e-2)
    assert rig.scheduler.counters.num_graph_steps >= NUM_TOKENS - 1


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-4), ("bfloat16", 0.1)])
def test_three_axes_work_with_tritons_kernels_and_with_the_cpus(vision_model, dtype, tolerance):
    path, is_triton = vision_model("qwen2_5_vl"), dtype == "float32"
    kernels = {"kernels": dataclasses.replace(triton_suite(), warm_up_sizes=()), "device": "auto"} if is_triton else {}
    rig = VisionRig(path, "qwen2_5_vl", dtype=dtype, page_size=16, **kernels)
    prompt, pictures = rig.prompt("@ ba", [image := noise_image(24, 16)])
    (answer,) = rig.generate([prompt], 2, [{"pictures": pictures}])
    *_, logits = reference_answer(path, IMAGE_TEXT["qwen2_5_vl"] + " ba", [image], 2)
    assert worst_error([answer.logits.cpu()], [logits]) < tolerance


def test_positions_come_from_the_device_alone_in_a_step_that_is_padded_as_a_graphs_is(vision_model):
    rig = VisionRig(vision_model("qwen2_vl"), "qwen2_vl")
    token_ids, pictures = rig.prompt("@ la @ le", [TALL, WIDE])
    plan = StepPlan(
        [RowSetup(3, token_ids, 0, Sampling(), pictures=pictures)], [], [3], [len(token_ids)], [len(token_ids)]
    )
    rig.runner.rows.update(plan.setups, [])
    grids, size, forward = rig.runner.forward.grids, StepSize(128, 8, 8, 8), rig.runner.forward
    grids.update(plan.setups)
    layout = StepLayout.of(plan)
    exact, padded = (
        forward.kernels.prepare_batch(entries, forward.rows)
        for entries in (layout.upload(rig.device), size.entries(torch.from_numpy(layout.words(size))))
    )
    for own, within_padding in zip(grids.rotation(exact), grids.rotation(padded), strict=True):
        assert torch.equal(own, within_padding[: len(token_ids)])


def test_a_picture_is_encoded_once_for_all_prompts_that_have_it(vision_model, monkeypatch):
    rig, encoded = VisionRig(vision_model("qwen2_vl"), "qwen2_vl", chunked_prefill_size=19), []
    encode = Vision._encode
    monkeypatch.setattr(Vision, "_encode", lambda self, picture: encoded.append(picture) or encode(self, picture))
    rig.check(("ba @", [LARGE]), ("be @ @", [LARGE, WIDE]))
    rig.check(("bi @", [WIDE]))
    assert len(encoded) == 2
    rig.scheduler.flush()  # as new weights do
    rig.check(("bi @", [WIDE]))
    assert len(encoded) == 3
    assert len(rig.runner.vision._embeddings) == 1


def test_an_image_is_scaled_down_to_the_limit_and_the_pool_gets_what_the_encoder_does_not_need(
    vision_model, monkeypatch
):
    monkeypatch.setattr(builder, "device_memory", lambda device: Memory(2**27, 2**27))
    path, settings = vision_model("qwen2_vl"), {"max_total_tokens": 2**24, "chunked_prefill_size": 64}
    unlimited, limited = (VisionRig(path, "qwen2_vl", max_image_tokens=limit, **settings) for limit in (None, 30))
    assert unlimited.scheduler.cache.num_pages < 0.7 * limited.scheduler.cache.num_pages
    expected = reference_inputs(path, IMAGE_TEXT["qwen2_vl"], [LARGE], max_pixels=30 * 64)["input_ids"][0].tolist()
    assert limited.prompt("@", [LARGE])[0] == expected != unlimited.prompt("@", [LARGE])[0]


def test_an_adapter_of_the_language_model_works_with_images(vision_model, tmp_path):
    path, adapter, merged = vision_model("qwen2_vl"), tmp_path / "adapter", tmp_path / "merged"
    torch.manual_seed(0)
    config = peft.LoraConfig(target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    model = peft.get_peft_model(transformers.AutoModelForImageTextToText.from_pretrained(path), config)
    model.save_pretrained(adapter)
    model.merge_and_unload().save_pretrained(shutil.copytree(path, merged))
    rig = VisionRig(path, "qwen2_vl", lora_paths=[f"a={adapter}"])
    prompt, pictures = rig.prompt("@ ba", [WIDE])
    answers = rig.generate(
        [prompt] * 2, 8, [{"pictures": pictures, "adapter": each} for each in ("", rig.digests["a"])]
    )
    for answer, weights in zip(answers, (path, str(merged)), strict=True):
        *_, logits = reference_answer(weights, IMAGE_TEXT["qwen2_vl"] + " ba", [WIDE], 8)
        assert worst_error([answer.logits], [logits]) < 1e-4


def test_an_older_checkpoints_template_is_its_processors(vision_model):
    assert "<|image_pad|>" in VisionRig(vision_model("qwen2_vl"), "qwen2_vl").tokenizer.chat_template


def test_low_detail_and_the_processors_settings_turn_tiles_off(vision_model):
    path = vision_model("idefics3")
    expected = reference_inputs(path, "<image>", [LARGE], do_image_splitting=False)["input_ids"][0].tolist()
    assert VisionRig(path, "idefics3").prompt("@", [LARGE], is_low_detail=True)[0] == expected
    assert VisionRig(path, "idefics3", '{"image": {"do_image_splitting": false}}').prompt("@", [LARGE])[0] == expected


@pytest.mark.parametrize(
    ("settings", "problem"),
    [
        ({"page_size": 4}, "needs at least 8"),
        ({"max_image_tokens": 4}, "tiles have one size"),
        ({"mm_process_config": '{"image": {"splits": false}}'}, "no setting 'splits'"),
        ({"mm_process_config": '{"do_image_splitting": false}'}, "no kind of media"),
        ({"mm_process_config": '{"image": {"max_image_size": {"longest_edge": 32}}}'}, "do not suit the model"),
    ],
)
def test_settings_that_cannot_work_are_refused_at_the_start(vision_model, settings, problem):
    with pytest.raises(StartupError, match=problem):
        VisionRig(vision_model("idefics3"), "idefics3", **settings)


@pytest.mark.hub
def test_the_real_smolvlm_sees_what_transformers_sees():
    from huggingface_hub import snapshot_download

    path = snapshot_download(
        "HuggingFaceTB/SmolVLM-256M-Instruct", allow_patterns=["*.json", "model.safetensors", "*.txt"]
    )
    image = Image.new("RGB", (320, 240), "white")
    ImageDraw.Draw(image).ellipse((80, 40, 240, 200), fill="red")
    text = "<|im_start|>User:<image>What color is the circle?<end_of_utterance>\nAssistant:"
    options = {"device": "cpu", "dtype": "float32", "max_total_tokens": 1024, "chunked_prefill_size": 128}
    with splitserve.Engine(
        model_path=path, mm_process_config={"image": {"do_image_splitting": False}}, **options
    ) as engine:
        params = {"temperature": 0, "max_new_tokens": 6, "ignore_eos": True}
        reply = engine.generate(text, params, image_data=image, return_logprob=True, return_prompt_token_ids=True)
    prompt_ids, token_ids, logits = reference_answer(path, text, [image], 6, do_image_splitting=False)
    assert (reply["prompt_token_ids"], reply["output_ids"]) == (prompt_ids, token_ids)
    logprobs = [logprob for logprob, *_ in reply["meta_info"]["output_token_logprobs"]]
    assert logprobs == pytest.approx(logits.log_softmax(1).amax(1).tolist(), abs=1e-3)
    assert "red" in reply["text"].lower()
