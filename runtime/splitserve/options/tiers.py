"""The options of the KV tiers below the device."""

from dataclasses import dataclass
from typing import Annotated, Literal

import msgspec
from msgspec import Meta

from splitserve.errors import OptionError
from splitserve.options.parsing import option
from splitserve.options.values import flag_of

WritePolicy = Literal["write_through", "write_through_selective", "write_back"]
MAX_PREFETCH_WAIT_S = 20.0  # less than a handoff's receiver waits


class FileConfig(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    max_size_gb: Annotated[float, Meta(gt=0, le=1e9)] = 32.0


class RedisConfig(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    url: str
    prefix: Annotated[str, Meta(pattern=r"^[\w.:-]{1,64}\Z")] = "splitserve"
    ttl_s: Annotated[int, Meta(ge=1, le=2**31)] | None = None

    def __post_init__(self) -> None:
        user, has_user, _ = self.url.partition("://")[2].rpartition("@")
        if (has_user and ":" in user) or "password=" in self.url:
            raise ValueError("the url would show its password to whoever reads the options; set REDIS_PASSWORD")


@dataclass(frozen=True)
class TierOptions:
    enable_hierarchical_cache: bool = option(False, "Keep cached KV in host memory too, and bring it back from there.")
    hicache_ratio: Annotated[float, Meta(gt=0, le=1e6)] = option(2.0, "The host tier's size, in times the KV pool's.")
    hicache_size: Annotated[float, Meta(ge=0, le=1e6)] = option(0.0, "Its size in GB instead, unless this is 0.")
    hicache_write_policy: WritePolicy = option(
        "write_through",
        "When KV goes to the host: as it is cached, at its first hit (`write_through_selective`), or as its eviction "
        "draws near (`write_back`).",
    )
    hicache_storage_backend: Literal["file", "redis", "valkey"] | None = option(
        None, "Also write the host tier's KV to this store, and look there for what the host lacks."
    )
    hicache_storage_dir: str | None = option(
        None, "The `file` backend's folder. Default: SGLANG_HICACHE_FILE_BACKEND_STORAGE_DIR, or one under ~/.cache."
    )
    hicache_storage_backend_extra_config: str = option("{}", "The backend's settings.", is_json=True)
    hicache_storage_prefetch_policy: Literal["best_effort", "timeout", "wait_complete"] = option(
        "timeout",
        "How long a request waits for storage: not at all, for --hicache-storage-prefetch-timeout, or for up to 20 s.",
    )
    hicache_storage_prefetch_timeout: Annotated[float, Meta(gt=0, le=MAX_PREFETCH_WAIT_S)] = option(
        2.0, "Seconds after which a request waits for storage no longer."
    )

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if name.startswith("hicache") and value != getattr(TierOptions, name) and (needed := self._lacks(name)):
                raise OptionError(f"{flag_of(name)} has no effect without {needed}")
        self.storage_config()

    @property
    def prefetch_patience_s(self) -> float:
        is_patient = self.hicache_storage_prefetch_policy == "wait_complete"
        return MAX_PREFETCH_WAIT_S if is_patient else self.hicache_storage_prefetch_timeout

    def storage_config(self) -> FileConfig | RedisConfig | None:
        if self.hicache_storage_backend is None:
            return None
        text = self.hicache_storage_backend_extra_config
        try:
            if self.hicache_storage_backend == "file":
                return msgspec.json.decode(text, type=FileConfig)
            return msgspec.json.decode(text, type=RedisConfig)
        except msgspec.DecodeError as error:
            raise OptionError(f"--hicache-storage-backend-extra-config: {error}") from None

    def _lacks(self, name: str) -> str | None:
        if not self.enable_hierarchical_cache:
            return "--enable-hierarchical-cache"
        if name == "hicache_storage_dir" and self.hicache_storage_backend != "file":
            return "--hicache-storage-backend file"
        if name == "hicache_storage_prefetch_timeout" and self.hicache_storage_prefetch_policy != "timeout":
            return "--hicache-storage-prefetch-policy timeout"
        return "--hicache-storage-backend" if "storage" in name and not self.hicache_storage_backend else None
