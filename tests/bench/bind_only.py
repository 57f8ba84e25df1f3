"""The limit: a script that decides nothing and only binds, filling one node after another.

It shares no code with Muster, so that a slow client cannot lower the bar along with the score.
"""

import asyncio
import ssl
import sys

import aiohttp
import msgspec
import uvloop

IN_FLIGHT = 32


class Metadata(msgspec.Struct):
    name: str
    uid: str


class Item(msgspec.Struct):
    metadata: Metadata


class Items(msgspec.Struct):
    items: list[Item]


async def listed(session, path):
    async with session.get(path) as response:
        return [
            item.metadata for item in msgspec.json.decode(await response.read(), type=Items).items
        ]


async def bind_some(session, pods_path, placements):
    for pod, node in placements:
        body = msgspec.json.encode({"metadata": pod, "target": {"kind": "Node", "name": node.name}})
        async with session.post(f"{pods_path}/{pod.name}/binding", data=body) as response:
            await response.read()


async def main(server, certificate, token, pods_path, pods_per_node):
    tls = ssl.create_default_context(cafile=certificate)
    tls.verify_flags &= ~ssl.VERIFY_X509_STRICT
    async with aiohttp.ClientSession(
        server,
        connector=aiohttp.TCPConnector(ssl=tls),
        headers={"Authorization": f"Bearer {token}", "Content-Type": "application/json"},
        raise_for_status=True,
    ) as session:
        nodes, pods = await listed(session, "/api/v1/nodes"), await listed(session, pods_path)
        placements = ((pod, nodes[index // int(pods_per_node)]) for index, pod in enumerate(pods))
        await asyncio.gather(*(bind_some(session, pods_path, placements) for _ in range(IN_FLIGHT)))
    await asyncio.Event().wait()  # like a scheduler, it stays, and so can still be measured


if __name__ == "__main__":
    uvloop.run(main(*sys.argv[1:]))
