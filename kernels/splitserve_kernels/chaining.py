"""Programmatic dependent launch: on Hopper and later, a kernel starts while the one before it is still running.

A chained kernel calls `let_next_start`, as a rule first, and `wait_for_inputs` before it writes anything or reads what
a layer produced. Before that it may read weights and the step's plan. The plan is safe because it is written by kernels
that are not chained, and the embedding, which is not chained either, runs between them and the first layer.

At least one program of every launch must wait. That makes waiting transitive: when a kernel is done, so are all before.
"""

import functools

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

CACHE_LINE_BYTES = tl.constexpr(128)


@functools.cache
def chained() -> dict[str, bool]:
    """The launch arguments of a kernel with a `CHAINED` parameter."""
    if triton.knobs.runtime.interpret:
        return {"CHAINED": False}
    target = triton.runtime.driver.active.get_current_target()
    supported = target.backend == "cuda" and target.arch >= 90
    return {"CHAINED": True, "launch_pdl": True} if supported else {"CHAINED": False}


@functools.cache
def num_multiprocessors() -> int:
    if triton.knobs.runtime.interpret:
        return 4
    driver = triton.runtime.driver.active
    return int(driver.utils.get_device_properties(driver.get_current_device())["multiprocessor_count"])


@triton.jit
def let_next_start(CHAINED: tl.constexpr) -> None:
    if CHAINED:
        gdc_launch_dependents()


@triton.jit
def wait_for_inputs(CHAINED: tl.constexpr) -> None:
    if CHAINED:
        gdc_wait()


@triton.jit
def wait_if_first(CHAINED: tl.constexpr) -> None:
    """For a program with nothing to do. The others leave at once, which makes room for the next kernels to start."""
    if (tl.program_id(0) == 0) & (tl.program_id(1) == 0):
        wait_for_inputs(CHAINED)


@triton.jit
def prefetch(pointers: tl.tensor, CHAINED: tl.constexpr) -> None:
    """Pull the cache lines at `pointers` into L2, which puts the time before `wait_for_inputs` to use."""
    if CHAINED:
        tl.inline_asm_elementwise(
            "prefetch.global.L2 [$1]; mov.u32 $0, 0;", "=r,l", [pointers], dtype=tl.int32, is_pure=False, pack=1
        )
