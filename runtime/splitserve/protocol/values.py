"""The two kinds of struct that the engine protocol is made of. `messages.py` says how it may change."""

import msgspec


class Value(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """A part of a message."""


class Message(Value, frozen=True, kw_only=True, tag=True):
    """A whole frame. Its class name is its tag, so that name never changes."""
