"""What must hold of each of our parsers for any bytes, and sound inputs to start from. tests/fuzz runs them."""

import asyncio
import contextlib
import functools
import itertools
import json
import socket
import struct
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import msgspec
import xxhash

from splitserve.frontend.errors import BadRequestError
from splitserve.frontend.parsers.formats import REASONING_FORMATS, TOOL_FORMATS
from splitserve.frontend.parsers.parser import AnswerParser, Layout
from splitserve.frontend.parsers.pieces import merged
from splitserve.frontend.stops import StopMatcher
from splitserve.options import FrontendOptions
from splitserve.protocol import calls, messages
from splitserve.protocol.decoding import UNREADABLE
from splitserve.protocol.info import VisionInfo
from splitserve.protocol.requests import (
    GenerationRequest,
    Grammar,
    Handoff,
    Inspection,
    NamedProcessor,
    Picture,
    Sampling,
    Shaping,
)
from splitserve.protocol.status import DraftCounts, EngineStatus
from splitserve.scheduler.validation import InvalidRequestError, RequestLimits, checked_request
from splitserve.transfer import frames
from splitserve.transfer.channel import Channel
from splitserve.transfer.tiers.file_store import FileStore
from splitserve.transfer.tiers.records import DamagedError, read_record

pack = msgspec.msgpack.encode


class Target(NamedTuple):
    check: Callable[[bytes], None]
    seeds: list[bytes]
    words: list[bytes]  # worth inserting anywhere


# The extremes of MessagePack's types: long and empty containers, deep ones, timestamps, numbers and broken text.
MESSAGEPACK_WORDS = [
    *map(bytes.fromhex, ["c0", "c3", "80", "90", "8180c0", "8190c0", "ddffffffff", "dfffffffff", "dbffffffff", "a1ff"]),
    *map(bytes.fromhex, ["d6ffffffffff", "c70cff3b9ac9ff0000003afff4417f", "c70cff000000007fffffffffffffff"]),
    *map(pack, [0, -1, 2**31, 2**64 - 1, -(2**63), float("nan"), float("inf")]),
    b"\x91" * 2000,
]

VISION = VisionInfo(image_token_id=9, token_side=1, patches_per_token=1, max_picture_tokens=4)
LIMITS = RequestLimits(vocab_size=100, hidden_size=1, context_length=32, max_total_tokens=64, vision=VISION)
CALL_TYPES = {each.__name__: each for each in calls.EngineCall.__subclasses__()}
TO_ENGINE, TO_FRONTEND = (msgspec.msgpack.Decoder(kind) for kind in (messages.ToEngine, messages.ToFrontend))


def check_engine_message(data):
    """A frame is skipped, or can be passed on. A request in it is refused, or is safe to put on the device."""
    for decoder in (TO_ENGINE, TO_FRONTEND):
        try:
            message = decoder.decode(data)
        except UNREADABLE:
            continue
        assert type(decoder.decode(pack(message))) is type(message)
        match message:
            case messages.Submit():
                check_submit(message)
            case messages.CallRequest(name=name, arguments=arguments) if name in CALL_TYPES:
                with contextlib.suppress(*UNREADABLE):
                    msgspec.msgpack.decode(arguments, type=CALL_TYPES[name])


def check_submit(submit):
    try:
        request = checked_request(b"frontend", submit, LIMITS)
    except InvalidRequestError:
        return
    inputs = submit.request
    assert list(request.token_ids) == inputs.prompt_ids + inputs.output_ids
    assert 0 < len(request.token_ids) < inputs.max_length <= LIMITS.context_length
    indices = [*request.token_ids, *inputs.stop_token_ids, *(inputs.shaping.logit_bias if inputs.shaping else ())]
    assert all(0 <= index < LIMITS.vocab_size for index in indices)
    assert all(0 <= each.position <= len(inputs.prompt_ids) - each.num_tokens for each in inputs.pictures)


def engine_messages():
    def submit(handoff=None, **fields):
        sampling = Sampling(temperature=0.5, top_k=3, top_p=0.5, min_p=0.5, seed=1, sample_index=1)
        request = GenerationRequest(prompt_ids=[1, 9, 9, 4], sampling=sampling, max_new_tokens=5, **fields)
        return messages.Submit(rid="r", attempt=0, request=request, handoff=handoff, report_interval=2)

    def call(arguments):
        return messages.CallRequest(1, type(arguments).__name__, pack(arguments))

    shaping = Shaping(
        repetition_penalty=1.5,
        logit_bias={3: 1.0},
        processor=NamedProcessor(name="p", params={"a": [1, {"b": None}]}),
        grammar=Grammar(kind="regex", source="a", after_token_id=2),
    )
    finish = messages.Finish(reason="stop", matched_token_id=2)
    return [
        submit(Handoff(side="send", room=1), output_ids=[5], stop_token_ids=[2], cache_salt="s", priority=1),
        submit(shaping=shaping, adapter="digest"),
        submit(inspection=Inspection(num_top=2, chosen_ids=[3], hidden_states=True, prompt_position=1)),
        submit(prompt_embeds=bytes(16)),
        submit(pictures=[Picture(position=1, rows=1, columns=2, pixels=bytes(6), digest=bytes(32))]),
        messages.TakeOver("r", 1, [3]),
        call(calls.ChangeSettings({"a": 1})),
        call(calls.LoadAdapter(calls.AdapterSource("name", "folder"))),
        messages.Outputs([messages.Output("r", 0, 0, [1, 2], finish, messages.CachedTokens(), laps_s={"send": 1.0})]),
        EngineStatus(engine_id="e", num_running=1, drafts=DraftCounts(1, 2, 1)),
        messages.FrontendBundle(options=FrontendOptions(), files={"a": b"b"}),
    ]


def gaps_in(frame):
    """For each value of a MessagePack frame, the bytes before it and after it."""
    gap = msgspec.Raw(b"\xc1gap")

    def with_gap(value):
        yield gap
        if isinstance(value, dict):
            for key, item in value.items():
                yield from (value | {key: each} for each in with_gap(item))
            yield value | {"from_the_future": gap}
        elif isinstance(value, list):
            for index, item in enumerate(value):
                yield from ([*value[:index], each, *value[index + 1 :]] for each in with_gap(item))

    return [pack(each).split(bytes(gap)) for each in with_gap(msgspec.msgpack.decode(frame))]


ENGINE_GAPS = [gap for message in engine_messages() for gap in gaps_in(pack(message))]


def check_engine_value(data):
    """The first byte chooses a value of a sound message, and the rest replaces it. Few random frames get that far."""
    before, after = ENGINE_GAPS[data[:1].ljust(1)[0] % len(ENGINE_GAPS)]
    check_engine_message(before + data[1:] + after)


@functools.cache
def event_loop():
    return asyncio.new_event_loop()


def check_kv_frames(data):
    """A stream ends in a `HandoffError`, and what was read until then is what its lengths delimit."""

    async def read_all(connection):
        received = []
        with contextlib.closing(Channel(connection, 60)) as channel, contextlib.suppress(frames.HandoffError):
            while True:
                received.append(await channel.receive(frames.Frame))
        return received

    near, far = socket.socketpair()
    with far:
        far.sendall(data)
    for frame in event_loop().run_until_complete(read_all(near)):
        end = 4 + int.from_bytes(data[:4])
        assert frame == msgspec.msgpack.decode(data[4:end], type=frames.AnyFrame)
        data = data[end:]


def check_kv_frame(body):
    """With a length that fits, so that damage gets past it."""
    check_kv_frames(framed(body) + framed(pack(frames.Taken())))


def framed(body):
    return struct.pack(">I", len(body)) + body


KV_FRAMES = [
    frames.Challenge(1, bytes(32)),
    frames.Response(1, bytes(32), b"proof"),
    frames.Claim(7, "print", b"digest"),
    frames.Paired({"nixl": b"window"}),
    frames.Want(1, 64),
    frames.Pages(0, 2, 64, 5),
    frames.Done(3, 4),
    frames.Refused("no"),
]

KEY, PAGES = bytes(range(32)), bytes(range(100, 124))
RECORD = b"SSKV" + struct.pack("<I32sQ", 1, KEY, len(PAGES)) + xxhash.xxh3_128_digest(PAGES) + PAGES


@functools.cache
def store_folder():
    return tempfile.TemporaryDirectory(prefix="splitserve-fuzz-")


def check_stored_pages(data):
    """Only the very record that was written is read. Any other is removed."""
    path = Path(store_folder().name, "v1", KEY[:1].hex(), f"{KEY.hex()}.kv")
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data)
    pages = memoryview(bytearray(len(PAGES)))
    try:
        assert read_record(FileStore(Path(store_folder().name), 10**6), KEY, [pages[:8], pages[8:]])
    except DamagedError:
        assert (data != RECORD, path.exists()) == (True, False)
    else:
        assert (data, pages) == (RECORD, PAGES)


SCHEMAS = {"ring": {}, "pour": {"properties": {"ml": {"type": "integer"}, "to": {"type": "string"}}}}
FORMATS = list({id(each): each for each in TOOL_FORMATS.values()}.values())
ANSWER_WORDS = [
    *sorted({marker for each in FORMATS for marker in each.markers}),
    *["<think>", "</think>", "</parameter>", "\\", "\\ud800", '"', "'''", "#", "\0", "**", "+1j", "1e999", "9" * 400],
    *["[" * 300, "-" * 3000],
]


def check_answer(data):
    """The first three bytes choose the format, the switches and the size of the chunks, on which nothing may depend."""
    choice, switches, size = data[:3].ljust(3)
    text = data[3:].decode(errors="ignore")
    layout = Layout(
        tools=FORMATS[choice % len(FORMATS)],
        schemas=SCHEMAS,
        reasoning=REASONING_FORMATS["qwen3"],
        starts_in_reasoning=bool(switches & 1),
        separates_reasoning=not switches & 2,
        has_call_grammar=bool(switches & 4),
    )
    whole, parser = AnswerParser(layout).feed(text, is_last=True), AnswerParser(layout)
    pieces = [piece for chunk in chunks_of(text, size) for piece in parser.feed(chunk, is_last=False)]
    assert merged([*pieces, *parser.feed("", is_last=True)]) == whole
    for earlier, piece in itertools.pairwise([None, *whole]):
        assert piece.text.encode()
        assert piece.kind != "call" or piece.text in SCHEMAS
        assert piece.kind != "arguments" or (earlier.kind, piece.text.lstrip()[0]) == ("call", "{")


def chunks_of(text, size):
    return [text[start : start + 1 + size] for start in range(0, len(text), 1 + size)]


def answers():
    made_calls = [("ring", "{}"), ("pour", json.dumps({"ml": 250, "to": 'a "cup"'}))]
    for index, each in enumerate(FORMATS):
        yield index, f"<think>Hm.</think> Yes. {each.spelling.write(made_calls)}"
    coder = "<function=pour>\n<parameter=ml>\n250\n</parameter>\n<parameter=to>\ncup\n</parameter>\n</function>"
    for name, text in [
        ("pythonic", "[ring(), pour(ml=250, to='a) cup', all=[true, -1.5, {'k': (None,)}])]"),
        ("qwen3_coder", f"<tool_call>\n{coder}\n</tool_call>"),
        ("qwen25", '<tool_call>{"arguments": "{\\"ml\\": 250}", "id": 1, "name": "pour"}</tool_call>'),
        ("mistral", '[TOOL_CALLS]pour[CALL_ID]123456789[ARGS]{"ml": 250}'),
    ]:
        yield FORMATS.index(TOOL_FORMATS[name]), text


def check_stops(data):
    """After a byte for the size of the chunks, the lines are: stop strings between commas, a regex, and the text."""
    size, (stops, regex, text) = data[:1].ljust(1)[0], (data[1:].decode(errors="ignore").split("\n", 2) + [""] * 2)[:3]
    stops = list(filter(None, stops.split(",")))
    try:
        matcher = StopMatcher(stops, [regex] if regex else [], keep_stop=True)
    except BadRequestError:
        return
    shown = ""
    for chunk in chunks_of(text, size):
        shown += matcher.feed(chunk)
        if matcher.matched is not None:
            break
    shown += matcher.release()
    end = min((text.index(stop) + len(stop) for stop in stops if stop in text), default=len(text))
    assert text[:end].startswith(shown) if matcher.matched == regex else shown == text[:end]


TARGETS = {
    "engine-messages": Target(check_engine_message, list(map(pack, engine_messages())), MESSAGEPACK_WORDS),
    "engine-values": Target(
        check_engine_value,
        [bytes([index]) + word for index in range(len(ENGINE_GAPS)) for word in MESSAGEPACK_WORDS],
        MESSAGEPACK_WORDS,
    ),
    "kv-frame": Target(check_kv_frame, list(map(pack, KV_FRAMES)), MESSAGEPACK_WORDS),
    "kv-stream": Target(check_kv_frames, [b"".join(framed(pack(each)) for each in KV_FRAMES)], [b"\xff" * 4, bytes(4)]),
    "stored-pages": Target(check_stored_pages, [RECORD], [KEY, PAGES]),
    "answers": Target(
        check_answer,
        [bytes([index, 0, 0]) + text.encode() for index, text in answers()],
        [word.encode() for word in ANSWER_WORDS],
    ),
    "stops": Target(
        check_stops,
        ["\0aab,bé\n\nabaaabé".encode(), "\2鱻!\n[0-9]+é|^x\na鱻 12é 鱻!".encode()],
        [word.encode() for word in ["\\C", "\\b", "$", "(?i)", "\\pL", "{999}", ".*", "🦩", "a" * 300]],
    ),
}
