"""Builds an engine from its options: the only place that knows all of its parts."""

import logging
import socket
import uuid
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from typing import NoReturn

import msgspec

from splitserve.distributed.member import Member
from splitserve.engine.adapters import AdapterStore, Reader
from splitserve.engine.bundle import pack_bundle, read_chat_template
from splitserve.engine.description import offer_description
from splitserve.engine.desk import Desk
from splitserve.engine.inbox import Inbox
from splitserve.engine.lifeline import Launch
from splitserve.engine.link import Link
from splitserve.engine.listeners import open_bootstrap_listener, peer_address
from splitserve.engine.loop import EngineLoop
from splitserve.engine.monitor import Monitor
from splitserve.engine.pacing import Pacing, SlowedRunner
from splitserve.engine.prefix_feed import PrefixFeed
from splitserve.engine.profiling import ProfiledRunner
from splitserve.engine.router_socket import RouterSocket
from splitserve.engine.session_moves import SessionMoves
from splitserve.engine.sessions import SessionStore
from splitserve.engine.sleep import Saver, Sleep
from splitserve.engine.step_watch import WatchedRunner
from splitserve.engine.tiers import make_tiers, offer_clearing, open_store
from splitserve.engine.trainer_groups import TrainerGroups
from splitserve.engine.weight_updates import Weights, WeightUpdates
from splitserve.guidance.preparer import Preparer, check_backend
from splitserve.options import ServeOptions
from splitserve.options.moot import ModelTraits, model_warnings
from splitserve.protocol.info import EngineInfo
from splitserve.protocol.messages import PROTOCOL_VERSION, FrontendBundle
from splitserve.protocol.secret import ClusterSecret
from splitserve.runner.startup import StartedRunner, start_runner
from splitserve.scheduler.scheduler import Scheduler
from splitserve.transfer.bootstrap import Siblings
from splitserve.transfer.copier import PageCopier
from splitserve.transfer.exchange import LocalEnd
from splitserve.transfer.frames import Elsewhere
from splitserve.transfer.peer import PeerTransfers
from splitserve.transfer.tiers.stores import Store

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Ports:
    router: RouterSocket
    secret: ClusterSecret
    engine_port: int | None = None
    bootstrap_listener: socket.socket | None = None


@dataclass(frozen=True)
class Upkeep:
    """What acts on the model between steps, on all of the engine's ranks."""

    weights: Weights
    adapters: Reader | None
    saver: Saver | None
    on_idle: Callable[[set[str]], None] = lambda pauses: None


def assemble(launch: Launch, member: Member | None, on_stop: ExitStack) -> tuple[Callable[[], NoReturn], int | None]:
    """What the process is to run, and the engine's TCP port. Mistakes that are quick to find come before the model."""
    options, engine = launch.options, member.place.engine if member else 0
    groups = options.model, options.runner, options.scheduler, options.adapters, options.speculation
    start = partial(start_runner, *groups, tiers=options.tiers)
    if member and member.rank != options.parallel.leader_of(engine):
        from splitserve.runner.ranks.startup import follow

        return follow(start(member), member).run, None
    check_backend(options.guidance)
    chat_template = read_chat_template(options.frontend)
    store = open_store(options.tiers)
    ports, inbox = _open_ports(launch, member), Inbox()
    started = start(member)
    if engine == 0:
        warn_about_model(options, started)
    upkeep = Upkeep(started.weights, started.adapters, started.saver)
    if member and options.parallel.divides_model:
        from splitserve.runner.ranks.startup import lead

        joined = lead(started, member, launch.folder, inbox.wake)
        started = replace(started, runner=joined.runner, page_memory=joined.page_memory)
        upkeep = Upkeep(joined.weights, joined.adapters, joined.saver, joined.runner.on_idle)
    on_stop.callback(ports.router.close_for_good)
    bundle = pack_bundle(options.frontend, options.model.model_path, started.tokenizer_files, chat_template)
    siblings = _find_siblings(member, ports.bootstrap_listener)
    return connect_parts(options, started, upkeep, bundle, ports, store, inbox, siblings).run, ports.engine_port


def warn_about_model(options: ServeOptions, started: StartedRunner) -> None:
    model, groups = started.model, started.runner.capacity.groups
    traits = ModelTraits(
        generates=model.pooling is None,
        takes_images=model.vision is not None and model.pooling is None,
        keeps_kv=any(group.num_layers for group in groups),
        is_hybrid=len(groups) > 1 and groups[-1].kind.window > 0,
    )
    for warning in model_warnings(options, traits):
        logger.warning("%s", warning)


def _open_ports(launch: Launch, member: Member | None) -> Ports:
    """Only a worker's first engine takes the ports that the flags name."""
    options, router = launch.options, RouterSocket(launch.endpoint)
    secret = ClusterSecret.load(options.cluster.cluster_secret_file)
    if not launch.serve_peers:
        return Ports(router, secret)
    handoff, engine_port = options.handoff, options.cluster.engine_port
    if member and member.place.engine:
        handoff, engine_port = replace(handoff, disaggregation_bootstrap_port=0, move_port=0), 0
    address = member.address if member and member.shape.node_rank else peer_address(options.http.host, options.cluster)
    bootstrap_listener = open_bootstrap_listener(address, handoff)
    return Ports(router, secret, router.listen_to_peers(address, engine_port, secret), bootstrap_listener)


def _find_siblings(member: Member | None, listener: socket.socket | None) -> Siblings:
    if member is None or listener is None:
        return Siblings(member.place.engine if member else 0)
    own = Elsewhere(member.address if member.shape.node_rank else "", listener.getsockname()[1])
    member.post(f"bootstrap/{member.place.engine}", msgspec.msgpack.encode(own))
    engines = range(member.shape.dp_size)
    with member.waiting_for([member.shape.leader_of(engine) for engine in engines]):
        places = [msgspec.msgpack.decode(member.read(f"bootstrap/{engine}"), type=Elsewhere) for engine in engines]
    return Siblings(member.place.engine, places)


def connect_parts(
    options: ServeOptions,
    started: StartedRunner,
    upkeep: Upkeep,
    bundle: FrontendBundle,
    ports: Ports,
    store: Store | None,
    inbox: Inbox,
    siblings: Siblings,
) -> EngineLoop:
    capacity, listener = started.runner.capacity, ports.bootstrap_listener
    address, move_port = listener.getsockname()[:2] if listener else (None, None)
    copier = PageCopier(started.page_memory, capacity.groups, capacity.page_size)
    local_end = LocalEnd.open(started.model, copier, options.handoff, ports.secret, address)
    transfers = PeerTransfers(local_end, options.handoff.role, listener, inbox.wake, siblings)
    tokenizer_files = {} if options.frontend.skip_tokenizer_init else started.tokenizer_files
    guides = Preparer(options.guidance, started.model, tokenizer_files, inbox.wake)
    tiers = partial(make_tiers, options.tiers, started, store, inbox.wake)
    scheduler = Scheduler(capacity, started.model, options.scheduler, transfers, guides, tiers)
    info = EngineInfo(
        protocol_version=PROTOCOL_VERSION,
        engine_id=uuid.uuid4().hex,
        role=options.handoff.role,
        dp_rank=options.cluster.replica_slot * options.parallel.dp_size + siblings.own_rank,
        model=started.model,
        page_size=capacity.page_size,
        max_total_num_tokens=scheduler.limits.max_total_tokens,
        bootstrap_port=move_port if options.handoff.role == "prefill" else None,
        max_queued_requests=options.scheduler.max_queued_requests,
        move_port=move_port,
    )
    watched = WatchedRunner(started.runner, options.health.watchdog_timeout)
    log_interval_steps = options.scheduler.decode_log_interval
    monitor = Monitor(
        info.engine_id, scheduler, guides.status, transfers.figures.status, watched.is_stuck, log_interval_steps
    )
    link = Link(ports.router, inbox, info, bundle, monitor.status)
    desk = Desk(link, inbox)
    runner = SlowedRunner(ProfiledRunner(watched, started.profiler, info, desk), desk)
    depth = capacity.num_stages + (not options.scheduler.disable_overlap_schedule)
    prefixes = PrefixFeed(scheduler.cache.marks, scheduler.tiers.marks, link, desk)
    loop = EngineLoop(inbox, link, scheduler, runner, transfers, guides, monitor, prefixes, depth, upkeep.on_idle)
    Pacing(loop, desk)
    Sleep(upkeep.saver, loop, desk)
    updates = WeightUpdates(upkeep.weights, loop, transfers, desk, is_disabled=options.model.disable_weight_updates)
    TrainerGroups(updates, options.runner.base_gpu_id, desk)
    AdapterStore(upkeep.adapters, options.adapters, scheduler.adapters, link, desk)
    SessionMoves(SessionStore(options.sessions, link, desk), link, desk)
    offer_description(desk, link, options, started.memory, monitor.status)
    offer_clearing(desk, store)
    desk.start()
    link.start(desk.receive)
    return loop
