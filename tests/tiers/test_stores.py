"""The backends, their format and their options."""

import errno
import hashlib
import os
import shutil
import struct
from array import array
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import xxhash

from splitserve.errors import OptionError, StartupError
from splitserve.options import ServeOptions, from_mapping
from splitserve.transfer.tiers.blocks import Blocks
from splitserve.transfer.tiers.file_store import FileStore
from splitserve.transfer.tiers.records import DamagedError, read_record, write_record
from splitserve.transfer.tiers.redis_store import RedisStore

KEYS = [bytes([number]) * 32 for number in range(100)]
RECORD_BYTES = 64 + 1000


def write(store, key):
    return write_record(store, key, [memoryview(key[:1] * 300), memoryview(key[:1] * 700)])


def read(store, key):
    pieces = [memoryview(bytearray(size)) for size in (300, 700)]
    return b"".join(pieces) if read_record(store, key, pieces) else None


@pytest.fixture(params=["file", "valkey"])
def store(request, tmp_path):
    if request.param == "file":
        return FileStore(tmp_path, 10**9)
    return RedisStore(request.getfixturevalue("valkey").url, None, "test", None)


def test_a_store_gives_back_what_it_has_and_counts_up_to_the_first_gap(store):
    assert [write(store, KEYS[number]) for number in (0, 1, 3, 1)] == [True, True, True, False]
    assert (store.count_present(KEYS), read(store, KEYS[3]), read(store, KEYS[2])) == (2, b"\3" * 1000, None)
    store.clear()
    assert store.count_present(KEYS) == 0


@pytest.mark.parametrize("harm", ["half", "empty", "longer", "flipped", "another's", "another version"])
def test_a_damaged_or_foreign_record_is_refused_and_makes_way(store, harm):
    write(store, KEYS[0])
    store.get(KEYS[0], [memoryview(record := bytearray(RECORD_BYTES))])
    key = KEYS[1] if harm == "another's" else KEYS[0]
    harmed = {
        "half": record[:500],
        "empty": b"",
        "longer": record + b"\0",
        "flipped": record[:-1] + b"\1",
        "another version": record[:4] + b"\2" + record[5:],
    }
    store.put(key, [memoryview(harmed.get(harm, record))])
    with pytest.raises(DamagedError):
        read(store, key)
    assert (write(store, key), read(store, key)) == (True, key[:1] * 1000)


def test_version_1_is_as_the_manual_describes_it(tmp_path):
    token_ids, payload = array("I", range(130)), b"\7" * 1000
    origin = hashlib.sha256(b"print 0/1 64").digest()
    key = hashlib.sha256(origin + struct.pack("<I4s128I", 4, b"salt", *range(128))).digest()
    path = tmp_path / "v1" / key.hex()[:2] / f"{key.hex()}.kv"
    path.parent.mkdir(parents=True)
    path.write_bytes(b"SSKV" + struct.pack("<I32sQ", 1, key, 1000) + xxhash.xxh3_128_digest(payload) + payload)
    assert read(FileStore(tmp_path, 10**9), Blocks("print", 16).of(b"salt", token_ids, 130)[1].key) == payload


def test_a_folder_stays_under_its_cap_by_dropping_what_was_used_longest_ago(tmp_path):
    store = FileStore(tmp_path, 20 * RECORD_BYTES)
    (tmp_path / "v1" / "notes.txt").write_text("not ours")
    for number, key in enumerate(KEYS):
        write(store, key)
        os.utime(next(tmp_path.rglob(f"{key.hex()}.kv")), (number, number))
        assert store.count_present(KEYS[:1]) == 1
        assert len(list(tmp_path.rglob("*.kv"))) <= 20
    assert store.count_present(KEYS[-17:]) == 17
    store.clear()
    assert [path.name for path in tmp_path.rglob("*.*")] == ["notes.txt"]


def test_a_folder_on_a_small_disk_leaves_a_tenth_of_it_free(tmp_path, monkeypatch):
    def usage(_):
        return SimpleNamespace(total=30 * RECORD_BYTES, free=(30 - len(list(tmp_path.rglob("*.kv")))) * RECORD_BYTES)

    monkeypatch.setattr(shutil, "disk_usage", usage)
    store = FileStore(tmp_path, 10**9)
    assert all(write(store, key) and usage(tmp_path).free >= 3 * RECORD_BYTES for key in KEYS)


def test_engines_that_share_a_folder_never_see_half_a_record(tmp_path):
    def churn(_):
        store = FileStore(tmp_path, 10 * RECORD_BYTES)
        for key in KEYS * 2:
            write(store, key)
            assert read(store, key) in (None, key[:1] * 1000)

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(churn, range(4)))
    assert len(list(tmp_path.rglob("*.*"))) <= 14


def test_a_folder_that_cannot_be_made_is_named(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(StartupError, match=r"cannot keep KV in .*file: Not a directory"):
        FileStore(tmp_path / "file", 10**9)


def test_valkey_gets_a_password_and_a_lifetime_keeps_other_keys_and_says_when_it_is_full(valkey):
    valkey.client.set("theirs", 1)
    valkey.client.config_set("requirepass", "sesame")
    with pytest.raises(OSError, match=r"(?i)auth"):
        write(RedisStore(valkey.url, None, "test", None), KEYS[0])
    store = RedisStore(valkey.url, "sesame", "test", 1000)
    write(store, KEYS[0])
    assert 0 < valkey.client.ttl(f"test:v1:{KEYS[0].hex()}") <= 1000
    store.clear()
    assert valkey.client.keys() == [b"theirs"]
    valkey.client.config_set("maxmemory", 1)
    with pytest.raises(OSError, match="maxmemory") as caught:
        write(store, KEYS[0])
    assert caught.value.errno == errno.ENOSPC


ON = {"enable_hierarchical_cache": True}
REDIS = ON | {"hicache_storage_backend": "redis"}


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"hicache_ratio": 3}, "no effect without --enable-hierarchical-cache"),
        (ON | {"disable_radix_cache": True}, "drop --disable-radix-cache"),
        (ON | {"hicache_storage_backend": "hf3fs"}, "hf3fs"),
        (ON | {"hicache_storage_prefetch_timeout": 1}, "no effect without --hicache-storage-backend"),
        (REDIS, "missing required field `url`"),
        (REDIS | {"hicache_storage_backend_extra_config": {"url": "redis://a", "ttl": 1}}, "unknown field `ttl`"),
        (REDIS | {"hicache_storage_backend_extra_config": {"url": "redis://:sesame@a"}}, "set REDIS_PASSWORD"),
    ],
)
def test_options_that_do_not_fit_are_refused_with_the_reason(options, words):
    with pytest.raises(OptionError, match=words) as caught:
        from_mapping(ServeOptions, {"model_path": "m"} | options)
    assert "sesame" not in str(caught.value)
