"""Sessions whose worker drains. The fake model's answer depends on every token of its prompt."""

import itertools
import threading
from concurrent.futures import ThreadPoolExecutor

import msgspec

from engine_client import fake_engine
from fake_service import ENDLESS, ask, body_of, expected, fake_service, post
from servers import wait_until
from splitserve.protocol import calls, messages


class Talk:
    """A session that is opened on `worker`, and whose turns go through each of `routers` in turn."""

    def __init__(self, worker, *routers):
        self.id = post(worker, "/open_session", capacity_of_str_len=0)
        self.routers, self.history, self.last_rid = itertools.cycle(routers), [], None

    def go_on(self):
        reply = ask(next(self.routers), [7], 2, session_params={"id": self.id, "rid": self.last_rid})
        assert reply["output_ids"] == expected([*self.history, 7], 2)
        self.history += [7, *reply["output_ids"]]
        self.last_rid = reply["meta_info"]["id"]


def test_idle_busy_and_running_sessions_outlive_their_worker(tmp_path):
    def keep_talking(talk):
        while not has_gone.is_set():
            talk.go_on()

    has_gone = threading.Event()
    with fake_service(tmp_path) as service, ThreadPoolExecutor(4) as threads:
        talks = [Talk(service.decode, service.router, service.other_router) for _ in range(24)]
        for talk in talks[1:]:
            talk.go_on()
        post(service.router, "/slow_down", forward_sleep_time=0.01)
        running = {"id": talks[0].id}
        events = service.router.stream("/generate", body_of([9], ENDLESS, rid="long", session_params=running))
        next(events)
        busy = [threads.submit(keep_talking, talk) for talk in talks[-4:]]
        try:
            service.decode.process.terminate()
            wait_until(lambda: service.router.metric("splitserve:moved_requests_total"), "an answer has moved")
            post(service.router, "/abort_request", rid="long")
            talks[0].history, talks[0].last_rid = [9, *list(events)[-1]["output_ids"]], "long"
            assert service.decode.wait_exit() == 0
        finally:
            has_gone.set()
        for each in busy:
            each.result()
        for talk in talks:
            talk.go_on()

        # The last worker has nobody to leave them to, and does not wait for anybody.
        service.prefill.process.terminate()
        assert service.prefill.wait_exit() == 0
        assert not any("Traceback" in server.log or "ends with" in server.log for server in service.servers)


def test_a_session_for_which_there_is_no_room_is_named_and_does_not_hold_up_its_worker(tmp_path):
    with fake_service(tmp_path, "--max-sessions", 2) as service:
        Talk(service.prefill)
        first, second = (Talk(service.decode, service.router) for _ in range(2))
        service.other_router.process.terminate()
        service.other_router.wait_exit()
        service.decode.process.terminate()
        assert service.decode.wait_exit() == 0
        first.go_on()
        service.router.wait_for_log(f"The session '{second.id}' ends with decode rank 0.*--max-sessions")


def test_a_lent_session_cannot_change_until_its_move_is_settled():
    def borrow():
        copy = msgspec.msgpack.decode(client.ask(calls.BorrowSession()).value, type=calls.SessionCopy | None)
        return copy and copy.session_id

    with fake_engine() as engine:
        client = engine.client
        for name in ("moved", "kept"):
            client.ask(calls.OpenSession(name))
        assert [borrow(), borrow()] == ["moved", "kept"]
        for name, was_adopted, status_code in (("moved", True, calls.NOT_HERE), ("kept", False, 200)):
            client.send(messages.CallRequest(1, "CloseSession", msgspec.msgpack.encode(calls.CloseSession(name))))
            assert client.ask(calls.FindSession(name)).status_code == 200
            client.send(
                messages.CallRequest(2, "SettleSession", msgspec.msgpack.encode(calls.SettleSession(name, was_adopted)))
            )
            results = [client.next_reply(), client.next_reply()]
            assert {each.call_id: each.status_code for each in results} == {1: status_code, 2: 200}
