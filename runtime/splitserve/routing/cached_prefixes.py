"""A frontend's copy of which prefixes one engine has cached, as that engine reports them."""

from bisect import bisect_left
from collections.abc import Sequence

from splitserve.protocol.messages import HostPrefixChanges, PrefixChanges
from splitserve.protocol.prefixes import BLOCK_TOKENS

WORTH_OF_HOST_HIT = 0.875  # of one on the device, since loading a token is not free


class CachedPrefixes:
    def __init__(self) -> None:
        self._device_marks: set[int] = set()
        self._host_marks: set[int] = set()

    def apply(self, changes: PrefixChanges) -> None:
        marks = self._host_marks if isinstance(changes, HostPrefixChanges) else self._device_marks
        marks.difference_update(marks if changes.is_whole else changes.removed)
        marks.update(changes.added)

    def count_saved_tokens(self, marks: Sequence[int]) -> int:
        """How much less of a prompt with these marks, the longest prefix's first, the engine has to compute."""
        num_on_device = _count_cached_tokens(marks, self._device_marks)
        num_on_host = _count_cached_tokens(marks, self._host_marks) - num_on_device if self._host_marks else 0
        return num_on_device + int(max(num_on_host, 0) * WORTH_OF_HOST_HIT)


def _count_cached_tokens(marks: Sequence[int], cached: set[int]) -> int:
    """A cache that has a prefix has all shorter ones."""
    if not marks or marks[-1] not in cached:  # as on most engines of a large service
        return 0
    return (len(marks) - bisect_left(marks, True, key=cached.__contains__)) * BLOCK_TOKENS
