"""A package that offers a logit processor, laid out as pip would install it."""

import os
from unittest import mock

SOURCE = """
from splitserve.guidance.plugin import LogitProcessor

class CountOn(LogitProcessor):
    def __init__(self, params, context):
        self.first_id, self.vocab_size = context.prompt_ids[-1] + params["step"], context.vocab_size
        self.step = params["step"]
        context.check_token_id("step", self.first_id)

    def __call__(self, logits, output_ids):
        logits[(output_ids[-1] + self.step) % self.vocab_size if output_ids else self.first_id] += 1000
"""


def install(folder, entry_point="count_on = counting:CountOn"):
    (folder / "counting.py").write_text(SOURCE)
    (info := folder / "counting-1.0.dist-info").mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: counting\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text(f"[splitserve.logit_processors]\n{entry_point}\n")
    return str(folder)


def installed_for_children(folder):
    """A context in which new processes find the package."""
    search_path = os.pathsep.join(filter(None, [install(folder), os.environ.get("PYTHONPATH")]))
    return mock.patch.dict(os.environ, PYTHONPATH=search_path)
