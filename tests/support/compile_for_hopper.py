"""Compiles every kernel for the H100 on a machine without one, as real steps would launch them.

A stand-in driver names the target, and each launch becomes a compilation. Prints a line per compiled kernel.
"""

import dataclasses
import json
import re
import subprocess
import tempfile
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from adapter_cases import random_slots
from kernel_cases import Step, empty_labels, latent_case, random_norm, random_rotary, tiles_case
from quantized_cases import random_quantized
from splitserve.protocol.requests import Sampling
from splitserve_kernels import tree_attention
from splitserve_kernels.decode_attention import FP8_TILES_BY_ENTRIES, TILES_BY_ENTRIES, DecodeAttention
from splitserve_kernels.dequantize import dequantize
from splitserve_kernels.linear import linear, linear_with_tiles
from splitserve_kernels.linear_tiles import tuned_table
from splitserve_kernels.operands import Rotated, Routing, Scoring, Spans, Tree
from splitserve_kernels.quantized_linear import quantized_linear
from splitserve_kernels.quantized_tiles import TOKEN_COUNT_LIMITS
from splitserve_kernels.suite import triton_suite

compiled = {}


def compile_instead_of_launching():
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_target=lambda: GPUTarget("cuda", 90, 32),
            get_current_device=lambda: 0,
            get_current_stream=lambda device: 0,
            utils=SimpleNamespace(get_device_properties=lambda device: {"multiprocessor_count": 132}),
        )
    )
    run = triton.JITFunction.run

    def compile_only(self, *arguments, warmup, **options):
        kernel = run(self, *arguments, warmup=True, **options)
        compiled[kernel.hash] = kernel

    triton.JITFunction.run = compile_only


def launch_attention(head_dim, dtype, normed, fp8=None, num_tokens=10):
    kernels, step = triton_suite(), Step([(5, 1), (0, num_tokens - 1)])
    cache = step.cache(8, head_dim, dtype, [0, 0]).to(fp8 or dtype)
    group, qkv = step.group(cache, dtype), torch.empty(num_tokens, 48, head_dim, dtype=dtype)
    rotary = random_rotary(head_dim, num_tokens, dtype, normed)
    outputs = kernels.plan_prefill(group)(kernels.rotate_and_store(qkv, rotary, cache, group), cache)
    for tiles in [FP8_TILES_BY_ENTRIES[256]] if fp8 else TILES_BY_ENTRIES.values():
        DecodeAttention(group, False, tiles)(qkv, rotary, cache, outputs)


def launch_windows():
    kernels, step = triton_suite(), Step([(5, 1), (0, 9)])
    cache, qkv = step.cache(4, 256, torch.bfloat16, [0, 0]), torch.empty(10, 16, 256, dtype=torch.bfloat16)
    group = step.group(cache, window=1024)
    rotary = random_rotary(256, 16, qkv.dtype, normed=True)._replace(scoring=Scoring(0.1, 50.0))
    outputs = kernels.plan_prefill(group)(kernels.rotate_and_store(qkv, rotary, cache, group), cache)
    kernels.plan_decode(group, False)(qkv, rotary, cache, outputs)


def launch_speculation():
    kernels, step = triton_suite(), Step([(5, 8)])
    words = step.entries.rows.new_empty(1, 8)
    tree = Tree(words, words, words, words.long(), 5)
    step.batch = dataclasses.replace(step.batch, ancestors=tree.ancestors[0], num_draft_slots=8)
    cases = (
        (torch.float32, None, 64, 0),
        (torch.bfloat16, None, 32, 0),
        (torch.bfloat16, torch.float8_e4m3fn, 32, 1024),
    )
    for dtype, fp8, num_heads, window in cases:
        cache, queries = step.cache(8, 128, dtype, [0]).to(fp8 or dtype), torch.empty(8, num_heads, 128, dtype=dtype)
        for tiles in tree_attention.TILES_BY_ENTRIES.values():
            tree_attention.TreeAttention(step.group(cache, dtype, window), tiles)(Rotated(*[queries] * 3), cache)
    kernels.compact_paths(
        cache[None], step.batch.slots[0], kernels.accept_drafts(step.batch, tree, words, step.rows).paths
    )
    kernels.continue_ngrams(step.batch, step.rows, 3)
    _, group, operands = latent_case([(5, 8)], 16, 512, 64, torch.bfloat16)
    kernels.plan_latent(dataclasses.replace(group, batch=step.batch))(*operands)


def launch_spans():
    step = Step([(5, 1)])
    cache, queries = step.cache(6, 64, torch.bfloat16, [0]), torch.empty(1, 6, 64, dtype=torch.bfloat16)
    triton_suite().attend_to_spans(queries, cache, step.group(cache), Spans(*[step.entries.rows] * 3), queries[0].T)


def launch_sparse(fp8=None):
    kernels, step, queries = triton_suite(), Step([(5, 1)], num_groups=2), torch.empty(1, 32, 128).bfloat16()
    cache = step.cache(8, 128, queries.dtype, [0]).to(fp8 or queries.dtype)
    group, labels = step.group(cache, queries.dtype), empty_labels(step, cache, 32)
    kernels.copy_labels(cache, group, labels)
    kernels.attend_sparsely(Rotated(*[queries] * 3), cache, group, labels, step.batch.lengths, 256, queries)


def launch_tiles(dtype, fp8=None):
    group, sights, queries, cache = tiles_case(64, 8, 128, dtype, fp8)
    triton_suite().plan_tiles(group, sights._replace(picture_tokens=1664, tile_patches=1601))(queries, cache)


def launch_latent(dtype, fp8=None):
    _, group, operands = latent_case([(5, 1), (0, 9)], 16, 512, 64, dtype, fp8=fp8)
    triton_suite().plan_latent(group)(*operands)


def launch_experts(num_tokens, routing, kind=None):
    kernels, inputs = triton_suite(), torch.empty(num_tokens, 256, dtype=torch.bfloat16)
    matrices = [
        random_quantized(kind, count, 256, inputs.dtype, "cpu")[0] if kind else inputs.new_empty(count, 256)
        for count in (routing.num_experts * 512, routing.num_experts * 256)
    ]
    bias = torch.empty(routing.num_experts) if routing.is_sigmoid else None
    choices = kernels.route(torch.empty(num_tokens, routing.num_experts), bias, routing)
    kernels.add_experts(inputs, choices, *matrices, inputs)


def launch_linear(tiles, num_rows, num_inputs, gated, num_tokens=1, dtype=torch.bfloat16):
    inputs, weight = torch.empty(num_tokens, num_inputs, dtype=dtype), torch.empty(num_rows, num_inputs, dtype=dtype)
    if gated or num_rows > num_inputs:
        linear_with_tiles(tiles, inputs, weight, norm=random_norm(num_inputs, dtype), gated=gated)
    else:
        linear_with_tiles(tiles, inputs, weight, residual=inputs.new_empty(num_tokens, num_rows))


def launch_quantized(kind, num_rows, gated, dtype=torch.bfloat16):
    weight = dataclasses.replace(random_quantized(kind, num_rows, 256, dtype, "cpu")[0], rounds_inputs=True)
    for num_tokens in TOKEN_COUNT_LIMITS[:-1] if kind == "fp8 by row" else (1, 128):
        inputs = torch.empty(num_tokens, 256, dtype=dtype)
        residual = None if gated else inputs.new_empty(num_tokens, num_rows)
        quantized_linear(inputs, weight, None, random_norm(256, dtype) if gated else None, gated, residual)
    dequantize(weight, dtype)


def launch_adapters(num_inputs, widths, dtype):
    weights = random_slots(num_inputs, widths, [1], dtype)
    for num_tokens in (2, 129, 513):
        inputs, outputs = (torch.empty(num_tokens, width, dtype=dtype) for width in (num_inputs, sum(widths)))
        triton_suite().add_adapters(outputs, inputs, weights, torch.empty(num_tokens).int(), len(widths) == 2)


def launch_everything():
    launch_windows()
    launch_spans()
    launch_sparse()
    launch_sparse(torch.float8_e4m3fn)
    launch_tiles(torch.bfloat16)
    launch_speculation()
    launch_latent(torch.bfloat16)
    launch_experts(1, Routing(16, 4, 4, 2, is_sigmoid=True, is_normalised=True), "fp8 by block")
    launch_experts(100, Routing(8, 2))
    launch_adapters(4096, (4096, 1024, 1024), torch.bfloat16)
    launch_adapters(4096, (14336, 14336), torch.bfloat16)
    launch_adapters(301, (70,), torch.float32)
    kernels, step = triton_suite(), Step([(5, 1)], samplings=[Sampling()])
    batch = kernels.prepare_batch(step.entries, step.rows)
    kernels.advance_rows(batch, kernels.sample(torch.empty(1, 128256).bfloat16(), batch, step.rows), step.rows)
    kernels.mask_logits(torch.empty(1, 128256), step.entries.rows, step.entries.rows.new_empty(1, 4008))
    launch_attention(128, torch.bfloat16, normed=False)
    launch_attention(128, torch.bfloat16, normed=False, num_tokens=300)
    launch_attention(128, torch.float32, normed=False, num_tokens=300)
    launch_attention(8, torch.float16, normed=False)
    launch_attention(80, torch.float16, normed=True)
    launch_attention(256, torch.bfloat16, normed=True)
    launch_attention(128, torch.float32, normed=False)
    launch_attention(128, torch.float32, normed=False, fp8=torch.float8_e4m3fn)
    launch_attention(128, torch.bfloat16, normed=True, fp8=torch.float8_e4m3fn)
    for num_tokens in (1, 2):
        linear(
            torch.empty(num_tokens, 301), torch.empty(70, 301), torch.empty(70), random_norm(301, torch.float32), True
        )
    launch_quantized("fp8 by row", 6144, gated=False)
    launch_quantized("int4 by 128", 256, gated=True)
    launch_quantized("int8 by 16", 256, gated=False, dtype=torch.float32)
    for shape, choices in tuned_table().items():
        for num_tokens, tiles in choices.items():
            if tiles is not None:  # torch's own product is no kernel, and would really run
                launch_linear(tiles, *shape, num_tokens)


def stack_bytes(kernel):
    """Of each thread."""
    with tempfile.NamedTemporaryFile() as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    return int(re.search(r"STACK:(\d+)", usage)[1])


def overwrites_operands(kernel):
    """Whether a turn of some loop can begin while several products of the last one still read registers."""
    product, full_wait, partial_wait = r"wgmma\.mma_async[^;]*}, *{%r", r"wgmma\.wait_group\S* 0;", r"wgmma\.wait_group"
    pattern = rf"(?P<P>{product})|(?P<W>{full_wait})|(?P<w>{partial_wait})|(?P<B>\sbra\b)"
    return bool(re.search("Pw[Pw]*B", "".join(each.lastgroup for each in re.finditer(pattern, kernel.asm["ptx"]))))


if __name__ == "__main__":
    compile_instead_of_launching()
    launch_everything()
    for kernel in compiled.values():
        sizes = len(kernel.asm["cubin"]), kernel.metadata.shared, stack_bytes(kernel)
        print(json.dumps([kernel.name, *sizes, overwrites_operands(kernel)]))
