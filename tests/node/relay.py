"""Passes connections from port 443 of an address to a port on loopback."""

import asyncio
import sys
from contextlib import closing, suppress

from muster.sandbox.workspace import LOOPBACK


async def copy(reader, writer):
    with closing(writer), suppress(OSError):
        while data := await reader.read(65536):
            writer.write(data)
            await writer.drain()


async def main(address, port):
    async def relay(reader, writer):
        answers, requests = await asyncio.open_connection(LOOPBACK, int(port))
        await asyncio.gather(copy(reader, requests), copy(answers, writer))

    await (await asyncio.start_server(relay, address, 443)).serve_forever()


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
