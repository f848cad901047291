"""The marks of the prefixes that are cached, from which routers learn where a prompt would hit."""

from array import array
from collections import Counter
from collections.abc import Iterable

from splitserve.cache.pool import PageIds
from splitserve.protocol.messages import PrefixChanges
from splitserve.protocol.prefixes import BLOCK_TOKENS, marks_of


class Marks:
    """Of one tier."""

    def __init__(self) -> None:
        self._counts: Counter[int] = Counter()  # pages that are longer than a block can begin alike
        self._changes: dict[int, bool] = {}  # whether each was added. Undone ones drop out, so the pool bounds this

    def hold(self, marks: Iterable[int]) -> None:
        for mark in marks:
            self._counts[mark] += 1
            if self._counts[mark] == 1:
                self._note(mark, is_added=True)

    def drop(self, marks: Iterable[int]) -> None:
        for mark in marks:
            self._counts[mark] -= 1
            if not self._counts[mark]:
                del self._counts[mark]
                self._note(mark, is_added=False)

    def take_changes(self) -> PrefixChanges | None:
        """Since the last call."""
        if not self._changes:
            return None
        changes, self._changes = self._changes, {}
        added = [mark for mark, is_added in changes.items() if is_added]
        return PrefixChanges(added=added, removed=[mark for mark, is_added in changes.items() if not is_added])

    def whole(self) -> PrefixChanges:
        return PrefixChanges(is_whole=True, added=list(self._counts))

    def _note(self, mark: int, *, is_added: bool) -> None:
        if self._changes.pop(mark, is_added) == is_added:
            self._changes[mark] = is_added


class DeviceMarks(Marks):
    def __init__(self, page_size: int) -> None:
        super().__init__()
        self._page_size = page_size
        self._by_page: dict[int, list[int]] = {}  # of the blocks that end in it

    def add(self, namespace: bytes, token_ids: "array[int]", first_page: int, page_ids: PageIds) -> None:
        start, end = first_page * self._page_size, (first_page + len(page_ids)) * self._page_size
        blocks = range(start // BLOCK_TOKENS, end // BLOCK_TOKENS)
        marks = marks_of(namespace, token_ids, blocks)
        for block, mark in zip(blocks, marks, strict=True):
            last_position = (block + 1) * BLOCK_TOKENS - 1
            self._by_page.setdefault(page_ids[(last_position - start) // self._page_size], []).append(mark)
        self.hold(marks)

    def remove(self, page_ids: PageIds) -> None:
        self.drop(mark for page_id in page_ids for mark in self._by_page.pop(page_id, ()))
