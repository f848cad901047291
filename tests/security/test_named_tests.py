import re
from pathlib import Path

ROOT = Path(__file__).parents[2]


def test_every_test_that_the_security_page_names_exists():
    named = set(re.findall(r"`(test_\w+)`", (ROOT / "docs/security.md").read_text()))
    sources = [path.read_text() for folder in ("tests", "e2e") for path in (ROOT / folder).rglob("test_*.py")]
    assert named
    assert named - set(re.findall(r"^def (test_\w+)", "\n".join(sources), re.MULTILINE)) == set()
