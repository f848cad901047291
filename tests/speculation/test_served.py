"""Speculation as a client sees it, beside a server without it. The model is its own draft."""

import contextlib
import re

import pytest

from servers import Server, wait_until
from tiny_models import distinct_ids, reference_greedy

PATTERN = "zq[0-9]{3}-(left|right)"
DRAFTING = ("--speculative-num-draft-tokens", 4, "--disable-adaptive-speculation", "--enable-hierarchical-cache")


@pytest.fixture(scope="module")
def servers(tiny_model):
    flags = ("--max-total-tokens", 512)
    with contextlib.ExitStack() as stack:
        plain = stack.enter_context(Server.worker(tiny_model, *flags))
        drafting = stack.enter_context(
            Server.worker(tiny_model, *flags, "--speculative-draft-model-path", tiny_model, *DRAFTING)
        )
        for server in (plain, drafting):
            server.wait_ready()
        yield plain, drafting
        assert "Traceback" not in drafting.log


def test_replies_information_and_metrics_have_the_accept_length(servers, tiny_model):
    plain, drafting = servers
    settings = {"max_new_tokens": 21, "temperature": 0, "ignore_eos": True}
    reply = drafting.generate(distinct_ids(9), **settings)
    assert reply["output_ids"] == reference_greedy(tiny_model, distinct_ids(9), 21)
    counts = {name: value for name, value in reply["meta_info"].items() if name.startswith("spec_")}
    assert counts == {"spec_verify_ct": 5, "spec_accept_length": 4, "spec_accept_rate": 1}
    assert "spec_verify_ct" not in plain.generate(distinct_ids(9), **settings)["meta_info"]
    wait_until(lambda: drafting.metric("sglang:spec_accept_length") > 1, "the metric shows it")
    assert drafting.http.get("/server_info").json()["internal_states"][0]["avg_spec_accept_length"] > 1


def test_a_grammar_stays_in_step_with_the_drafts(servers):
    for limit in (*range(1, 13), 32):
        expected, reply = (
            each.generate("ba be", regex=PATTERN, temperature=0, max_new_tokens=limit) for each in servers
        )
        assert (reply["text"], reply["output_ids"]) == (expected["text"], expected["output_ids"])
        assert len(reply["output_ids"]) <= limit
    assert re.fullmatch(PATTERN, reply["text"])


def test_drafts_that_a_grammar_allows_are_accepted(servers):
    settings = {"regex": "[^q]{60}", "temperature": 1, "sampling_seed": 3, "max_new_tokens": 60}
    expected, reply = (each.generate("ba be", **settings) for each in servers)
    assert reply["output_ids"] == expected["output_ids"]
    assert reply["meta_info"]["spec_accept_length"] > 1


def test_a_stop_string_inside_an_accepted_run_cuts_the_answer_there(servers):
    settings = {"max_new_tokens": 30, "temperature": 0}
    text = servers[0].generate("ba be", **settings)["text"]
    for start in range(4, 16, 3):
        expected, reply = (each.generate("ba be", stop=text[start : start + 3], **settings) for each in servers)
        assert (reply["text"], reply["output_ids"]) == (expected["text"], expected["output_ids"])


def test_the_host_tier_keeps_the_drafts_kv(servers):
    drafting, settings = servers[1], {"max_new_tokens": 9, "temperature": 0, "ignore_eos": True}
    first = drafting.generate(distinct_ids(130), **settings)
    drafting.generate(distinct_ids(500, start=1), **settings)
    again = drafting.generate(distinct_ids(130), **settings)
    assert again["output_ids"] == first["output_ids"]
    assert again["meta_info"]["cached_tokens_details"]["host"] == 128
    assert again["meta_info"]["spec_accept_rate"] == 1
