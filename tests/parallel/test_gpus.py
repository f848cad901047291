"""On one GPU, ranks share it over gloo. With more, NCCL runs, and its collectives are in the CUDA graphs."""

from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch

import splitserve
from shape_exam import QUESTIONS, TIGHT, ask_all, pass_exam
from small_engines import USUAL
from splitserve.distributed.peers import ConnectedPeers
from splitserve.runner.graphs import capturing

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
def test_two_ranks_match_one(model_of, family, shape, has_graphs, link, capfd):
    if link == "nccl" and torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    with engine_of(model_of(family), disable_cuda_graph=True) as one:
        expected = ask_all(one, QUESTIONS)
    with engine_of(model_of(family), gpu_id_step=int(link == "nccl"), log_level="info", **shape) as two:
        pass_exam(two, expected)
    assert ("CUDA graphs took" in capfd.readouterr().err) == (has_graphs and link == "nccl")


def test_a_graph_holds_nccls_collectives():
    """With one rank, which is as much of NCCL as one GPU can run."""
    board = {}
    member = SimpleNamespace(
        rank=0, post=board.__setitem__, read=board.__getitem__, has=board.__contains__, waiting_for=nullcontext
    )
    peers, values = ConnectedPeers(member, "test", [0], uses_nccl=True), torch.ones(4, device="cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.stream(torch.cuda.Stream()):
        peers.sum(values)
        with capturing(graph, torch.cuda.graph_pool_handle()):
            gathered = peers.gather(peers.broadcast(peers.sum(values * 2)))
        values += 1
        graph.replay()
        assert gathered.tolist() == [[4] * 4]
        assert peers.start_exchange(gathered, [1], [1])().tolist() == [[4] * 4]
