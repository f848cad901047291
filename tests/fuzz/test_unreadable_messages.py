"""msgspec has more than one way to fail, and whoever reads another process's bytes must expect each."""

import asyncio

import msgspec
import pytest
import zmq
import zmq.asyncio

from servers import PATIENCE_S
from splitserve.protocol.messages import Heartbeat, RollCall
from splitserve.protocol.secret import ClusterSecret
from splitserve.routing.channel import Channel
from splitserve.transfer.transports.seam import TransportError, decode_description

TOO_DEEP = b"\x82\xa4type\xa8RollCall\xa1x" + b"\x91" * 100_000


@pytest.mark.parametrize(
    "garbage",
    [b"", b"\x82\xa4type\xa8StopTurn\xa7turn_id\xa1\xff", TOO_DEEP],
    ids=["empty", "not UTF-8", "nested deeper than any stack"],
)
def test_a_frontend_reads_on_after_garbage(garbage):
    async def exchange(context):
        received, faults = asyncio.Queue(), []
        asyncio.get_running_loop().set_exception_handler(lambda loop, fault: faults.append(fault))
        with zmq.asyncio.Context.shadow(context).socket(zmq.ROUTER) as engine:
            engine.bind("inproc://engine")
            channel = Channel(context, "inproc://engine", ClusterSecret())
            channel.listen(received.put_nowait, received.put_nowait)
            channel.send(Heartbeat())
            identity, _ = await engine.recv_multipart()
            for frame in (garbage, msgspec.msgpack.encode(RollCall(7))):
                await engine.send_multipart([identity, frame])
            while not faults and received.empty():  # noqa: ASYNC110
                await asyncio.sleep(0.01)
            channel.close()
        assert not faults
        assert received.get_nowait() == RollCall(7)

    with zmq.Context() as context:
        asyncio.run(asyncio.wait_for(exchange(context), PATIENCE_S))


def test_a_window_that_cannot_be_read_is_a_transports_failure():
    with pytest.raises(TransportError, match="cannot be read"):
        decode_description(TOO_DEEP, RollCall)
