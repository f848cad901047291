import torch

from splitserve_kernels.fp8_cache_twin import indexable
from splitserve_kernels.operands import Batch, Rows, Tree, Verdict


def accept_drafts(batch: Batch, tree: Tree, samples: torch.Tensor, rows: Rows) -> Verdict:
    answers, paths = [], []
    columns = (batch.entries.rows, batch.lengths, tree.token_ids, tree.parents, samples)
    for row, length, drafts, parents, drawn in zip(*(column.tolist() for column in columns), strict=True):
        accepted = {0: [0]}  # the path to each node
        for node, parent in enumerate(parents):
            if node and parent in accepted and drafts[node] == drawn[parent] and drawn[node] >= 0:
                accepted[node] = [*accepted[parent], node]
        path = max(accepted.values(), key=len)
        token_ids, num_spare = [drawn[node] for node in path], tree.depth + 1 - len(path)
        answers.append([len(path), *token_ids, *[0] * num_spare])
        paths.append(path + path[-1:] * num_spare)
        if length:
            end = length - len(drafts) + len(path)
            rows.tokens[row, end + 1 - len(path) : end + 1] = samples.new_tensor(token_ids).clamp_(min=0)
            rows.num_computed[row], rows.num_known[row] = end, end + 1
    return Verdict(samples.new_tensor(answers), samples.new_tensor(paths))


def compact_paths(memory: torch.Tensor, slots: torch.Tensor, paths: torch.Tensor) -> None:
    by_entry, (page_size, width) = slots.view(len(paths), -1), memory.shape[-2:]
    sources, targets = by_entry.gather(1, paths.long()), by_entry[:, : paths.shape[1]]
    moves = (paths > torch.arange(paths.shape[1], device=paths.device)) & (sources >= 0)
    sources, targets = sources[moves], targets[moves]
    pages = indexable(memory).view(*memory.shape[:2], -1, page_size, width)
    pages[:, targets // page_size, :, targets % page_size] = pages[:, sources // page_size, :, sources % page_size]
