"""Gives each image its tokens in a prompt."""

from collections.abc import Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from splitserve.frontend.errors import BadRequestError
from splitserve.protocol.calls import History
from splitserve.protocol.info import VisionInfo
from splitserve.protocol.requests import MAX_PIXEL_BYTES, Picture, count_pixel_bytes
from splitserve.scheduler.pictures import find_flaw, text_start


@dataclass(frozen=True)
class ProcessedImage:
    pictures: list[Picture]  # with no positions yet
    token_ids: list[int] | None  # that stand for it in a prompt; None if writing them takes the missing tokenizer

    @property
    def num_bytes(self) -> int:
        return count_pixel_bytes(self.pictures)


def place_images(
    field: str, prompt_ids: list[int], images: Sequence[ProcessedImage], vision: VisionInfo
) -> tuple[list[int], list[Picture]]:
    """The prompt has one image token for each image, or already all of them, as processors write it.

    Pictures that the model attends to across get their tokens before the prompt, which stays as it is.
    """
    pictures = [
        replace(picture, is_further_tile=index > 0) for image in images for index, picture in enumerate(image.pictures)
    ]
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
    return _checked(field, prompt_ids, placed, vision)


def place_after(
    history: History, field: str, new_ids: list[int], images: Sequence[ProcessedImage], vision: VisionInfo
) -> tuple[list[int], list[Picture]]:
    """The whole prompt of a session's turn. `images` are those of `new_ids`."""
    new_ids, pictures = place_images(field, new_ids, images, vision)
    if vision.max_tiles:
        text_ids = history.token_ids[text_start(history.pictures) :] + new_ids[text_start(pictures) :]
        every_image = [ProcessedImage([picture], None) for picture in _shown_in(history, vision) + pictures]
        return place_images(field, text_ids, every_image, vision)
    shifted = [replace(picture, position=len(history.token_ids) + picture.position) for picture in pictures]
    return _checked(field, history.token_ids + new_ids, history.pictures + shifted, vision)


def count_images(history: History, vision: VisionInfo) -> int:
    return sum(not picture.is_further_tile for picture in _shown_in(history, vision))


def _shown_in(history: History, vision: VisionInfo) -> list[Picture]:
    """Where pictures come before all text, a cut can leave one without the token that stands for it there."""
    if not vision.max_tiles:
        return history.pictures
    return history.pictures[: history.token_ids[text_start(history.pictures) :].count(vision.image_token_id)]


def _checked(
    field: str, prompt_ids: list[int], pictures: list[Picture], vision: VisionInfo
) -> tuple[list[int], list[Picture]]:
    if (num_bytes := count_pixel_bytes(pictures)) > MAX_PIXEL_BYTES:
        raise BadRequestError(field, f"its images take {num_bytes} bytes once resized, and may take {MAX_PIXEL_BYTES}")
    if pictures and (flaw := find_flaw(pictures, len(prompt_ids), vision)):
        raise BadRequestError(field, f"its images do not suit the model: {flaw}")
    return prompt_ids, pictures


def _expanded(field: str, prompt_ids: list[int], images: Sequence[ProcessedImage], image_token_id: int) -> list[int]:
    expanded, start = [], 0
    for image in images:
        if image.token_ids is None:
            raise BadRequestError(field, "with --skip-tokenizer-init, it must have all the tokens of each image")
        mark = prompt_ids.index(image_token_id, start)
        expanded += prompt_ids[start:mark] + image.token_ids
        start = mark + 1
    return expanded + prompt_ids[start:]
