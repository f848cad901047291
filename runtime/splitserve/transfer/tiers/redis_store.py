"""Records as strings in Valkey or Redis, whose own `maxmemory-policy` decides what goes."""

import contextlib
import errno
from collections.abc import Iterator, Sequence
from itertools import takewhile

import numpy as np
import numpy.typing as npt
import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from splitserve.errors import StartupError
from splitserve.transfer.tiers.blocks import Key
from splitserve.transfer.tiers.stores import FORMAT_VERSION

TIMEOUT_S = 10.0


class RedisStore:
    def __init__(self, url: str, password: str | None, prefix: str, ttl_s: int | None) -> None:
        self._prefix = f"{prefix}:v{FORMAT_VERSION}:"
        self._ttl_s = ttl_s
        try:
            self._client = redis.Redis.from_url(
                url.replace("valkey", "redis", 1) if url.startswith("valkey") else url,
                password=password,
                socket_timeout=TIMEOUT_S,
                socket_connect_timeout=TIMEOUT_S,
                retry=Retry(NoBackoff(), 1, (redis.ConnectionError,)),  # for a connection that a restart has closed
            )
        except ValueError as error:
            raise StartupError(f"--hicache-storage-backend-extra-config: url: {error}") from None

    def count_present(self, keys: Sequence[Key]) -> int:
        with _as_os_errors(), self._client.pipeline(transaction=False) as pipeline:
            for name in map(self._name_of, reversed(keys)):
                if self._ttl_s:
                    pipeline.expire(name, self._ttl_s)
                else:
                    pipeline.touch(name)
            return len(list(takewhile(bool, reversed(pipeline.execute()))))

    def get(self, key: Key, pieces: Sequence[memoryview]) -> int | None:
        with _as_os_errors():
            record = self._client.get(self._name_of(key))
        if not isinstance(record, bytes):
            return None
        rest = _as_array(memoryview(record))
        for piece in pieces if len(record) == sum(map(len, pieces)) else ():
            _as_array(piece)[:], rest = rest[: len(piece)], rest[len(piece) :]
        return len(record)

    def put(self, key: Key, pieces: Sequence[memoryview]) -> None:
        with _as_os_errors():
            self._client.set(self._name_of(key), np.concatenate(list(map(_as_array, pieces))).data, ex=self._ttl_s)

    def remove(self, key: Key) -> None:
        with _as_os_errors():
            self._client.unlink(self._name_of(key))

    def clear(self) -> None:
        with _as_os_errors(), self._client.pipeline(transaction=False) as pipeline:
            for name in self._client.scan_iter(f"{self._prefix}*", count=1000):
                pipeline.unlink(name)
            pipeline.execute()

    def _name_of(self, key: Key) -> str:
        return self._prefix + key.hex()


def _as_array(piece: memoryview) -> npt.NDArray[np.uint8]:
    """numpy copies without the GIL, which the scheduler needs."""
    return np.frombuffer(piece, np.uint8)


@contextlib.contextmanager
def _as_os_errors() -> Iterator[None]:
    try:
        yield
    except redis.TimeoutError as error:
        raise TimeoutError(str(error)) from None
    except redis.OutOfMemoryError as error:
        raise OSError(errno.ENOSPC, str(error)) from None
    except redis.RedisError as error:
        raise OSError(str(error)) from None
