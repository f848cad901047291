"""Engines that share experts make each forward pass together. This tells one without work that it is needed."""

import threading
from collections.abc import Callable, Sequence

import msgspec

from splitserve.distributed.wire import Wire


class Word(msgspec.Struct, frozen=True, array_like=True):
    num_passes: int  # that the sender has begun
    is_resting: bool  # it will begin no more
    num_updates: int  # of its weights


class Cadence:
    def __init__(self, outgoing: Sequence[Wire], incoming: Sequence[Wire], wake: Callable[[], None]) -> None:
        self._num_passes = self._num_updates = self._num_passes_at_update = 0
        self._outgoing = outgoing
        self._words = dict.fromkeys(incoming, Word(0, False, 0))
        self.wake = wake
        self._changed = threading.Event()
        for wire in incoming:
            threading.Thread(target=self._listen, args=(wire,), name="cadence", daemon=True).start()

    @property
    def num_owed_passes(self) -> int:
        return max((word.num_passes for word in self._words.values()), default=0) - self._num_passes

    @property
    def do_others_rest(self) -> bool:
        return all(word.is_resting for word in self._words.values())

    @property
    def does_any_other_rest(self) -> bool:
        return any(word.is_resting for word in self._words.values())

    def count_update(self) -> None:
        self._num_passes_at_update, self._num_updates = self._num_passes, self._num_updates + 1

    def begin_pass(self) -> None:
        self._num_passes += 1
        if self.num_owed_passes < 0:  # else whoever began it has told everybody
            self.announce(is_resting=False)

    def announce(self, *, is_resting: bool) -> None:
        for wire in self._outgoing:
            wire.send(Word(self._num_passes, is_resting, self._num_updates))

    def wait_for_word(self, timeout_s: float) -> None:
        self._changed.wait(timeout_s)
        self._changed.clear()

    def _listen(self, wire: Wire) -> None:
        while True:
            word: Word = wire.receive(Word)
            if word.num_passes > self._num_passes_at_update and word.num_updates != self._num_updates:
                raise RuntimeError("an update of the weights has reached only some of the engines that share experts")
            self._words[wire] = word
            self._changed.set()
            self.wake()
