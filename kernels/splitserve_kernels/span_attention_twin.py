import torch
from torch.nn import functional

from splitserve_kernels.fp8_cache_twin import from_cache
from splitserve_kernels.operands import GroupBatch, Spans


def attend_to_spans(
    queries: torch.Tensor, cache: torch.Tensor, group: GroupBatch, spans: Spans, bias: torch.Tensor | None
) -> torch.Tensor:
    outputs, is_real = queries.new_zeros(queries.shape), spans.starts < spans.ends
    for row in spans.rows[is_real].unique().tolist():
        (tokens,) = torch.where(is_real & (spans.rows == row))
        starts, ends = spans.starts[tokens, None], spans.ends[tokens, None]
        positions = torch.arange(int(starts.min()), int(ends.max()), device=queries.device)
        pairs = cache[group.page_table[row, positions // group.page_size], :, :, positions % group.page_size]
        keys, values = from_cache(pairs, queries.dtype, 1.0).permute(1, 2, 0, 3)
        mask = torch.where((starts <= positions) & (positions < ends), 0, -torch.inf).to(queries.dtype)
        if bias is not None:
            mask = mask + bias[(ends - 1 - positions).clamp(0, len(bias) - 1)].permute(2, 0, 1)
        attended = functional.scaled_dot_product_attention(queries[tokens].transpose(0, 1), keys, values, mask, scale=1)
        outputs[tokens] = attended.transpose(0, 1)
    return outputs
