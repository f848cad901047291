"""Builds the KV tiers that the options ask for, and answers the call that empties their store."""

import asyncio
import logging
import os
from collections.abc import Callable
from functools import partial
from pathlib import Path

import platformdirs

from splitserve.cache.kv import KvCache
from splitserve.engine.desk import Desk
from splitserve.errors import StartupError
from splitserve.options import TierOptions
from splitserve.options.compatibility import Kind, features_in, refuse_pairs
from splitserve.options.tiers import FileConfig, RedisConfig
from splitserve.protocol.calls import ClearStorage, RefusedError
from splitserve.runner.startup import StartedRunner
from splitserve.scheduler.tiers import Tiers
from splitserve.transfer.tiers.blocks import pages_per_block
from splitserve.transfer.tiers.file_store import FileStore
from splitserve.transfer.tiers.hierarchy import Hierarchy
from splitserve.transfer.tiers.stores import Store

logger = logging.getLogger(__name__)


def open_store(options: TierOptions) -> Store | None:
    match options.storage_config():
        case FileConfig(max_size_gb):
            folder = options.hicache_storage_dir or os.environ.get("SGLANG_HICACHE_FILE_BACKEND_STORAGE_DIR")
            path = Path(folder).expanduser() if folder else platformdirs.user_cache_path("splitserve") / "kv"
            return FileStore(path, int(max_size_gb * 1e9))
        case RedisConfig(url, prefix, ttl_s):
            from splitserve.transfer.tiers.redis_store import RedisStore  # its client library is slow to import

            return RedisStore(url, os.environ.get("REDIS_PASSWORD", "").strip() or None, prefix, ttl_s)
    return None


def make_tiers(
    options: TierOptions, started: StartedRunner, store: Store | None, wake: Callable[[], None], cache: KvCache
) -> Tiers:
    if not options.enable_hierarchical_cache:
        return Tiers()
    capacity = started.runner.capacity
    if capacity.groups[-1].slides:  # a draft's layers can make it so, which the model's own kinds do not show
        refuse_pairs({Kind.HYBRID, *features_in(options)})
    page_bytes, block_pages = sum(each.page_bytes for each in capacity.groups), pages_per_block(cache.page_size)
    num_pages = int(
        options.hicache_size * 1e9 / page_bytes if options.hicache_size else options.hicache_ratio * cache.num_pages
    )
    if not (num_pages := num_pages - num_pages % block_pages):
        raise StartupError(
            f"the host's KV tier is too small for one block of {block_pages * page_bytes} bytes; "
            "raise --hicache-ratio or --hicache-size"
        )
    memory = started.page_memory.open_host_pages(num_pages)
    logger.info(
        "The host tier holds %d tokens in %.2f GiB", num_pages * cache.page_size, num_pages * page_bytes / 2**30
    )
    return Hierarchy(cache, started.model.kv_fingerprint, memory, store, options, wake)


def offer_clearing(desk: Desk, store: Store | None) -> None:
    desk.handle(ClearStorage, partial(_clear, store))


async def _clear(store: Store | None, call: ClearStorage, frontend: bytes) -> None:
    if store is None:
        raise RefusedError("this worker has no --hicache-storage-backend")
    try:
        await asyncio.to_thread(store.clear)
    except OSError as error:
        raise RefusedError(f"the store cannot be cleared: {error}", 503) from None
