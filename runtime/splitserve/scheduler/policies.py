"""The values of `--schedule-policy`. Each orders waiting requests, which it gets oldest first."""

import random
from collections import Counter
from collections.abc import Callable
from functools import partial

from splitserve.cache.kv import KvCache
from splitserve.cache.radix import path_up
from splitserve.options.groups import SchedulePolicy
from splitserve.scheduler.request import Request

Policy = Callable[[list[Request]], list[Request]]


def policy_named(name: SchedulePolicy, cache: KvCache) -> Policy:
    policies: dict[SchedulePolicy, Policy] = {
        "fcfs": lambda requests: requests,
        "lpm": partial(sorted, key=lambda request: -cache.count_cached_tokens(request.cache_key)),
        "dfs-weight": partial(_by_popular_prefix, cache),
        "lof": partial(sorted, key=lambda request: len(request.token_ids) - request.max_computed_tokens),
        "random": lambda requests: random.sample(requests, len(requests)),
    }
    return policies[name]


def _by_popular_prefix(cache: KvCache, requests: list[Request]) -> list[Request]:
    """Walks the radix tree depth first, into the branch that most of them hit."""
    ends = [cache.find_prefix(request.cache_key) for request in requests]  # all first, since a look-up can split a node
    paths = {request: list(path_up(end))[::-1] for request, end in zip(requests, ends, strict=True)}
    weights = Counter(node for path in paths.values() for node in path)
    ranks = {node: rank for rank, (node, _) in enumerate(weights.most_common())}
    return sorted(requests, key=lambda request: [*map(ranks.__getitem__, paths[request]), len(ranks)])
