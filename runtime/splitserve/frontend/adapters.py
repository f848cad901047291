"""Adapters by name. Engines hold them, and a request carries the digest of the content that its name stood for."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, NamedTuple

import msgspec
from msgspec import Meta

from splitserve.frontend.control import require_all
from splitserve.frontend.errors import BadRequestError, RequestError, UnavailableError
from splitserve.frontend.fields import read_fields
from splitserve.frontend.query import Query
from splitserve.frontend.serving import Serving
from splitserve.options.adapters import NAME_PATTERN, AdapterSource
from splitserve.protocol.calls import NOT_HERE, DeclareAdapters, LoadAdapter, UnloadAdapter
from splitserve.routing.link import EngineLink
from splitserve.routing.pool import EnginePool

MAX_NAMES_IN_ERROR = 16


class UnloadFields(msgspec.Struct):
    lora_name: Annotated[str, Meta(pattern=rf"\A{NAME_PATTERN}\Z")]


class AdapterOutcome(NamedTuple):
    success: bool
    error_message: str
    loaded_adapters: dict[str, str]  # their paths, by name


class Choice(NamedTuple):
    name: str
    field: str  # that gave it


class Adapters:
    def __init__(self, pool: EnginePool) -> None:
        self._pool = pool
        self._declared: Mapping[str, tuple[AdapterSource, ...]] = {}
        self._told: set[EngineLink] = set()
        pool.subscribe(self._tell_engines)

    @property
    def loaded(self) -> dict[str, str]:
        """The paths of those that some engine has, by name."""
        return {name: each.path for link in self._pool.links for name, each in link.info.adapters.named.items()}

    async def load(self, values: Mapping[str, Any]) -> AdapterOutcome:
        try:
            require_all(await self._pool.call_all(LoadAdapter(read_fields(values, AdapterSource))))
        except RequestError as error:
            return AdapterOutcome(False, str(error), self.loaded)
        return AdapterOutcome(True, "", self.loaded)

    async def unload(self, values: Mapping[str, Any]) -> AdapterOutcome:
        try:
            answers = await self._pool.call_all(UnloadAdapter(read_fields(values, UnloadFields).lora_name))
            require_all([answer for answer in answers if answer.status_code != NOT_HERE] or answers)
        except RequestError as error:
            return AdapterOutcome(False, str(error), self.loaded)
        return AdapterOutcome(True, "", self.loaded)

    def declare(self, by_revision: Mapping[str, tuple[AdapterSource, ...]]) -> None:
        """Have a revision's engines hold these, and each that comes later. Those of others are left as they are."""
        if by_revision != self._declared:
            self._declared = by_revision
            self._told.clear()
            self._tell_engines()

    def choice_of(self, serving: Serving, base_name: str) -> Choice | None:
        """Any other model name is let through, since clients are often set up with that of another server's model."""
        model, name = serving.model, None
        if model.startswith(f"{base_name}:"):
            name = model.removeprefix(f"{base_name}:")
        elif model and model != base_name:
            name = next(filter(self._is_known, (model, model.partition(":")[2])), None)
        if name is None:
            return None if serving.adapter_name is None else Choice(serving.adapter_name, "lora_path")
        if serving.adapter_name not in (None, name):
            raise BadRequestError("lora_path", f"names another adapter than the model {model[:300]!r} does")
        return Choice(name, "model")

    def holders(self, choices: Sequence[Choice]) -> list[EngineLink]:
        """The ready engines that have all of these. It raises unless there are some, or may be soon."""
        links, names = self._pool.ready_links, {choice.name for choice in choices}
        holders = [link for link in links if names <= link.info.adapters.named.keys()]
        for name, field in dict.fromkeys(choices) if links and not holders else ():
            problems = [link.info.adapters.problems.get(name) for link in links]
            if all(problems) and name not in self.loaded:
                raise UnavailableError(f"{field}: the adapter {name!r} cannot be loaded: {problems[0]}")
            if not self._is_known(name):
                others = ", ".join(sorted(self.loaded)[:MAX_NAMES_IN_ERROR]) or "none"
                raise BadRequestError(field, f"no adapter is loaded as {name[:300]!r}; the loaded ones are: {others}")
        return holders

    def _is_known(self, name: str) -> bool:
        is_declared = any(source.lora_name == name for sources in self._declared.values() for source in sources)
        return is_declared or any(name in link.info.adapters.named for link in self._pool.links)

    def _tell_engines(self) -> None:
        if self._declared:
            links = set(self._pool.links)
            for link in links - self._told:
                if link.revision in self._declared:
                    link.call(DeclareAdapters(self._declared[link.revision]))
            self._told = links


def bound_to(query: Query, choice: Choice | None, holder: EngineLink) -> Query:
    if choice is None:
        return query
    digest = holder.info.adapters.named[choice.name].digest
    serving = dataclasses.replace(query.serving, adapter_name=choice.name, adapter_digest=digest)
    return dataclasses.replace(query, serving=serving)
