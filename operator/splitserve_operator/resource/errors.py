"""A mistake in a resource, and where in it the mistake is."""

import difflib
from collections.abc import Iterable, Sequence

from splitserve.errors import StartupError

FieldPath = tuple[str | int, ...]


class InvalidResource(StartupError):
    def __init__(self, path: FieldPath, problem: str) -> None:
        dotted = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in path)
        super().__init__(f"{dotted.removeprefix('.')}: {problem}")
        self.path = path


def refuse_unknown_fields(fields: Iterable[str], known: Sequence[str], path: FieldPath) -> None:
    for field in fields:
        if field not in known:
            raise InvalidResource((*path, field), unknown_field(field, known))


def unknown_field(field: str, known: Sequence[str]) -> str:
    nearest = difflib.get_close_matches(field, known, n=1)
    return f"unknown field; did you mean {nearest[0]!r}?" if nearest else f"unknown field; expected {', '.join(known)}"
