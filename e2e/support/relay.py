"""Runs in a pod: passes each connection to port 8000 on to the URL in its argument."""

import asyncio
import contextlib
import sys
from urllib.parse import urlsplit


async def copy(reader, writer):
    with contextlib.suppress(ConnectionError), contextlib.closing(writer):
        while data := await reader.read(65536):
            writer.write(data)
            await writer.drain()


async def relay(client_reader, client_writer):
    with contextlib.closing(client_writer):
        if first_bytes := await client_reader.read(65536):  # a probe sends none
            target = urlsplit(sys.argv[1])
            reader, writer = await asyncio.open_connection(target.hostname, 443 if target.scheme == "https" else 80)
            writer.write(first_bytes)
            await asyncio.gather(copy(client_reader, writer), copy(reader, client_writer))


async def main():
    server = await asyncio.start_server(relay, port=8000)
    await server.serve_forever()


asyncio.run(main())
