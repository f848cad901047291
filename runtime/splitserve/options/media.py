"""Reads the options about images that are more than a number."""

from typing import Annotated, Any, TypeVar
from urllib.parse import urlsplit

import msgspec

from splitserve.errors import OptionError

Settings = TypeVar("Settings")

DEFAULT_PORTS = (80, 443)


class _Processing(msgspec.Struct):
    image: dict[str, Any] = {}


class _Limits(msgspec.Struct):
    image: Annotated[int, msgspec.Meta(ge=0)] | None = None


def allowed_places(hosts: tuple[str, ...]) -> set[tuple[str, int]]:
    """Each host of `--allowed-media-hosts` with each of its ports."""
    places = set()
    for host in hosts:
        try:
            parts = urlsplit(f"//{host}")
            if not parts.hostname or parts.netloc != host or set("@*") & set(host):
                raise ValueError
            name = parts.hostname.encode("idna").decode()
            places |= {(name, port) for port in ([parts.port] if parts.port else DEFAULT_PORTS)}
        except ValueError:
            raise OptionError(f"--allowed-media-hosts: {host!r} is not like HOST or HOST:PORT") from None
    return places


def image_settings(mm_process_config: str) -> dict[str, Any]:
    return _read("--mm-process-config", mm_process_config, _Processing).image


def max_images(limit_mm_data_per_request: str) -> int | None:
    return _read("--limit-mm-data-per-request", limit_mm_data_per_request, _Limits).image


def check_media_options(hosts: tuple[str, ...], mm_process_config: str, limit_mm_data_per_request: str) -> None:
    allowed_places(hosts)
    image_settings(mm_process_config)
    max_images(limit_mm_data_per_request)


def _read(flag: str, text: str, settings_type: type[Settings]) -> Settings:
    """SGLang's scripts give `video` and `audio` too, which no request here can have."""
    try:
        if unknown := msgspec.json.decode(text, type=dict[str, Any]).keys() - {"image", "video", "audio"}:
            raise OptionError(f'{flag}: {min(unknown)!r} is no kind of media; write it as {{"image": ...}}')
        return msgspec.json.decode(text, type=settings_type)
    except msgspec.DecodeError as error:
        raise OptionError(f"{flag}: {error}") from None
