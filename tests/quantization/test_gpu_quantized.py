"""The tuned kernels under graphs, in 16 bits, against transformers on weights that torchao dequantized."""

import random

import pytest
import torch
import triton

from logit_rig import LogitRig, transformers_logits, worst_error
from quantized_models import dequantized_by_torchao
from tiny_models import write_tiny_model

pytestmark = pytest.mark.gpu

SIZES = {"hidden_size": 1024, "intermediate_size": 3072, "num_attention_heads": 8, "vocab_size": 8200}


def with_rounded_inputs(module, arguments):
    """What FP8 products see."""
    if isinstance(module, torch.nn.Linear) and module.out_features != SIZES["vocab_size"]:
        scales = arguments[0].float().abs().amax(-1, keepdim=True) / 448
        return ((arguments[0] / scales).to(torch.float8_e4m3fn).float() * scales).to(arguments[0].dtype)
    return None


@pytest.mark.parametrize(
    ("config", "dtype"),
    [
        ("fp8dq-per_row", "bfloat16"),
        ("fp8wo", "float16"),
        ("int8wo", "bfloat16"),
        ("int4wo-128", "bfloat16"),
        ("int4wo-32", "float16"),
    ],
)
def test_logits_match_at_every_step_size_and_nothing_compiles_late(config, dtype, tmp_path, monkeypatch, stack):
    source = write_tiny_model(tmp_path / "source", "qwen2", **SIZES)
    sizes = {"chunked_prefill_size": 1024, "max_total_tokens": 9000, "max_running_requests": 40}
    rig = LogitRig(source, dtype=dtype, torchao_config=config, attention_backend="triton", **sizes)
    compiled = []
    monkeypatch.setattr(triton.knobs.runtime, "jit_post_compile_hook", lambda **event: compiled.append(event["repr"]))
    batches = [[1500], [300], [200], [100], [50], [5] * 3, [3] * 20, [9] * 40]
    prompts = [[random.choices(range(500), k=length) for length in batch] for batch in batches]
    answers = [answer for batch in prompts for answer in rig.generate(batch, 6)]
    assert not compiled
    assert rig.scheduler.counters.num_graph_steps

    dequantized = dequantized_by_torchao(source, tmp_path / "copy", config, rig.dtype, "cuda")
    prompts = [prompt for batch in prompts for prompt in batch]
    exact = transformers_logits(dequantized, prompts, answers, torch.float32, "cuda")
    if config.startswith("fp8dq"):
        stack.enter_context(torch.nn.modules.module.register_module_forward_pre_hook(with_rounded_inputs))
    theirs = worst_error(transformers_logits(dequantized, prompts, answers, rig.dtype, "cuda"), exact)
    ours = worst_error([answer.logits for answer in answers], exact)
    print(f"{config}: worst relative error of a position's logits: ours {ours:.2e}, transformers' {theirs:.2e}")
    assert ours < 1.5 * theirs
