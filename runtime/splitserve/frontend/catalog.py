"""The models that the linked engines serve. During a rollout there are two, each with its own tokenizer."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from weakref import WeakKeyDictionary, WeakValueDictionary

import msgspec
import xxhash

from splitserve.frontend.errors import BadRequestError
from splitserve.frontend.query import Limits, Query, build_requests
from splitserve.frontend.tokenizer import Tokenizer, import_auto_tokenizer
from splitserve.protocol.messages import FrontendBundle, GenerationRequest, ModelInfo
from splitserve.routing.link import EngineLink


@dataclass(frozen=True)
class ServedModel:
    name: str
    info: ModelInfo
    tokenizer: Tokenizer | None

    def requests_for(self, query: Query, limits: Limits) -> list[GenerationRequest]:
        if query.needs_text:
            self._require_tokenizer(query.names.prompt)
        if query.sampling.stop:
            self._require_tokenizer(query.names.sampling_prefix + "stop")
        if isinstance(query.prompt, list):
            prompt_ids = query.prompt
        else:
            tokenizer = self._require_tokenizer(query.names.prompt)
            prompt_ids = tokenizer.encode(query.prompt, query.names.prompt, limits.on_some_engine)
        return build_requests(query, prompt_ids, self.info, limits)

    def _require_tokenizer(self, field: str) -> Tokenizer:
        if self.tokenizer is None:
            raise BadRequestError(field, "needs a tokenizer, and the model runs with --skip-tokenizer-init")
        return self.tokenizer


class Catalog:
    def __init__(self) -> None:
        self.latest: ServedModel | None = None  # stays when its engines are gone
        self._models: WeakKeyDictionary[EngineLink, ServedModel] = WeakKeyDictionary()
        self._tokenizers: WeakValueDictionary[bytes, Tokenizer] = WeakValueDictionary()
        # One thread: transformers' lazy imports break when two run them at once.
        self._loader = ThreadPoolExecutor(1, thread_name_prefix="splitserve-loader")

    def preload(self) -> None:
        """Import transformers now, while the engines are still starting."""
        self._loader.submit(import_auto_tokenizer)

    async def register(self, link: EngineLink) -> None:
        # Each engine is asked, because a new chat template or served name leaves the fingerprint as it was.
        bundle = await link.fetch_bundle()
        tokenizer = None
        if not bundle.options.skip_tokenizer_init:
            tokenizer = await asyncio.get_running_loop().run_in_executor(self._loader, self._tokenizer_for, bundle)
        name = bundle.options.served_model_name or link.info.model.model_path
        self.latest = self._models[link] = ServedModel(name, link.info.model, tokenizer)

    def model_of(self, link: EngineLink) -> ServedModel:
        return self._models[link]

    def close(self) -> None:
        self._loader.shutdown(wait=False, cancel_futures=True)

    def _tokenizer_for(self, bundle: FrontendBundle) -> Tokenizer:
        digest = xxhash.xxh3_128_digest(msgspec.msgpack.encode(bundle.files, order="sorted"))
        tokenizer = self._tokenizers.get(digest) or Tokenizer.from_files(bundle.files)
        self._tokenizers[digest] = tokenizer
        if bundle.options.chat_template is not None:
            tokenizer.check_chat_template()
        return tokenizer
