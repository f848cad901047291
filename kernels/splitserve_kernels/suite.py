"""The set of kernels that one runner uses. Only `triton_suite` imports Triton."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Protocol

from torch import Tensor

from splitserve_kernels import (
    acceptance_twin,
    adapters_twin,
    decode_attention_twin,
    experts_twin,
    latent_attention_twin,
    linear_twin,
    mask_twin,
    ngrams_twin,
    norm_twin,
    prefill_attention_twin,
    quantized_linear_twin,
    rope_twin,
    rows_twin,
    sampling_twin,
    span_attention_twin,
    sparse_attention_twin,
    tile_attention_twin,
    tree_attention_twin,
)
from splitserve_kernels.cpu import decode_attention as cpu_attention
from splitserve_kernels.cpu import linear as cpu_linear
from splitserve_kernels.operands import (
    AdapterWeights,
    Batch,
    Choices,
    Entries,
    GroupBatch,
    Labels,
    LatentRotary,
    Norm,
    Rotary,
    Rotated,
    Routing,
    Rows,
    Sights,
    Spans,
    Tree,
    Verdict,
)
from splitserve_kernels.quantized import Matrix, Quantized


class PlannedPrefill(Protocol):
    def __call__(self, rotated: Rotated, cache: Tensor) -> Tensor: ...


class PlannedDecode(Protocol):
    def __call__(self, qkv: Tensor, rotary: Rotary, cache: Tensor, outputs: Tensor) -> None: ...


class PlannedLatent(Protocol):
    def __call__(
        self, content: Tensor, positional: Tensor, latents: Tensor, rotary: LatentRotary, cache: Tensor
    ) -> Tensor: ...


@dataclass(frozen=True)
class Kernels:
    prepare_batch: Callable[[Entries, Rows], Batch]
    linear: Callable[[Tensor, Tensor, Tensor | None, Norm | None, bool, Tensor | None], Tensor]
    quantized_linear: Callable[[Tensor, Quantized, Tensor | None, Norm | None, bool, Tensor | None], Tensor]
    rms_norm: Callable[[Tensor, Norm], Tensor]
    add_adapters: Callable[[Tensor, Tensor, AdapterWeights, Tensor, bool], Tensor]
    rotate_and_store: Callable[[Tensor, Rotary, Tensor, GroupBatch], Rotated]
    plan_prefill: Callable[[GroupBatch], PlannedPrefill]
    plan_decode: Callable[[GroupBatch, bool], PlannedDecode]
    plan_tree: Callable[[GroupBatch], PlannedPrefill]
    plan_latent: Callable[[GroupBatch], PlannedLatent]
    attend_to_spans: Callable[[Tensor, Tensor, GroupBatch, Spans, Tensor | None], Tensor]
    plan_dense_remainder: Callable[[GroupBatch, bool, Tensor], PlannedDecode]
    copy_labels: Callable[[Tensor, GroupBatch, Labels], None]
    attend_sparsely: Callable[[Rotated, Tensor, GroupBatch, Labels, Tensor, int, Tensor], None]
    plan_tiles: Callable[[GroupBatch, Sights], Callable[[Tensor, Tensor], Tensor]]
    route: Callable[[Tensor, Tensor | None, Routing], Choices]
    add_experts: Callable[[Tensor, Choices, Matrix, Matrix, Tensor], Tensor]
    mask_logits: Callable[[Tensor, Tensor, Tensor], None]
    sample: Callable[[Tensor, Batch, Rows], Tensor]
    advance_rows: Callable[[Batch, Tensor, Rows], None]
    continue_ngrams: Callable[[Batch, Rows, int], Tensor]
    accept_drafts: Callable[[Batch, Tree, Tensor, Rows], Verdict]
    compact_paths: Callable[[Tensor, Tensor, Tensor], None]
    graphs_decode: bool = False  # whether a step of one-token entries never waits for the device
    graphs_prefill: bool = False  # the same for any step
    # Steps of these sizes, as one fresh prompt and as that many decodes, meet everything that is compiled on first use.
    warm_up_sizes: Sequence[int] = ()


def torch_suite() -> Kernels:
    return Kernels(
        prepare_batch=rows_twin.prepare_batch,
        linear=linear_twin.linear,
        quantized_linear=quantized_linear_twin.quantized_linear,
        rms_norm=norm_twin.rms_norm,
        add_adapters=adapters_twin.add_adapters,
        rotate_and_store=rope_twin.rotate_and_store,
        plan_prefill=prefill_attention_twin.PrefillAttention,
        plan_decode=decode_attention_twin.DecodeAttention,
        plan_tree=tree_attention_twin.TreeAttention,
        plan_latent=latent_attention_twin.LatentAttention,
        attend_to_spans=span_attention_twin.attend_to_spans,
        plan_dense_remainder=sparse_attention_twin.plan_dense_remainder,
        copy_labels=sparse_attention_twin.copy_labels,
        attend_sparsely=sparse_attention_twin.attend_sparsely,
        plan_tiles=tile_attention_twin.TileAttention,
        route=experts_twin.route,
        add_experts=experts_twin.add_experts,
        mask_logits=mask_twin.mask_logits,
        sample=sampling_twin.sample,
        advance_rows=rows_twin.advance_rows,
        continue_ngrams=ngrams_twin.continue_ngrams,
        accept_drafts=acceptance_twin.accept_drafts,
        compact_paths=acceptance_twin.compact_paths,
    )


def cpu_suite(attends_by_torch: bool = False) -> Kernels:
    """For bfloat16 alone. Raises `BuildError` if the C kernels cannot be compiled here."""
    plan_decode = decode_attention_twin.DecodeAttention if attends_by_torch else cpu_attention.DecodeAttention
    return replace(torch_suite(), linear=cpu_linear.Linear(), plan_decode=plan_decode)


def triton_suite(prefill_backend: str = "triton", decode_backend: str = "triton") -> Kernels:
    """The backends are `triton`, `flashinfer` or `torch_native`, and for prefill also `cudnn`."""
    from splitserve_kernels import (
        acceptance,
        adapters,
        cudnn_attention,
        decode_attention,
        experts,
        latent_attention,
        linear,
        mask,
        ngrams,
        norm,
        prefill_attention,
        quantized_linear,
        rope,
        routing,
        rows,
        sampling,
        span_attention,
        sparse_attention,
        tile_attention,
        tree_attention,
    )
    from splitserve_kernels.linear_tiles import token_count_limits
    from splitserve_kernels.quantized_tiles import TOKEN_COUNT_LIMITS

    prefills: dict[str, Callable[[GroupBatch], PlannedPrefill]] = {
        "triton": prefill_attention.PrefillAttention,
        "cudnn": cudnn_attention.CudnnPrefillAttention,
        "torch_native": prefill_attention_twin.PrefillAttention,
    }
    decodes: dict[str, Callable[[GroupBatch, bool], PlannedDecode]] = {
        "triton": decode_attention.DecodeAttention,
        "torch_native": decode_attention_twin.DecodeAttention,
    }
    if "flashinfer" in (prefill_backend, decode_backend):
        from splitserve_kernels import flashinfer_attention

        prefills["flashinfer"] = flashinfer_attention.FlashInferPrefill
        decodes["flashinfer"] = flashinfer_attention.FlashInferDecode
    sparse = sparse_attention_twin if decode_backend == "torch_native" else sparse_attention
    planned_lengths = cudnn_attention.PLANNED_LENGTHS if prefill_backend == "cudnn" else ()
    entry_limits = (*decode_attention.TILES_BY_ENTRIES, *tree_attention.TILES_BY_ENTRIES)
    return Kernels(
        prepare_batch=rows.prepare_batch,
        linear=linear.linear,
        quantized_linear=quantized_linear.quantized_linear,
        rms_norm=norm.rms_norm,
        add_adapters=adapters.add_adapters,
        rotate_and_store=rope.rotate_and_store,
        plan_prefill=prefills[prefill_backend],
        plan_decode=decodes[decode_backend],
        plan_tree=(tree_attention_twin if decode_backend == "torch_native" else tree_attention).TreeAttention,
        plan_latent=(latent_attention_twin if decode_backend == "torch_native" else latent_attention).LatentAttention,
        attend_to_spans=span_attention.attend_to_spans,
        plan_dense_remainder=sparse.plan_dense_remainder,
        copy_labels=sparse.copy_labels,
        attend_sparsely=sparse.attend_sparsely,
        plan_tiles=(tile_attention_twin if decode_backend == "torch_native" else tile_attention).TileAttention,
        route=routing.route,
        add_experts=experts.add_experts,
        mask_logits=mask.mask_logits,
        sample=sampling.sample,
        advance_rows=rows.advance_rows,
        continue_ngrams=ngrams.continue_ngrams,
        accept_drafts=acceptance.accept_drafts,
        compact_paths=acceptance.compact_paths,
        graphs_decode=decode_backend != "torch_native",
        graphs_prefill=prefill_backend in ("triton", "cudnn") and decode_backend == "triton",
        warm_up_sizes=sorted({*token_count_limits(), *TOKEN_COUNT_LIMITS, *entry_limits, *planned_lengths}),
    )
