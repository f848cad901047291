"""Looks up what was tuned offline. Nothing is ever tuned at start-up."""

from collections.abc import Mapping
from typing import TypeVar

Choice = TypeVar("Choice")


def by_count(choices: Mapping[int, Choice], count: int) -> Choice:
    """The choice for up to so many, from ascending limits. The last choice also serves any larger count."""
    for limit, choice in choices.items():
        if count <= limit:
            return choice
    return choices[max(choices)]
