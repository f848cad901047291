import pytest

from splitserve.errors import OptionError
from splitserve.options import ParallelOptions


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"tp_size": 6, "dp_size": 4, "enable_dp_attention": True}, "must divide --tp-size 6, as these do: 1, 2, 3, 6"),
        ({"tp_size": 4, "ep_size": 2}, "--ep-size 2 must be 1, or the same as --tp-size 4"),
        ({"tp_size": 2, "enable_two_batch_overlap": True}, "there is none without --ep-size"),
        ({"tbo_token_distribution_threshold": 0.3}, "needs --enable-two-batch-overlap"),
        ({"pp_size": 2, "pp_layer_partition": (1, 2, 3)}, "needs a number for each stage"),
        ({"tp_size": 4, "nnodes": 3}, "--nnodes 3 must divide the 4 ranks, as these do: 1, 2, 4"),
        ({"node_rank": 1}, "--node-rank 1 must be below --nnodes 1"),
        ({"tp_size": 2, "nnodes": 2}, "needs --dist-init-addr HOST:PORT of node 0, and none is given"),
        ({"tp_size": 2, "nnodes": 2, "dist_init_addr": "first:port"}, "'first:port' is not that"),
    ],
)
def test_sizes_that_contradict_each_other_are_refused(settings, message):
    with pytest.raises(OptionError, match=message):
        ParallelOptions(**settings)


@pytest.mark.parametrize("shares_experts", [False, True])
def test_each_rank_has_a_place_of_its_own_and_node_0_a_scheduler(shares_experts):
    shape = ParallelOptions(tp_size=4, pp_size=3, dp_size=2, enable_dp_attention=shares_experts)
    assert shape.num_ranks == (12 if shares_experts else 24)
    assert [shape.rank_at(shape.place_of(rank)) for rank in range(shape.num_ranks)] == list(range(shape.num_ranks))
    assert shape.leader_of(0) == 0
