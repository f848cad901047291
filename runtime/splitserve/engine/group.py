"""The processes of a worker, as the top process of one node sees them. Importing this loads no torch."""

import dataclasses
import shutil
import tempfile
import threading
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import msgspec

from splitserve.distributed.hub import Hub, is_loopback, listening_address
from splitserve.distributed.wire import Address
from splitserve.engine.process import EngineProcess, describe_exit
from splitserve.errors import OptionError, StartupError
from splitserve.options import ServeOptions
from splitserve.options.values import flag_of
from splitserve.protocol.endpoints import tcp_endpoint
from splitserve.protocol.secret import ClusterSecret
from splitserve.version import __version__

EXIT_POLL_INTERVAL_S = 0.1
SHARED_GROUPS = ("model", "runner", "parallel", "scheduler", "guidance", "adapters", "speculation", "handoff", "tiers")
OWN_TO_A_NODE = {
    *("model_path", "tokenizer_path", "download_dir", "speculative_draft_model_path", "hicache_storage_dir"),
    *(
        "base_gpu_id",
        "mem_fraction_static",
        "node_rank",
        "dist_init_addr",
        "disaggregation_bootstrap_port",
        "move_port",
    ),
}


class EngineAddress(NamedTuple):
    endpoint: str  # for its own frontend
    port: int | None  # for routers
    host: str | None = None  # if it is on another node


class Engines(Protocol):
    @property
    def problem(self) -> str | None:
        """Why they have ended, if they have."""

    @property
    def is_asked_to_drain(self) -> bool: ...

    def wait_ready(self, timeout_s: float) -> list[EngineAddress]:
        """In the order of their ranks. `stop` ends the wait."""

    def stop(self) -> None: ...


def start_engines(options: ServeOptions, *, serve_peers: bool) -> Engines:
    """On node 0. It returns at once."""
    return RankGroup(options, serve_peers) if options.parallel.num_ranks > 1 else SoleEngine(options, serve_peers)


class SoleEngine:
    is_asked_to_drain = False

    def __init__(self, options: ServeOptions, serve_peers: bool) -> None:
        self._process = EngineProcess(options, serve_peers=serve_peers)

    @property
    def problem(self) -> str | None:
        return None if (code := self._process.exit_code) is None else f"the engine {describe_exit(code)}"

    def wait_ready(self, timeout_s: float) -> list[EngineAddress]:
        return [EngineAddress(self._process.endpoint, self._process.wait_ready(timeout_s))]

    def stop(self) -> None:
        self._process.stop()


class LocalRanks:
    """Those of one node. `on_exit` hears of the first that ends."""

    def __init__(
        self, options: ServeOptions, hub: Address, serve_peers: bool, on_exit: Callable[[str], object]
    ) -> None:
        self._shape = shape = options.parallel
        self.processes: dict[int, EngineProcess] = {}
        for index, rank in enumerate(shape.ranks_on(shape.node_rank)):
            gpu_id = options.runner.base_gpu_id + index * shape.gpu_id_step
            own = dataclasses.replace(options, runner=dataclasses.replace(options.runner, base_gpu_id=gpu_id))
            self.processes[rank] = EngineProcess(own, serve_peers=serve_peers, rank=rank, hub=hub)
        self._stopping = threading.Event()
        threading.Thread(target=self._watch, args=(on_exit,), name="ranks", daemon=True).start()

    def stop(self) -> None:
        self._stopping.set()
        for process in self.processes.values():
            process.stop()

    def _watch(self, on_exit: Callable[[str], object]) -> None:
        while not self._stopping.wait(EXIT_POLL_INTERVAL_S):
            for rank, process in self.processes.items():
                if (code := process.exit_code) is not None:
                    on_exit(f"{self._shape.name_of(rank)} {describe_exit(code)}")
                    return


class RankGroup:
    def __init__(self, options: ServeOptions, serve_peers: bool) -> None:
        self._shape, secret = options.parallel, secret_of(options)
        self._folder = tempfile.mkdtemp(prefix="splitserve-")
        self._hub = Hub(self._shape, shared_settings(options), options.health.watchdog_timeout)
        try:
            self._hub.listen(f"{self._folder}/hub", secret)
            if self._shape.nnodes > 1:
                self._hub.listen(listening_address(*self._shape.meeting_point), secret)
        except OSError as error:
            self._close_hub()
            raise StartupError(f"cannot listen for the ranks ({self._shape.dist_init_addr}): {error}") from None
        self._ranks = LocalRanks(options, f"{self._folder}/hub", serve_peers, self._hub.end)

    @property
    def problem(self) -> str | None:
        return self._hub.cause

    @property
    def is_asked_to_drain(self) -> bool:
        return self._hub.is_asked_to_drain

    def wait_ready(self, timeout_s: float) -> list[EngineAddress]:
        self._hub.is_settled.wait(timeout_s)
        if self.problem or len(self._hub.engine_ports) < self._shape.num_ranks:
            self.stop()
            raise StartupError(self.problem or f"the ranks were stopped, or not ready after {timeout_s:g} s")
        return [self._address_of(self._shape.leader_of(engine)) for engine in range(self._shape.dp_size)]

    def stop(self) -> None:
        self._close_hub()
        self._ranks.stop()

    def _close_hub(self) -> None:
        self._hub.end(None)
        shutil.rmtree(self._folder, ignore_errors=True)

    def _address_of(self, rank: int) -> EngineAddress:
        port = self._hub.engine_ports[rank]
        if rank in self._ranks.processes:
            return EngineAddress(self._ranks.processes[rank].endpoint, port)
        host = self._hub.address_of(self._shape.node_of(rank))
        return EngineAddress(tcp_endpoint(host, port), port, host)


def secret_of(options: ServeOptions) -> ClusterSecret:
    cluster, shape = options.cluster, options.parallel
    is_exposed = shape.nnodes > 1 and not is_loopback(shape.meeting_point[0])
    if is_exposed and not (cluster.cluster_secret_file or cluster.allow_unauthenticated_peers):
        raise OptionError(
            "--nnodes opens ports to other machines, so give each node the same --cluster-secret-file, "
            "or else --allow-unauthenticated-peers"
        )
    return ClusterSecret.load(cluster.cluster_secret_file)


def shared_settings(options: ServeOptions) -> dict[str, Any]:
    """As text, by the names that users know."""
    values = {name: value for group in SHARED_GROUPS for name, value in vars(getattr(options, group)).items()}
    values["replica_slot"] = options.cluster.replica_slot
    flags = {flag_of(name): value for name, value in values.items() if name not in OWN_TO_A_NODE}
    return {name: msgspec.json.encode(value).decode() for name, value in {"the release": __version__, **flags}.items()}
