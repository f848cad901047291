"""The values of `--policy`. Each gives a cost, and the cheapest engine gets the request."""

import functools
import itertools
from array import array
from collections.abc import Callable, Sequence
from weakref import WeakKeyDictionary

from splitserve.options.parallel import RoutingPolicy
from splitserve.protocol.prefixes import BLOCK_TOKENS, key_ids_of, marks_of, namespace_of
from splitserve.protocol.requests import GenerationRequest
from splitserve.routing.link import EngineLink

COST_OF_REQUEST = 256  # in prompt tokens to compute; docs/routing.md says how it was chosen


class Prompt:
    """All that an engine must have KV for before it can go on with a request."""

    def __init__(self, request: GenerationRequest) -> None:
        self._request = request
        self._num_tokens = len(request.prompt_ids) + len(request.output_ids)

    def count_uncached_tokens(self, link: EngineLink) -> int:
        return self._num_tokens - link.prefixes.count_saved_tokens(self._marks)

    @functools.cached_property
    def _marks(self) -> list[int]:
        request = self._request
        if request.prompt_embeds:  # hashing them could hold up every stream, and they are rarely sent twice
            return []
        num_usable_tokens = (request.inspection and request.inspection.prompt_position) or self._num_tokens
        token_ids = key_ids_of(array("I", request.prompt_ids + request.output_ids), request.pictures)
        return marks_of(namespace_of(request), token_ids, range(num_usable_tokens // BLOCK_TOKENS))[::-1]


def _cache_aware_cost(link: EngineLink, prompt: Prompt) -> int:
    return prompt.count_uncached_tokens(link) + link.num_prefill_tokens + COST_OF_REQUEST * link.load


_COSTS: dict[RoutingPolicy, Callable[[EngineLink, Prompt], int]] = {
    "cache-aware": _cache_aware_cost,
    "least-load": lambda link, prompt: link.load,
    "round-robin": lambda link, prompt: 0,
}


class Policy:
    """Among equals it takes the one that has waited longest, so that light traffic still reaches every rank."""

    def __init__(self, name: RoutingPolicy) -> None:
        self._cost = _COSTS[name]
        self._turns = itertools.count(1)
        self._last_turn: WeakKeyDictionary[EngineLink, int] = WeakKeyDictionary()

    def choose(self, candidates: Sequence[EngineLink], prompt: Prompt) -> EngineLink:
        if len(candidates) > 1:
            costs = [self._cost(link, prompt) for link in candidates]
            least = min(costs)
            candidates = [link for link, cost in zip(candidates, costs, strict=True) if cost == least]
        chosen = min(candidates, key=lambda link: self._last_turn.get(link, 0))
        self._last_turn[chosen] = next(self._turns)
        return chosen
