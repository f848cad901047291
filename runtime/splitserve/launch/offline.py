"""`splitserve.Engine`: a model in a Python program, with no HTTP."""

import atexit
import contextlib
from collections.abc import AsyncGenerator, Callable, Sequence
from typing import Any, Self, TypeVar

from splitserve.engine.group import start_engines
from splitserve.frontend.call import Call, raise_if_failed
from splitserve.frontend.information import Information
from splitserve.frontend.native import GenerateFields, GenerateRequest, read_request
from splitserve.frontend.pooling import EncodeRequest, read_encode_request
from splitserve.frontend.query import UNSUPPORTED_EVERYWHERE, Purpose, Query
from splitserve.frontend.score import ScoreRequest, read_score_request
from splitserve.frontend.serving import ServingFields
from splitserve.launch.background import BackgroundLoop
from splitserve.launch.local import LocalEngine
from splitserve.launch.offline_control import ControlMethods
from splitserve.launch.offline_options import read_engine_options

Result = TypeVar("Result")
Reply = dict[str, Any]
SamplingParams = dict[str, Any] | list[dict[str, Any]] | None

HTTP_FIELDS = {*GenerateFields.__struct_fields__, *ServingFields.__struct_fields__, *UNSUPPORTED_EVERYWHERE}
GENERATE_KEYWORDS = HTTP_FIELDS - {"text", "background"}
ENCODE_KEYWORDS = {*ServingFields.__struct_fields__, "image_data", "input_ids", "dimensions", "rid"}


class Engine(ControlMethods):
    """Takes the options of `splitserve serve` in snake case, and returns once the model is loaded.

    The model runs in child processes, which end with `shutdown`, the `with` block or the program. Any thread or event
    loop may call the methods, several at once.
    """

    def __init__(self, *, server_args: object = None, **options: Any) -> None:
        self._options = read_engine_options(server_args, options)
        with contextlib.ExitStack() as cleanup:
            engines = start_engines(self._options, serve_peers=False)
            cleanup.callback(engines.stop)
            last_cleanup = cleanup.enter_context(contextlib.ExitStack())  # once the last request has ended
            background = BackgroundLoop()
            cleanup.callback(background.close)
            engine = LocalEngine(engines, self._options)
            last_cleanup.callback(engine.frontend.request_log.close)
            cleanup.callback(lambda: background.run(engine.close()))
            background.run(engine.connect("local"))
            cleanup.callback(background.submit(engine.watch()).cancel)
            super().__init__(engine.frontend, background)
            self._information = Information(engine.frontend, {}, is_router=False)
            self._cleanup = cleanup.pop_all()
        atexit.register(self.shutdown)

    def generate(
        self,
        prompt: str | list[str] | None = None,
        sampling_params: SamplingParams = None,
        input_ids: list[int] | list[list[int]] | None = None,
        image_data: object = None,
        *,
        stream: bool = False,
        rid: str | list[str] | None = None,
        **fields: Any,
    ) -> Any:
        """What `/generate` would answer: a dict, a list of them for a batch, or an iterator over them for a stream."""
        request = _read(prompt, sampling_params, input_ids, stream, rid, fields | {"image_data": image_data})
        if request.is_streaming:
            return self._background.iterate(self._events(request))
        return self._background.run(self._reply(request.queries, request.replies.whole))

    async def async_generate(
        self,
        prompt: str | list[str] | None = None,
        sampling_params: SamplingParams = None,
        input_ids: list[int] | list[list[int]] | None = None,
        image_data: object = None,
        *,
        stream: bool = False,
        rid: str | list[str] | None = None,
        **fields: Any,
    ) -> Any:
        """`generate`, for an event loop. A stream is an async iterator."""
        request = _read(prompt, sampling_params, input_ids, stream, rid, fields | {"image_data": image_data})
        if request.is_streaming:
            return self._background.iterate_async(self._events(request))
        return await self._background.run_async(self._reply(request.queries, request.replies.whole))

    def score(
        self,
        query: str | list[int] | None = None,
        items: str | list[str] | list[list[int]] | None = None,
        label_token_ids: list[int] | None = None,
        apply_softmax: bool = False,
        item_first: bool = False,
    ) -> list[list[float]]:
        """What `/v1/score` would answer: for each item, how likely each label is to follow it and the query."""
        request = _read_score(query, items, label_token_ids, apply_softmax, item_first)
        return self._background.run(self._reply(request.queries, request.scores))

    async def async_score(
        self,
        query: str | list[int] | None = None,
        items: str | list[str] | list[list[int]] | None = None,
        label_token_ids: list[int] | None = None,
        apply_softmax: bool = False,
        item_first: bool = False,
    ) -> list[list[float]]:
        """`score`, for an event loop."""
        request = _read_score(query, items, label_token_ids, apply_softmax, item_first)
        return await self._background.run_async(self._reply(request.queries, request.scores))

    def encode(self, prompt: str | list[str] | None = None, image_data: object = None, **fields: Any) -> Any:
        """What `/encode` would answer: a dict with an embedding or a classifier's logits, or a list of them."""
        request = _read_encode("encode", prompt, fields | {"image_data": image_data})
        return self._background.run(self._reply(request.queries, request.whole))

    async def async_encode(
        self, prompt: str | list[str] | None = None, image_data: object = None, **fields: Any
    ) -> Any:
        """`encode`, for an event loop."""
        request = _read_encode("encode", prompt, fields | {"image_data": image_data})
        return await self._background.run_async(self._reply(request.queries, request.whole))

    def rerank(self, prompt: list[list[str]], **fields: Any) -> Any:
        """`encode` for [query, document] pairs, in their order. Each `embedding` holds one score."""
        request = _read_encode("rerank", prompt, fields)
        return self._background.run(self._reply(request.queries, request.whole))

    def get_server_info(self) -> dict[str, Any]:
        """As `/server_info`: every option's value, and what the engine made of them."""
        return self._background.run(self._information.server_info())

    def get_model_info(self) -> dict[str, Any]:
        """As `/model_info`."""
        return self._background.run(self._information.model_info())

    def shutdown(self) -> None:
        atexit.unregister(self.shutdown)
        self._cleanup.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.shutdown()

    async def _reply(self, queries: Sequence[Query], write: Callable[[Call], Result]) -> Result:
        async with self._frontend.call(queries, limits_totals=False) as call:
            return await call.reply(write)

    async def _events(self, request: GenerateRequest) -> AsyncGenerator[Reply, None]:
        async with self._frontend.call(request.queries, limits_totals=False) as call:
            async for answer in call:
                raise_if_failed(answer)
                yield request.replies.event(answer)


def _read(
    prompt: object, sampling_params: object, input_ids: object, stream: bool, rid: object, fields: dict[str, Any]
) -> GenerateRequest:
    # Over HTTP an unknown field is ignored, but here it is a typing mistake.
    if unknown := fields.keys() - GENERATE_KEYWORDS:
        raise TypeError(f"generate() got an unexpected keyword argument {min(unknown)!r}")
    values = {"text": prompt, "sampling_params": sampling_params, "input_ids": input_ids, "stream": stream, "rid": rid}
    return read_request(fields | values)


def _read_encode(purpose: Purpose, prompt: object, fields: dict[str, Any]) -> EncodeRequest:
    if unknown := fields.keys() - ENCODE_KEYWORDS:
        raise TypeError(f"{purpose}() got an unexpected keyword argument {min(unknown)!r}")
    return read_encode_request(fields | {"text": prompt}, purpose)


def _read_score(query: object, items: object, labels: object, apply_softmax: bool, item_first: bool) -> ScoreRequest:
    settings = {"apply_softmax": apply_softmax, "item_first": item_first}
    return read_score_request({"query": query, "items": items, "label_token_ids": labels, **settings})
