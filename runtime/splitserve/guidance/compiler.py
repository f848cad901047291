"""Compiles grammars within a deadline, in two lanes, so that slow ones hold up no quick one."""

import asyncio
import time
from dataclasses import dataclass

from splitserve.guidance.backends import create_backend
from splitserve.guidance.errors import GuideError
from splitserve.guidance.matching import LoadedGrammar, TokenMasks, load_grammar
from splitserve.guidance.sandbox import Sandbox
from splitserve.guidance.sandbox_wire import Compiled, Job, Setup
from splitserve.guidance.vocabulary import Vocabulary
from splitserve.protocol.requests import Grammar

QUICK_LANE_WIDTH = 4
QUICK_CPU_S = 1.0  # a grammar that needs more starts over in the slow lane
SLOW_LANE_WIDTH = 2
START_TIMEOUT_S = 120.0


class CompileTimeoutError(GuideError):
    pass


@dataclass(frozen=True)
class Compilation:
    grammar: LoadedGrammar
    num_bytes: int
    duration_s: float


class Loader:
    """The backend within the engine."""

    def __init__(self, setup: Setup, vocabulary: Vocabulary) -> None:
        self._backend = create_backend(setup.options, vocabulary)
        self._masks = TokenMasks(vocabulary)

    def load(self, compiled: Compiled) -> LoadedGrammar:
        return load_grammar(self._backend, self._masks, compiled.text, compiled.marker_ids)


class Compiler:
    """It starts nothing and imports no backend before the first grammar."""

    def __init__(self, setup: Setup) -> None:
        self._setup = setup
        self._quick_lane = asyncio.Semaphore(QUICK_LANE_WIDTH)
        self._slow_lane = asyncio.Semaphore(SLOW_LANE_WIDTH)
        self._starting: asyncio.Task[Sandbox] | None = None
        self._loader: Loader | None = None

    async def compile(self, grammar: Grammar) -> Compilation:
        await self._running_sandbox()  # the deadline is for the grammar, not for the backend's start
        timeout_s, start_s, has_run = self._setup.options.grammar_compile_timeout, time.monotonic(), False
        try:
            async with asyncio.timeout(timeout_s):
                for lane, max_cpu_s in ((self._quick_lane, QUICK_CPU_S), (self._slow_lane, 2 * timeout_s)):
                    async with lane:
                        has_run = True
                        if compiled := await self._run(Job(grammar, max_cpu_s)):
                            assert self._loader is not None
                            loaded = await asyncio.to_thread(self._loader.load, compiled)
                            return Compilation(loaded, compiled.num_bytes, time.monotonic() - start_s)
        except TimeoutError:
            if not has_run:
                raise CompileTimeoutError(f"other grammars kept the compiler busy for {timeout_s:g} s", 503) from None
            raise CompileTimeoutError(
                f"it did not compile within {timeout_s:g} s; simplify it, or raise --grammar-compile-timeout"
            ) from None
        raise GuideError("the compiler crashed on it or ran out of memory; simplify it")

    async def _run(self, job: Job) -> Compiled | None:
        sandbox = await self._running_sandbox()
        compiled = await sandbox.compile(job)
        if compiled is None and not sandbox.is_alive:  # a grammar can end only its own fork, so it is not to blame
            return await (await self._running_sandbox()).compile(job)
        return compiled

    async def _running_sandbox(self) -> Sandbox:
        task = self._starting
        if task is not None and task.done() and not task.exception() and not task.result().is_alive:
            task.result().close()
            task = None
        if task is None or (task.done() and task.exception()):
            task = self._starting = asyncio.create_task(self._start())
        return await asyncio.shield(task)

    async def _start(self) -> Sandbox:
        sandbox = Sandbox(self._setup)
        try:
            async with asyncio.timeout(START_TIMEOUT_S):
                vocabulary = await sandbox.wait_started()
                self._loader = self._loader or await asyncio.to_thread(Loader, self._setup, vocabulary)
        except Exception as error:
            sandbox.close()
            if isinstance(error, TimeoutError):
                raise GuideError(f"the grammar compiler did not start within {START_TIMEOUT_S:g} s", 503) from None
            raise
        return sandbox
