"""Adapters on the device. A step in which no row has one runs exactly as if they were not enabled."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import nn

from splitserve.errors import StartupError
from splitserve.layers.adapters import AdapterLayout, PackedAdapter, SlotMemory, blocks_for
from splitserve.layers.context import StepAdapters
from splitserve.loading.adapters import StoredAdapter, read_adapter
from splitserve.loading.weights import is_finite
from splitserve.models.decoder import Decoder
from splitserve.options.adapters import DEFAULT_MAX_RANK, MAX_RANK, TARGET_MODULES, AdapterOptions, AdapterSource
from splitserve.runner.memory import GIB, device_memory
from splitserve.runner.staging import upload
from splitserve.scheduler.adapters import Adapter
from splitserve.scheduler.step import StepPlan
from splitserve_kernels.operands import AdapterWeights, Batch

NO_SLOT = -1


class AdapterReader:
    """Settles which adapters fit, and brings them into host memory."""

    def __init__(
        self, model: Decoder, options: AdapterOptions, download_dir: str | None, whole: Decoder | None = None
    ) -> None:
        """`whole` is the outline of a model of which this rank has a share."""
        self._download_dir = download_dir
        self._own_name = model.own_name
        self._dtype, self._device = model.embed_tokens.weight.dtype, model.embed_tokens.weight.device
        self._num_slots = options.max_loras_per_batch
        stored = {source: read_adapter(source.lora_path, source.revision, download_dir) for source in options.sources}
        ranks, targets = [each.rank for each in stored.values()], [each.targets for each in stored.values()]
        self._max_rank = options.max_lora_rank or min(max(ranks, default=DEFAULT_MAX_RANK), MAX_RANK)
        self._targets = options.targets or set().union(*targets) or set(TARGET_MODULES)
        self._layout, self._share = AdapterLayout(model, self._targets), model.share
        self._whole_shapes = AdapterLayout(whole or model, self._targets).shapes
        if not self._whole_shapes:
            targets_named = ", ".join(sorted(self._targets))
            raise StartupError(f"this model has no layer that can take an adapter for {targets_named}")
        self.initial = {source: self._pack(each, source.lora_path) for source, each in stored.items()}

    def read(self, source: AdapterSource) -> Adapter:
        """Raises `StartupError` with the reason why it does not fit."""
        return self._pack(read_adapter(source.lora_path, source.revision, self._download_dir), source.lora_path)

    def allocate_slots(self) -> SlotMemory:
        num_bytes = self._num_slots * self._bytes_for(self._max_rank)
        if num_bytes > (free_bytes := device_memory(self._device).free_bytes):
            raise StartupError(
                f"the adapters' slots take {num_bytes / GIB:.2f} GiB, and only {free_bytes / GIB:.2f} GiB are free on "
                f"{self._device}; lower --max-lora-rank or --max-loras-per-batch"
            )
        return SlotMemory(self._layout, self._num_slots, self._max_rank, self._dtype, self._device)

    def _bytes_for(self, rank: int) -> int:
        return blocks_for(rank) * self._layout.block_size * self._dtype.itemsize

    def _pack(self, stored: StoredAdapter, path: str) -> Adapter:
        stored = StoredAdapter({self._own_name(name) or name: each for name, each in stored.factors.items()})
        self._check_fit(stored, path)
        cuts, held = self._share.cuts, self._layout.shapes
        factors = {name: each.cut(cuts.get(f"{name}.weight")) for name, each in stored.factors.items() if name in held}
        packed = self._layout.pack(factors, self._dtype, pins=self._device.type == "cuda")
        # In a batch, one adapter's weights are multiplied by the others' zeros.
        if packed.nbytes and not is_finite(packed.values):
            raise StartupError(f"{path} has values that are not finite in {self._dtype}")
        return Adapter(_digest(stored), packed)

    def _check_fit(self, stored: StoredAdapter, path: str) -> None:
        if stored.rank > self._max_rank:
            raise StartupError(f"{path} has rank {stored.rank}, and --max-lora-rank is {self._max_rank}")
        if others := stored.targets - self._targets:
            raise StartupError(
                f"{path} adapts {', '.join(sorted(others))}, and --lora-target-modules is "
                f"{' '.join(sorted(self._targets))}"
            )
        for name, (down, up, _) in stored.factors.items():
            if name not in self._whole_shapes:
                raise StartupError(f"{path} is for another model: this one has no {name[:200]}")
            if (shape := [len(up), down.shape[1]]) != (own := list(self._whole_shapes[name])):
                raise StartupError(f"{path} is for another model: its {name} is {shape}, not {own}")
        num_bytes, free_bytes = self._bytes_for(stored.rank), device_memory(torch.device("cpu")).free_bytes
        if 2 * num_bytes > free_bytes:  # pinned memory comes in powers of two
            raise StartupError(
                f"{path} takes {num_bytes / GIB:.2f} GiB of host memory, and only {free_bytes / GIB:.2f} GiB are free"
            )


def _digest(stored: StoredAdapter) -> str:
    """It keeps tenants' KV apart, so it must withstand a search for collisions. No option of a worker changes it."""
    digest = hashlib.sha256()
    for name, (down, up, scale) in stored.factors.items():
        digest.update(repr((name, scale, [(list(each.shape), each.dtype) for each in (down, up)])).encode())
        for each in (down, up):
            digest.update(each.view(torch.uint8).numpy().data)
    return digest.hexdigest()


@dataclass(frozen=True)
class RowAdapters:
    """What a step reads to find its tokens' adapters."""

    weights: Mapping[nn.Module, AdapterWeights]
    row_slots: torch.Tensor

    def for_rows(self, rows: torch.Tensor) -> StepAdapters:
        """For tokens that are of no step's entries. `rows` has each one's."""
        slots = self.row_slots.index_select(0, rows)
        return StepAdapters(self.weights, slots, slots)

    def for_step(self, batch: Batch) -> StepAdapters:
        entries = batch.entries
        entry_slots = torch.where(batch.lengths > 0, self.row_slots.index_select(0, entries.rows), NO_SLOT)
        if not entries.max_prefills and entries.num_tokens == len(entries):
            return StepAdapters(self.weights, entry_slots, entry_slots)
        token_slots = nn.functional.pad(entry_slots, (0, 1), value=NO_SLOT).index_select(0, entries.of_tokens())
        return StepAdapters(self.weights, token_slots, entry_slots)


@dataclass
class SlotFiller:
    """Carries out what plans say about adapters."""

    memory: SlotMemory
    rows: RowAdapters
    _digests: dict[int, str] = field(default_factory=dict)  # by slot

    def __post_init__(self) -> None:
        self._row_slots = np.full(len(self.rows.row_slots), NO_SLOT, np.int32)

    def prepare(self, plan: StepPlan) -> bool:
        """Whether any of the plan's rows has an adapter."""
        for setup in plan.setups:
            self._row_slots[setup.row] = NO_SLOT if setup.adapter is None else setup.adapter.slot
            if setup.adapter is not None and self._digests.get(setup.adapter.slot) != setup.adapter.adapter.digest:
                slot, adapter = setup.adapter
                assert isinstance(adapter.weights, PackedAdapter)
                self.memory.fill(slot, adapter.weights)
                self._digests[slot] = adapter.digest
        if plan.setups:
            self.rows.row_slots.copy_(upload(self._row_slots.copy(), self.rows.row_slots.device))
        return bool(self._row_slots[plan.rows].max() != NO_SLOT)
