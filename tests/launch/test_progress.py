"""What a start shows of its progress, and what it and `--help` import."""

import contextlib
import logging
import os
import pty
import re
import subprocess
import sys

import pytest

from servers import PATIENCE_S, wait_until
from splitserve import progress
from splitserve.progress import stage, tracked

# It stays at 25% until the file that it is given exists.
HELD_STAGE = """
import os, sys, time
from splitserve.progress import stage
with stage("Loading [bold]", 4 << 30, in_bytes=True) as loading:
    loading.advance(1 << 30)
    print("a line of the log", file=sys.stderr)
    while not os.path.exists(sys.argv[1]):
        time.sleep(0.05)
"""
# The same as a child of `up`, in place of a worker.
UNDER_UP = f"""
import subprocess, sys
from splitserve_operator.local.launcher import _environment
from splitserve_operator.local.process import Process
popen = subprocess.Popen
subprocess.Popen = lambda _, **settings: popen([sys.executable, "-c", {HELD_STAGE!r}, sys.argv[1]], **settings)
Process("decode-0", ["serve"], _environment([], 1), 0, "")._forwarder.join()
"""
HEAVY = {"torch", "transformers", "matplotlib", "fastapi", "kopf", "kubernetes"}
SLOW = {"rich", "pydantic", "numpy", "aiohttp", "httpx", "zmq"}


def test_a_log_gets_a_line_each_interval_even_from_stuck_work_and_one_at_the_end(caplog, monkeypatch):
    caplog.set_level(logging.INFO, "splitserve.progress")
    monkeypatch.setattr(progress, "has_terminal", lambda: False)
    monkeypatch.setattr(progress, "LINE_INTERVAL_S", 1e6)
    assert list(tracked("Counting", range(1000))) == list(range(1000))
    assert [re.sub(r"[\d.]+", "N", line) for line in caplog.messages] == ["Counting took N s"]

    monkeypatch.setattr(progress, "LINE_INTERVAL_S", 0.01)
    with contextlib.suppress(KeyError), stage("Loading", 3 << 30, in_bytes=True) as loading:
        loading.advance(3 << 28)
        wait_until(lambda: caplog.text.count("Loading: 768.0 MiB of 3.00 GiB (25%)") > 1, "the line is repeated")
        raise KeyError
    assert "Loading took" not in caplog.text


@pytest.mark.parametrize(("program", "margin"), [(HELD_STAGE, ""), (UNDER_UP, "decode-0  | ")], ids=["serve", "up"])
def test_a_terminal_gets_a_bar_that_is_erased_in_the_end(program, margin, tmp_path):
    screen, terminal = pty.openpty()
    environment = os.environ | {"TERM": "xterm", "COLUMNS": "100", "PYTHONUTF8": "1"}
    with subprocess.Popen([sys.executable, "-c", program, tmp_path / "go"], stderr=terminal, env=environment) as child:
        os.close(terminal)
        shown = b""
        try:
            while b"(25%)" not in shown:
                shown += os.read(screen, 4096)
        finally:
            (tmp_path / "go").touch()
        with contextlib.suppress(OSError):  # how Linux tells of a terminal's end
            while data := os.read(screen, 4096):
                shown += data
        os.close(screen)
    assert child.returncode == 0
    text = re.sub(r"\x1b\[[\d;?]*\w", "", shown.decode())
    assert re.search(re.escape(f"{margin}Loading [bold] ━") + r".* 1\.00 GiB of 4\.00 GiB \(25%\)", text)
    assert f"{margin}a line of the log" in text
    assert progress.RELAY_MARK not in text
    assert b"\x1b[2K" in shown.rpartition(b"(25%)")[2]


@pytest.mark.parametrize(
    ("command", "banned"), [("", HEAVY | SLOW), ("serve", HEAVY), ("router", HEAVY), ("bench", HEAVY)]
)
def test_help_imports_no_heavy_library(command, banned):
    argv = [sys.executable, "-X", "importtime", "-m", "splitserve_operator", *command.split(), "--help"]
    result = subprocess.run(argv, capture_output=True, text=True, timeout=PATIENCE_S, check=True)
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "usage: splitserve" in result.stdout.lower()
    assert "typer" in imported
    assert not imported & banned


READ_A_CONFIG = """
import gc, os, sys
gc.disable()
import splitserve.engine.assembly
from splitserve.loading.config import read_config
from splitserve.loading.source import ModelSource
from splitserve.options import ModelOptions
read_config(ModelSource.open(sys.argv[1], None, None), ModelOptions(sys.argv[1]))
print(*sys.modules)
os._exit(0)
"""


def test_an_engine_starts_without_the_libraries_that_only_some_models_need(tiny_model):
    """They would nearly double the time of its imports, and warn of kernels that it never uses."""
    command = [sys.executable, "-u", "-c", READ_A_CONFIG, tiny_model]
    imported = subprocess.check_output(command, text=True, timeout=PATIENCE_S).split()
    heavy = {"torchao", "torch._dynamo", "transformers.modeling_utils", "transformers.activations", "redis"}
    assert (heavy | {"torch"}).intersection(imported) == {"torch"}
