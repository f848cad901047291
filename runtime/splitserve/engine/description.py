"""What an engine says about itself when it is asked: its options, its memory and its status."""

from collections.abc import Callable

from splitserve.engine.desk import Desk
from splitserve.options import ServeOptions, flatten
from splitserve.protocol.calls import DescribeEngine, EngineDescription, MemoryUsage
from splitserve.protocol.messages import EngineStatus


def offer_description(
    desk: Desk, options: ServeOptions, memory: MemoryUsage, status: Callable[[], EngineStatus]
) -> None:
    values = flatten(options)  # which leaves the keys out

    async def describe(call: DescribeEngine, frontend: bytes) -> EngineDescription:
        return EngineDescription(options=values, memory=memory, status=status())

    desk.handle(DescribeEngine, describe)
