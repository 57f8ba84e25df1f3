"""Fills a control plane with copies of one object, by writing them to its etcd.

Creating 50,000 large pods through the API server would take a quarter of an hour. A copy has the
bytes that the API server stored, with some names replaced by others of the same length.
"""

import uuid
from base64 import b64decode
from itertools import islice

import aiohttp
import anyio
import msgspec

from muster.kube.client import ApiError

_BATCH = 32
_FOLDERS = {"Pod": "pods", "Node": "minions"}


async def replace_with_copies(plane, client, original, renames):
    """Each of `renames` maps text in the original, its name included, to that of one copy."""
    metadata, kind = original["metadata"], original["kind"]
    where = f"{metadata['namespace']}/" if "namespace" in metadata else ""
    key = f"/registry/{_FOLDERS[kind]}/{where}{metadata['name']}".encode()
    collection = f"/api/v1/{where and 'namespaces/'}{where}{kind.lower()}s"
    async with aiohttp.ClientSession(plane.etcd_url, raise_for_status=True) as etcd:

        async def call(path, body):
            async with etcd.post(f"/v3/kv/{path}", data=msgspec.json.encode(body)) as response:
                return await response.json()

        value = b64decode((await call("range", {"key": key}))["kvs"][0]["value"])
        await call("deleterange", {"key": key})
        renames = ({metadata["uid"]: str(uuid.uuid4()), **each} for each in renames)
        while batch := list(islice(renames, _BATCH)):
            puts = [{"key": _renamed(key, each), "value": _renamed(value, each)} for each in batch]
            await call("txn", {"success": [{"requestPut": each} for each in puts]})
            await _until_cached(client, f"{collection}/{batch[-1][metadata['name']]}")


def _renamed(data, names):
    for old, new in names.items():
        assert len(old) == len(new), "protobuf stores each string's length"
        data = data.replace(old.encode(), new.encode())
    return data


async def _until_cached(client, path):
    """An API server whose watch falls far behind etcd starts its cache anew."""
    with anyio.fail_after(60):
        while True:
            try:
                return await client.request("GET", path, params={"resourceVersion": "0"})
            except ApiError:
                await anyio.sleep(0.005)
