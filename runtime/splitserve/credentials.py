"""Hides the credentials that other libraries quote in their errors."""

import re

HIDDEN = "(hidden)"
_CREDENTIALS = re.compile(
    r"(?<=://)[^/\s@]+(?=@)|(?<=Bearer )\S+|\bhf_[A-Za-z0-9]{20,}|(?<=[?&]X-Amz-Signature=)\w+"
    r"|(?<=header value )b?(['\"]).*\1"
)


def hide_credentials(text: str) -> str:
    return _CREDENTIALS.sub(HIDDEN, text)
