"""Why an image cannot be used."""


class ImageError(Exception):
    """Whoever catches it knows the field to blame."""


def too_large(max_bytes: int) -> ImageError:
    return ImageError(f"the file is larger than --max-image-bytes, which is {max_bytes}")
