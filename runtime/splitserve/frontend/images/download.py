"""Fetches a URL that a client chose, which must not become its way into the server's network."""

import asyncio
import socket
from typing import Any

import aiohttp
from yarl import URL

from splitserve.frontend.images.addresses import is_public
from splitserve.frontend.images.errors import ImageError, too_large
from splitserve.options import FrontendOptions
from splitserve.options.media import allowed_places
from splitserve.version import __version__

MAX_REDIRECTS = 5
REDIRECTS = (301, 302, 303, 307, 308)
HEADERS = {"accept": "image/*", "accept-encoding": "identity", "user-agent": f"splitserve/{__version__}"}
# Also for a name that has no address at all, or a client could find out which names the server's network has.
NOT_PUBLIC = "its host is unknown or not public, and is not among --allowed-media-hosts"


async def download(url: str, options: FrontendOptions) -> bytes:
    places = allowed_places(options.allowed_media_hosts)
    connector = aiohttp.TCPConnector(socket_factory=None if places else _public_socket, happy_eyeballs_delay=None)
    try:
        async with (
            aiohttp.ClientSession(
                connector=connector, headers=HEADERS, auto_decompress=False, timeout=aiohttp.ClientTimeout()
            ) as session,
            asyncio.timeout(options.image_fetch_timeout),
        ):
            return await _follow(session, URL(url), places, options.max_image_bytes)
    except TimeoutError:
        raise ImageError(f"it did not come within {options.image_fetch_timeout:g} s") from None
    except (aiohttp.ClientError, OSError) as error:
        if isinstance(error, aiohttp.ClientConnectorDNSError) and not places:
            raise ImageError(NOT_PUBLIC) from None
        raise ImageError(f"it could not be fetched ({type(error).__name__})") from None
    except ValueError:
        raise ImageError("its URL, or one that it redirects to, is not valid") from None


async def _follow(session: aiohttp.ClientSession, url: URL, places: set[tuple[str, int]], max_bytes: int) -> bytes:
    for _ in range(MAX_REDIRECTS + 1):
        if url.scheme not in ("http", "https"):
            raise ImageError("it redirects to a URL that is not HTTP")
        if places and (url.raw_host, url.port) not in places:
            raise ImageError(f"{str(url.raw_host)[:200]}:{url.port} is not among --allowed-media-hosts")
        async with session.get(url, allow_redirects=False) as response:
            if response.status not in REDIRECTS or "location" not in response.headers:
                return await _read(response, max_bytes)
            url = url.join(URL(response.headers["location"]))
    raise ImageError(f"it redirects more than {MAX_REDIRECTS} times")


async def _read(response: aiohttp.ClientResponse, max_bytes: int) -> bytes:
    if response.status != 200:
        raise ImageError(f"its host answered with the status {response.status}")
    body = bytearray()
    async for chunk in response.content.iter_any():
        body += chunk
        if max(len(body), response.content_length or 0) > max_bytes:
            raise too_large(max_bytes)
    return bytes(body)


def _public_socket(address_info: tuple[Any, ...]) -> socket.socket:
    """This sees the very address that is connected to, so a name cannot pass the check and then resolve elsewhere."""
    family, kind, protocol, _, address = address_info
    if not is_public(address[0]):
        raise ImageError(NOT_PUBLIC)
    return socket.socket(family, kind, protocol)
