"""The real image processor before the real scheduler and runner."""

from pathlib import Path
from types import SimpleNamespace

from logit_rig import LogitRig, worst_error
from splitserve.frontend.images.processors import load_processor
from splitserve.frontend.images.prompt import place_images
from splitserve.frontend.tokenizer import Tokenizer
from splitserve.options import FrontendOptions
from splitserve.protocol.messages import FrontendBundle
from splitserve.scheduler.pictures import text_start
from tiny_vision import image_text, reference_answer

NUM_TOKENS = 24


class VisionRig(LogitRig):
    def __init__(self, model_path, family, mm_process_config="{}", **settings):
        super().__init__(model_path, **{"device": "cpu", "page_size": 8, "max_total_tokens": 2048} | settings)
        self.model_path, self.family, self.vision = model_path, family, self.runner.capacity.vision
        files = {path.name: path.read_bytes() for path in Path(model_path).iterdir()}
        self.tokenizer = Tokenizer.from_files(files)
        bundle = FrontendBundle(options=FrontendOptions(mm_process_config=mm_process_config), files=files)
        self.processor = load_processor(bundle, SimpleNamespace(model_type=family, vision=self.vision), self.tokenizer)

    def prompt(self, text, images, is_low_detail=False):
        token_ids = self.tokenizer.encode(text.replace("@", image_text(self.family)), "text", 4096)
        processed = [self.processor.process(image, is_low_detail=is_low_detail) for image in images]
        return place_images("text", token_ids, processed, self.vision)

    def check(self, *cases, tolerance=1e-4):
        """Each case is a text with an @ for each image, and the images."""
        prompts, pictures = zip(*(self.prompt(*case) for case in cases), strict=True)
        answers = self.generate(prompts, NUM_TOKENS, [{"pictures": each} for each in pictures])
        for (text, images), prompt, own, answer in zip(cases, prompts, pictures, answers, strict=True):
            text = text.replace("@", image_text(self.family))
            prompt_ids, token_ids, logits = reference_answer(self.model_path, text, images, NUM_TOKENS)
            assert (prompt[text_start(own) :], answer.token_ids) == (prompt_ids, token_ids)
            assert worst_error([answer.logits[:, : logits.shape[1]].cpu()], [logits]) < tolerance
        return answers
