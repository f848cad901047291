"""Fetches, decodes and resizes a call's images, off the event loop and within bounds."""

import asyncio
import dataclasses
from collections.abc import Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor

from splitserve.frontend.catalog import ServedModel
from splitserve.frontend.embeds import Embeds
from splitserve.frontend.errors import BadRequestError, UnavailableError
from splitserve.frontend.images.errors import ImageError
from splitserve.frontend.images.files import open_image, scheme_of
from splitserve.frontend.images.given import GivenImage
from splitserve.frontend.images.prompt import ProcessedImage, count_images
from splitserve.frontend.query import Query
from splitserve.options.media import max_images
from splitserve.protocol.requests import MAX_PIXEL_BYTES
from splitserve.scheduler.pictures import MAX_PICTURES

NUM_THREADS = 4
MAX_LOADS = 64  # at once; each may hold a whole file
MAX_LOADS_OF_CALL = 8
MAX_WAIT_S = 60.0


class ImageLoader:
    def __init__(self) -> None:
        self._threads = ThreadPoolExecutor(NUM_THREADS, thread_name_prefix="splitserve-images")
        self._places = asyncio.Semaphore(MAX_LOADS)

    async def load(self, queries: Sequence[Query], model: ServedModel, *, limits_totals: bool) -> Sequence[Query]:
        """The queries with their `processed_images`. With `limits_totals`, a prompt's limits hold for them all."""
        for query in queries:
            if query.images:
                _check(query, model)
        distinct = {_key_of(image): image for query in reversed(queries) for image in query.images}
        if not distinct:
            return queries
        if limits_totals and len(distinct) > MAX_PICTURES:
            raise BadRequestError("image_data", f"has {len(distinct)} images, and a batch may have {MAX_PICTURES}")
        max_bytes = MAX_PIXEL_BYTES * (1 if limits_totals else len(queries))
        processed = await self._load_all(distinct, model, max_bytes)
        return [
            dataclasses.replace(query, processed_images=tuple(processed[_key_of(image)] for image in query.images))
            for query in queries
        ]

    def close(self) -> None:
        self._threads.shutdown(wait=False)

    async def _load_all(
        self, images: dict[Hashable, GivenImage], model: ServedModel, max_bytes: int
    ) -> dict[Hashable, ProcessedImage]:
        processed: dict[Hashable, ProcessedImage] = {}
        waiting, num_bytes = iter(images.items()), 0

        async def work() -> None:
            nonlocal num_bytes
            for key, image in waiting:
                processed[key] = await self._load(image, model)
                if (num_bytes := num_bytes + processed[key].num_bytes) > max_bytes:
                    raise BadRequestError(image.field, f"the images take more than {max_bytes} bytes once resized")

        try:
            async with asyncio.TaskGroup() as group:
                for _ in range(min(len(images), MAX_LOADS_OF_CALL)):
                    group.create_task(work())
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None
        return processed

    async def _load(self, image: GivenImage, model: ServedModel) -> ProcessedImage:
        try:
            async with asyncio.timeout(MAX_WAIT_S):
                await self._places.acquire()
        except TimeoutError:
            raise UnavailableError(f"other requests' images kept the server busy for {MAX_WAIT_S:g} s") from None
        try:
            if scheme_of(image.source) in ("http", "https"):
                from splitserve.frontend.images.download import download  # its client is slow to import

                image = dataclasses.replace(image, source=await download(image.source, model.options))
            return await asyncio.get_running_loop().run_in_executor(self._threads, _process, image, model)
        except ImageError as error:
            raise BadRequestError(image.field, str(error)) from None
        finally:
            self._places.release()


def _process(image: GivenImage, model: ServedModel) -> ProcessedImage:
    assert model.image_processor is not None
    decoded = open_image(image.source, model.options)
    try:
        return model.image_processor.process(decoded, is_low_detail=image.is_low_detail)
    except ValueError as error:
        raise ImageError(f"it cannot be resized for the model: {str(error)[:200]}") from None


def _check(query: Query, model: ServedModel) -> None:
    field, own_limit = query.images[0].field, max_images(model.options.limit_mm_data_per_request)
    if model.image_processor is None:
        why = ": of Gemma 3, only the language model is served" if model.info.model_type == "gemma3" else ""
        raise BadRequestError(field, f"this model takes no images{why}")
    if isinstance(query.prompt, Embeds):
        raise BadRequestError(field, "a prompt of embeddings has no place for an image")
    limit = MAX_PICTURES if own_limit is None else min(own_limit, MAX_PICTURES)
    num_earlier = count_images(query.history, model.info.vision) if query.history and model.info.vision else 0
    if len(query.images) > (room := max(limit - num_earlier, 0)):
        earlier = f", and the session's earlier turns have {num_earlier}" if num_earlier else ""
        raise BadRequestError(query.images[room].field, f"a prompt may have {limit} images{earlier}")


def _key_of(image: GivenImage) -> Hashable:
    return image.source if isinstance(image.source, str | bytes) else id(image.source), image.is_low_detail
