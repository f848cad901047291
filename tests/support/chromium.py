"""The system's Chromium, driven by Playwright."""

import contextlib

from playwright.sync_api import expect, sync_playwright

from programs import find_program
from servers import PATIENCE_S

# It resolves no name, so it can reach loopback alone.
FLAGS = ["--disable-gpu", "--disable-quic", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]


@contextlib.contextmanager
def chromium():
    path = find_program("chromium")
    expect.set_options(timeout=1000 * PATIENCE_S)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=FLAGS, timeout=1000 * PATIENCE_S)
