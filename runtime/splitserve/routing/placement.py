"""Which engines get a request: the rules that always hold, and a policy that chooses within them."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol
from weakref import WeakKeyDictionary

from splitserve.protocol.messages import EngineInfo, GenerationRequest
from splitserve.routing.link import EngineLink


class Policy(Protocol):
    def choose(self, candidates: Sequence[EngineLink], request: GenerationRequest) -> EngineLink: ...


class LeastLoad:
    """Among equals it takes the one that has waited longest, so that light traffic still reaches every rank."""

    def __init__(self) -> None:
        self._turns = itertools.count(1)
        self._last_turn: WeakKeyDictionary[EngineLink, int] = WeakKeyDictionary()

    def choose(self, candidates: Sequence[EngineLink], request: GenerationRequest) -> EngineLink:
        chosen = min(candidates, key=lambda link: (link.load, self._last_turn.get(link, 0)))
        self._last_turn[chosen] = next(self._turns)
        return chosen


@dataclass(frozen=True)
class Route:
    answerer: EngineLink
    prefiller: EngineLink | None


@dataclass(eq=False, slots=True)
class Affinity:
    """Shared by requests that have KV in common. Each goes where the one before it went, as long as it can."""

    only_prefills: bool = False  # no answer is wanted, so KV need not move
    dp_rank: int | None = None
    prefill_dp_rank: int | None = None
    answerer: EngineLink | None = None
    prefiller: EngineLink | None = None


def token_limit(info: EngineInfo) -> int:
    """The most tokens that a prompt and its answer may have on this engine."""
    return min(info.model.context_length, info.max_total_num_tokens)


def possible_answerers(
    links: Sequence[EngineLink], request: GenerationRequest, affinity: Affinity, avoid: EngineLink | None
) -> list[EngineLink]:
    """The best of `links`, which all serve the request's model. A role is a preference: any engine can answer."""
    # The device appends a sample to the prompt even when none is wanted.
    num_tokens = len(request.prompt_ids) + max(request.max_new_tokens, 1)
    candidates = [link for link in links if num_tokens <= token_limit(link.info)]
    candidates = [link for link in candidates if link is not avoid] or candidates
    if affinity.only_prefills and affinity.dp_rank is None:
        prefillers = [link for link in candidates if link.info.role == "prefill"]
        if prefillers:
            return _of_rank(prefillers, affinity.prefill_dp_rank)
    return _of_rank([link for link in candidates if link.info.role != "prefill"] or candidates, affinity.dp_rank)


def choose_route(
    answerers: Sequence[EngineLink],
    links: Sequence[EngineLink],
    request: GenerationRequest,
    affinity: Affinity,
    policy: Policy,
) -> Route:
    """One of `answerers`, and if it is a decode engine, one of `links` to prefill for it."""
    if affinity.answerer is None or affinity.answerer not in answerers:
        affinity.answerer = policy.choose(answerers, request)
    answerer = affinity.answerer
    if answerer.info.role != "decode":
        return Route(answerer, None)
    prefillers = [link for link in links if _can_prefill_for(link, answerer, request)]
    if prefillers and affinity.prefiller not in prefillers:
        affinity.prefiller = policy.choose(_of_rank(prefillers, affinity.prefill_dp_rank), request)
    return Route(answerer, affinity.prefiller if prefillers else None)


def _of_rank(links: list[EngineLink], dp_rank: int | None) -> list[EngineLink]:
    """A pin was checked when its request came. If its engine has gone since, any other is better than none."""
    return links if dp_rank is None else [link for link in links if link.info.dp_rank == dp_rank] or links


def _can_prefill_for(link: EngineLink, answerer: EngineLink, request: GenerationRequest) -> bool:
    return (
        link.info.role == "prefill"
        and link.bootstrap is not None
        and link.info.model.kv_fingerprint == answerer.info.model.kv_fingerprint
        and len(request.prompt_ids) < token_limit(link.info)
    )
