"""The real KV tiers over a fake runner's pages, with no threads: the test decides when each copy happens."""

import types
from itertools import takewhile
from unittest import mock

from splitserve.options import TierOptions
from splitserve.protocol.status import TierStatus
from splitserve.scheduler.tiers import Tiers
from splitserve.transfer.tiers import blocks
from splitserve.transfer.tiers.hierarchy import Hierarchy
from splitserve.transfer.tiers.records import DamagedError


class MemoryStore:
    def __init__(self):
        self.records = {}

    def count_present(self, keys):
        return len(list(takewhile(self.records.__contains__, keys)))

    def get(self, key, pieces):
        rest = record = self.records.get(key)
        for piece in pieces if record else ():
            piece[:], rest = rest[: len(piece)], rest[len(piece) :]
        return record and len(record)

    def put(self, key, pieces):
        self.records[key] = bytearray().join(pieces)

    def remove(self, key):
        self.records.pop(key, None)

    def damage(self, choice):
        if self.records:
            list(self.records.values())[choice % len(self.records)][-1] ^= 1


class SteppedTiers:
    def __init__(self, num_blocks, block_pages=1, has_store=False, **options):
        self.store = MemoryStore()
        self.jobs = []  # each with the name of its lane
        self._deadlines = []
        self._num_blocks, self._block_pages, self._has_store = num_blocks, block_pages, has_store
        backend = "file" if has_store else None
        self._options = TierOptions(enable_hierarchical_cache=True, hicache_storage_backend=backend, **options)
        self._tiers = Tiers()

    @property
    def has_work(self):
        return bool(self.jobs)

    def status(self):
        return self._tiers.status() or TierStatus()

    def build(self, runner, cache):
        if self._num_blocks:
            memory = runner.open_host_pages(self._num_blocks * self._block_pages)
            with mock.patch.object(blocks, "pages_per_block", return_value=self._block_pages):
                store = self.store if self._has_store else None
                self._tiers = Hierarchy(cache, "fake", memory, store, self._options, lambda: None, self._make_lane)
        return self._tiers

    def run_job(self, choice=0, lane=None):
        """Returns whether there was one."""
        jobs = [job for job in self.jobs if lane in (None, job[0])]
        if jobs:
            self.jobs.remove(job := jobs[choice % len(jobs)])
            job[1]()
        return bool(jobs)

    def pass_deadlines(self):
        while self._deadlines:
            self._deadlines.pop(0)()

    def _make_lane(self, name, num_threads, sequels):
        def submit(work, then):
            def job():
                try:
                    outcome = None if name == "kv-deadline" else work()
                except (OSError, DamagedError) as error:
                    outcome = error
                sequels.add(lambda: then(outcome))

            self._deadlines.append(job) if name == "kv-deadline" else self.jobs.append((name, job))

        return types.SimpleNamespace(submit=submit)
