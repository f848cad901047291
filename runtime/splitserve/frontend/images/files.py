"""From base64, a path or bytes to a decoded image. All of it blocks."""

import base64
import io
import itertools
import os
import re
import stat
from pathlib import Path
from urllib.parse import unquote, urlsplit

from PIL import Image, ImageOps, UnidentifiedImageError

from splitserve.frontend.images.errors import ImageError, too_large
from splitserve.options import FrontendOptions

FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP")  # of Pillow's others, some run programs
MAX_ASPECT_RATIO = 200  # resizing a longer strip takes far more memory than its pixels do
MAX_JPEG_SCANS = 100  # each is a pass over all pixels, and takes only a few bytes of the file. Encoders write about 10
MAX_PATH_CHARS = 4096  # resolving a path takes the square of its length

_SCHEME = re.compile(r"([a-z][a-z0-9+.-]{0,31}):", re.IGNORECASE)
_JPEG_IN_BASE64 = "/9j/"
_JPEG_SCAN = re.compile(rb"\xff\xda\x00[\x08\x0a\x0c\x0e]")  # its marker, and each length that its header can have


def scheme_of(source: object) -> str | None:
    return found[1].lower() if isinstance(source, str) and (found := _SCHEME.match(source)) else None


def open_image(source: str | bytes | Image.Image, options: FrontendOptions) -> Image.Image:
    """Upright, and of an animation the first frame."""
    content = _content_of(source, options) if isinstance(source, str) else source
    if isinstance(content, bytes) and len(content) > options.max_image_bytes:
        raise too_large(options.max_image_bytes)
    if isinstance(content, bytes) and content.startswith(b"\xff\xd8"):
        _check_scans(content)
    try:
        image = Image.open(io.BytesIO(content), formats=FORMATS) if isinstance(content, bytes) else content
        _check_size(*image.size, options.max_image_pixels)
        return ImageOps.exif_transpose(image)
    except ImageError:
        raise
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise ImageError(f"it has more than --max-image-pixels, which is {options.max_image_pixels}") from None
    except UnidentifiedImageError:
        raise ImageError(f"it is not an image in one of these formats: {', '.join(FORMATS)}") from None
    except Exception:  # Pillow raises every kind for a damaged file
        raise ImageError("the image is damaged, or cut short") from None


def _check_scans(jpeg: bytes) -> None:
    if any(itertools.islice(_JPEG_SCAN.finditer(jpeg), MAX_JPEG_SCANS, None)):
        raise ImageError(f"it is a JPEG of more than {MAX_JPEG_SCANS} scans, which would take too long to decode")


def _check_size(width: int, height: int, max_pixels: int) -> None:
    if width * height > max_pixels:
        raise ImageError(f"{width} by {height} pixels are more than --max-image-pixels, which is {max_pixels}")
    if not 0 < max(width, height) <= MAX_ASPECT_RATIO * min(width, height):
        raise ImageError(f"it has {width} by {height} pixels, and one side may be {MAX_ASPECT_RATIO} times the other")


def _content_of(source: str, options: FrontendOptions) -> bytes:
    match scheme_of(source):
        case "data":
            header, _, content = source.partition(",")
            if not header.lower().endswith(";base64"):
                raise ImageError("a data: URL must be like data:image/png;base64,...")
            return _from_base64(content)
        case "file":
            if not re.match(r"file:(//(localhost)?)?/(?!/)", source, re.IGNORECASE):
                raise ImageError("a file: URL must be like file:///folder/name.png")
            return _from_folder(unquote(urlsplit(source).path), options)
        case None if "." in source or (source.startswith("/") and not source.startswith(_JPEG_IN_BASE64)):
            return _from_folder(source, options)
        case None:
            return _from_base64(source)
        case scheme:
            raise ImageError(f"{scheme}: URLs are not supported; these are: http, https, data, file")


def _from_base64(text: str) -> bytes:
    try:
        return base64.b64decode(text.replace("\n", "").replace("\r", ""), validate=True)
    except ValueError:
        raise ImageError("it is not valid base64") from None


def _from_folder(name: str, options: FrontendOptions) -> bytes:
    if options.allowed_local_media_path is None:
        raise ImageError("the server's files may not be named, unless it runs with --allowed-local-media-path")
    # One answer for all failures, so that it tells nothing of what is outside.
    refusal = ImageError("it is not a readable file within --allowed-local-media-path")
    if len(name) > MAX_PATH_CHARS:
        raise refusal
    try:
        folder = Path(options.allowed_local_media_path).expanduser().resolve()
        if not (path := (folder / name).resolve()).is_relative_to(folder):
            raise refusal
        with open(path, "rb", opener=lambda path, flags: os.open(path, flags | os.O_NONBLOCK | os.O_NOFOLLOW)) as file:
            if not stat.S_ISREG(os.fstat(file.fileno()).st_mode):
                raise refusal
            return file.read(options.max_image_bytes + 1)
    except (OSError, ValueError, RuntimeError):
        raise refusal from None
