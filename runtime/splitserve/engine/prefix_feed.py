"""Tells the frontends that ask which prefixes this engine has cached."""

from msgspec.structs import asdict

from splitserve.cache.marks import Marks
from splitserve.engine.desk import Desk
from splitserve.engine.link import Link
from splitserve.protocol.calls import WatchPrefixes
from splitserve.protocol.messages import HostPrefixChanges, PrefixChanges


class PrefixFeed:
    def __init__(self, device: Marks, host: Marks, link: Link, desk: Desk) -> None:
        self._device = device
        self._host = host
        self._link = link
        self._is_current: dict[bytes, bool] = {}  # by watcher: whether every message has reached it
        desk.handle(WatchPrefixes, lambda call, frontend: desk.on_loop(lambda: self._catch_up(frontend)))

    def send_changes(self) -> None:
        on_device, on_host = self._device.take_changes(), self._host.take_changes()
        for frontend, is_current in list(self._is_current.items()) if on_device or on_host else ():
            if is_current:
                self._send(frontend, on_device, on_host)
            elif frontend in self._link.live_frontends():
                self._catch_up(frontend)
            else:
                del self._is_current[frontend]

    def _catch_up(self, frontend: bytes) -> None:
        self._send(frontend, self._device.whole(), self._host.whole())

    def _send(self, frontend: bytes, on_device: PrefixChanges | None, on_host: PrefixChanges | None) -> None:
        messages = filter(None, (on_device, on_host and HostPrefixChanges(**asdict(on_host))))
        self._is_current[frontend] = all(self._link.send(frontend, message) for message in messages)
