"""The rows that put every two features together, each on and off, and each feature with each kind of model."""

import itertools
import random

FEATURES = (
    *("disaggregation", "overlap", "chunking", "prefix cache", "host tier", "storage tier", "preemption", "failover"),
    *("speculation", "grammars", "logprobs", "sessions", "adapters", "quantized weights", "FP8 KV"),
    *("TP", "PP", "DP attention"),
)
KINDS = ("dense", "sliding", "MoE", "MLA", "vision", "encoder-decoder")
NEEDS = {"storage tier": "host tier", "host tier": "prefix cache"}
NUM_CANDIDATES = 60


def pairs_in(kind, features):
    states = [(name, name in features) for name in FEATURES]
    return {*itertools.combinations(states, 2), *((kind, name) for name in features)}


def covering_rows():
    """Greedily, from seeded candidates."""
    generator = random.Random(0)

    def candidate():
        kind, share = generator.choice(KINDS), generator.choice([0.3, 0.6, 0.8])
        features = {name for name in FEATURES if generator.random() < share}
        for name, needed in NEEDS.items():
            features |= {needed} if name in features else set()
        return kind, frozenset(features)

    candidates = [candidate() for _ in range(NUM_CANDIDATES * len(FEATURES))]
    pairs = {row: pairs_in(*row) for row in candidates}
    uncovered, rows = set().union(*pairs.values()), []
    while uncovered:
        rows.append(max(candidates, key=lambda row: len(pairs[row] & uncovered)))
        uncovered -= pairs[rows[-1]]
    return rows
