"""An engine's grammars: those that it has compiled, and those that requests are waiting for."""

import asyncio
import hashlib
from collections import Counter, OrderedDict
from dataclasses import dataclass, replace

from splitserve.guidance.compiler import Compilation, Compiler, CompileTimeoutError
from splitserve.guidance.errors import GuideError
from splitserve.guidance.matching import LoadedGrammar
from splitserve.protocol.requests import Grammar

MAX_SOURCE_BYTES = 2**20
MAX_PENDING = 1024  # distinct grammars
MAX_CACHED = 1024
MAX_CACHED_BYTES = 256 * 2**20

Key = tuple[str, bytes]


@dataclass(slots=True)
class GrammarCounters:
    num_compilations: int = 0
    compile_s: float = 0.0
    num_cache_hits: int = 0
    num_failures: int = 0
    num_timeouts: int = 0


class Grammars:
    """For one event loop. A failure is not cached, since load may have been its cause."""

    def __init__(self, compiler: Compiler) -> None:
        self.counters = GrammarCounters()
        self._compiler = compiler
        self._cached: OrderedDict[Key, Compilation] = OrderedDict()  # least recently used first
        self._num_cached_bytes = 0
        self._pending: dict[Key, asyncio.Task[Compilation]] = {}
        self._num_waiters: Counter[Key] = Counter()

    async def get(self, grammar: Grammar) -> LoadedGrammar:
        source = grammar.source.encode()
        if len(source) > MAX_SOURCE_BYTES:
            raise GuideError(f"{len(source)} bytes are more than the limit of {MAX_SOURCE_BYTES}")
        key = grammar.kind, hashlib.sha256(source).digest()
        self.counters.num_cache_hits += key in self._cached or key in self._pending
        if compilation := self._cached.get(key):
            self._cached.move_to_end(key)
        else:
            compilation = await self._wait_for(key, grammar)
        return replace(compilation.grammar, after_token_id=grammar.after_token_id)

    async def _wait_for(self, key: Key, grammar: Grammar) -> Compilation:
        if key not in self._pending:
            if len(self._pending) >= MAX_PENDING:
                raise GuideError(f"{MAX_PENDING} other grammars are waiting to be compiled; try again later", 503)
            self._pending[key] = asyncio.create_task(self._compile(key, grammar))
        self._num_waiters[key] += 1
        try:
            return await asyncio.shield(self._pending[key])
        finally:
            self._num_waiters[key] -= 1
            if not self._num_waiters[key]:
                del self._num_waiters[key]
                self._pending.pop(key).cancel()

    async def _compile(self, key: Key, grammar: Grammar) -> Compilation:
        try:
            compilation = await self._compiler.compile(grammar)
        except CompileTimeoutError:
            self.counters.num_timeouts += 1
            raise
        except GuideError:
            self.counters.num_failures += 1
            raise
        self.counters.num_compilations += 1
        self.counters.compile_s += compilation.duration_s
        self._cached[key] = compilation
        self._num_cached_bytes += compilation.num_bytes
        while len(self._cached) > MAX_CACHED or self._num_cached_bytes > MAX_CACHED_BYTES:
            self._num_cached_bytes -= self._cached.popitem(last=False)[1].num_bytes
        return compilation
