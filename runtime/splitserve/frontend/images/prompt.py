"""Gives each image its tokens in a prompt."""

from collections.abc import Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from splitserve.frontend.errors import BadRequestError
from splitserve.protocol.info import VisionInfo
from splitserve.protocol.requests import Picture
from splitserve.scheduler.pictures import find_flaw

MAX_PIXEL_BYTES = 96 * 2**20  # of one prompt, which has to fit an engine's frame


@dataclass(frozen=True)
class ProcessedImage:
    pictures: list[Picture]  # with no positions yet
    token_ids: list[int] | None  # that stand for it in a prompt; None if writing them takes the missing tokenizer

    @property
    def num_bytes(self) -> int:
        return sum(len(picture.pixels) for picture in self.pictures)


def place_images(
    field: str, prompt_ids: list[int], images: Sequence[ProcessedImage], vision: VisionInfo
) -> tuple[list[int], list[Picture]]:
    """The prompt has one image token for each image, or already all of them, as processors write it.

    Pictures that the model attends to across get their tokens before the prompt, which stays as it is.
    """
    if (num_bytes := sum(image.num_bytes for image in images)) > MAX_PIXEL_BYTES:
        raise BadRequestError(field, f"its images take {num_bytes} bytes once resized, and may take {MAX_PIXEL_BYTES}")
    pictures = [picture for image in images for picture in image.pictures]
    num_marks, num_tokens = prompt_ids.count(vision.image_token_id), sum(picture.num_tokens for picture in pictures)
    if num_marks == len(images) and vision.max_tiles:
        prompt_ids = [vision.image_token_id] * num_tokens + prompt_ids
    elif num_marks == len(images):
        prompt_ids = _expanded(field, prompt_ids, images, vision.image_token_id)
    elif num_marks != num_tokens + (len(images) if vision.max_tiles else 0):
        raise BadRequestError(
            field, f"has the image token (id {vision.image_token_id}) {num_marks} times, for {len(images)} images"
        )
    placed, end = [], 0
    for picture in pictures:
        start = prompt_ids.index(vision.image_token_id, end)
        end = start + picture.num_tokens
        if prompt_ids[start:end].count(vision.image_token_id) < picture.num_tokens:
            raise BadRequestError(field, f"must have {picture.num_tokens} image tokens in a row, from position {start}")
        placed.append(replace(picture, position=start))
    if flaw := find_flaw(placed, len(prompt_ids), vision):
        raise BadRequestError(field, f"its images do not suit the model: {flaw}")
    return prompt_ids, placed


def _expanded(field: str, prompt_ids: list[int], images: Sequence[ProcessedImage], image_token_id: int) -> list[int]:
    expanded, start = [], 0
    for image in images:
        if image.token_ids is None:
            raise BadRequestError(field, "with --skip-tokenizer-init, it must have all the tokens of each image")
        mark = prompt_ids.index(image_token_id, start)
        expanded += prompt_ids[start:mark] + image.token_ids
        start = mark + 1
    return expanded + prompt_ids[start:]
