"""An engine's entry point, for workers in which some ranks misbehave. RANK_FAULTS maps ranks to what is wrong."""

import json
import os
import sys
import threading
from unittest import mock

from splitserve.engine import main
from splitserve.errors import StartupError

STEP = "splitserve.runner.ranks.follower.Follower._step"


def hang(*arguments):
    threading.Event().wait()


def refuse_once(*arguments):
    FAULTS["cannot wake at first"].stop()
    raise StartupError("the memory is taken")


FAULTS = {
    "cannot wake at first": mock.patch("splitserve.runner.memory_saver.MemorySaver.resume", refuse_once),
    "loads for ever": mock.patch("splitserve.loading.checkpoint.Checkpoint.load", hang),
    "hangs in a step": mock.patch(STEP, hang),
    "fails in a step": mock.patch(STEP, side_effect=MemoryError("no room")),
    "has room for 20 pages": mock.patch("splitserve.runner.builder.pool_bytes", return_value=20 * 1024),
}


class FaultyLife(main.Life):
    def run(self):
        if fault := json.loads(os.environ["RANK_FAULTS"]).get(str(self._launch.rank)):
            FAULTS[fault].start()
        super().run()


if __name__ == "__main__":
    main.Life = FaultyLife
    main.main(int(sys.argv[1]))
