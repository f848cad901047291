"""A mistake in a resource, and where in it the mistake is."""

from splitserve.errors import StartupError

FieldPath = tuple[str | int, ...]


class InvalidResource(StartupError):
    def __init__(self, path: FieldPath, problem: str) -> None:
        dotted = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in path)
        super().__init__(f"{dotted.removeprefix('.')}: {problem}")
        self.path = path
