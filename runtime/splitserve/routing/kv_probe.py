"""Sends a real request through each untested revision, with a handoff if any peer can take part in one."""

import asyncio
import contextlib
import random
import secrets
from collections import Counter

from msgspec.structs import replace

from splitserve.protocol.info import ModelInfo
from splitserve.protocol.messages import CancelHandoff, Output, Submit
from splitserve.protocol.report import Probe
from splitserve.protocol.requests import GenerationRequest, Handoff, PooledPrompt, Sampling
from splitserve.routing.link import EngineLink, LinkError
from splitserve.routing.pool import EnginePool
from splitserve.routing.trials import Trials

NUM_PROMPT_TOKENS = 96
TIMEOUT_S = 120.0
LOOK_INTERVAL_S = 0.25
RETRY_S = 5.0
URGENT = 2**62  # a busy peer's queue must not count against the revision


class KvProbes:
    def __init__(self, pool: EnginePool, trials: Trials) -> None:
        self._pool = pool
        self._trials = trials
        self._results: dict[str, Probe] = {}

    @property
    def results(self) -> dict[str, Probe]:
        return {
            revision: probe for revision, probe in self._results.items() if revision in self._trials.current.untested
        }

    async def run(self) -> None:
        probing: dict[str, asyncio.Task[None]] = {}
        async with asyncio.TaskGroup() as group:
            while True:
                self._results = self.results
                probing = {revision: task for revision, task in probing.items() if not task.done()}
                for revision in set(self._trials.current.untested) - probing.keys():
                    probing[revision] = group.create_task(self._test(revision))
                await asyncio.sleep(LOOK_INTERVAL_S)

    async def _test(self, revision: str) -> None:
        """Again and again while it is untested, since its peers change and a broken network may be mended."""
        if not (links := [link for link in self._pool.ready_links if link.revision == revision]):
            self._results.pop(revision, None)
            return
        link, last = random.choice(links), self._results.get(revision)
        peer = None if link.info.model.pooling else self._peer_of(link)
        if last and last.outcome == "alone":
            if peer is None:
                return
            del self._results[revision]  # beside a ready peer, it would mean that the two cannot pair
        try:
            async with asyncio.timeout(TIMEOUT_S):
                self._results[revision] = await (_probe_pair(link, peer) if peer else _probe_alone(link))
        except TimeoutError:
            self._results[revision] = Probe(outcome="failed", detail=f"no answer in {TIMEOUT_S:g} s")
        except Exception as error:  # whatever went wrong, the operator should hear of it
            self._results[revision] = Probe(outcome="failed", detail=str(error) or repr(error))
        if self._results[revision].outcome != "alone":
            await asyncio.sleep(RETRY_S)

    def _peer_of(self, link: EngineLink) -> EngineLink | None:
        peers = [
            peer
            for peer in self._pool.ready_links
            if {link.info.role, peer.info.role} == {"prefill", "decode"}
            and peer.info.model.kv_fingerprint == link.info.model.kv_fingerprint
        ]
        on_trial = self._trials.current.untested + self._trials.current.canary
        return random.choice([peer for peer in peers if peer.revision in on_trial] or peers) if peers else None


def probe_request(model: ModelInfo, prompt_ids: list[int], num_tokens: int) -> GenerationRequest:
    """For that many tokens, or for a vector if that is what the model gives."""
    request = GenerationRequest(prompt_ids=prompt_ids, sampling=Sampling(), max_new_tokens=num_tokens)
    return replace(request, max_new_tokens=0, pooled=PooledPrompt()) if model.pooling else request


async def _probe_alone(link: EngineLink) -> Probe:
    await _answer(link, _submit_for(link))
    return Probe(outcome="alone", needs_peer=link.info.model.pooling is None)


async def _probe_pair(*pair: EngineLink) -> Probe:
    receiver, sender = sorted(pair, key=lambda link: link.info.role == "prefill")
    if sender.bootstrap is None:
        raise LinkError(f"{sender.name} has no bootstrap port")
    (host, port), room, submit = sender.bootstrap, secrets.randbits(63), _submit_for(*pair)
    sender_problems = []

    def on_sender_output(output: Output) -> None:
        if output.finish is not None and output.finish.reason != "handed_off":
            sender_problems.append(f"{sender.name}: {output.finish.message}")
            receiver.send(CancelHandoff(submit.rid, submit.attempt))

    before = Counter((await receiver.fetch_status()).handoffs.received_bytes)
    with contextlib.ExitStack() as stack:
        sender.submit(replace(submit, handoff=Handoff(side="send", room=room)), on_sender_output)
        stack.callback(sender.abort, submit.rid, submit.attempt)
        num_moved = await _answer(
            receiver, replace(submit, handoff=Handoff(side="receive", room=room, host=host, port=port))
        )
    handoffs = (await receiver.fetch_status()).handoffs
    if num_moved < len(submit.request.prompt_ids):
        causes = "; ".join(filter(None, [handoffs.last_failure, *sender_problems])) or "it gave no reason"
        return Probe(outcome="failed", detail=f"{receiver.name} got no KV from {sender.name}: {causes}")
    moved = Counter(handoffs.received_bytes) - before
    return Probe(outcome="moved", transport=max(moved, key=moved.__getitem__, default=""), detail=handoffs.fallback)


async def _answer(link: EngineLink, submit: Submit) -> int:
    """The number of prompt tokens whose KV came from a peer."""
    outputs: asyncio.Queue[Output] = asyncio.Queue()
    link.submit(submit, outputs.put_nowait)
    try:
        last = first = await outputs.get()
        while last.finish is None:
            last = await outputs.get()
    finally:
        link.abort(submit.rid, submit.attempt)
    if last.finish.reason != "length":
        raise LinkError(f"{link.name}: {last.finish.message}")
    return first.cached_tokens.peer if first.cached_tokens else 0


def _submit_for(*links: EngineLink) -> Submit:
    name = f"probe-{secrets.token_hex(8)}"
    num_tokens = min(NUM_PROMPT_TOKENS, *(link.max_tokens // 2 for link in links))
    prompt_ids = [random.randrange(links[0].info.model.vocab_size) for _ in range(num_tokens)]
    request = replace(probe_request(links[0].info.model, prompt_ids, 2), cache_salt=name, priority=URGENT)
    return Submit(rid=name, attempt=0, request=request)
