import torch

from splitserve_kernels import linear_twin, quantized_linear_twin
from splitserve_kernels.operands import Choices, Routing
from splitserve_kernels.quantized import Matrix, Quantized


def route(logits: torch.Tensor, bias: torch.Tensor | None, routing: Routing) -> Choices:
    scores = logits.float().sigmoid() if routing.is_sigmoid else logits.float().softmax(1)
    keys = (scores if bias is None else scores + bias).view(len(logits), routing.num_groups, -1)
    if routing.num_chosen_groups < routing.num_groups:
        merits = keys.topk(2 if routing.is_sigmoid else 1).values.sum(2)
        losers = merits.topk(routing.num_groups - routing.num_chosen_groups, largest=False).indices
        keys = keys.scatter(1, losers[:, :, None].expand(-1, -1, keys.shape[2]), -torch.inf)
    experts = keys.flatten(1).topk(routing.num_chosen).indices
    weights = scores.gather(1, experts)
    if routing.is_normalised:
        weights /= weights.sum(1, keepdim=True) + 1e-20
    return Choices(experts.int(), weights * routing.scale, routing.num_experts)


def add_experts(
    inputs: torch.Tensor, choices: Choices, gate_up: Matrix, down: Matrix, residual: torch.Tensor
) -> torch.Tensor:
    def project(values: torch.Tensor, matrix: Matrix, expert: int, gated: bool) -> torch.Tensor:
        num_rows = len(matrix) // choices.num_experts
        rows = slice(expert * num_rows, (expert + 1) * num_rows)
        if isinstance(matrix, Quantized):
            return quantized_linear_twin.quantized_linear(values, matrix.rows(rows), gated=gated)
        return linear_twin.linear(values, matrix[rows], gated=gated)

    sums = torch.zeros_like(residual, dtype=torch.float32)
    for expert in choices.experts.unique().tolist():
        tokens, places = torch.where(choices.experts == expert)
        outputs = project(project(inputs[tokens], gate_up, expert, True), down, expert, False)
        sums.index_add_(0, tokens, outputs * choices.weights[tokens, places, None])
    return residual.add_(sums)
