"""Makes requests' guides on a thread of its own. This is the scheduler's `Guides`."""

import asyncio
import importlib.util
import logging
import threading
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import asdict
from pathlib import Path

from splitserve.errors import StartupError
from splitserve.guidance.compiler import Compiler
from splitserve.guidance.errors import GuideError
from splitserve.guidance.grammars import Grammars
from splitserve.guidance.matching import LoadedGrammar
from splitserve.guidance.processors import ParamsError, Processors, installed_processors
from splitserve.guidance.sandbox_wire import Setup
from splitserve.guidance.vocabulary import VOCABULARY_FILES, read_added_tokens
from splitserve.options.groups import GuidanceOptions
from splitserve.protocol.info import ModelInfo
from splitserve.protocol.requests import Grammar, Shaping
from splitserve.protocol.status import GrammarStatus
from splitserve.protocol.structures import JsonSchema
from splitserve.scheduler.guides import Guide, Prepared, Refusal
from splitserve.scheduler.request import Request

logger = logging.getLogger(__name__)


def check_backend(options: GuidanceOptions) -> None:
    if options.grammar_backend == "outlines":
        logger.warning("--grammar-backend outlines is not available, so grammars use llguidance")
    if options.grammar_backend == "xgrammar" and importlib.util.find_spec("xgrammar") is None:
        raise StartupError("--grammar-backend xgrammar needs that package: pip install 'splitserve[xgrammar]'")
    if options.constrained_json_whitespace_pattern is not None:
        from splitserve.guidance.llguidance_backend import check_grammar

        try:
            check_grammar(JsonSchema(True), options)
        except GuideError as error:
            raise StartupError(f"--constrained-json-whitespace-pattern: {error}") from None


class Preparer:
    def __init__(
        self, options: GuidanceOptions, model: ModelInfo, tokenizer_files: Mapping[str, Path], wake: Callable[[], None]
    ) -> None:
        """`tokenizer_files` is empty if the engine must do without a tokenizer."""
        files = {name: str(path.absolute()) for name, path in tokenizer_files.items()}
        self._setup = Setup(options, files, model.vocab_size, model.eos_token_ids)
        self._grammars = Grammars(Compiler(self._setup))
        classes = installed_processors() if options.enable_custom_logit_processor else {}
        added_tokens = read_added_tokens(files) if classes else {}
        self._processors = Processors(classes, model, {token.content: key for key, token in added_tokens.items()})
        self._wake = wake
        self._pending: dict[Request, Future[None]] = {}
        self._prepared: deque[Prepared] = deque()
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._loop.run_forever, name="guides", daemon=True).start()

    def prepare(self, request: Request) -> None:
        self._pending[request] = asyncio.run_coroutine_threadsafe(self._prepare(request), self._loop)

    def cancel(self, request: Request) -> None:
        if pending := self._pending.pop(request, None):
            pending.cancel()

    def poll(self) -> Sequence[Prepared]:
        if not self._prepared:
            return ()
        events = [self._prepared.popleft() for _ in range(len(self._prepared))]
        return [event for event in events if self._pending.pop(event.request, None)]

    def status(self) -> GrammarStatus:
        """For any thread."""
        return GrammarStatus(num_queued=len(self._pending), **asdict(self._grammars.counters))

    async def _prepare(self, request: Request) -> None:
        assert request.shaping is not None
        self._prepared.append(Prepared(request, await self._outcome(request, request.shaping)))
        self._wake()

    async def _outcome(self, request: Request, shaping: Shaping) -> Guide | Refusal:
        field, processor, grammar = "custom_logit_processor", None, None
        try:
            if shaping.processor is not None:
                # Nothing changes a parked request's tokens.
                prompt_ids = request.token_ids[: request.num_prompt_tokens]
                processor = await self._processors.make(shaping.processor, prompt_ids)
            if shaping.grammar is not None:
                field = shaping.grammar.kind
                grammar = await self._grammar(shaping.grammar)
        except GuideError as error:
            field = "custom_params" if isinstance(error, ParamsError) else field
            return Refusal(f"{field}: {error}", error.status_code)
        except Exception as error:  # no more processes or descriptors, say; the request must still be answered
            logger.exception("Request %r got no guide", request.client_rid, extra={"rid": request.client_rid})
            return Refusal(f"{field}: the engine failed to prepare it: {error!r:.500}", 500)
        return Guide(grammar, processor)

    async def _grammar(self, grammar: Grammar) -> LoadedGrammar:
        setup = self._setup
        if setup.options.grammar_backend == "none":
            raise GuideError("the server was started with --grammar-backend none")
        if VOCABULARY_FILES.isdisjoint(setup.tokenizer_files):
            raise GuideError("a grammar needs a tokenizer, and the model has none or runs with --skip-tokenizer-init")
        if not 0 <= (grammar.after_token_id or 0) < setup.vocab_size or grammar.after_token_id in setup.end_ids:
            raise GuideError(f"it cannot begin after the token {grammar.after_token_id}")
        return await self._grammars.get(grammar)
