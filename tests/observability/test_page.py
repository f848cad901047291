"""`/ui` in Chromium, on a real router whose workers are scripted."""

import contextlib
import re
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from playwright.sync_api import expect
from tokenizers import Tokenizer

from chromium import chromium
from scripted_service import Service
from servers import PATIENCE_S, wait_until
from splitserve.protocol.info import PoolingInfo
from splitserve.protocol.messages import Abort, CachedTokens
from splitserve.protocol.status import HandoffStatus

KEY = "open-sesame"
MARKUP = '<img src="x" onerror="document.title=1"><script>document.title=2</script> **a** &amp;'

# Each element that has text, and is too faint against the nearest background behind it by the WCAG's level AA.
FIND_FAINT_TEXT = """() => {
  const pixel = new OffscreenCanvas(1, 1).getContext("2d", { willReadFrequently: true });
  const rgba = (color) => {
    pixel.clearRect(0, 0, 1, 1);
    pixel.fillStyle = color;
    pixel.fillRect(0, 0, 1, 1);
    return [...pixel.getImageData(0, 0, 1, 1).data].map((value) => value / 255);
  };
  const linear = (value) => (value <= 0.04045 ? value / 12.92 : ((value + 0.055) / 1.055) ** 2.4);
  const light = ([r, g, b]) => 0.2126 * linear(r) + 0.7152 * linear(g) + 0.0722 * linear(b) + 0.05;
  const behind = (node) => {
    const color = rgba(getComputedStyle(node).backgroundColor);
    return color[3] ? color : behind(node.parentElement);
  };
  const hasText = (node) => node.checkVisibility() && [...node.childNodes].some((child) => child.data?.trim());
  const isFaint = (node) => {
    const ratio = light(rgba(getComputedStyle(node).color)) / light(behind(node));
    return Math.max(ratio, 1 / ratio) < 4.5;
  };
  return [...document.querySelectorAll("body *")].filter(hasText).filter(isFaint).map((node) => node.outerHTML);
}"""


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    with contextlib.ExitStack() as stack:
        browser = stack.enter_context(chromium())
        service = Service(tmp_path_factory.mktemp("service") / "service.json", stack, "--api-key", KEY)
        service.router.http.headers = {"authorization": f"Bearer {KEY}"}
        yield service, browser.new_page()
        assert "Traceback" not in service.router.log


@pytest.fixture
def service(shared):
    yield shared[0]
    shared[0].clear()


@pytest.fixture
def page(shared):
    """Newly loaded, and asking for the key."""
    service, page = shared
    page.set_default_timeout(1000 * PATIENCE_S)
    page.goto(service.router.url)
    yield page
    assert page.page_errors() == []
    assert not [message.text for message in page.console_messages() if "Content Security Policy" in message.text]
    page.evaluate("sessionStorage.clear()")


@pytest.fixture(scope="module")
def encode(tiny_model):
    tokenizer = Tokenizer.from_file(f"{tiny_model}/tokenizer.json")
    return lambda text: tokenizer.encode(text, add_special_tokens=False).ids


def unlock(page, key=KEY):
    page.get_by_label("API key").fill(key)
    page.get_by_role("button", name="Connect").click()


def ask(page, question):
    page.get_by_label("Message").fill(question)
    page.get_by_label("Message").press("Enter")


def emit_first(attempt, token_ids, laps_s, reason=None, **cached):
    output = attempt.output(token_ids, reason)
    output.laps_s, output.cached_tokens = laps_s, CachedTokens(**cached)
    attempt.emit_outputs([output])


def test_the_page_shows_nothing_without_the_key_and_loads_nothing_else(service, page):
    service.add(name="private-model")
    for method, path in [("GET", "/ui/state"), ("POST", "/ui/chat")]:
        assert httpx.request(method, service.router.url + path, trust_env=False).status_code == 401
    unlock(page, "wrong")
    expect(page.get_by_text("did not accept")).to_be_visible()
    assert "private-model" not in page.content()
    unlock(page)
    expect(page.get_by_role("banner")).to_contain_text("private-model")
    page.reload()
    expect(page.get_by_role("status")).to_have_text("serving")
    loaded = page.evaluate("performance.getEntriesByType('resource').map((entry) => entry.name)")
    assert set(loaded) == {f"{service.router.url}/ui/state"}


def test_workers_are_shown_by_role_and_revision_with_their_load(service, page):
    service.add("old", role="decode")
    service.add("old", role="prefill")
    worker = service.add("<b>new</b>", role="decode", dp_rank=1)
    handoffs = HandoffStatus(received_bytes={"tcp": 3 * 2**20})
    worker.status = {"num_running": 7, "num_queued": 2, "num_used_tokens": 1024, "handoffs": handoffs, "clock_s": 1}
    unlock(page)
    groups = ["Prefill.*revision old", "Decode.*revision <b>new</b>", "Decode.*revision old"]
    expect(page.get_by_role("heading", level=3)).to_have_text([re.compile(group) for group in groups])
    card = page.get_by_role("article").filter(has_text="decode-1")
    expect(card).to_contain_text(re.compile("running7queued2.*1,024 in use.*of 4.1K.*3 MiB received by tcp"))
    worker.status |= {"clock_s": 3, "num_generated_tokens": 500}
    expect(card).to_contain_text("tokens/s250")
    expect(page.get_by_role("figure").first).to_contain_text("peak 250")


def test_a_model_that_embeds_shows_its_prompts_and_has_no_chat(service, page):
    worker = service.add(pooling=PoolingInfo(size=1))
    worker.status = {"num_running": 7, "clock_s": 1}
    unlock(page)
    expect(page.get_by_role("article")).to_contain_text("running7")
    worker.status |= {"clock_s": 3, "num_prompt_tokens": 900}
    with ThreadPoolExecutor() as threads:
        reply = threads.submit(service.router.http.post, "/encode", json={"input_ids": [5, 6]})
        output = (attempt := worker.next_message()).output([], "length")
        output.vector = bytes(4)
        attempt.emit_outputs([output])
    assert reply.result().status_code == 200
    plots = [re.compile("Prompt tokens per second.*peak 450"), re.compile("Time per prompt.*peak")]
    expect(page.get_by_role("figure")).to_have_text(plots)
    expect(page.get_by_label("Message")).to_be_hidden()


def test_a_worker_that_dies_shows_as_a_migration_while_the_text_goes_on(service, page, tiny_model, encode):
    prefill, decode = (service.add(model_path=tiny_model, role=role) for role in ("prefill", "decode"))
    unlock(page)
    ask(page, MARKUP)
    sender, receiver = prefill.next_message(), decode.next_message()
    emit_first(sender, [], {"prefill": 0.002, "send": 0.001}, "handed_off", device=16)
    emit_first(receiver, encode(MARKUP), {"receive": 0.003}, peer=len(receiver.request.prompt_ids))
    text, journey = page.locator(".answer .text"), page.locator(".journey")
    expect(text).to_have_text(MARKUP)
    wait_until(lambda: not service.router.workers()[0]["running"], "the router has heard the sender")

    decode.die()
    resumed = prefill.next_message()
    emit_first(resumed, encode(" and on"), {"prefill": 0.001})
    expect(text).to_have_text(MARKUP + " and on")
    expect(journey).to_contain_text(re.compile("Migratedto prefill-0.*lost the engine"))
    assert text.locator(".seam").evaluate("(seam) => seam.nextSibling.data") == " and on"
    expect(page.get_by_role("article").filter(has_text="pid").last).to_contain_text("unreachable")
    expect(page.get_by_text("1 open request · 1 migration")).to_be_visible()

    resumed.emit(encode(" it goes"), "length")
    expect(page.get_by_role("button", name="Send")).to_be_visible()
    assert text.text_content() == MARKUP + " and on it goes"
    assert [re.sub(r" in [\d.]+ ms$", "", fact) for fact in journey.locator("dd").all_text_contents()[:4]] == [
        f"16 in prefill-0, of {len(sender.request.prompt_ids)} prompt tokens",
        "on prefill-0",
        f"the KV of {len(sender.request.prompt_ids)} prompt tokens",
        f"{len(encode(MARKUP))} tokens on decode-0",
    ]
    assert page.locator("main img, main script").count() == 0
    expect(page.get_by_role("figure").nth(1)).to_contain_text("peak")
    for scheme in ("dark", "light"):
        page.emulate_media(color_scheme=scheme)
        assert page.evaluate(FIND_FAINT_TEXT) == []


def test_a_chat_keeps_its_history_and_tells_of_a_failure(service, page, tiny_model, encode):
    worker = service.add(model_path=tiny_model)
    unlock(page)
    ask(page, "first")
    (first := worker.next_message()).emit(encode("so far"))
    expect(page.locator(".answer .text")).to_have_text("so far")
    page.get_by_role("button", name="Stop").click()
    assert isinstance(worker.next_message(), Abort)

    ask(page, "second")
    second = worker.next_message()
    assert second.request.prompt_ids[: len(first.request.prompt_ids)] == first.request.prompt_ids
    second.emit([], "error", status_code=400, message="<i>no</i> good")
    expect(page.get_by_text("The answer failed: <i>no</i> good")).to_be_visible()
