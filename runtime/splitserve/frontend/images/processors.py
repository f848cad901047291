"""Resizes an image as its model expects, with transformers' processors for Pillow.

Pixels stay bytes, which are a quarter of what floats would be on the wire. The engine scales them.
"""

import hashlib
import json
from collections.abc import Mapping
from typing import Any

import msgspec
import numpy as np
import numpy.typing as npt
from PIL import Image

from splitserve.errors import StartupError
from splitserve.frontend.images.prompt import ProcessedImage
from splitserve.frontend.tokenizer import Tokenizer
from splitserve.options.media import image_settings
from splitserve.protocol.info import ModelInfo, VisionInfo
from splitserve.protocol.messages import FrontendBundle
from splitserve.protocol.requests import Picture
from splitserve.scheduler.pictures import find_flaw

LOW_DETAIL_PIXELS = 512 * 512

_ONLY_RESIZE = {"do_convert_rgb": True, "do_rescale": False, "do_normalize": False}


class ImageProcessor:
    """Several threads may use it at once."""

    def __init__(self, pretrained: Any, vision: VisionInfo, tokenizer: Tokenizer | None) -> None:
        self._pretrained, self._vision, self._tokenizer = pretrained, vision, tokenizer
        mean, deviation = (pretrained.image_mean, pretrained.image_std) if pretrained.do_normalize else (0.0, 1.0)
        scales = np.ones(3) / deviation
        self._gains = tuple((scales * (pretrained.rescale_factor if pretrained.do_rescale else 1)).tolist())
        self._offsets = tuple((-scales * mean).tolist())

    def process(self, image: Image.Image, *, is_low_detail: bool) -> ProcessedImage:
        raise NotImplementedError

    def _picture(self, pixels: npt.NDArray[Any]) -> Picture:
        """Of [channel, y, x]."""
        rows, columns = (side // self._vision.token_side for side in pixels.shape[1:])
        content = pixels.astype(np.uint8, copy=False).tobytes()
        fields: dict[str, Any] = {"rows": rows, "columns": columns, "gains": self._gains, "offsets": self._offsets}
        if self._vision.max_tiles:
            fields["num_positions"] = self._vision.max_picture_tokens
        digest = hashlib.sha256(msgspec.msgpack.encode(fields))
        digest.update(content)
        return Picture(position=0, pixels=content, digest=digest.digest(), **fields)


class TileProcessor(ImageProcessor):
    """For Idefics3: labelled tiles, then the whole image as one more."""

    def process(self, image: Image.Image, *, is_low_detail: bool) -> ProcessedImage:
        splits = self._pretrained.do_image_splitting and not is_low_detail
        result = self._pretrained(
            [[image]], **_ONLY_RESIZE, do_pad=False, do_image_splitting=splits, return_row_col_info=True
        )
        tiles = [self._picture(tile) for tile in result["pixel_values"][0]]
        if self._tokenizer is None:
            return ProcessedImage(tiles, None)
        rows, columns = range(1, result["rows"][0][0] + 1), range(1, result["cols"][0][0] + 1)
        fence, tile = "<fake_token_around_image>", "<image>" * tiles[0].num_tokens
        grid = "".join("".join(f"{fence}<row_{y}_col_{x}>{tile}" for x in columns) + "\n" for y in rows)
        text = (grid and grid + "\n") + f"{fence}<global-img>{tile}{fence}"
        return ProcessedImage(tiles, self._tokenizer.encode(text, "image_data", len(text), add_special_tokens=False))


class WholeImageProcessor(ImageProcessor):
    """For Qwen-VL: one picture, whose sides are multiples of a token's."""

    def process(self, image: Image.Image, *, is_low_detail: bool) -> ProcessedImage:
        size, side = self._pretrained.size, self._vision.token_side
        most = min(size["longest_edge"], self._vision.max_picture_tokens * side**2)
        most = min(most, LOW_DETAIL_PIXELS) if is_low_detail else most
        # A small image's sides are rounded up, which must not take it past our own limit.
        least = min(size["shortest_edge"], most // 2) if most < size["longest_edge"] else size["shortest_edge"]
        bounds = {"shortest_edge": least, "longest_edge": most}
        # With one patch for each token, the patches are easily put together again.
        result = self._pretrained(
            [image], **_ONLY_RESIZE, do_resize=True, size=bounds, patch_size=side, merge_size=1, temporal_patch_size=1
        )
        _, rows, columns = result["image_grid_thw"][0]
        patches = result["pixel_values"].astype(np.uint8).reshape(rows, columns, 3, side, side)
        picture = self._picture(patches.transpose(2, 0, 3, 1, 4).reshape(3, rows * side, columns * side))
        return ProcessedImage([picture], [self._vision.image_token_id] * picture.num_tokens)


class CanvasProcessor(ImageProcessor):
    """For Mllama: one picture of whole tiles, in whose corner the image lies."""

    def __init__(self, pretrained: Any, vision: VisionInfo, tokenizer: Tokenizer | None) -> None:
        super().__init__(pretrained, vision, tokenizer)
        if pretrained.size["height"] != vision.token_side or pretrained.max_image_tiles > vision.max_tiles:
            raise ValueError(f"the model takes up to {vision.max_tiles} tiles, with sides of {vision.token_side}")

    def process(self, image: Image.Image, *, is_low_detail: bool) -> ProcessedImage:
        max_tiles, side = 1 if is_low_detail else self._pretrained.max_image_tiles, self._vision.token_side
        result = self._pretrained([[image]], **_ONLY_RESIZE, max_image_tiles=max_tiles)
        grids = msgspec.structs.replace(self._vision, max_tiles=max_tiles).tile_grids
        rows, columns = grids[result["aspect_ratio_ids"][0][0] - 1]
        tiles = result["pixel_values"][0][0][: rows * columns].reshape(rows, columns, 3, side, side)
        picture = self._picture(tiles.transpose(2, 0, 3, 1, 4).reshape(3, rows * side, columns * side))
        return ProcessedImage([picture], [self._vision.image_token_id])


def load_processor(bundle: FrontendBundle, model: ModelInfo, tokenizer: Tokenizer | None) -> ImageProcessor:
    assert model.vision is not None
    processor_type, pretrained_type = _types_for(model.model_type)
    overrides = image_settings(bundle.options.mm_process_config)
    if unknown := overrides.keys() - pretrained_type.valid_kwargs.__annotations__.keys():
        raise StartupError(f"--mm-process-config: the model's image processor has no setting {min(unknown)!r}")
    try:
        settings = _stored_settings(bundle.files) | overrides
        if "size" in overrides:  # the older names would win
            settings = {key: value for key, value in settings.items() if key in overrides or "_pixels" not in key}
        processor = processor_type(pretrained_type(**settings), model.vision, tokenizer)
        trial = processor.process(Image.new("RGB", (64, 64)), is_low_detail=True).pictures[0]
    except Exception as error:  # transformers raises every kind for a bad setting
        raise StartupError(f"cannot load the image processor: {' '.join(str(error).split())[:200]}") from None
    if flaw := find_flaw([trial], trial.num_tokens + 1, model.vision):
        raise StartupError(f"the image processor's settings do not suit the model: {flaw}")
    return processor


def _types_for(model_type: str) -> tuple[type[ImageProcessor], Any]:
    match model_type:
        case "idefics3":
            from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil

            return TileProcessor, Idefics3ImageProcessorPil
        case "mllama":
            from transformers.models.mllama.image_processing_pil_mllama import MllamaImageProcessorPil

            return CanvasProcessor, MllamaImageProcessorPil
        case "qwen2_vl" | "qwen2_5_vl":
            from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil

            return WholeImageProcessor, Qwen2VLImageProcessorPil
    raise StartupError(f"this router has no image processor for {model_type}; upgrade it")


def _stored_settings(files: Mapping[str, bytes]) -> dict[str, Any]:
    """Newer checkpoints keep them in the first file."""
    settings: dict[str, Any] | None = json.loads(files.get("processor_config.json", "{}")).get("image_processor")
    if settings is None and "preprocessor_config.json" not in files:
        raise ValueError("the model has no preprocessor_config.json")
    return settings or json.loads(files["preprocessor_config.json"])
