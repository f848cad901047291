import asyncio
import re
from pathlib import Path
from types import SimpleNamespace

from fastapi.openapi.utils import get_openapi

from splitserve.api.access import AccessRules
from splitserve.api.app import build_app
from splitserve.launch.sites import WorkerSite
from splitserve.options import ServeOptions, from_mapping

DOCS = Path(__file__).parents[2] / "docs"


def test_every_route_is_in_a_table_of_the_manual(recwarn):
    async def served_paths():
        listener = SimpleNamespace(url="http://here:1", is_loopback=True)
        site = WorkerSite(listener, None, from_mapping(ServeOptions, {"model": "m", "skip_tokenizer_init": True}))
        app = build_app(site.frontend, site.probes, AccessRules(None, None, True), site.routes, None)
        await site.frontend.close()
        return get_openapi(title="-", version="-", routes=app.routes)["paths"]

    served = {re.sub(r"\{.*?\}", "{}", path) for path in asyncio.run(served_paths())}
    rows = [line for page in DOCS.glob("*.md") for line in page.read_text().splitlines() if line.startswith("| `")]
    listed = {re.sub(r"\{.*?\}", "{}", path) for row in rows for path in re.findall(r"(/[^\s`]*)`", row.split("|")[1])}
    assert {"/generate", "/engines", "/v1/models/{}"} <= served
    assert served - listed == set()
