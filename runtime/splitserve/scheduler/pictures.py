"""Which pictures the vision encoder works on in a step, and whose embeddings the device keeps."""

from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from splitserve.protocol.info import VisionInfo
from splitserve.protocol.requests import Picture

MAX_PICTURES = 256  # of one request
MIN_KEPT_TOKENS = 16384
MAX_STEPS_IN_FLIGHT = 2
MAX_SCALED_PIXEL = 1e3


@dataclass(eq=False)
class Encoding:
    """Stands for a picture's embeddings. A runner keeps them as long as this object lives."""

    num_tokens: int
    last_step: int = 0


class Placement(NamedTuple):
    """Some of a step's tokens get their embeddings from a picture."""

    item: int  # within the plan
    offset: int  # of the first of them, among that item's new tokens
    picture: Picture
    tokens: range  # within the picture
    encoding: Encoding
    is_new: bool  # the encoder has to make it first


class PictureBudget:
    """A step may encode as many patches as it may compute tokens, and always one picture.

    Embeddings are kept by content, and those that have been unused for longest make room.
    """

    def __init__(self, vision: VisionInfo | None, max_step_tokens: int) -> None:
        self._max_new_tokens = max_step_tokens // vision.patches_per_token if vision else 0
        self._max_picture_tokens = vision.max_picture_tokens if vision else 0
        embeddings_per_token = max(vision.max_tiles, 1) if vision else 1
        self._max_kept_tokens = max(2 * self._max_picture_tokens, MIN_KEPT_TOKENS // embeddings_per_token)
        self._kept: OrderedDict[bytes, Encoding] = OrderedDict()
        self._num_kept_tokens = 0

    @property
    def max_live_tokens(self) -> int:
        """What a step drops lives on until the steps before it are done."""
        return self._max_kept_tokens + MAX_STEPS_IN_FLIGHT * max(self._max_new_tokens, self._max_picture_tokens)

    def place(
        self, pictures: Sequence[Picture], positions: range, step: int, item: int, placements: list[Placement]
    ) -> int:
        """Add to a step's `placements`. Returns how many of `positions` come before a picture that has to wait."""
        for picture in pictures:
            start = max(positions.start, picture.position)
            end = min(positions.stop, picture.position + picture.num_tokens)
            if start >= end:
                continue
            if is_new := picture.digest not in self._kept:
                if not (self._has_time_for(picture, placements) and self._make_room_for(picture, step)):
                    return start - positions.start
                self._kept[picture.digest] = Encoding(picture.num_tokens)
                self._num_kept_tokens += picture.num_tokens
            self._kept.move_to_end(picture.digest)
            encoding = self._kept[picture.digest]
            encoding.last_step = step
            tokens = range(start - picture.position, end - picture.position)
            placements.append(Placement(item, start - positions.start, picture, tokens, encoding, is_new))
        return len(positions)

    def flush(self) -> None:
        self._kept.clear()
        self._num_kept_tokens = 0

    def _has_time_for(self, picture: Picture, placements: Sequence[Placement]) -> bool:
        num_new_tokens = count_new_tokens(placements)
        return not num_new_tokens or num_new_tokens + picture.num_tokens <= self._max_new_tokens

    def _make_room_for(self, picture: Picture, step: int) -> bool:
        while self._num_kept_tokens + picture.num_tokens > self._max_kept_tokens:
            if next(iter(self._kept.values())).last_step == step:
                return False
            self._num_kept_tokens -= self._kept.popitem(last=False)[1].num_tokens
        return True


def count_new_tokens(placements: Sequence[Placement]) -> int:
    return sum(placement.picture.num_tokens for placement in placements if placement.is_new)


def text_start(pictures: Sequence[Picture]) -> int:
    """The positions before it only hold KV for cross-attention, so they have no logits."""
    return sum(picture.num_positions for picture in pictures)


def find_flaw(pictures: Sequence[Picture], num_prompt_tokens: int, vision: VisionInfo | None) -> str | None:
    """Why the encoder cannot take them, if it cannot."""
    if vision is None:
        return "this model takes no images"
    if len(pictures) > MAX_PICTURES:
        return f"there are {len(pictures)} images or tiles, and a request may have {MAX_PICTURES}"
    end = 0
    for picture in pictures:
        if not 0 < picture.num_tokens <= vision.max_picture_tokens:
            return f"one has {picture.num_tokens} tokens, and may have {vision.max_picture_tokens}"
        height, width = vision.pixels_for(picture.rows), vision.pixels_for(picture.columns)
        is_tile = picture.rows == picture.columns == vision.tile_side // vision.token_side
        if picture.rows < 0 or len(picture.pixels) != 3 * height * width or (vision.tile_side and not is_tile):
            return f"{len(picture.pixels)} bytes are not a picture of {picture.rows} by {picture.columns} tokens"
        if picture.num_positions != (vision.max_tiles and vision.max_picture_tokens):
            return f"one takes {picture.num_positions} positions for cross-attention, which is not this model's number"
        if vision.max_tiles and (picture.rows, picture.columns) not in vision.tile_grids:
            return f"one has {picture.rows} by {picture.columns} tiles, and may have {vision.max_tiles}"
        if vision.max_tiles and not end == picture.position < num_prompt_tokens - picture.num_tokens:
            return f"the one at position {picture.position} does not come before all text"
        if not all(abs(each) <= MAX_SCALED_PIXEL for each in picture.gains + picture.offsets):
            return f"the scaling of its pixels is not within ±{MAX_SCALED_PIXEL:g}"
        if not end <= picture.position <= num_prompt_tokens - picture.num_tokens:
            return f"the one at position {picture.position} overlaps another, or the end of the prompt"
        end = picture.position + picture.num_tokens
    return None
