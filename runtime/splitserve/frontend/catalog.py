"""The models that the linked engines serve. During a rollout there are two, each with its own tokenizer."""

import asyncio
import dataclasses
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any
from weakref import WeakKeyDictionary, WeakValueDictionary

import msgspec
import xxhash

from splitserve.frontend.chat_style import ChatStyle
from splitserve.frontend.errors import BadRequestError
from splitserve.frontend.images.processors import ImageProcessor, load_processor
from splitserve.frontend.model_defaults import read_model_defaults
from splitserve.frontend.preferences import read_preferences
from splitserve.frontend.tokenizer import Tokenizer, import_auto_tokenizer
from splitserve.options import FrontendOptions
from splitserve.protocol.info import ModelInfo
from splitserve.protocol.messages import FrontendBundle
from splitserve.routing.link import EngineLink


@dataclass(frozen=True)
class ServedModel:
    name: str
    info: ModelInfo
    tokenizer: Tokenizer | None
    options: FrontendOptions
    preferences: Mapping[str, Any]  # sampling fields, for requests that leave them out
    chat_preferences: Mapping[str, Any] = dataclasses.field(default_factory=dict)  # those, over the model's own
    chat: ChatStyle | None = None  # with a tokenizer
    image_processor: ImageProcessor | None = None

    def require_tokenizer(self, field: str) -> Tokenizer:
        if self.tokenizer is None:
            raise BadRequestError(field, "needs a tokenizer, and the model runs with --skip-tokenizer-init")
        return self.tokenizer

    def require_chat(self, field: str) -> ChatStyle:
        self.require_tokenizer(field)
        assert self.chat is not None
        return self.chat


# For the answers to a request that is aborted before any model has been chosen for it.
NO_MODEL = ServedModel(
    "",
    ModelInfo(
        model_path="",
        model_type="",
        architectures=[],
        vocab_size=0,
        context_length=0,
        eos_token_ids=[],
        model_fingerprint="",
        kv_fingerprint="",
    ),
    None,
    FrontendOptions(),
    {},
)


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
        tokenizer = chat = images = None
        loop = asyncio.get_running_loop()
        if not bundle.options.skip_tokenizer_init:
            tokenizer = await loop.run_in_executor(self._loader, self._tokenizer_for, bundle)
            chat = await loop.run_in_executor(self._loader, ChatStyle, tokenizer, bundle.options)
        if link.info.model.vision is not None:
            images = await loop.run_in_executor(self._loader, load_processor, bundle, link.info.model, tokenizer)
        name = bundle.options.served_model_name or link.info.model.model_path
        preferences = read_preferences(bundle.options.preferred_sampling_params)
        self.latest = self._models[link] = ServedModel(
            name,
            link.info.model,
            tokenizer,
            bundle.options,
            preferences,
            read_model_defaults(bundle) | preferences,
            chat,
            images,
        )

    def model_of(self, link: EngineLink) -> ServedModel:
        if self._models[link].info is not link.info.model:  # its weights have been updated
            self._models[link] = replace(self._models[link], info=link.info.model)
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
