"""Copies of KV run on streams of their own."""

import contextlib
from collections.abc import Iterator

import torch


@contextlib.contextmanager
def beside_the_steps(stream: torch.cuda.Stream | None) -> Iterator[None]:
    """Run copies that neither wait for the steps in flight nor hold them up, and are done on leaving."""
    if stream is None:
        yield
        return
    torch.cuda.set_device(stream.device)  # a new thread is on the first GPU, and would open a context there
    try:
        with torch.cuda.stream(stream):
            yield
    finally:
        stream.synchronize()
