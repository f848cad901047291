"""What an engine says about itself when it is asked: its options, its memory, its status, and that it drains."""

from collections.abc import Callable

from splitserve.engine.desk import Desk
from splitserve.engine.link import Link
from splitserve.options import ServeOptions, flatten
from splitserve.protocol.calls import BeginDrain, DescribeEngine, EngineDescription, MemoryUsage
from splitserve.protocol.status import EngineStatus


def offer_description(
    desk: Desk, link: Link, options: ServeOptions, memory: MemoryUsage, status: Callable[[], EngineStatus]
) -> None:
    values = flatten(options)  # which leaves the keys out

    async def describe(call: DescribeEngine, frontend: bytes) -> EngineDescription:
        return EngineDescription(options=values, memory=memory, status=status())

    async def announce_drain(call: BeginDrain, frontend: bytes) -> None:
        link.publish(is_draining=True)
        await desk.roll_call(link.live_frontends())  # their last requests have come by then

    desk.handle(DescribeEngine, describe)
    desk.handle(BeginDrain, announce_drain)
