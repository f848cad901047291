"""An image as a client gave it."""

import os
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from splitserve.frontend.errors import BadRequestError
from splitserve.frontend.fields import per_prompt


@dataclass(frozen=True)
class GivenImage:
    field: str
    source: Any  # a URL, a path or base64; in a program also a file's bytes, or a Pillow image
    is_low_detail: bool = False


def read_image_data(value: object, num_prompts: int, *, is_batch: bool) -> list[tuple[GivenImage, ...]]:
    """The images of each prompt."""
    if value == []:
        value = None
    is_nested = isinstance(value, list) and any(isinstance(item, list) for item in value)
    if isinstance(value, list) and (is_batch or is_nested):
        each = per_prompt("image_data", value, num_prompts)
        return [_images(f"image_data[{index}]", item) for index, item in enumerate(each)]
    return [_images("image_data", value)] * num_prompts


def given_image(field: str, source: object, detail: object = None) -> GivenImage:
    """`source` may also be an object of `url` and `detail`."""
    if isinstance(source, Mapping):
        detail, source = source.get("detail", detail), source.get("url")
    if detail not in (None, "auto", "low", "high", "original"):
        raise BadRequestError(field, "its detail must be auto, low, high or original")
    if isinstance(source, os.PathLike):
        source = os.path.abspath(source)  # noqa: PTH100
    pillow = sys.modules.get("PIL.Image")
    if not (isinstance(source, str | bytes) or (pillow and isinstance(source, pillow.Image))):
        raise BadRequestError(field, "must be a URL, a data: URL, base64 or a path")
    return GivenImage(field, source, detail == "low")


def _images(field: str, value: object) -> tuple[GivenImage, ...]:
    if isinstance(value, list):
        return tuple(given_image(f"{field}[{index}]", item) for index, item in enumerate(value))
    return () if value is None else (given_image(field, value),)
