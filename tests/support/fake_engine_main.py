"""The real engine process around the fake runner: it starts in a moment, and a test can hold its steps back.

Its "model" is a folder. While that has a file `gate`, no more steps run than the number in it, and the folder's name
is the KV fingerprint.
"""

import sys
import time
import types
from pathlib import Path

from fake_runner import FakeRunner, fake_capacity, fake_model
from splitserve.engine.main import main


class GatedRunner(FakeRunner):
    def __init__(self, capacity, gate):
        super().__init__(capacity)
        self._gate = gate
        self._num_steps = 0

    def run_next(self):
        while self._is_held():
            time.sleep(0.01)
        self._num_steps += 1
        super().run_next()

    def _is_held(self):
        try:
            return self._num_steps >= int(self._gate.read_text())
        except FileNotFoundError:
            return False


def start_runner(model, options, limits):
    folder, num_pages = Path(model.model_path), (options.max_total_tokens or 4096) // options.page_size
    capacity = fake_capacity(
        (num_pages, num_pages + 3), options.page_size, limits.max_running_requests, limits.chunked_prefill_size
    )
    runner = GatedRunner(capacity, folder / "gate")
    return types.SimpleNamespace(runner=runner, page_memory=runner, model=fake_model(folder.name), tokenizer_files={})


if __name__ == "__main__":
    sys.modules["splitserve.runner.startup"] = types.SimpleNamespace(start_runner=start_runner, StartedRunner=object)
    main(int(sys.argv[1]))
