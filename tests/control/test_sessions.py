"""Sessions, each turn through another router. The fake model's answer depends on every token of its prompt."""

import itertools

import pytest

from engine_client import fake_engine
from fake_service import ENDLESS, ask, body_of, ending_of, expected, post
from servers import wait_until
from splitserve.engine.session_tree import MAX_TURNS
from splitserve.protocol import calls


class Session:
    def __init__(self, service):
        self.routers = itertools.cycle([service.router, service.other_router])
        self.id = post(next(self.routers), "/open_session", capacity_of_str_len=1000)

    def turn(self, name, prompt, status=200, n=1, **params):
        return ask(next(self.routers), prompt, 3, status, n=n, rid=name, session_params={"id": self.id, **params})

    def check(self, name, prompt, history, **params):
        """The tokens that a turn after this one starts with."""
        reply, whole_prompt = self.turn(name, prompt, **params), history + prompt
        assert (reply["meta_info"]["prompt_tokens"], reply["output_ids"]) == (
            len(whole_prompt),
            expected(whole_prompt, 3),
        )
        return whole_prompt + reply["output_ids"]

    def refusal(self, name, prompt, **params):
        return self.turn(name, prompt, 400, **params)["error"]

    def begin_endless(self, service, name, **params):
        post(service.router, "/slow_down", forward_sleep_time=0.05)
        body = body_of([9], ENDLESS, rid=name, session_params={"id": self.id, **params})
        events = next(self.routers).stream("/generate", body)
        next(events)
        return events


@pytest.fixture
def session(service):
    session = Session(service)
    yield session
    post(service.router, "/close_session", session_id=session.id)


def test_each_turn_finds_the_one_that_another_router_has_just_answered(session):
    history = session.check("0", [1, 2], [])
    for number in range(1, 40):
        history = session.check(str(number), [number], history, rid=str(number - 1))


def test_branches_offsets_and_dropped_outputs(session):
    root = session.check("root", [1, 2, 3, 4], [])
    left = session.check("left", [5], root, rid="root")
    session.check("right", [6], root, rid="root")
    dropped = session.check("dropped", [7], left[:-3], rid="left", drop_previous_output=True)
    cut = session.check("cut", [8], root[:2], rid="dropped", offset=2)
    session.check("from the end", [9], dropped[:-1], rid="dropped", offset=-1)
    session.check("far offset", [9], cut, rid="cut", offset=1000)
    session.check("second root", [1], [])


def test_replace_discards_descendants_or_everything(session):
    root = session.check("root", [1], [])
    session.check("grandchild", [3], session.check("child", [2], root, rid="root"), rid="child")
    assert session.refusal("child", [4], rid="root")["param"] == "rid"
    child = session.check("child", [4], root, rid="root", replace=True)
    assert session.refusal("next", [5], rid="grandchild")["param"] == "session_params.rid"
    assert session.refusal("bad", [50], replace=True)["param"] == "input_ids"  # and has discarded nothing
    session.check("next", [5], child, rid="child")
    session.check("root", [6], [], replace=True)
    assert session.refusal("last", [7], rid="child")["param"] == "session_params.rid"


def test_a_replacement_that_only_an_engine_can_refuse_discards_nothing(service, session):
    child = session.check("child", [2], session.check("root", [1], []), rid="root")
    params = {"id": session.id, "rid": "root", "replace": True}
    router = next(session.routers)
    ask(router, [4], 3, 400, rid="child", session_params=params, custom_logit_processor="absent")
    session.check("next", [5], child, rid="child")


def test_each_prompt_and_sample_of_a_call_is_a_turn(session):
    root = session.check("root", [1], [])
    replies = session.turn("batch", [[2], [3]], n=2, rid="root", replace=True)
    assert [reply["meta_info"]["id"] for reply in replies] == ["batch_0_0", "batch_0_1", "batch_1_0", "batch_1_1"]
    session.check("next", [4], [*root, 3, *replies[3]["output_ids"]], rid="batch_1_1")


def test_only_replace_follows_a_running_turn_and_that_aborts_it(service, session):
    events = session.begin_endless(service, "running")
    assert "has not finished" in session.refusal("early", [1], rid="running")["message"]
    next(session.routers)
    reply = session.turn("next", [1], rid="running", replace=True)
    stopped = list(events)[-1]
    assert (ending_of(stopped), reply["output_ids"]) == ("abort", expected([9, *stopped["output_ids"], 1], 3))


def test_a_running_turn_that_is_discarded_is_aborted(service, session):
    events = session.begin_endless(service, "running")
    session.check("fresh", [1], [], replace=True)
    assert ending_of(list(events)[-1]) == "abort"


def test_a_turn_whose_client_hung_up_can_be_followed(service, session):
    session.begin_endless(service, "left").close()
    service.wait_for_load(service.decode, 0)
    session.check("next", [1], [9], rid="left", drop_previous_output=True)


def test_ids_are_unique_across_routers_and_sessions_are_bounded_in_number(service):
    opened = [post(service.router, "/open_session", capacity_of_str_len=1, session_id="mine")]
    for server in (service.other_router, service.router):
        assert "open already" in str(post(server, "/open_session", 400, capacity_of_str_len=1, session_id="mine"))
    responses = [service.router.http.get("/open_session?capacity_of_str_len=1") for _ in range(16)]
    opened += [response.json() for response in responses if response.status_code == 200]
    assert {response.status_code for response in responses} == {200, 503}
    for session_id in opened:
        post(service.other_router, "/close_session", session_id=session_id)
    assert ask(service.router, [1], 1, 400, session_params={"id": "mine"})["error"]["param"] == "session_params.id"


def test_a_router_finds_a_session_wherever_it_was_opened(service):
    for worker in (service.prefill, service.decode):
        post(worker, "/open_session", capacity_of_str_len=1, session_id="direct")
        first = ask(worker, [1], 2, rid="first", session_params={"id": "direct"})["output_ids"]
        reply = ask(service.router, [2], 2, session_params={"id": "direct", "rid": "first"})
        assert reply["output_ids"] == expected([1, *first, 2], 2)
        post(worker, "/close_session", session_id="direct")


def test_a_session_expires_when_unused_but_not_while_a_turn_runs():
    def add(client, session_id, names):
        turns = [calls.NewTurn(name, name, [1]) for name in names]
        fields = {"parent_id": None, "num_history_tokens": 0, "replace": False}
        return client.ask(calls.AddTurns(session_id=session_id, turns=turns, **fields)).problem

    with fake_engine(session_timeout=3, max_sessions=2) as engine:
        client = engine.client
        assert client.ask(calls.OpenSession("busy")).problem is None
        assert add(client, "busy", ["running"]) is None
        assert f"holds {MAX_TURNS} requests" in add(client, "busy", map(str, range(MAX_TURNS)))
        assert client.ask(calls.OpenSession("idle")).problem is None
        wait_until(lambda: client.ask(calls.OpenSession("third")).problem is None, "there is room again")
        assert [client.ask(calls.FindSession(name)).status_code for name in ("idle", "busy")] == [calls.NOT_HERE, 200]
