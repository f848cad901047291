"""Builds an engine from its options: the only place that knows all of its parts."""

import socket
import uuid
from contextlib import ExitStack
from functools import partial

from splitserve.engine.adapters import AdapterStore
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
from splitserve.engine.sessions import SessionStore
from splitserve.engine.sleep import Sleep
from splitserve.engine.step_watch import WatchedRunner
from splitserve.engine.tiers import make_tiers, offer_clearing, open_store
from splitserve.engine.trainer_groups import TrainerGroups
from splitserve.engine.weight_updates import WeightUpdates
from splitserve.guidance.preparer import Preparer, check_backend
from splitserve.options import ServeOptions
from splitserve.protocol.messages import PROTOCOL_VERSION, EngineInfo, FrontendBundle
from splitserve.protocol.secret import ClusterSecret
from splitserve.runner.startup import StartedRunner, start_runner
from splitserve.scheduler.scheduler import Scheduler
from splitserve.transfer.copier import PageCopier
from splitserve.transfer.exchange import LocalEnd
from splitserve.transfer.peer import PeerTransfers
from splitserve.transfer.tiers.stores import Store


def assemble(launch: Launch, on_stop: ExitStack) -> tuple[EngineLoop, int | None]:
    """The loop, ready to run, and the engine's TCP port. Mistakes that are quick to find come before the model."""
    options = launch.options
    secret = ClusterSecret.load(options.cluster.cluster_secret_file)
    check_backend(options.guidance)
    chat_template = read_chat_template(options.frontend)
    store = open_store(options.tiers)
    router, engine_port, bootstrap_listener = RouterSocket(launch.endpoint), None, None
    if launch.serve_peers:
        address = peer_address(options.http.host, options.cluster)
        bootstrap_listener = open_bootstrap_listener(address, options.handoff)
        engine_port = router.listen_to_peers(address, options.cluster.engine_port, secret)
    started = start_runner(options.model, options.runner, options.scheduler, options.adapters, options.speculation)
    on_stop.callback(router.close_for_good)
    bundle = pack_bundle(options.frontend, options.model.model_path, started.tokenizer_files, chat_template)
    return connect_parts(options, started, bundle, router, secret, bootstrap_listener, store), engine_port


def connect_parts(
    options: ServeOptions,
    started: StartedRunner,
    bundle: FrontendBundle,
    router: RouterSocket,
    secret: ClusterSecret,
    bootstrap_listener: socket.socket | None,
    store: Store | None,
) -> EngineLoop:
    capacity, inbox = started.runner.capacity, Inbox()
    address, move_port = bootstrap_listener.getsockname()[:2] if bootstrap_listener else (None, None)
    copier = PageCopier(started.page_memory, capacity.groups, capacity.page_size)
    local_end = LocalEnd.open(started.model, copier, options.handoff, secret, address)
    transfers = PeerTransfers(local_end, options.handoff.role, bootstrap_listener, inbox.wake)
    tokenizer_files = {} if options.frontend.skip_tokenizer_init else started.tokenizer_files
    guides = Preparer(options.guidance, started.model, tokenizer_files, inbox.wake)
    tiers = partial(make_tiers, options.tiers, started, store, inbox.wake)
    scheduler = Scheduler(capacity, started.model, options.scheduler, transfers, guides, tiers)
    info = EngineInfo(
        protocol_version=PROTOCOL_VERSION,
        engine_id=uuid.uuid4().hex,
        role=options.handoff.role,
        dp_rank=options.cluster.replica_slot,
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
    link = Link(router, inbox, info, bundle, monitor.status)
    desk = Desk(link, inbox)
    runner = SlowedRunner(ProfiledRunner(watched, started.profiler, info, desk), desk)
    depth = 1 if options.scheduler.disable_overlap_schedule else 2
    prefixes = PrefixFeed(scheduler.cache.marks, scheduler.tiers.marks, link, desk)
    loop = EngineLoop(inbox, link, scheduler, runner, transfers, guides, monitor, prefixes, depth)
    Pacing(loop, desk)
    Sleep(started.saver, loop, desk)
    updates = WeightUpdates(started.weights, loop, transfers, desk, is_disabled=options.model.disable_weight_updates)
    TrainerGroups(updates, options.runner.base_gpu_id, desk)
    AdapterStore(started.adapters, options.adapters, scheduler.adapters, link, desk)
    SessionStore(options.sessions, link, desk)
    offer_description(desk, link, options, started.memory, monitor.status)
    offer_clearing(desk, store)
    desk.start()
    link.start(desk.receive)
    return loop
