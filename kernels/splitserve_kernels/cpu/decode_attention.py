import functools
from collections.abc import Callable
from ctypes import POINTER, Structure, c_float, c_int, c_void_p

from torch import Tensor

from splitserve_kernels.cpu.library import address, load_library
from splitserve_kernels.operands import GroupBatch, Rotary


class Plan(Structure):
    _fields_ = (
        *((name, c_void_p) for name in ("page_table", "lengths")),
        *((name, c_int) for name in ("num_entries", "table_width", "page_size", "num_kv_heads")),
    )


class DecodeAttention:
    def __init__(self, group: GroupBatch, every_entry: bool) -> None:
        entries = group.batch.entries
        num_new = entries.token_starts.diff()
        count = int((num_new > 0).sum() if every_entry else (num_new == 1).sum())
        self._num_kv_heads = group.num_kv_heads
        # Held here, since the plan has only their addresses.
        self._tensors = group.used_page_table(count).contiguous(), group.batch.lengths
        sizes = (count, self._tensors[0].shape[1], group.page_size, group.num_kv_heads)
        self._plan = Plan(*map(address, self._tensors), *sizes)

    def __call__(self, qkv: Tensor, rotary: Rotary, cache: Tensor, outputs: Tensor) -> None:
        (query_gains, eps), (key_gains, _) = rotary.query_norm or (None, 0), rotary.key_norm or (None, 0)
        addresses = map(address, (qkv, rotary.cos_sin, query_gains, key_gains, cache, outputs))
        _, num_heads, head_dim = qkv.shape
        _kernel()(self._plan, *addresses, eps, num_heads - 2 * self._num_kv_heads, head_dim)


@functools.cache
def _kernel() -> Callable[..., None]:
    kernel = load_library().decode_attention
    kernel.argtypes = [POINTER(Plan)] + [c_void_p] * 6 + [c_float, c_int, c_int]
    return kernel
