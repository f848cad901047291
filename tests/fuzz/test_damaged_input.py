"""Each parser's sound inputs, damaged in the same ways on every run."""

import random

import pytest

from parser_targets import TARGETS

NUM_INPUTS = 1000


def damaged(target, rng):
    data = bytearray(rng.choice(target.seeds))
    for _ in range(rng.choice([1, 1, 2, 4])):
        start, other = rng.randint(0, len(data)), rng.choice(target.seeds)
        borrowed = other[rng.randrange(len(other)) :][: rng.randint(1, 16)]
        replacement = rng.choice([b"", rng.randbytes(1), rng.choice(target.words), borrowed])
        data[start : start + rng.choice([0, 1, 1, len(replacement), rng.randint(0, len(data))])] = replacement
    return bytes(data)


@pytest.mark.parametrize("name", TARGETS)
def test_a_parser_keeps_its_promise_for_damaged_input(name):
    target, rng = TARGETS[name], random.Random(0)
    for data in [*target.seeds, *(damaged(target, rng) for _ in range(NUM_INPUTS))]:
        try:
            target.check(data)
        except Exception as error:
            error.add_note(f"for the input {data!r}")
            raise
