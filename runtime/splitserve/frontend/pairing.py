"""The fields by which a client, or another router, says where a prompt is served: rank pins and `bootstrap_*`."""

from collections.abc import Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from splitserve.frontend.errors import BadRequestError
from splitserve.frontend.intake import Job
from splitserve.frontend.serving import Bootstrap, Pin, Serving
from splitserve.protocol.requests import GenerationRequest, Handoff
from splitserve.routing.generation import without_prompt_records
from splitserve.routing.link import EngineLink
from splitserve.routing.placement import Affinity, prefer_decoders

NO_TRANSFER_HOST = "2.2.2.2"  # SGLang's tools mean "there is no peer" by it. It is a real address, and never dialled
SAMPLE_ROOM_STRIDE = 2**40  # far beyond the rooms of a batch, which are neighbours

Order = tuple[GenerationRequest, Handoff | None]


@dataclass(frozen=True)
class Site:
    """The server that a client has called."""

    role: str  # a worker's, or "router"
    bootstrap_port: int  # of a prefill worker, where a request names none
    deals_by_room: bool = False  # a prefill worker always does, since that is where decode looks

    def affinity_of(self, job: Job, links: Sequence[EngineLink]) -> Affinity:
        """`links` are those that serve the job's model."""
        serving = job.query.serving
        affinity = Affinity(only_prefills=job.query.max_new_tokens == 0)
        if self.role != "router" and serving.bootstrap and serving.bootstrap.room is not None:
            return self._paired_affinity(affinity, serving, serving.bootstrap.room, links)
        if serving.pin:
            affinity.dp_rank = self._rank_of(serving.pin, prefer_decoders(links))
        if serving.prefill_pin:
            prefillers = [link for link in links if link.info.role == "prefill" or self.role != "router"]
            affinity.prefill_dp_rank = self._rank_of(serving.prefill_pin, prefillers)
        return affinity

    def _paired_affinity(
        self, affinity: Affinity, serving: Serving, room: int, links: Sequence[EngineLink]
    ) -> Affinity:
        if pin := (serving.prefill_pin or serving.pin) if self.role == "prefill" else serving.pin:
            affinity.dp_rank = self._rank_of(pin, links)
        elif links and (self.role == "prefill" or self.deals_by_room):
            affinity.dp_rank = sorted(link.info.dp_rank for link in links)[room % len(links)]
        return affinity

    def orders_of(self, job: Job) -> list[Order]:
        """What this server does for each sample. Both workers of a pair get the same body, so they decide alike."""
        bootstrap, first = job.query.serving.bootstrap, job.samples[0]
        if bootstrap is None:
            return [(request, None) for request in job.samples]
        if bootstrap.host == NO_TRANSFER_HOST and self.role != "router":
            return self._without_peer(job)
        handoff = self._handoff_of(bootstrap, job.query.serving.prefill_pin or job.query.serving.pin)
        has_prompt_records = first.inspection is not None and first.inspection.prompt_position is not None
        if has_prompt_records and not job.query.router_merges_prompt_records:
            return self._left_to_decode(job)
        if handoff.side == "receive":
            first = without_prompt_records(first)
        return [
            (request, replace(handoff, room=(handoff.room + index * SAMPLE_ROOM_STRIDE) % 2**63))
            for index, request in enumerate([first, *job.samples[1:]])
        ]

    def _without_peer(self, job: Job) -> list[Order]:
        """A prefill worker stops at its first token, as it would before a handoff."""
        if self.role != "prefill":
            return [(request, None) for request in job.samples]
        return [(replace(request, max_new_tokens=min(request.max_new_tokens, 1)), None) for request in job.samples]

    def _left_to_decode(self, job: Job) -> list[Order]:
        """Only decode's reply reaches the client, so it computes the prompt. A router must find nothing to add."""
        if self.role != "prefill":
            return [(request, None) for request in job.samples]
        return [(replace(without_prompt_records(request), max_new_tokens=0), None) for request in job.samples]

    def _handoff_of(self, bootstrap: Bootstrap, pin: Pin | None) -> Handoff:
        given = next(f"bootstrap_{name}" for name in ("room", "host", "port") if getattr(bootstrap, name) is not None)
        if self.role == "router":
            raise BadRequestError(given, "this router pairs its workers by itself; leave it out")
        if self.role == "unified":
            raise BadRequestError(given, "this worker hands nothing off; start it with --disaggregation-mode")
        if bootstrap.room is None:
            raise BadRequestError("bootstrap_room", f"required with {given}")
        if self.role == "prefill":
            return Handoff(side="send", room=bootstrap.room)
        if bootstrap.host is None:
            raise BadRequestError("bootstrap_host", "required with bootstrap_room")
        if not (port := bootstrap.port or self.bootstrap_port):
            raise BadRequestError("bootstrap_port", "required, since --disaggregation-bootstrap-port is 0 here")
        host, sender_rank = bootstrap.host.strip("[]"), pin.rank if pin else bootstrap.room
        return Handoff(side="receive", room=bootstrap.room, host=host, port=port, sender_rank=sender_rank)

    def _rank_of(self, pin: Pin, links: Sequence[EngineLink]) -> int:
        """A router's clients name the service's ranks, and a worker's clients count its own from 0."""
        ranks = sorted({link.info.dp_rank for link in links})
        by_name = {rank: rank for rank in ranks} if self.role == "router" else dict(enumerate(ranks))
        if pin.rank not in by_name:
            raise BadRequestError(pin.field, f"no ready engine has rank {pin.rank}; there are {list(by_name)}")
        return by_name[pin.rank]
