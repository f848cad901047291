"""A rank that dies, hangs, stutters or is slow to load."""

import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest

from servers import wait_until
from shape_exam import GREEDY, ask_all
from small_engines import small_engine, watching_ranks
from splitserve.distributed.hub import find_culprits
from splitserve.distributed.notices import Beat
from splitserve.engine.group import start_engines
from splitserve.errors import StartupError
from splitserve.options import ServeOptions, from_mapping
from tiny_models import distinct_ids, reference_greedy


def test_a_rank_that_loads_too_slowly_is_named(tiny_model):
    with small_engine(tiny_model):
        pass  # so that the limit below need not cover the libraries' import
    with pytest.raises(StartupError, match=r"^rank 1 \(TP 1\) held the worker up for more than --dist-timeout"):
        small_engine(tiny_model, {1: "loads for ever"}, tp_size=2, dist_timeout=5)


def test_a_rank_that_fails_in_a_step_fails_the_requests_with_its_cause(tiny_model):
    with (
        small_engine(tiny_model, {1: "fails in a step"}, pp_size=2) as engine,
        pytest.raises(Exception, match=r"rank 1 \(PP 0\): MemoryError: no room"),
    ):
        engine.generate(input_ids=[5], sampling_params=GREEDY)


def test_a_rank_that_hangs_in_a_step_is_named(tiny_model):
    def impatient(options, **settings):
        object.__setattr__(options.health, "watchdog_timeout", 1)  # which only a server takes as a flag
        return start_engines(options, **settings)

    with (
        mock.patch("splitserve.launch.offline.start_engines", impatient),
        small_engine(tiny_model, {3: "hangs in a step"}, tp_size=2, pp_size=2) as engine,
        pytest.raises(Exception, match=r"^rank 3 \(PP 0, TP 1\) held the worker up for more than --watchdog-timeout"),
    ):
        engine.generate(input_ids=[5], sampling_params=GREEDY)


def test_a_frozen_rank_ends_an_idle_worker(tiny_model):
    options = from_mapping(ServeOptions, {"model_path": tiny_model, "device": "cpu", "tp_size": 2})
    with watching_ranks() as ranks:
        engines = start_engines(options, serve_peers=False)
    try:
        engines.wait_ready(120)
        os.kill(ranks[1].pid, signal.SIGSTOP)
        with mock.patch("splitserve.distributed.hub.MAX_SILENT_BEATS", 3):
            wait_until(lambda: ranks[0].exit_code is not None, "the other rank has ended")
        assert engines.problem == "rank 1 (TP 1) gave no sign of life for 3 s"
    finally:
        os.kill(ranks[1].pid, signal.SIGKILL)
        engines.stop()


def test_ranks_with_unequal_memory_take_the_smallest_pool(tiny_model, capfd):
    with small_engine(tiny_model, {1: "has room for 20 pages"}, tp_size=2, log_level="warning") as engine:
        assert engine.get_server_info()["max_total_num_tokens"] == 80
    assert (
        "the pool of 80 tokens that fits rank 1 (TP 1), though 2048 would fit rank 0 (TP 0)" in capfd.readouterr().err
    )


def test_a_rank_that_keeps_pausing_disagrees_with_nobody(model_of):
    """Requests are given up by the clock while they wait, but only one rank has a clock."""
    folder = model_of("llama", num_attention_heads=6, num_key_value_heads=3, head_dim=16, hidden_size=96)
    prompts, sampling = [distinct_ids(12, start) for start in range(40)], GREEDY | {"max_new_tokens": 16}
    questions = [{"input_ids": each, "sampling_params": sampling, "rid": f"{n:02}"} for n, each in enumerate(prompts)]
    is_done = threading.Event()

    def disturb(engine):
        impatient = iter(questions[::-2])
        while not is_done.is_set():
            os.kill(engine.ranks[1].pid, signal.SIGSTOP)
            time.sleep(0.3)
            for _, question in zip(range(5), impatient, strict=False):
                engine.abort_request(question["rid"])
            os.kill(engine.ranks[1].pid, signal.SIGCONT)
            is_done.wait(0.7)

    with small_engine(folder, tp_size=3, max_running_requests=2) as engine:
        (disturber := threading.Thread(target=disturb, args=(engine,))).start()
        try:
            replies = ask_all(engine, questions)
        finally:
            is_done.set()
            disturber.join()
        replies.append(engine.generate(input_ids=prompts[0], sampling_params=sampling))
        assert engine.flush_cache()
    endings = [reply["meta_info"]["finish_reason"]["type"] for reply in replies]
    assert set(endings[1::2]) - {"length"} == {"abort"}
    for prompt, reply, ending in zip([*prompts, prompts[0]], replies, endings, strict=True):
        assert reply["output_ids"] == reference_greedy(folder, prompt, 16)[: len(reply["output_ids"])]
        assert ending == "abort" or len(reply["output_ids"]) == 16


@pytest.mark.parametrize(
    ("beats", "culprits"),
    [
        ({0: Beat((0, 1)), 1: Beat((2,)), 2: Beat(), 3: Beat()}, {2}),
        ({0: Beat((1, 2)), 1: Beat(is_idle=True), 2: Beat()}, {2}),
        ({0: Beat((1, 2)), 1: Beat((0,))}, {2}),
        ({0: Beat((1,)), 1: Beat((0,))}, {1}),
    ],
    ids=["the end of a chain", "busy before idle", "silent", "a circle"],
)
def test_the_blame_goes_where_the_waits_lead(beats, culprits):
    assert find_culprits(0, beats) == culprits


def test_an_engine_takes_no_step_while_one_with_its_experts_sleeps(model_of):
    folder, shape = model_of("mixtral"), {"tp_size": 2, "dp_size": 2, "enable_dp_attention": True}
    with small_engine(folder, {1: "cannot wake at first"}, enable_memory_saver=True, **shape) as engine:
        engine.release_memory_occupation()
        with pytest.raises(Exception, match="the memory is taken"):
            engine.resume_memory_occupation()
        with ThreadPoolExecutor(1) as thread:
            reply = thread.submit(engine.generate, input_ids=[5, 6], sampling_params=GREEDY, routed_dp_rank=0)
            wait_until(lambda: engine.get_server_info()["internal_states"][0]["is_paused"], "the other waits")
            engine.resume_memory_occupation()
        assert reply.result()["output_ids"] == reference_greedy(folder, [5, 6], 10)
