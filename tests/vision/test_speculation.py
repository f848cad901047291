import pytest

from drafting_engine import DraftingEngine, drafting, request
from splitserve.protocol.requests import Sampling
from tiny_models import write_tiny_model
from tiny_vision import noise_image
from vision_rig import VisionRig


@pytest.mark.parametrize("family", ["qwen2_vl", "mllama"])
def test_answers_about_images_stay_the_same_with_trees_of_drafts(vision_model, family, tmp_path):
    rig = VisionRig(vision_model(family), family)
    prompt_ids, pictures = rig.prompt("<|im_start|>ba be @ ka", [noise_image(72, 24)])
    sampling = Sampling(temperature=3)
    (expected,) = rig.generate([prompt_ids], 30, [{"pictures": pictures}], temperature=sampling.temperature)
    draft = write_tiny_model(tmp_path, vocab_size=rig.vocab_size)
    engine = DraftingEngine(rig.model_path, device="cpu", page_size=8, **drafting(draft, (3, 3, 8)))
    assert engine.ids([request(prompt_ids, 30, sampling, pictures=pictures)]) == [expected.token_ids]
    assert engine.drafts.num_accepted > 3
