"""torch's profiler, for an engine's loop."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import torch
from torch.profiler import ProfilerActivity

from splitserve.protocol.calls import RefusedError, StartProfile


class TorchProfiler:
    def __init__(self, device: torch.device) -> None:
        self._activities = {"CPU": ProfilerActivity.CPU}
        if device.type == "cuda":
            self._activities["GPU"] = ProfilerActivity.CUDA
        self._recording: torch.profiler.profile | None = None

    def check(self, settings: StartProfile) -> None:
        if not self._activities.keys() & settings.activities:
            raise RefusedError(f"activities: this engine can record only {' and '.join(self._activities)}")

    def start(self, settings: StartProfile) -> None:
        with _as_refusal():
            self._recording = torch.profiler.profile(
                activities=[activity for name, activity in self._activities.items() if name in settings.activities],
                with_stack=settings.with_stack,
                record_shapes=settings.record_shapes,
            )
            self._recording.start()

    def stop(self, path: Path) -> None:
        """Waits for the device, so the trace has all of the steps that were submitted."""
        recording, self._recording = self._recording, None
        assert recording is not None
        with _as_refusal():
            recording.stop()
            draft = path.with_name(f".{path.name}")  # callers watch for the file, and must not find half of it
            recording.export_chrome_trace(str(draft))
            draft.replace(path)


@contextlib.contextmanager
def _as_refusal() -> Iterator[None]:
    try:
        yield
    except (RuntimeError, OSError, ValueError, MemoryError) as error:
        raise RefusedError(f"the profiler failed: {error}", 500) from None
