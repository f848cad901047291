"""Sessions whose worker drains. The fake model's answer depends on every token of its prompt."""

import itertools
import threading
from concurrent.futures import ThreadPoolExecutor

import msgspec

from engine_client import Client, fake_engine
from fake_service import ENDLESS, ask, body_of, expected, fake_service, post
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
        for talk in talks[2:]:
            talk.go_on()
        post(service.router, "/slow_down", forward_sleep_time=0.01)
        streams = [
            service.router.stream("/generate", body_of([9], ENDLESS, rid=talk.id, session_params={"id": talk.id}))
            for talk in talks[:2]
        ]
        for events in streams:
            next(events)
        busy = [threads.submit(keep_talking, talk) for talk in talks[-4:]]
        try:
            service.decode.process.terminate()
            assert service.decode.wait_exit() == 0
        finally:
            has_gone.set()
        for each in busy:
            each.result()

        # Both long turns have outlived the worker. One is interrupted from the new home, and the other ends by itself.
        replacing = {"id": talks[0].id, "rid": talks[0].id, "replace": True}
        reply = ask(service.other_router, [7], 2, session_params=replacing)
        assert reply["output_ids"] == expected([9, *list(streams[0])[-1]["output_ids"], 7], 2)
        post(service.router, "/abort_request", rid=talks[1].id)
        talks[1].history, talks[1].last_rid = [9, *list(streams[1])[-1]["output_ids"]], talks[1].id
        for talk in talks:
            talk.go_on()

        # The last worker has nobody to leave them to, and does not wait for anybody.
        service.prefill.process.terminate()
        assert service.prefill.wait_exit() == 0
        assert "has taken 24 of this worker's sessions" in service.prefill.log
        assert not any("Traceback" in server.log or "cannot leave" in server.log for server in service.servers)


def test_a_session_for_which_there_is_no_room_does_not_hold_up_its_worker_and_the_logs_say_why(tmp_path):
    with fake_service(tmp_path, "--max-sessions", 2) as service:
        Talk(service.prefill)
        first, _ = (Talk(service.decode, service.router) for _ in range(2))
        service.other_router.process.terminate()
        service.other_router.wait_exit()
        service.decode.process.terminate()
        assert service.decode.wait_exit() == 0
        first.go_on()
        service.router.wait_for_log("A session cannot leave decode rank 0.*--max-sessions")
        assert "has taken 1 of this worker's sessions" in service.decode.log


def send(client, call_id, call):
    client.send(messages.CallRequest(call_id, type(call).__name__, msgspec.msgpack.encode(call)))


def test_calls_wait_for_a_move_and_then_keep_their_order():
    with fake_engine() as engine:
        client, fields = engine.client, {"parent_id": None, "num_history_tokens": 0, "replace": False}
        for name, stays, status_code in (("moved", False, calls.NOT_HERE), ("kept", True, 200)):
            client.ask(calls.OpenSession(name))
            assert name.encode() in client.ask(calls.BorrowSession()).value
            send(client, 1, calls.AddTurns(session_id=name, turns=[calls.NewTurn("t", "t", [1])], **fields))
            send(client, 2, calls.EndTurn(name, "t", [2]))
            send(client, 3, calls.ReadHistory(session_id=name, rid="t", with_output=True, may_interrupt=False))
            assert client.ask(calls.SettleSession(name, stays)).call_id == 0
            assert [client.next_reply().status_code for _ in range(3)] == [status_code] * 3


def test_a_lost_router_leaves_a_session_at_its_home_and_not_with_its_heir():
    with fake_engine() as engine:
        client = engine.client
        client.ask(calls.OpenSession("leaving"))
        with Client(client.socket.last_endpoint.decode()) as router:
            router.ask(calls.BorrowSession())
            router.ask(calls.LodgeSession(calls.SessionCopy("arriving", [])))
        assert "too long" in client.ask(calls.SettleSession("arriving", stays=True)).problem
        assert [client.ask(calls.FindSession(name)).status_code for name in ("leaving", "arriving")] == [
            200,
            calls.NOT_HERE,
        ]
