"""The logit processors that a server offers, and making one for a request."""

import asyncio
import logging
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import entry_points

from splitserve.errors import StartupError
from splitserve.guidance.errors import GuideError
from splitserve.guidance.plugin import ENTRY_POINT_GROUP, LogitProcessor, ProcessorContext
from splitserve.protocol.info import ModelInfo
from splitserve.protocol.requests import NamedProcessor

logger = logging.getLogger(__name__)

NUM_THREADS = 4
TIMEOUT_S = 30.0


class ParamsError(GuideError):
    """The fault is in `custom_params`."""


def _built_in() -> dict[str, type[LogitProcessor]]:
    from splitserve.guidance.builtin_processors import BUILT_IN

    return dict(BUILT_IN)


def installed_processors() -> dict[str, type[LogitProcessor]]:
    classes = _built_in()
    for entry in entry_points(group=ENTRY_POINT_GROUP):
        subject = f"the logit processor {entry.name!r} ({entry.value})"
        try:
            loaded = entry.load()
        except Exception as error:
            raise StartupError(f"cannot load {subject}: {error!r}") from None
        if not (isinstance(loaded, type) and issubclass(loaded, LogitProcessor)):
            raise StartupError(f"{subject} is not a subclass of splitserve.guidance.plugin.LogitProcessor")
        if classes.setdefault(entry.name, loaded) is not loaded:
            raise StartupError(f"{subject} has the name of another one")
    return classes


class Processors:
    def __init__(
        self, classes: Mapping[str, type[LogitProcessor]], model: ModelInfo, added_token_ids: Mapping[str, int]
    ) -> None:
        """`classes` is empty if processors are not enabled."""
        self._classes = classes
        self._model = model
        self._added_token_ids = added_token_ids
        self._threads = ThreadPoolExecutor(NUM_THREADS, "processors")

    async def make(self, named: NamedProcessor, prompt_ids: Sequence[int]) -> LogitProcessor:
        processor_class = _built_in()[named.name] if named.is_part_of_api else self._find(named.name)
        context = ProcessorContext(
            vocab_size=self._model.vocab_size,
            eos_token_ids=tuple(self._model.eos_token_ids),
            added_token_ids=self._added_token_ids,
            prompt_ids=prompt_ids,
        )
        making = asyncio.wrap_future(self._threads.submit(processor_class, named.params, context))
        try:
            async with asyncio.timeout(TIMEOUT_S):
                return await making
        except ValueError as error:
            raise ParamsError(f"{error!s:.500}") from None
        except TimeoutError:
            raise GuideError(f"{named.name} was not ready within {TIMEOUT_S:g} s", 503) from None
        except Exception as error:  # a KeyError, say, for a parameter that is missing
            logger.warning("The logit processor %s could not be made", named.name, exc_info=True)
            raise ParamsError(f"{named.name} failed on them with {error!r:.500}") from None

    def _find(self, name: str) -> type[LogitProcessor]:
        if name in self._classes:
            return self._classes[name]
        if not self._classes:
            raise GuideError("the server was started without --enable-custom-logit-processor")
        raise GuideError(
            f"{name!r:.100} is neither built in nor an entry point of the group {ENTRY_POINT_GROUP}; "
            f"there are {', '.join(sorted(self._classes))}"
        )
