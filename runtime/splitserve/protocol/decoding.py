"""All that msgspec raises for bytes that hold no value of the type asked for."""

import msgspec

UNREADABLE = (msgspec.DecodeError, UnicodeDecodeError, RecursionError)
