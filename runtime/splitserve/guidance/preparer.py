"""Makes requests' guides."""

from collections.abc import Callable, Sequence

from splitserve.scheduler.guides import Prepared, Refusal
from splitserve.scheduler.request import Request


class Preparer:
    def __init__(self, wake: Callable[[], None]) -> None:
        self._wake = wake
        self._prepared: list[Prepared] = []

    def prepare(self, request: Request) -> None:
        self._prepared.append(Prepared(request, Refusal("grammar: this engine has no grammar backend")))
        self._wake()

    def cancel(self, request: Request) -> None:
        self._prepared = [event for event in self._prepared if event.request is not request]

    def poll(self) -> Sequence[Prepared]:
        prepared, self._prepared = self._prepared, []
        return prepared
