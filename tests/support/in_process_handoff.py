"""A handoff between two real engines' schedulers, runners and sockets, which spares the start of two processes."""

import socket
import time

from scheduler_rig import Answer, FakeGuides
from splitserve.options import ServeOptions, from_mapping
from splitserve.protocol.messages import Submit
from splitserve.protocol.requests import GenerationRequest, Handoff, Sampling
from splitserve.protocol.secret import ClusterSecret
from splitserve.runner.startup import start_runner
from splitserve.scheduler.scheduler import Scheduler
from splitserve.transfer.copier import PageCopier
from splitserve.transfer.exchange import LocalEnd
from splitserve.transfer.peer import PeerTransfers

DEADLINE_S = 120


class End:
    def __init__(self, model_path, role, listener, settings):
        usual = {"model_path": model_path, "max_running_requests": 2, "disaggregation_transfer_backend": "tcp"}
        options = from_mapping(ServeOptions, usual | settings)
        started = start_runner(options.model, options.runner, options.scheduler, None, options.speculation)
        self._runner, capacity = started.runner, started.runner.capacity
        copier = PageCopier(started.page_memory, capacity.groups, capacity.page_size)
        local_end = LocalEnd.open(started.model, copier, options.handoff, ClusterSecret.load(None), "127.0.0.1")
        self._transfers = PeerTransfers(local_end, role, listener, lambda: None)
        self.scheduler = Scheduler(capacity, started.model, options.scheduler, self._transfers, FakeGuides())

    def turn(self):
        self.scheduler.on_transfers(self._transfers.poll())
        if plan := self.scheduler.plan_step():
            self.scheduler.commit(self._runner.submit(plan).result())
        return self.scheduler.take_outputs().get(b"", [])


def hand_off(model_path, prompt_ids, num_tokens, fields=None, on_output=lambda output: None, **settings):
    """Returns the answer's ids, and where its prompt's KV came from."""
    listener = socket.create_server(("127.0.0.1", 0))
    listener.setblocking(False)
    sender, receiver = End(model_path, "prefill", listener, settings), End(model_path, "decode", None, settings)
    request = GenerationRequest(prompt_ids=prompt_ids, sampling=Sampling(), max_new_tokens=num_tokens, **fields or {})
    host, port = listener.getsockname()
    answer = Answer(
        Submit(rid="", attempt=0, request=request, handoff=Handoff(side="receive", room=1, host=host, port=port))
    )
    sender.scheduler.add(b"", Submit(rid="", attempt=0, request=request, handoff=Handoff(side="send", room=1)))
    receiver.scheduler.add(b"", answer.submit)
    deadline_s = time.monotonic() + DEADLINE_S
    while not (sender.scheduler.is_idle and receiver.scheduler.is_idle):
        assert time.monotonic() < deadline_s
        sender.turn()
        for output in receiver.turn():
            answer.hear(output)
            on_output(output)
        time.sleep(0.001)
    for end in (sender, receiver):
        end.scheduler.check_idle()
    return answer.token_ids, answer.cached_tokens
