import pytest
import torch

from kernel_cases import DEVICE, assert_close, in_float32, randn
from quantized_cases import random_quantized
from splitserve_kernels import experts, experts_twin, routing
from splitserve_kernels.operands import Routing

ROUTINGS = [
    Routing(8, 2, is_normalised=True),
    Routing(60, 6, 5, 3, scale=16.0),
    Routing(48, 5, 6, 2, is_sigmoid=True, is_normalised=True, scale=2.5),
]


@pytest.mark.parametrize("rule", ROUTINGS, ids=lambda rule: str(rule.num_experts))
def test_routing_matches_its_twin(rule):
    logits, bias = randn(5, rule.num_experts), randn(rule.num_experts) if rule.is_sigmoid else None
    actual, expected = routing.route(logits, bias, rule), experts_twin.route(logits, bias, rule)
    assert torch.equal(actual.experts, expected.experts)
    assert_close(actual.weights, expected.weights)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("rule", ROUTINGS, ids=lambda rule: str(rule.num_experts))
def test_a_padding_token_gets_experts_that_exist(rule):
    logits = torch.tensor([torch.nan, torch.inf, -torch.inf], device=DEVICE)[:, None].repeat(1, rule.num_experts)
    assert set(routing.route(logits, None, rule).experts.flatten().tolist()) <= set(range(rule.num_experts))


def assert_experts_match(num_tokens, rule, width, mlp_width, dtype, kind):
    def matrix(num_rows, num_inputs):
        if kind:
            return random_quantized(kind, rule.num_experts * num_rows, num_inputs, dtype, DEVICE)
        weight = randn(rule.num_experts * num_rows, num_inputs, dtype=dtype) * num_inputs**-0.5
        return weight, weight.float()

    logits = randn(num_tokens, rule.num_experts)
    logits[:, 1] -= 100  # one expert has no token
    choices = experts_twin.route(logits, None, rule)
    (gate_up, plain_gate_up), (down, plain_down) = matrix(2 * mlp_width, width), matrix(width, mlp_width)
    inputs, residual = randn(num_tokens, width, dtype=dtype), 0.1 * randn(num_tokens, width, dtype=dtype)
    expected = experts_twin.add_experts(inputs.float(), choices, plain_gate_up, plain_down, in_float32(residual))
    assert_close(experts.add_experts(inputs, choices, gate_up, down, residual), expected)


@pytest.mark.parametrize(("num_tokens", "kind"), [(1, None), (110, None), (25, "fp8 by block"), (3, "int4 by 32")])
def test_experts_match_their_twin(num_tokens, kind, dtype):
    assert_experts_match(num_tokens, Routing(4, 2, is_normalised=True), 136, 40, dtype, kind)


@pytest.mark.parametrize("kind", [None, "fp8 by block"])
def test_a_few_unsorted_pairs_match_the_twin(kind, dtype):
    assert_experts_match(2, Routing(16, 2), 136, 40, dtype, kind)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", [None, "fp8 by block"])
@pytest.mark.parametrize("num_tokens", [1, 64, 3000])
def test_experts_of_a_real_size_match_their_twin(num_tokens, kind):
    assert_experts_match(num_tokens, Routing(128, 8, is_normalised=True), 2048, 768, torch.bfloat16, kind)
