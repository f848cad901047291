import dataclasses

from logit_rig import LogitRig, transformers_logits, worst_error
from splitserve_kernels.suite import triton_suite
from tiny_models import distinct_ids, write_tiny_model


def test_the_kernels_together_match_transformers(tmp_path):
    model_path = write_tiny_model(tmp_path, "qwen3")
    kernels = dataclasses.replace(triton_suite(), warm_up_sizes=())
    rig = LogitRig(model_path, kernels, chunked_prefill_size=20, max_total_tokens=256)
    prompts = [distinct_ids(26), distinct_ids(19), [7]]
    answers = rig.generate(prompts, 3)
    expected = transformers_logits(model_path, prompts, answers, device=rig.device)
    assert worst_error([answer.logits for answer in answers], expected) < 1e-4
