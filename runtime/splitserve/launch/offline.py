"""`splitserve.Engine`: a model in a Python program, with no HTTP."""

import atexit
import contextlib
from collections.abc import AsyncGenerator
from typing import Any, Self

from splitserve.engine.process import EngineProcess
from splitserve.errors import OptionError
from splitserve.frontend.call import raise_if_failed
from splitserve.frontend.native import UNSUPPORTED, GenerateRequest, read_request
from splitserve.launch.background import BackgroundLoop
from splitserve.launch.local import LocalEngine
from splitserve.options import ServeOptions, flatten, from_mapping
from splitserve.options.parsing import canonical_name, declared_options
from splitserve.routing.placement import token_limit
from splitserve.version import __version__

Reply = dict[str, Any]
SamplingParams = dict[str, Any] | list[dict[str, Any]] | None

SERVER_ONLY_GROUPS = ("http", "health", "cluster", "handoff")


class Engine:
    """Takes the options of `splitserve serve` in snake case, and returns once the model is loaded.

    The model runs in a child process, which ends with `shutdown`, the `with` block or the program. Any thread or event
    loop may call the methods, several at once.
    """

    def __init__(self, **options: Any) -> None:
        _refuse_server_options(options)
        self._options = from_mapping(ServeOptions, {"log_level": "error", **options})
        with contextlib.ExitStack() as cleanup:
            process = EngineProcess(self._options, serve_peers=False)
            cleanup.callback(process.stop)
            self._background = background = BackgroundLoop()
            cleanup.callback(background.close)
            engine = LocalEngine(process, self._options)
            cleanup.callback(lambda: background.run(engine.close()))
            background.run(engine.connect("local"))
            cleanup.callback(background.submit(engine.watch()).cancel)
            self._frontend = engine.frontend
            self._info = engine.frontend.pool.links[0].info
            self._cleanup = cleanup.pop_all()
        atexit.register(self.shutdown)

    def generate(
        self,
        prompt: str | list[str] | None = None,
        sampling_params: SamplingParams = None,
        input_ids: list[int] | list[list[int]] | None = None,
        *,
        stream: bool = False,
        rid: str | list[str] | None = None,
        **fields: Any,
    ) -> Any:
        """What `/generate` would answer: a dict, a list of them for a batch, or an iterator over them for a stream."""
        request = _read(prompt, sampling_params, input_ids, stream, rid, fields)
        if request.is_streaming:
            return self._background.iterate(self._events(request))
        return self._background.run(self._whole(request))

    async def async_generate(
        self,
        prompt: str | list[str] | None = None,
        sampling_params: SamplingParams = None,
        input_ids: list[int] | list[list[int]] | None = None,
        *,
        stream: bool = False,
        rid: str | list[str] | None = None,
        **fields: Any,
    ) -> Any:
        """`generate`, for an event loop. A stream is an async iterator."""
        request = _read(prompt, sampling_params, input_ids, stream, rid, fields)
        if request.is_streaming:
            return self._background.iterate_async(self._events(request))
        return await self._background.run_async(self._whole(request))

    def flush_cache(self) -> bool:
        """Empty the prefix cache. False if requests are running, which leaves it as it is."""
        return not self._background.run(self._frontend.flush_cache())

    def get_server_info(self) -> dict[str, Any]:
        """Every option's value, and what the engine made of them."""
        return flatten(self._options) | {
            "context_length": self._info.model.context_length,
            "max_total_num_tokens": self._info.max_total_num_tokens,
            "max_req_input_len": token_limit(self._info) - 1,
            "version": __version__,
        }

    def shutdown(self) -> None:
        atexit.unregister(self.shutdown)
        self._cleanup.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.shutdown()

    async def _whole(self, request: GenerateRequest) -> Reply | list[Reply]:
        async with self._frontend.call(request.queries) as call:
            await call.wait()
            return request.whole_reply(call)

    async def _events(self, request: GenerateRequest) -> AsyncGenerator[Reply, None]:
        async with self._frontend.call(request.queries) as call:
            async for answer in call:
                raise_if_failed(answer)
                yield request.event(answer)


def _refuse_server_options(options: dict[str, Any]) -> None:
    given = {canonical_name(ServeOptions, name) for name in options}
    for group, field in declared_options(ServeOptions):
        if group.name in SERVER_ONLY_GROUPS and field.name in given:
            raise OptionError(f"{field.name} is an option of servers, and the offline engine listens on no port")


def _read(
    prompt: object, sampling_params: object, input_ids: object, stream: bool, rid: object, fields: dict[str, Any]
) -> GenerateRequest:
    # Over HTTP an unknown field is ignored, but here it is a typing mistake.
    if unknown := fields.keys() - UNSUPPORTED.keys() - {"logprob_start_len", "priority"}:
        raise TypeError(f"generate() got an unexpected keyword argument {min(unknown)!r}")
    values = {"text": prompt, "sampling_params": sampling_params, "input_ids": input_ids, "stream": stream, "rid": rid}
    return read_request(fields | values)
