"""Runs the vision encoder for a step, and says how much memory that takes."""

import math
from weakref import WeakKeyDictionary

import numpy as np
import torch
from msgspec.structs import replace

from splitserve.errors import StartupError
from splitserve.layers.grid_rotary import GridRotary
from splitserve.models.decoder import Decoder
from splitserve.models.vision import VisionDecoder
from splitserve.options import RunnerOptions
from splitserve.protocol.info import VisionInfo
from splitserve.protocol.prefixes import DIGEST_TOKENS
from splitserve.protocol.requests import Picture
from splitserve.runner.forward import Embeds
from splitserve.runner.grids import RowGrids
from splitserve.runner.layout import StepLayout
from splitserve.runner.staging import upload
from splitserve.scheduler.pictures import Encoding, PictureBudget, Placement
from splitserve.scheduler.step import Capacity, StepPlan

PIXEL_COPIES = 4  # in float32, on their way into the encoder


def vision_of(model: Decoder, options: RunnerOptions) -> VisionInfo | None:
    """What the model takes, within the user's limit."""
    vision = model.vision if isinstance(model, VisionDecoder) else None
    if vision and options.page_size < DIGEST_TOKENS:
        raise StartupError(f"--page-size: a model that takes images needs at least {DIGEST_TOKENS}, for their digests")
    if vision and vision.max_tiles and (num_tokens := vision.max_picture_tokens) % options.page_size:
        raise StartupError(f"--page-size: an image of this model takes {num_tokens} positions, which it must divide")
    if vision is None or options.max_image_tokens is None:
        return vision
    return replace(vision, max_picture_tokens=min(options.max_image_tokens, vision.max_picture_tokens))


class Vision:
    def __init__(self, model: VisionDecoder, capacity: Capacity) -> None:
        assert capacity.vision is not None
        self._model, self._info, self._max_step_tokens = model, capacity.vision, capacity.max_step_tokens
        self._dtype, self._device = model.embed_tokens.weight.dtype, model.embed_tokens.weight.device
        self._embeddings: WeakKeyDictionary[Encoding, torch.Tensor] = WeakKeyDictionary()
        rotary = next((each for each in model.children() if isinstance(each, GridRotary)), None)
        self.grids = RowGrids(rotary, capacity.num_rows, self._device) if rotary else None

    def prepare(self, plan: StepPlan, layout: StepLayout) -> list[Embeds]:
        if self.grids:
            self.grids.update(plan.setups)
        embeds = []
        for placement in plan.placements:
            item, offset = placement.item, placement.offset
            first_token = int(layout.token_ends[layout.entry_of_item[item]]) - plan.num_new_tokens[item] + offset
            embeds.append(Embeds(first_token, self.embeddings_of(placement)))
        return embeds

    def embeddings_of(self, placement: Placement) -> torch.Tensor:
        if placement.is_new:
            self._embeddings[placement.encoding] = self._encode(placement.picture)
        return self._embeddings[placement.encoding][placement.tokens.start : placement.tokens.stop]

    def peak_bytes(self) -> int:
        """Of the kept embeddings and the encoder's work on the largest picture: measured on a GPU, else estimated."""
        info, num_tokens = self._info, self._info.max_picture_tokens
        num_live_tokens = PictureBudget(info, self._max_step_tokens).max_live_tokens
        kept_bytes = num_live_tokens * max(info.max_tiles, 1) * self._model.shape.width * self._dtype.itemsize
        rows = 1 if info.max_tiles else math.isqrt(num_tokens)
        columns = info.max_tiles or -(-num_tokens // rows)
        num_pixel_bytes = 3 * info.pixels_for(rows) * info.pixels_for(columns)
        if self._device.type != "cuda":
            num_values = num_tokens * info.patches_per_token * self._model.values_per_patch
            return kept_bytes + (num_values + PIXEL_COPIES * num_pixel_bytes) * torch.float32.itemsize
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        resting_bytes = torch.cuda.memory_reserved()
        self._encode(Picture(position=0, rows=rows, columns=columns, pixels=bytes(num_pixel_bytes), digest=b""))
        return kept_bytes + torch.cuda.max_memory_reserved() - resting_bytes

    @torch.inference_mode()
    def _encode(self, picture: Picture) -> torch.Tensor:
        shape = 3, self._info.pixels_for(picture.rows), self._info.pixels_for(picture.columns)
        pixels = upload(np.frombuffer(picture.pixels, np.uint8).reshape(shape).copy(), self._device)
        gains, offsets = upload(np.array([picture.gains, picture.offsets], np.float32), self._device)[:, :, None, None]
        return self._model.encode((pixels * gains).add_(offsets).to(self._dtype))
