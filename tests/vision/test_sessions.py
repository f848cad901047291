"""A session's turns with images, against transformers on the whole conversation."""

import uuid

import pytest

from servers import Server
from tiny_vision import data_url, image_text, noise_image, reference_answer

FIRST, SECOND, THIRD = (noise_image(56, 40, seed) for seed in range(3))
START = "<|im_start|>ba"  # Mllama's processor would add that token
GREEDY = {"temperature": 0, "max_new_tokens": 6, "ignore_eos": True}


@pytest.fixture(scope="module", params=["qwen2_5_vl", "idefics3", "mllama"])
def family(request):
    return request.param


@pytest.fixture(scope="module")
def server(vision_model, family):
    with Server.worker(vision_model(family), "--limit-mm-data-per-request", '{"image": 2}') as server:
        yield server.wait_ready()


@pytest.fixture
def turn(server):
    """Answers are left out of the history, since those of a random model are no text that the reference could read."""
    session_id = server.http.post("/open_session", json={"capacity_of_str_len": 0}).json()

    def turn(text, *images, after=None, n=1, **params):
        params |= {"id": session_id, "drop_previous_output": True, "rid": after and after["meta_info"]["id"]}
        body = {"text": text, "image_data": list(map(data_url, images)) or None, "rid": uuid.uuid4().hex}
        body |= {"session_params": params, "sampling_params": GREEDY | {"n": n}, "return_logprob": True}
        return server.http.post("/generate", json=body).json()

    return turn


@pytest.fixture
def assert_as_whole(vision_model, family):
    def check(reply, text, *images):
        _, token_ids, logits = reference_answer(vision_model(family), text, list(images), 6)
        assert reply["output_ids"] == token_ids
        logprobs = [each[0] for each in reply["meta_info"]["output_token_logprobs"]]
        assert logprobs == pytest.approx(logits.log_softmax(1).amax(1).tolist(), abs=1e-3)

    return check


def test_each_turn_sees_the_images_of_its_own_branch(turn, assert_as_whole, family):
    mark = image_text(family)
    root = turn(f"{START} {mark} be", FIRST)
    with_text, with_image = turn(" bi", after=root), turn(f" bo{mark}", SECOND, after=root)
    assert_as_whole(with_text, f"{START} {mark} be bi", FIRST)
    assert with_text["meta_info"]["cached_tokens"] >= (root["meta_info"]["prompt_tokens"] - 1) // 16 * 16
    assert_as_whole(with_image, f"{START} {mark} be bo{mark}", FIRST, SECOND)
    assert_as_whole(turn(" bu", after=with_image), f"{START} {mark} be bo{mark} bu", FIRST, SECOND)
    assert_as_whole(turn(f"{mark} da", THIRD, after=with_text), f"{START} {mark} be bi{mark} da", FIRST, THIRD)


def test_an_offset_drops_the_images_after_it(turn, assert_as_whole, family):
    mark = image_text(family)
    start = f"{START} {mark} be"
    num_tokens = turn(start, FIRST)["meta_info"]["prompt_tokens"]
    root = turn(f"{start}{mark}", FIRST, SECOND)
    offset = num_tokens + (64 if family == "mllama" else 0)  # its second image comes before all text
    assert_as_whole(turn(" bi", after=root, offset=offset), f"{start} bi", FIRST)
    swapped = turn(mark, THIRD, after=root, offset=offset)
    assert_as_whole(turn(" bo", after=swapped), f"{start}{mark} bo", FIRST, THIRD)


def test_each_sample_has_the_image_though_its_pixels_are_sent_once(turn, assert_as_whole, family):
    text = f"{START} {image_text(family)} be"
    assert_as_whole(turn(" bi", after=turn(text, FIRST, n=3)[-1]), f"{text} bi", FIRST)


def test_no_offset_leaves_a_part_of_an_image(turn, family, vision_model):
    text = f"{image_text(family)} be"
    root = turn(text, FIRST)
    token_ids = reference_answer(vision_model(family), text, [FIRST], 1)[0]
    image_id = max(token_ids, key=token_ids.count)
    positions = range(64) if family == "mllama" else [index for index, each in enumerate(token_ids) if each == image_id]
    for offset in range(positions[0] + 1, positions[-1] + 1):
        assert turn(" bi", after=root, offset=offset)["error"]["message"].startswith("session_params.offset: cuts")
    assert "error" not in turn(" bi", after=root, offset=positions[-1] + 1)


def test_a_turns_images_must_match_its_tokens_and_fit_beside_the_earlier_ones(turn, family):
    mark = image_text(family)
    root = turn(f"{mark} be", FIRST)
    for reply in (turn(" bi", SECOND, after=root), turn(mark, after=root)):
        assert "has the image token" in reply["error"]["message"]
    refusal = turn(mark, THIRD, after=turn(mark, SECOND, after=root))["error"]["message"]
    assert refusal.endswith("a prompt may have 2 images, and the session's earlier turns have 2")
