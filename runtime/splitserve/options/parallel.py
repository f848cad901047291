"""How a worker spreads over devices and nodes. docs/parallelism.md has the words that are used here."""

from dataclasses import dataclass
from typing import Annotated, Literal, NamedTuple
from urllib.parse import urlsplit

from msgspec import Meta

from splitserve.errors import OptionError
from splitserve.options.parsing import option

Size = Annotated[int, Meta(ge=1, le=1024)]
Index = Annotated[int, Meta(ge=0, le=1023)]
RoutingPolicy = Literal["cache-aware", "least-load", "round-robin"]
BalanceMethod = Literal[
    "auto", "round_robin", "follow_bootstrap_room", "shortest_queue", "minimum_tokens", "total_requests", "total_tokens"
]

MAX_RANKS = 1024
DEFAULT_TBO_THRESHOLD = 0.48


class Place(NamedTuple):
    """Where a rank stands in its worker."""

    engine: int  # the local DP rank
    stage: int
    part: int  # among the ranks of that engine and stage, which divide each layer


@dataclass(frozen=True)
class ParallelOptions:
    tp_size: Size = option(1, "The ranks that divide each layer.", aliases=("tensor_parallel_size",))
    pp_size: Size = option(1, "The stages that the layers are dealt to.", aliases=("pipeline_parallel_size",))
    pp_layer_partition: tuple[Size, ...] | None = option(
        None, "The number of layers in each stage. Default: as even as can be."
    )
    dp_size: Size = option(
        1, "The engines in this worker, each with its own requests.", aliases=("data_parallel_size",)
    )
    enable_dp_attention: bool = option(
        False, "Make the --dp-size engines out of the --tp-size ranks. Only routed experts are then divided among all."
    )
    ep_size: Size = option(
        1,
        "As --tp-size, it gives each rank whole experts, and not a slice of all.",
        aliases=("ep", "expert_parallel_size"),
    )
    enable_two_batch_overlap: bool = option(
        False, "Run a step as two halves, so that one computes while the other's tokens travel to their experts."
    )
    tbo_token_distribution_threshold: Annotated[float, Meta(ge=0, le=0.5)] = option(
        DEFAULT_TBO_THRESHOLD, "A prompt is cut in two if the smaller half would else have less than this share."
    )
    load_balance_method: BalanceMethod = option(
        "auto", "Which engine gets a request. `auto` is a router's `cache-aware`, and the last four its `least-load`."
    )
    gpu_id_step: Index = option(1, "From one rank's GPU to the next one's. With 0 they share one, over gloo.")
    nnodes: Size = option(1, "The nodes that the ranks are spread over, evenly. Start the same command on each.")
    node_rank: Index = option(0, "Which of them this is. Node 0 takes the requests.")
    dist_init_addr: str | None = option(
        None, "HOST:PORT of node 0, where several nodes meet. One node opens no such port.", aliases=("nccl_init_addr",)
    )
    dist_timeout: Annotated[float, Meta(gt=0, le=1_000_000)] = option(
        900.0, "Seconds for which a rank or a node may keep the others waiting at the start."
    )

    def __post_init__(self) -> None:
        if self.enable_dp_attention and self.tp_size % self.dp_size:
            raise OptionError(
                f"--enable-dp-attention: --dp-size {self.dp_size} must divide --tp-size {self.tp_size}, "
                f"as these do: {_divisors(self.tp_size)}"
            )
        if self.ep_size not in (1, self.tp_size):
            raise OptionError(f"--ep-size {self.ep_size} must be 1, or the same as --tp-size {self.tp_size}")
        if self.enable_two_batch_overlap and not self.exchanges_tokens:
            raise OptionError(
                "--enable-two-batch-overlap hides the travel of tokens to experts, and there is none without "
                "--ep-size, or --enable-dp-attention with a --dp-size"
            )
        if self.tbo_token_distribution_threshold != DEFAULT_TBO_THRESHOLD and not self.enable_two_batch_overlap:
            raise OptionError("--tbo-token-distribution-threshold needs --enable-two-batch-overlap")
        if self.pp_layer_partition and len(self.pp_layer_partition) != self.pp_size:
            raise OptionError(f"--pp-layer-partition needs a number for each stage, and --pp-size is {self.pp_size}")
        self._check_nodes()

    def _check_nodes(self) -> None:
        if self.num_ranks > MAX_RANKS:
            raise OptionError(f"the sizes make {self.num_ranks} ranks, and a worker may have {MAX_RANKS}")
        if self.num_ranks % self.nnodes:
            raise OptionError(
                f"--nnodes {self.nnodes} must divide the {self.num_ranks} ranks, "
                f"as these do: {_divisors(self.num_ranks)}"
            )
        if self.node_rank >= self.nnodes:
            raise OptionError(f"--node-rank {self.node_rank} must be below --nnodes {self.nnodes}")
        if self.nnodes > 1:
            _ = self.meeting_point

    @property
    def num_parts(self) -> int:
        """The ranks of one engine in one stage."""
        return self.tp_size // self.dp_size if self.enable_dp_attention else self.tp_size

    @property
    def num_ranks(self) -> int:
        return self.dp_size * self.pp_size * self.num_parts

    @property
    def engines_share_experts(self) -> bool:
        return self.enable_dp_attention and self.dp_size > 1

    @property
    def divides_model(self) -> bool:
        return self.tp_size > 1 or self.pp_size > 1

    @property
    def exchanges_tokens(self) -> bool:
        return self.ep_size > 1 or self.engines_share_experts

    @property
    def policy(self) -> RoutingPolicy:
        if self.load_balance_method in ("round_robin", "follow_bootstrap_room"):
            return "round-robin"
        return "cache-aware" if self.load_balance_method == "auto" else "least-load"

    @property
    def meeting_point(self) -> tuple[str, int]:
        try:
            parts = urlsplit("//" + (self.dist_init_addr or "").removeprefix("tcp://"))
            if parts.hostname and parts.port and not parts.path:
                return parts.hostname, parts.port
        except ValueError:
            pass
        given = "none is given" if self.dist_init_addr is None else f"{self.dist_init_addr!r} is not that"
        raise OptionError(f"--nnodes {self.nnodes} needs --dist-init-addr HOST:PORT of node 0, and {given}")

    def ranks_on(self, node: int) -> range:
        count = self.num_ranks // self.nnodes
        return range(node * count, (node + 1) * count)

    def ranks_of(self, engine: int) -> list[int]:
        return [rank for rank in range(self.num_ranks) if self.place_of(rank).engine == engine]

    def node_of(self, rank: int) -> int:
        return rank * self.nnodes // self.num_ranks

    def rank_at(self, place: Place) -> int:
        """Ranks that talk the most are neighbours. The last stage comes first, so that node 0 has a scheduler."""
        stages_after = self.pp_size - 1 - place.stage
        if self.enable_dp_attention:
            return (stages_after * self.dp_size + place.engine) * self.num_parts + place.part
        return (place.engine * self.pp_size + stages_after) * self.num_parts + place.part

    def place_of(self, rank: int) -> Place:
        outer, part = divmod(rank, self.num_parts)
        if self.enable_dp_attention:
            stages_after, engine = divmod(outer, self.dp_size)
        else:
            engine, stages_after = divmod(outer, self.pp_size)
        return Place(engine, self.pp_size - 1 - stages_after, part)

    def leader_of(self, engine: int) -> int:
        """The rank that runs an engine's scheduler, and draws its tokens."""
        return self.rank_at(Place(engine, self.pp_size - 1, 0))

    def name_of(self, rank: int) -> str:
        engine, stage, part = self.place_of(rank)
        sizes = {"DP": (engine, self.dp_size), "PP": (stage, self.pp_size), "TP": (part, self.num_parts)}
        sizes["node"] = self.node_of(rank), self.nnodes
        details = ", ".join(f"{name} {index}" for name, (index, size) in sizes.items() if size > 1)
        return f"rank {rank} ({details})" if details else "the engine"


def _divisors(number: int) -> str:
    return ", ".join(str(each) for each in range(1, number + 1) if number % each == 0)
