"""Which engines get a request: the rules that always hold, and a policy that chooses within them."""

from collections.abc import Sequence
from dataclasses import dataclass

from splitserve.options import RoutingOptions
from splitserve.protocol.requests import GenerationRequest
from splitserve.routing.link import EngineLink
from splitserve.routing.policies import Policy, Prompt

MAX_DETOUR = 2  # times as many tokens as decode would compute by itself


@dataclass(frozen=True)
class Route:
    answerer: EngineLink
    prefiller: EngineLink | None = None
    num_prefill_tokens: int = 0  # that are left to compute, for the prefiller if there is one


@dataclass(eq=False, slots=True)
class Affinity:
    """Shared by requests that have KV in common. Each goes where the one before it went, as long as it can."""

    only_prefills: bool = False  # no answer is wanted, so KV need not move
    wants_canary: bool = False
    dp_rank: int | None = None
    prefill_dp_rank: int | None = None
    answerer: EngineLink | None = None
    prefiller: EngineLink | None = None


def prefer_decoders(links: Sequence[EngineLink]) -> list[EngineLink]:
    """Those whose role is to answer, or all if there are none."""
    return [link for link in links if link.info.role != "prefill"] or list(links)


def possible_answerers(
    links: Sequence[EngineLink], request: GenerationRequest, affinity: Affinity, avoid: EngineLink | None
) -> list[EngineLink]:
    """The best of `links`, which all serve the request's model. A role is a preference: any engine can answer."""
    num_tokens = request.max_length
    candidates = [link for link in links if num_tokens <= link.max_tokens and link is not avoid and not link.is_quiet]
    candidates = candidates or [link for link in links if num_tokens <= link.max_tokens]
    if request.pooled and affinity.dp_rank is None:  # its model never decodes, so all roles share the work
        return [link for link in candidates if not link.status.is_paused] or candidates
    if affinity.only_prefills and affinity.dp_rank is None:
        prefillers = [link for link in candidates if link.info.role == "prefill"]
        if prefillers:
            return _of_rank(prefillers, affinity.prefill_dp_rank)
    candidates = _of_rank(prefer_decoders(candidates), affinity.dp_rank)
    return [link for link in candidates if not (link.status.is_paused or link.info.released_memory)] or candidates


class Placer:
    def __init__(self, options: RoutingOptions) -> None:
        self._policy = Policy(options.policy)
        self._min_remote_tokens = options.min_remote_prefill_tokens

    def route(
        self,
        answerers: Sequence[EngineLink],
        links: Sequence[EngineLink],
        request: GenerationRequest,
        affinity: Affinity,
    ) -> Route:
        """One of `answerers`, and if it is a decode engine that lacks enough, one of `links` to prefill for it."""
        if len(answerers) == len(links) == 1:
            return Route(answerers[0])  # with nothing to weigh, the prompt need not be hashed
        prompt = Prompt(request)
        if affinity.answerer is None or affinity.answerer not in answerers:
            affinity.answerer = self._policy.choose(answerers, prompt)
        alone = Route(affinity.answerer, None, prompt.count_uncached_tokens(affinity.answerer))
        may_skip = self._min_remote_tokens > 0 and affinity.prefill_dp_rank is None
        if (may_skip and alone.num_prefill_tokens < self._min_remote_tokens) or alone.answerer.info.role != "decode":
            return alone
        if not (prefillers := [link for link in links if _can_prefill_for(link, alone.answerer, request)]):
            return alone
        if affinity.prefiller is None or affinity.prefiller not in prefillers:
            affinity.prefiller = self._policy.choose(_of_rank(prefillers, affinity.prefill_dp_rank), prompt)
        paired = Route(alone.answerer, affinity.prefiller, prompt.count_uncached_tokens(affinity.prefiller))
        # A chat's history is on its decode engine, and a prefiller that lacks it would have to compute it again.
        return alone if may_skip and paired.num_prefill_tokens > MAX_DETOUR * alone.num_prefill_tokens else paired


def _of_rank(links: list[EngineLink], dp_rank: int | None) -> list[EngineLink]:
    """A pin was checked when its request came. If its engine has gone since, any other is better than none."""
    return links if dp_rank is None else [link for link in links if link.info.dp_rank == dp_rank] or links


def _can_prefill_for(link: EngineLink, answerer: EngineLink, request: GenerationRequest) -> bool:
    return (
        link.info.role == "prefill"
        and link.bootstrap is not None
        and not link.is_quiet
        and not link.info.released_memory
        and link.info.model.kv_fingerprint == answerer.info.model.kv_fingerprint
        and len(request.prompt_ids) < link.max_tokens
    )
