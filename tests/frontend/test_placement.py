"""Which workers a request goes to, over scripted ones that say what they have cached."""

import pytest

from scripted_service import Service, take_attempt
from servers import generate_body, wait_until

PROMPT = list(range(1000))


@pytest.fixture
def start(stack, tmp_path):
    return lambda *flags: Service(tmp_path / "service.json", stack, *flags)


def tell(service, worker, load):
    """Returns once the router knows this load, and so all that the worker has said before."""
    for count in (load + 1, load):
        worker.status = {"num_running": count}
        wait_until(lambda: (worker.url, count) in [(r["url"], r["running"]) for r in service.router.workers()], "news")  # noqa: B023


def chosen(service, background, workers, prompt=PROMPT, **fields):
    reply = background(service.router.http.post, "/generate", json=generate_body(prompt) | fields)
    worker, attempt = take_attempt(*workers)
    attempt.emit([9], "length")
    assert reply.result().status_code == 200
    return workers.index(worker)


def test_the_longest_prefix_wins_until_its_worker_is_much_busier_or_has_evicted_it(service, background):
    workers = [service.add() for _ in range(3)]
    for worker, num_tokens, load in zip(workers, (0, 960, 512), (0, 2, 1), strict=True):
        worker.cache(PROMPT[:num_tokens])
        tell(service, worker, load)
    assert chosen(service, background, workers) == 1
    assert chosen(service, background, workers, [1, *PROMPT[1:]]) == 0
    assert chosen(service, background, workers, cache_salt="another tenant") == 0
    tell(service, workers[1], 100)
    assert chosen(service, background, workers) == 2
    workers[2].cache(PROMPT, is_evicted=True)
    tell(service, workers[2], 1)
    assert chosen(service, background, workers) == 0


def test_a_prefix_in_host_memory_is_worth_nearly_as_much_as_one_on_the_device(service, background):
    workers = [service.add(), service.add()]
    workers[0].cache(PROMPT[:512])
    workers[1].cache(PROMPT[:960], is_on_host=True)
    for worker in workers:
        tell(service, worker, 1)
    assert [chosen(service, background, workers) for _ in range(2)] == [1, 1]
    workers[0].cache(PROMPT[:960])
    tell(service, workers[0], 0)
    tell(service, workers[0], 1)
    assert [chosen(service, background, workers) for _ in range(2)] == [0, 0]


def test_a_long_prompt_that_is_queued_counts_for_more_than_a_running_answer(service, background):
    workers = [service.add(), service.add()]
    tell(service, workers[1], 2)
    reply = background(service.router.generate, list(range(3000)))
    long = workers[0].next_message()
    assert chosen(service, background, workers, [5]) == 1
    long.emit([9])
    tell(service, workers[0], 1)
    assert chosen(service, background, workers, [5]) == 0
    long.emit([9], "length")
    reply.result()


@pytest.mark.parametrize(("policy", "turns"), [("least-load", [1, 1, 1, 1]), ("round-robin", [0, 1, 0, 1])])
def test_the_other_policies_ignore_caches(start, background, policy, turns):
    service = start("--policy", policy)
    workers = [service.add(), service.add()]
    workers[0].cache(PROMPT)
    tell(service, workers[0], 2)
    assert [chosen(service, background, workers) for _ in turns] == turns


def test_decode_computes_what_is_short_or_nearly_all_cached(start, background):
    service = start("--min-remote-prefill-tokens", 64)
    prefill, decode = service.add(role="prefill"), service.add(role="decode")
    decode.cache(PROMPT[:512])
    tell(service, decode, 0)

    def is_handed_off(prompt, **fields):
        reply = background(service.router.http.post, "/generate", json=generate_body(prompt) | fields)
        attempt = decode.next_message()
        attempt.emit([], "error", status_code=400)
        reply.result()
        return attempt.handoff is not None

    assert [is_handed_off(prompt) for prompt in ([7] * 63, PROMPT[:512], PROMPT[:575])] == [False] * 3
    assert not prefill.has_messages
    assert not is_handed_off(PROMPT[:900])  # prefill would compute 900 tokens to spare decode 388
    prefill.cache(PROMPT[:512])
    tell(service, prefill, 0)
    assert [is_handed_off(prompt) for prompt in ([7] * 64, PROMPT[:576])] == [True] * 2
    assert is_handed_off([7], disagg_prefill_dp_rank=0)
    assert is_handed_off(PROMPT[:512], return_logprob=True, logprob_start_len=0)  # which no cache can spare
