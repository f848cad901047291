"""Runs a `splitserve` command that cannot outlive `up`. Usage: python -m ...tether STATE_FOLDER COMMAND...

`up` holds the other end of this process's standard input. However `up` dies, the kernel closes it.
"""

import os
import shutil
import signal
import sys
import threading
import time

from splitserve_operator.cli import main

_GRACE_S = 2.0


def _die_with_parent(state_folder: str) -> None:
    while os.read(0, 1):
        pass
    shutil.rmtree(state_folder, ignore_errors=True)  # it holds the secret, and `up` can no longer remove it
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(_GRACE_S)
    os.killpg(0, signal.SIGKILL)


if __name__ == "__main__":
    threading.Thread(target=_die_with_parent, args=(sys.argv.pop(1),), daemon=True).start()
    main()
