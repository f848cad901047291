"""The cache, the lanes and the deadline, with the real sandbox. Only xgrammar is easy to keep busy for long."""

import asyncio
import contextlib
import socket
import subprocess
import sys
from pathlib import Path

import msgspec
import psutil
import pytest

from engine_client import wait_until
from grammar_cases import json_grammar, nested_choices
from splitserve.guidance import compiler, grammars
from splitserve.guidance.errors import GuideError
from splitserve.guidance.sandbox_wire import Setup
from splitserve.options.groups import GuidanceOptions
from splitserve.protocol.requests import Grammar
from tiny_models import EOS_ID, VOCAB_SIZE

PATIENT_S = 300


def regex(source):
    return Grammar(kind="regex", source=source)


def slow(number):
    return json_grammar(nested_choices(11) | {"title": str(number)})


def setup_of(model_path, **options):
    files = {path.name: str(path) for path in Path(model_path).iterdir()}
    return Setup(GuidanceOptions(**{"grammar_compile_timeout": PATIENT_S} | options), files, VOCAB_SIZE, [EOS_ID])


@contextlib.contextmanager
def running(setup):
    """A way to run coroutines, the compiler, and its sandbox's process."""
    with asyncio.Runner() as runner:
        others, instance = psutil.Process().children(), compiler.Compiler(setup)
        runner.run(instance.compile(regex("first")))
        (sandbox,) = set(psutil.Process().children()) - set(others)
        try:
            yield runner.run, instance, sandbox
        finally:
            runner.run(instance._running_sandbox()).close()


@pytest.fixture(scope="module")
def llguidance(tiny_model):
    with running(setup_of(tiny_model)) as parts:
        yield parts


async def until(condition):
    return await asyncio.to_thread(wait_until, condition)


def is_running(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


def test_equal_grammars_compile_once_even_if_the_first_to_ask_gives_up(llguidance):
    run, instance, _ = llguidance
    cache = grammars.Grammars(instance)

    async def ask():
        first, *others = [asyncio.create_task(cache.get(regex("a+"))) for _ in range(4)]
        await asyncio.sleep(0)
        first.cancel()
        return [*await asyncio.gather(*others), await cache.get(Grammar(kind="regex", source="a+", after_token_id=7))]

    assert [grammar.after_token_id for grammar in run(ask())] == [None, None, None, 7]
    assert (cache.counters.num_compilations, cache.counters.num_cache_hits) == (1, 4)


def test_the_cache_drops_the_least_recently_used(llguidance, monkeypatch):
    run, instance, _ = llguidance

    def count_compilations(sources):
        cache = grammars.Grammars(instance)
        for source in sources:
            run(cache.get(regex(source)))
        return cache.counters.num_compilations

    monkeypatch.setattr(grammars, "MAX_CACHED", 2)
    assert (count_compilations("abaca"), count_compilations("abacb")) == (3, 4)
    monkeypatch.setattr(grammars, "MAX_CACHED_BYTES", 10)
    assert count_compilations("aa") == 2


def test_the_queue_and_the_size_of_a_grammar_are_bounded(llguidance, monkeypatch):
    run, instance, _ = llguidance
    monkeypatch.setattr(grammars, "MAX_PENDING", 2)
    cache = grammars.Grammars(instance)

    async def ask():
        sources = ["a", "b", "a", "c", "é" * (2**19 + 1)]
        return await asyncio.gather(*(cache.get(regex(source)) for source in sources), return_exceptions=True)

    assert [getattr(outcome, "status_code", None) for outcome in run(ask())] == [None, None, None, 503, 400]
    run(cache.get(regex("c")))


def test_a_crash_of_the_compiler_or_the_loss_of_the_sandbox_is_survived(llguidance):
    run, instance, sandbox = llguidance
    chain = "\n".join(f'r{index} ::= "a" r{index + 1}' for index in range(20_000))
    with pytest.raises(GuideError, match="crashed"):
        run(instance.compile(Grammar(kind="ebnf", source=f'root ::= r0\n{chain}\nr20000 ::= "b"')))
    for _ in range(5):  # the next grammar may come at any moment of its death
        sandbox.kill()
        assert run(instance.compile(regex("b"))).grammar.start()
        sandbox = psutil.Process(run(instance._running_sandbox())._process.pid)


def test_slow_grammars_hold_up_no_quick_one_and_stop_when_given_up_or_overdue(tiny_model, monkeypatch):
    monkeypatch.setattr(compiler, "QUICK_CPU_S", 0.2)
    setup = setup_of(tiny_model, grammar_backend="xgrammar")
    with running(setup) as (run, instance, sandbox):
        cache = grammars.Grammars(instance)

        async def crowd():
            num_places = compiler.QUICK_LANE_WIDTH + compiler.SLOW_LANE_WIDTH
            tasks = [asyncio.create_task(cache.get(slow(number))) for number in range(num_places)]
            await until(sandbox.children)
            await cache.get(json_grammar({"type": "boolean"}))
            assert not any(task.done() for task in tasks)
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)
            await until(lambda: not sandbox.children())

        run(crowd())
        # The fork's own limit stays far away, so only the engine's deadline can be what ends it.
        monkeypatch.setattr(compiler, "QUICK_CPU_S", PATIENT_S)
        object.__setattr__(setup.options, "grammar_compile_timeout", 0.5)
        with pytest.raises(GuideError, match=r"did not compile within 0\.5 s") as refusal:
            run(cache.get(slow(0)))
        assert (refusal.value.status_code, cache.counters.num_timeouts) == (400, 1)
        cpu_s = []
        while forks := sandbox.children():
            with contextlib.suppress(psutil.NoSuchProcess):
                cpu_s.append(forks[0].cpu_times().user)
            assert max(cpu_s, default=0) < 3
            psutil.wait_procs(forks, timeout=0.1)


def test_no_process_outlives_an_engine_that_is_killed(tiny_model):
    """The stand-in for an engine hands over a socket, and is killed while the fork waits on that."""
    program = """import asyncio, socket, sys, msgspec
from splitserve.guidance.sandbox import Sandbox, Setup
sandbox = Sandbox(msgspec.json.decode(sys.argv[1], type=Setup))
asyncio.run(sandbox.wait_started())
socket.send_fds(sandbox._control, [b"0"], [int(sys.argv[2])])
input()
"""
    held, far_end = socket.socketpair()
    command = [sys.executable, "-c", program, msgspec.json.encode(setup_of(tiny_model)), str(far_end.fileno())]
    with held, far_end, subprocess.Popen(command, stdin=subprocess.PIPE, pass_fds=[far_end.fileno()]) as engine:
        wait_until(lambda: len(psutil.Process(engine.pid).children(recursive=True)) == 2)
        descendants = psutil.Process(engine.pid).children(recursive=True)
        engine.kill()
        wait_until(lambda: not any(map(is_running, descendants)))
