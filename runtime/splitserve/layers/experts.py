"""A mixture of experts: each token goes through the few gated MLPs that a router picks for it."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from splitserve.errors import StartupError
from splitserve.layers.context import StepContext
from splitserve.layers.division import Division
from splitserve.layers.expert_exchange import AllToAll, InPlace
from splitserve.layers.quantized import QuantizedLinear
from splitserve.layers.weights import Projection, RMSNorm, StackedLinear, uninitialised
from splitserve_kernels.operands import Choices, Routing
from splitserve_kernels.quantized import Matrix, Quantized
from splitserve_kernels.suite import Kernels

WARM_UP_TOKENS_PER_EXPERT = 32  # enough for the kernel of large steps


class Router(nn.Module):
    """Not a `Projection`, so that it is never quantized."""

    def __init__(self, width: int, routing: Routing, dtype: torch.dtype) -> None:
        super().__init__()
        self.weight = uninitialised(routing.num_experts, width, dtype=dtype)
        self.e_score_correction_bias = uninitialised(routing.num_experts, dtype=dtype) if routing.is_sigmoid else None


class Experts(nn.Module):
    """All experts' matrices are stacked as the parts of two projections, which is how they are loaded and quantized."""

    def __init__(
        self, width: int, mlp_width: int, routing: Routing, dtype: torch.dtype, router_dtype: torch.dtype | None = None
    ) -> None:
        super().__init__()
        num_eligible = routing.num_experts // routing.num_groups * min(routing.num_chosen_groups, routing.num_groups)
        if not 0 < routing.num_chosen <= num_eligible:
            raise StartupError(f"a token cannot have {routing.num_chosen} of {num_eligible} eligible experts")
        names = [f"experts.{expert}" for expert in range(routing.num_experts)]
        gates_and_ups = {f"{name}.{part}": mlp_width for name in names for part in ("gate_proj", "up_proj")}
        self.gate = Router(width, routing, router_dtype or dtype)
        self.gate_up_proj: Projection = StackedLinear(width, gates_and_ups, False, dtype)
        self.down_proj: Projection = StackedLinear(mlp_width, {f"{n}.down_proj": width for n in names}, False, dtype)
        self.routing = routing
        self._dtype = dtype
        self._exchange: InPlace | AllToAll = InPlace()

    def divide(self, division: Division) -> None:
        ranks, num_experts = division.ranks, self.routing.num_experts
        if has_whole_experts := ranks.shape.ep_size > 1:
            division.demand(f"{num_experts} experts", lambda size: num_experts % size == 0, ranks.experts)
            held = ranks.experts.span_of(num_experts)
            for layer in (self.gate_up_proj, self.down_proj):
                division.keep_parts(layer, lambda part: int(part.split(".")[1]) in held)
        else:
            inner = division.inner(self.down_proj.num_inputs, ranks.experts)
            division.cut_outputs(self.gate_up_proj, *[inner] * (2 * num_experts))
            division.cut_inputs(self.down_proj, inner, sums=False)
        self._exchange = InPlace(ranks.parts)
        if ranks.shape.exchanges_tokens:
            self._exchange = AllToAll(ranks.parts, ranks.experts, has_whole_experts)

    def forward(self, hidden: Tensor, norm: RMSNorm, context: StepContext) -> Tensor:
        return self.add_routed(context.kernels.rms_norm(hidden, norm.operand), hidden, context)

    def add_routed(self, inputs: Tensor, residual: Tensor, context: StepContext) -> Tensor:
        logits = functional.linear(inputs.to(self.gate.weight.dtype), self.gate.weight)
        choices = context.kernels.route(logits, self.gate.e_score_correction_bias, self.routing)

        def add_chosen(values: Tensor, chosen: Choices, sums: Tensor) -> Tensor:
            return context.kernels.add_experts(values, chosen, *self.matrices(), sums)

        return self._exchange(add_chosen, inputs, choices, residual, context.pause)

    def warm_up(self, kernels: Kernels) -> None:
        """Where tokens travel, made-up steps would bring this rank only those that happen to choose its experts."""
        if not (isinstance(self._exchange, AllToAll) and self._exchange.has_whole_experts):
            return
        num_held, like = len(self.down_proj.parts), self.gate.weight
        for count in (1, num_held, WARM_UP_TOKENS_PER_EXPERT * num_held):
            inputs = torch.zeros(count, like.shape[1], dtype=self._dtype, device=like.device)
            experts = torch.zeros(count, 1, dtype=torch.int32, device=like.device)
            kernels.add_experts(inputs, Choices(experts, experts.float(), num_held), *self.matrices(), inputs.clone())

    def matrices(self) -> tuple[Matrix, Matrix]:
        """Raises `StartupError` if they are quantized so that no one product can take them."""
        return _matrix_of(self.gate_up_proj), _matrix_of(self.down_proj)


def _matrix_of(layer: Projection) -> Matrix:
    if not isinstance(layer, QuantizedLinear):
        assert isinstance(layer.weight, Tensor)
        return layer.weight
    matrix, *others = layer.segments
    if others or (isinstance(matrix, Quantized) and matrix.order is not None):
        raise StartupError("a layer's experts must all be quantized alike, and not by activation order (desc_act)")
    return matrix
