"""The real engine process around the fake runner: it starts in a moment, and a test can hold its steps back.

Its "model" is a folder. While that has a file `gate`, no more steps run than the number in it, and the folder's name
is the KV fingerprint. A prompt that begins with `POISON` kills it.
"""

import os
import resource
import struct
import sys
import time
import types
from pathlib import Path

from msgspec.structs import replace

from fake_runner import POISON, FakeRunner, fake_capacity, fake_model
from splitserve.engine.main import main
from splitserve.errors import StartupError
from splitserve.protocol.calls import MemoryUsage


class GatedRunner(FakeRunner):
    def __init__(self, capacity, gate):
        super().__init__(capacity)
        self._gate = gate
        self._num_steps = 0
        self.seed_offset = 0
        self.released = frozenset()

    def submit(self, plan):
        for index, setup in enumerate(plan.setups):
            if list(setup.token_ids[: len(POISON)]) == POISON:
                os._exit(1)
            sampling = replace(setup.sampling, seed=setup.sampling.seed + self.seed_offset)
            plan.setups[index] = setup._replace(sampling=sampling)
        return super().submit(plan)

    def run_next(self):
        while self._is_held():
            time.sleep(0.01)
        assert not self.released
        self._num_steps += 1
        super().run_next()

    def _is_held(self):
        try:
            return self._num_steps >= int(self._gate.read_text())
        except FileNotFoundError:
            return False


class FakeWeights:
    """A checkpoint's name is its fingerprint, and a number that is added to every seed."""

    max_upload_bytes = 4096

    def __init__(self, runner):
        self._runner = runner

    def stage_from_disk(self, model_path):
        def install(info):
            self._runner.seed_offset = int(model_path)
            fingerprint = model_path if self._runner.seed_offset else "fake"
            return replace(info, model_fingerprint=fingerprint, kv_fingerprint=fingerprint)

        return install

    def stage_upload(self, file):
        """The number is the file's last value, in float32."""
        return self.stage_from_disk(str(int(struct.unpack("<f", file.read_bytes()[-4:])[0])))


class FakeSaver:
    """It spoils the pages that it releases. While the model's folder has a file `full`, it can change nothing."""

    def __init__(self, runner, folder):
        self.released = frozenset()
        self._runner, self._full = runner, folder / "full"

    def release(self, tags):
        self._change(self.released | set(tags))
        for pool in self._runner.pools if "kv_cache" in tags else ():
            pool[:] = -1

    def resume(self, tags):
        self._change(self.released - set(tags))

    def _change(self, released):
        if self._full.exists():
            raise StartupError("the memory is full")
        self.released = self._runner.released = released


def start_runner(model, options, limits, adapters, drafts, member, tiers):
    folder, num_pages = Path(model.model_path), (options.max_total_tokens or 4096) // options.page_size
    capacity = fake_capacity(
        (num_pages, num_pages + 3), options.page_size, limits.max_running_requests, limits.chunked_prefill_size
    )
    runner = GatedRunner(capacity, folder / "gate")
    return types.SimpleNamespace(
        runner=runner,
        page_memory=runner,
        model=replace(fake_model(folder.name), weight_version=model.weight_version),
        tokenizer_files={},
        weights=FakeWeights(runner),
        profiler=None,
        adapters=None,
        saver=FakeSaver(runner, folder) if options.enable_memory_saver else None,
        memory=MemoryUsage(),
    )


if __name__ == "__main__":
    if max_files := int(os.environ.get("FAKE_ENGINE_MAX_FILES", 0)):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max_files, max_files))
    sys.modules["splitserve.runner.startup"] = types.SimpleNamespace(start_runner=start_runner, StartedRunner=object)
    main(int(sys.argv[1]))
