"""Reads a request's JSON body within a size limit, and the arguments in its query string."""

import json
import math
from typing import Any

import msgspec
import numpy as np
from starlette.requests import ClientDisconnect, Request

from splitserve.frontend.errors import BadRequestError, RequestError
from splitserve.protocol.decoding import UNREADABLE

MAX_BODY_BYTES = 32 * 2**20
MAX_BODY_PARTS = 2**19  # lists, objects and strings; a body full of tiny lists would take seconds and gigabytes
MAX_BODY_COMMAS = 2**22  # outside of strings; each list is checked item by item, while every stream waits
MAX_SEARCHED_BYTES = 2**20  # the search for a bad value is slow, and every stream waits for it
MAX_ANSWERS = 4096  # prompts times samples

GET_OR_POST = ["GET", "POST"]  # the methods of most routes that use `read_arguments`

_NOT_COUNTED = bytes(set(range(256)) - set(b'"[{,'))


async def read_json_object(request: Request) -> dict[str, Any]:
    body = await _read_body(request)
    num_parts, num_commas = count_parts(body) if len(body) > MAX_BODY_PARTS else (0, 0)
    if num_parts > MAX_BODY_PARTS:
        raise RequestError(413, f"the body has {num_parts} lists, objects and strings, and may have {MAX_BODY_PARTS}")
    if num_commas >= MAX_BODY_COMMAS:
        raise RequestError(413, f"the body has over {num_commas} values, and may have {MAX_BODY_COMMAS}")
    try:
        values = msgspec.json.decode(body)
    except UNREADABLE as error:
        raise _blame_field(body) or BadRequestError(None, f"the body is not valid JSON: {error}") from None
    if not isinstance(values, dict):
        raise BadRequestError(None, "the body must be a JSON object")
    return values


async def read_arguments(request: Request) -> dict[str, Any]:
    """The query string's, and over those the body's, if there is one."""
    has_body = request.headers.get("content-length", "0") != "0" or "transfer-encoding" in request.headers
    return dict(request.query_params) | (await read_json_object(request) if has_body else {})


def count_parts(body: bytes | bytearray) -> tuple[int, int]:
    """The lists, objects and strings of a JSON text, keys included, and the commas between values. It makes none."""
    unescaped = body.replace(b"\\\\", b"").replace(b'\\"', b"")
    marks = np.frombuffer(unescaped.translate(None, _NOT_COUNTED), np.uint8)
    is_outside = ~np.logical_xor.accumulate(marks == ord('"'))  # a string's closing quote is all that remains of it
    num_commas = int(np.count_nonzero(is_outside & (marks == ord(","))))
    return int(np.count_nonzero(is_outside)) - num_commas, num_commas


async def _read_body(request: Request) -> bytearray:
    too_large = RequestError(413, f"the body is larger than the limit of {MAX_BODY_BYTES} bytes")
    if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise too_large
    body = bytearray()
    try:
        async for chunk in request.stream():
            body += chunk
            if len(body) > MAX_BODY_BYTES:
                raise too_large
    except ClientDisconnect:
        raise BadRequestError(None, "the body ended early") from None
    return body


def _blame_field(body: bytearray) -> BadRequestError | None:
    """Python's own JSON allows NaN and lone surrogates. So clients send them, and it can tell us where they are."""
    if len(body) > MAX_SEARCHED_BYTES:
        return None
    try:
        return _find_flaw(json.loads(body), "")
    except (ValueError, RecursionError):
        return None


def _find_flaw(value: object, path: str) -> BadRequestError | None:
    match value:
        case float() if not math.isfinite(value):
            return BadRequestError(path, f"{value} is not a finite number")
        case str() if _printable(value) != value:
            return BadRequestError(path, "holds a lone surrogate, which is not text")
        case dict():
            flaws = (_find_flaw(item, f"{path}.{_printable(key[:64])}".lstrip(".")) for key, item in value.items())
        case list():
            flaws = (
                _find_flaw(item, f"{path}[{index}]") for index, item in enumerate(value) if not isinstance(item, int)
            )
        case _:
            return None
    return next(filter(None, flaws), None)


def _printable(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()
