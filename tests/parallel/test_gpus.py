"""On one GPU, ranks share it over gloo. With more, NCCL runs, and its collectives are in the CUDA graphs."""

import pytest
import torch

import splitserve
from shape_exam import QUESTIONS, TIGHT, ask_all, pass_exam
from small_engines import USUAL

pytestmark = pytest.mark.gpu

SHARED = {"tp_size": 2, "ep_size": 2, "dp_size": 2, "enable_dp_attention": True, "enable_two_batch_overlap": True}
NGRAMS = {"speculative_algorithm": "NGRAM", "disable_adaptive_speculation": True}
CASES = [
    ("llama", {"tp_size": 2, "enable_hierarchical_cache": True}, True),
    ("llama", {"pp_size": 2, **NGRAMS}, True),
    ("mixtral", {"tp_size": 2}, True),
    ("deepseek-v3", SHARED, False),
]


def engine_of(folder, **settings):
    return splitserve.Engine(model_path=folder, **USUAL | TIGHT | {"device": "cuda", "page_size": 16} | settings)


@pytest.mark.parametrize("link", ["gloo", "nccl"])
@pytest.mark.parametrize(("family", "shape", "has_graphs"), CASES)
def test_two_ranks_match_one(model_of, family, shape, has_graphs, link):
    if link == "nccl" and torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    with engine_of(model_of(family), disable_cuda_graph=True) as one:
        expected = ask_all(one, QUESTIONS)
    with engine_of(model_of(family), gpu_id_step=int(link == "nccl"), **shape) as two:
        pass_exam(two, expected)
        graph_gb = two.get_server_info()["internal_states"][0]["memory_usage"]["graph"]
    assert graph_gb == 0 or (has_graphs and link == "nccl")
