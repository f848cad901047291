"""The adapters that an engine holds, by name: those of its flags, of calls, and of its service's declaration."""

import asyncio
import contextlib
import logging
from collections.abc import Mapping
from typing import Protocol

from splitserve.engine.desk import Desk, as_refusal
from splitserve.engine.link import Link
from splitserve.errors import StartupError
from splitserve.options.adapters import AdapterOptions, AdapterSource
from splitserve.protocol.calls import NOT_HERE, DeclareAdapters, LoadAdapter, RefusedError, UnloadAdapter
from splitserve.protocol.info import HeldAdapters, NamedAdapter
from splitserve.scheduler.adapters import Adapter, AdapterSlots

logger = logging.getLogger(__name__)

# An adapter that has lost its name stays for the requests that are on their way, or that move here.
RETIRED_S = 600.0
MAX_RETIRED = 4
RETRY_S = 15.0
NOT_ENABLED = "this worker has no memory for adapters; start it with --enable-lora"


class Reader(Protocol):
    @property
    def initial(self) -> dict[AdapterSource, Adapter]: ...

    def read(self, source: AdapterSource) -> Adapter: ...


class AdapterStore:
    def __init__(
        self, reader: Reader | None, options: AdapterOptions, slots: AdapterSlots, link: Link, desk: Desk
    ) -> None:
        self._reader = reader
        self._options = options
        self._slots = slots
        self._link = link
        self._desk = desk
        self._named: dict[str, tuple[AdapterSource, Adapter]] = {}
        self._retired: dict[str, tuple[Adapter, asyncio.TimerHandle]] = {}  # by digest, oldest first
        self._declared: Mapping[str, AdapterSource] = {}
        self._problems: dict[str, str] = {}  # of declared ones
        self._reading = asyncio.Lock()  # one at a time, for the sake of host memory
        self._follower: asyncio.Task[None] | None = None
        self._has_news = asyncio.Event()
        while reader and reader.initial:
            source = next(iter(reader.initial))
            try:
                self._add(source, reader.initial.pop(source))
            except RefusedError as refusal:
                raise StartupError(f"--lora-paths: {refusal}") from None
        desk.handle(LoadAdapter, self._load)
        desk.handle(UnloadAdapter, self._unload)
        desk.handle(DeclareAdapters, self._declare)

    async def _load(self, call: LoadAdapter, frontend: bytes) -> None:
        """Loading the same adapter again succeeds, so a router can repeat a load for the engines that lack it."""
        name = call.source.lora_name
        adapter = await self._read(call.source)
        self._refuse_declared(name)
        if name in self._named and self._named[name][1].digest != adapter.digest:
            raise RefusedError(f"lora_name: another adapter is loaded as {name!r}; unload it first")
        self._add(call.source, adapter)
        await self._desk.roll_call(self._link.live_frontends())

    async def _unload(self, call: UnloadAdapter, frontend: bytes) -> None:
        self._refuse_declared(call.name)
        if call.name not in self._named:
            raise RefusedError(f"lora_name: no adapter is loaded as {call.name!r}", NOT_HERE)
        self._retire(call.name)
        self._publish()
        await self._desk.roll_call(self._link.live_frontends())

    def _refuse_declared(self, name: str) -> None:
        if name in self._declared:
            raise RefusedError(f"lora_name: {name!r} is in the service's spec.model.adapters; change it there")

    async def _declare(self, call: DeclareAdapters, frontend: bytes) -> None:
        declared = {source.lora_name: source for source in call.sources}
        if declared != self._declared:
            for name in self._declared.keys() - declared.keys():
                self._retire(name)
            self._declared, self._problems = declared, {}
            self._publish()
            self._has_news.set()
            self._follower = self._follower or asyncio.create_task(self._follow_declared())

    async def _follow_declared(self) -> None:
        """A name keeps its old adapter until the new one has loaded."""
        while True:
            self._has_news.clear()
            for name, source in self._declared.items():
                if self._has_news.is_set():
                    break
                if name not in self._named or self._named[name][0] != source:
                    await self._load_declared(source)
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(RETRY_S if self._problems else None):
                    await self._has_news.wait()

    async def _load_declared(self, source: AdapterSource) -> None:
        name = source.lora_name
        try:
            adapter = await self._read(source)
            if self._declared.get(name) == source:
                self._add(source, adapter)
        except Exception as error:  # whatever went wrong, nobody else would ever try again
            if self._declared.get(name) == source and self._problems.get(name) != str(error):
                is_surprise = not isinstance(error, RefusedError)
                logger.warning("Cannot load the adapter %r: %s", name, error, exc_info=is_surprise)
                self._problems[name] = str(error)
                self._publish()

    async def _read(self, source: AdapterSource) -> Adapter:
        if self._reader is None:
            raise RefusedError(NOT_ENABLED)
        with as_refusal():
            async with self._reading:
                adapter = await asyncio.to_thread(self._reader.read, source)
        return self._slots.offered.get(adapter.digest, adapter)

    def _add(self, source: AdapterSource, adapter: Adapter) -> None:
        options, name = self._options, source.lora_name
        others = [other for other, _ in self._named.values() if other.lora_name != name]
        if len(others) >= options.max_loaded_loras:
            raise RefusedError(f"--max-loaded-loras is {options.max_loaded_loras}; unload an adapter first")
        if source.pinned and sum(other.pinned for other in others) + 1 >= options.max_loras_per_batch:
            raise RefusedError(
                f"pinned: {name!r} would leave no slot for adapters that are not pinned, as --max-loras-per-batch is "
                f"{options.max_loras_per_batch}"
            )
        self._retire(name)
        self._forget(adapter.digest)
        self._named[name] = source, adapter
        self._problems.pop(name, None)
        self._publish()
        logger.info("Loaded the adapter %r from %s", name, source.lora_path)

    def _retire(self, name: str) -> None:
        if name in self._named:
            _, adapter = self._named.pop(name)
            self._forget(adapter.digest)
            timer = asyncio.get_running_loop().call_later(RETIRED_S, self._expire, adapter.digest)
            self._retired[adapter.digest] = adapter, timer
            if len(self._retired) > MAX_RETIRED:
                self._forget(next(iter(self._retired)))

    def _forget(self, digest: str) -> None:
        if digest in self._retired:
            self._retired.pop(digest)[1].cancel()

    def _expire(self, digest: str) -> None:
        self._forget(digest)
        self._publish()

    def _publish(self) -> None:
        """The loop's thread only reads what is assigned here, and nothing changes it afterwards."""
        adapters = [adapter for _, adapter in self._named.values()] + [each for each, _ in self._retired.values()]
        self._slots.offered = {adapter.digest: adapter for adapter in adapters}
        self._slots.pinned = {adapter.digest for source, adapter in self._named.values() if source.pinned}
        named = {name: NamedAdapter(source.lora_path, each.digest) for name, (source, each) in self._named.items()}
        held = HeldAdapters(named=named, digests=frozenset(self._slots.offered), problems=dict(self._problems))
        self._link.publish(adapters=held)
