"""The engine's one loop. It keeps `depth` steps in flight, so the device has its next step before it ends this one."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NoReturn

from splitserve.engine.idle_check import IdleCheck
from splitserve.engine.inbox import Command, Errand, Inbox, Lapsed
from splitserve.engine.link import Link
from splitserve.engine.monitor import Monitor
from splitserve.engine.prefix_feed import PrefixFeed
from splitserve.protocol.messages import Abort, CancelHandoff, OfferPages, Submit, SubmitBatch, TakeOver
from splitserve.scheduler.guides import Guides
from splitserve.scheduler.request import RequestKey
from splitserve.scheduler.scheduler import Scheduler
from splitserve.scheduler.step import PendingStep, Runner
from splitserve.scheduler.transfers import Transfers


@dataclass
class EngineLoop:
    inbox: Inbox
    link: Link
    scheduler: Scheduler
    runner: Runner
    transfers: Transfers
    guides: Guides
    monitor: Monitor
    prefixes: PrefixFeed
    depth: int
    on_idle: Callable[[set[str]], None]  # serves engines that share this one's experts, and may change its pauses
    in_flight: deque[PendingStep] = field(default_factory=deque)

    def run(self) -> NoReturn:
        idle_check = IdleCheck(self.scheduler.check_idle, self.inbox)
        while True:
            self._wait_for_work(idle_check)
            while self.turn():
                pass
            self.on_idle(self.scheduler.pauses)

    def turn(self) -> bool:
        """False when nothing more can happen until a message or a transfer event comes."""
        for frontend, command in self.inbox.drain():
            self._handle(frontend, command)
        self.scheduler.on_guides(self.guides.poll())
        self.scheduler.on_tiers(self.scheduler.tiers.poll())
        self.scheduler.on_transfers(self.transfers.poll())
        self._report()
        if plan := self.scheduler.plan_step():
            self.in_flight.append(self.runner.submit(plan))
        if not self.in_flight:
            return False
        if not plan or len(self.in_flight) == self.depth:
            self._commit_oldest()
        return True

    def settle(self) -> None:
        """For errands: finish the steps that are in flight."""
        while self.in_flight:
            self._commit_oldest()

    def _commit_oldest(self) -> None:
        self.scheduler.commit(self.in_flight.popleft().result())
        self._report()
        self.monitor.on_step()

    def _report(self) -> None:
        self.prefixes.send_changes()  # first, as an answer's end can bring the chat's next turn at once
        self.link.send_outputs(self.scheduler.take_outputs())

    def _wait_for_work(self, idle_check: IdleCheck) -> None:
        self.monitor.on_wait()
        if self.scheduler.is_idle:
            idle_check.run_when_due()
        self.inbox.wait()
        self.monitor.on_wake()

    def _handle(self, frontend: bytes, command: Command) -> None:
        match command:
            case Submit():
                self.scheduler.add(frontend, command)
            case SubmitBatch(submits):
                for submit in submits:
                    self.scheduler.add(frontend, submit)
            case Abort(rid, attempt):
                self.scheduler.abort(RequestKey(frontend, rid, attempt))
            case CancelHandoff(rid, attempt):
                reason = "the frontend says that it is gone"
                self.scheduler.handoffs.cancel_load(RequestKey(frontend, rid, attempt), reason)
            case OfferPages(rid, attempt, room, num_tokens):
                self.scheduler.handoffs.offer_pages(RequestKey(frontend, rid, attempt), room, num_tokens)
            case TakeOver(rid, attempt, output_ids):
                self.scheduler.handoffs.take_over(RequestKey(frontend, rid, attempt), output_ids)
            case Errand():
                command.run()
            case Lapsed():
                self.scheduler.fail_frontend(frontend, "the engine heard no heartbeat from this request's frontend")
