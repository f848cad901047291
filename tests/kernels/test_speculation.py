import dataclasses

import pytest
import torch

from kernel_cases import DEVICE, Step, assert_close, in_float32, integers, latent_case, randn
from splitserve_kernels import (
    acceptance,
    acceptance_twin,
    latent_attention,
    latent_attention_twin,
    ngrams,
    ngrams_twin,
    tree_attention,
    tree_attention_twin,
)
from splitserve_kernels.operands import KvScales, Rotated, Scoring, Tree


def random_tree(num_entries, num_nodes, max_depth):
    columns = []
    for _ in range(num_entries):
        parents, depths, ancestors = [0], [0], [1]
        for node in range(1, num_nodes):
            choices = [each for each in range(node) if depths[each] < max_depth]
            parents.append(choices[-1 - int(torch.randint(min(len(choices), 3), ()))])
            depths.append(depths[parents[-1]] + 1)
            ancestors.append(ancestors[parents[-1]] | (1 << node if node < 63 else -(1 << 63)))
        columns.append((parents, depths, ancestors))
    parents, depths, ancestors = zip(*columns, strict=True)
    token_ids = torch.randint(2, (num_entries, num_nodes), device=DEVICE).int()
    return Tree(token_ids, integers(parents), integers(depths), torch.tensor(ancestors, device=DEVICE), max_depth)


def as_drafts(step, width, num_slots):
    """The entries' tokens become the last nodes of trees. The step has one entry of padding."""
    tree, num_tokens = random_tree(len(step.entries), num_slots, 4), len(step.entries) * width
    roots = (step.batch.lengths - num_slots).clamp(min=0)
    step.batch = dataclasses.replace(
        step.batch,
        entries=dataclasses.replace(step.entries, num_tokens=num_tokens, max_decodes=0),
        positions=(roots[:, None] + tree.depths[:, -width:]).flatten(),
        slots=torch.nn.functional.pad(step.batch.slots[:, : step.starts[-1]], (0, width), value=-1),
        ancestors=tree.ancestors[:, -width:].flatten().contiguous(),
        num_draft_slots=num_slots,
    )


@pytest.mark.parametrize(
    ("width", "num_slots", "group_size", "head_dim", "window", "fp8"),
    [(4, 4, 4, 128, 0, None), (3, 9, 3, 80, 21, None), (5, 64, 16, 16, 0, None), (2, 64, 1, 32, 0, torch.float8_e5m2)],
)
@pytest.mark.parametrize("tiles", tree_attention.TILES_BY_ENTRIES.values(), ids=lambda tiles: str(tuple(tiles)))
def test_tree_attention(dtype, tiles, width, num_slots, group_size, head_dim, window, fp8):
    step = Step([(past + num_slots - width, width) for past in (130, 1, 40)], padding=1)
    as_drafts(step, width, num_slots)
    cache, queries = (
        step.cache(2, head_dim, dtype, step.lengths).to(fp8 or dtype),
        randn(4 * width, 2 * group_size, head_dim, dtype=dtype),
    )
    rotated = Rotated(queries, queries, queries, KvScales(0.5, 2.0), Scoring(cap=4.0 if window else None))
    group = step.group(cache, dtype, window)
    expected = tree_attention_twin.TreeAttention(group)(in_float32(rotated), in_float32(cache))
    assert_close(tree_attention.TreeAttention(group, tiles)(rotated, cache)[: 3 * width], expected[: 3 * width])


def test_latent_attention_to_trees(dtype):
    step, group, operands = latent_case([(70, 2), (5, 2)], 3, 32, 16, dtype)
    as_drafts(step, 2, 6)
    group = dataclasses.replace(group, batch=step.batch, slots=step.batch.slots[0])
    expected = latent_attention_twin.LatentAttention(group)(*map(in_float32, operands))
    assert_close(latent_attention.LatentAttention(group)(*operands)[:, :4], expected[:, :4])


@pytest.mark.parametrize(("num_nodes", "depth"), [(2, 1), (7, 4), (64, 9)])
def test_acceptance_and_compaction(num_nodes, depth):
    step = Step([(past, num_nodes) for past in range(1, 14, 2)], page_size=4, padding=1)
    as_drafts(step, num_nodes, num_nodes)
    tree, rows = random_tree(8, num_nodes, depth), step.copy_of_rows()
    samples = torch.where(torch.rand(8, num_nodes) < 0.1, -1, torch.randint(2, (8, num_nodes))).int().to(DEVICE)
    verdict = acceptance.accept_drafts(step.batch, tree, samples, step.rows)
    for actual, expected in zip(verdict, acceptance_twin.accept_drafts(step.batch, tree, samples, rows), strict=True):
        assert torch.equal(actual, expected)
    for column in ("tokens", "num_known", "num_computed"):
        assert torch.equal(getattr(step.rows, column), getattr(rows, column))
    for shape in ((2, step.num_pages, 2, 1, 4, 6), (1, step.num_pages, 4, 20)):
        memory = randn(*shape, dtype=torch.float16)
        expected = memory.clone()
        acceptance.compact_paths(memory, step.batch.slots[0], verdict.paths)
        acceptance_twin.compact_paths(expected, step.batch.slots[0], verdict.paths)
        assert torch.equal(memory, expected)


def test_ngrams_go_on_from_the_latest_longest_match():
    texts = [[5], [1, 2, 3], [1, 2, 3, 9, 2, 3, 8, 1, 2, 3], [4, 7, 5, 7, 6, 7], torch.randint(3, (2500,)).tolist()]
    step = Step([(len(text) - 1, 1) for text in texts], padding=1)
    for row, text in zip(step.row_ids, texts, strict=True):
        step.rows.tokens[row, : len(text)] = integers(text)
    chains = ngrams.continue_ngrams(step.batch, step.rows, 4)
    assert chains[:4].tolist() == [[5] * 5, [3] * 5, [3, 9, 2, 3, 8], [7, 6, 7, 6, 7]]
    assert torch.equal(chains, ngrams_twin.continue_ngrams(step.batch, step.rows, 4))
