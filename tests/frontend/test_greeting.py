import asyncio
from types import SimpleNamespace

import pytest

from splitserve.routing.link import greet


@pytest.mark.parametrize("num_turns", range(3))
def test_a_greeting_that_is_cancelled_as_its_channel_ends_stays_cancelled(num_turns):
    """Or its worker's supervisor would go on for good, and the server would never exit."""

    async def cancel_late():
        listeners = {}
        channel = SimpleNamespace(endpoint="", listen=listeners.update, send=lambda message: None, close=lambda: None)
        greeting = asyncio.create_task(greet(channel))
        await asyncio.sleep(0.01)
        listeners["on_end"]("nothing listens there")
        for _ in range(num_turns):
            await asyncio.sleep(0)
        was_in_time = greeting.cancel()
        await asyncio.gather(greeting, return_exceptions=True)
        assert greeting.cancelled() == was_in_time

    asyncio.run(cancel_late())
