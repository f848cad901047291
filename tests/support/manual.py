"""The manual's pages, and the examples in them."""

import re
import shlex
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "examples/README.md", *sorted((ROOT / "docs").glob("*.md"))]
FENCE = re.compile(r"^```(\w*)\n(.*?)^```", re.MULTILINE | re.DOTALL)


def blocks(language, pages=PAGES):
    return [text for page in pages for kind, text in FENCE.findall(page.read_text()) if kind == language]


def commands(pages=PAGES):
    """The words of each line of shell."""
    lines = (line for text in blocks("sh", pages) for line in text.replace("\\\n", " ").splitlines())
    return [words for line in lines if (words := shlex.split(line, comments=True))]
