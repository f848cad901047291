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


def token_limit(info: EngineInfo) -> int:
    """The most tokens that a prompt and its answer may have on this engine."""
    return min(info.model.context_length, info.max_total_num_tokens)


def plan_route(
    links: Sequence[EngineLink], request: GenerationRequest, policy: Policy, *, avoid: EngineLink | None
) -> Route | None:
    """Route `request` among `links`, which all serve its model. A role is a preference: any engine can answer."""
    num_tokens = len(request.prompt_ids) + request.max_new_tokens
    candidates = [link for link in links if num_tokens <= token_limit(link.info)]
    candidates = [link for link in candidates if link is not avoid] or candidates
    candidates = [link for link in candidates if link.info.role != "prefill"] or candidates
    if not candidates:
        return None
    answerer = policy.choose(candidates, request)
    # A stream that has begun takes the way with the fewest parts that can fail.
    if answerer.info.role != "decode" or request.output_ids:
        return Route(answerer, None)
    prefillers = [link for link in links if _can_prefill_for(link, answerer, request)]
    return Route(answerer, policy.choose(prefillers, request) if prefillers else None)


def _can_prefill_for(link: EngineLink, answerer: EngineLink, request: GenerationRequest) -> bool:
    return (
        link.info.role == "prefill"
        and link.bootstrap is not None
        and link.info.model.kv_fingerprint == answerer.info.model.kv_fingerprint
        and len(request.prompt_ids) < token_limit(link.info)
    )
