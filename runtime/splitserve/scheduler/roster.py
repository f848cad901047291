"""The requests that an engine has, and what their frontends are yet to be told. A request leaves with its finish."""

import logging
from collections import defaultdict

from msgspec.structs import replace

from splitserve.protocol.messages import Finish, Output, Submit
from splitserve.scheduler.guides import Guides
from splitserve.scheduler.planner import Planner
from splitserve.scheduler.request import Request, RequestKey
from splitserve.scheduler.tiers import Tiers
from splitserve.scheduler.transfers import Transfers

logger = logging.getLogger(__name__)


class Roster:
    def __init__(self, planner: Planner, guides: Guides, transfers: Transfers, tiers: Tiers) -> None:
        self.requests: dict[RequestKey, Request] = {}
        self._planner = planner
        self._guides = guides
        self._transfers = transfers
        self._tiers = tiers
        self._outputs: defaultdict[bytes, list[Output]] = defaultdict(list)

    def add(self, request: Request) -> None:
        request.log(logger, logging.DEBUG, "has come, with %d tokens", len(request.token_ids))
        self.requests[request.key] = request

    def refuse(self, frontend: bytes, submit: Submit, status_code: int, message: str, *, is_busy: bool = False) -> None:
        finish = Finish(reason="error", status_code=status_code, message=message, is_busy=is_busy)
        self._outputs[frontend].append(Output(submit.rid, submit.attempt, len(submit.request.output_ids), [], finish))

    def emit(self, request: Request, output: Output) -> None:
        output.drafts, request.unreported_drafts = request.unreported_drafts, None
        self._outputs[request.frontend].append(output)
        if output.finish is not None:
            request.log(logger, logging.DEBUG, "has ended: %s", output.finish.reason)
            self._forget(request)

    def end(self, request: Request, finish: Finish) -> None:
        self.emit(request, request.report(replace(finish, num_preemptions=request.num_preemptions)))

    def fail(self, request: Request, status_code: int, message: str, *, is_final: bool = False) -> None:
        self.end(request, Finish(reason="error", status_code=status_code, message=message, is_final=is_final))

    def take_outputs(self) -> dict[bytes, list[Output]]:
        outputs, self._outputs = self._outputs, defaultdict(list)
        return outputs

    def _forget(self, request: Request) -> None:
        request.is_finished = True
        del self.requests[request.key]
        if request.awaits_guide:
            self._guides.cancel(request)
        if request.transfer is not None:
            self._transfers.cancel(request, "the request was aborted")
        self._tiers.forget(request)
        self._planner.remove(request)
