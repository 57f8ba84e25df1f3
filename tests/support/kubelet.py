"""A stand-in for the kubelet's device manager, which speaks gRPC on sockets in a folder."""

import asyncio
from collections import Counter

import grpc

from muster.agent import protocol
from muster.agent.protocol import DeviceIds, Message, Selection


class DeviceManager:
    def __init__(self, folder):
        self.folder = folder
        self.plugins = folder / "device-plugins"
        self.devices = {}  # The health of each id, by resource.
        self.held = {}  # For each pod that it has taken up: (container, resource, ids).
        self.registrations = Counter()
        self._channels = {}
        self._streams = []
        self.plugins.mkdir()
        (folder / "pod-resources").mkdir()

    async def start(self):
        """Like the real one, it first removes every plugin's socket."""
        for socket in self.plugins.iterdir():
            socket.unlink()
        self.pod_resources = await _serve(
            self.folder / "pod-resources", protocol.LIST_POD_RESOURCES, self._list, Message
        )
        self._registry = await _serve(
            self.plugins, protocol.REGISTER, self._register, protocol.Registration
        )

    async def stop(self):
        await self._registry.stop(None)
        await self.pod_resources.stop(None)
        for channel in self._channels.values():
            await channel.close()
        await asyncio.gather(*self._streams, return_exceptions=True)
        self.devices.clear()

    def healthy(self, resource):
        return [id for id, health in self.devices.get(resource, {}).items() if health == "Healthy"]

    async def admit(self, pod, resource, count=1, *, container="main"):
        """Give a container its devices, and return its environment."""
        held = self.held.setdefault(_key(pod), [])
        taken = {id for each in self.held.values() for _, _, ids in each for id in ids}
        free = tuple(id for id in self.healthy(resource) if id not in taken)
        request = protocol.Choices((protocol.Choice(free, (), count),))
        try:
            answer = await self._call(resource, "GetPreferredAllocation", request, Selection)
            ids = answer.containers[0].ids
            grant = await self.allocate(resource, ids)
        except grpc.aio.AioRpcError:
            del self.held[_key(pod)]
            raise
        held.append((container, resource, ids))
        return {variable.name: variable.value for variable in grant.variables}

    async def allocate(self, resource, ids):
        request = Selection((DeviceIds(tuple(ids)),))
        return (await self._call(resource, "Allocate", request, protocol.Grants)).containers[0]

    async def pre_start(self, pod):
        for _, resource, ids in self.held[_key(pod)]:
            await self._call(resource, "PreStartContainer", DeviceIds(ids), Message)

    async def _call(self, resource, method, request, answer):
        path = f"/{protocol.DEVICE_PLUGIN}/{method}"
        call = self._channels[resource].unary_unary(path, protocol.encode, protocol.decoder(answer))
        return await call(request, timeout=60)

    async def _register(self, request, context):
        if earlier := self._channels.get(request.resource):
            await earlier.close()
        self._channels[request.resource] = grpc.aio.insecure_channel(
            f"unix:{self.plugins / request.socket_name}", [("grpc.use_local_subchannel_pool", 1)]
        )
        self._streams.append(asyncio.create_task(self._follow(request.resource)))
        self.registrations[request.resource] += 1
        return Message()

    async def _follow(self, resource):
        path, decode = f"/{protocol.DEVICE_PLUGIN}/ListAndWatch", protocol.decoder(protocol.Devices)
        stream = self._channels[resource].unary_stream(path, protocol.encode, decode)
        try:
            async for listing in stream(Message()):
                self.devices[resource] = {device.id: device.health for device in listing.devices}
        except grpc.aio.AioRpcError:
            self.devices.pop(resource, None)

    async def _list(self, request, context):
        pods = []
        for (namespace, name), held in self.held.items():
            containers = tuple(
                protocol.ContainerResources(container, (protocol.HeldDevices(resource, ids),))
                for container, resource, ids in held
            )
            pods.append(protocol.PodResources(name, namespace, containers))
        return protocol.NodeResources(tuple(pods))


def _key(pod):
    return pod["metadata"]["namespace"], pod["metadata"]["name"]


async def _serve(folder, path, method, kind):
    _, service, name = path.split("/")
    handler = grpc.unary_unary_rpc_method_handler(method, protocol.decoder(kind), protocol.encode)
    server = grpc.aio.server(
        handlers=[grpc.method_handlers_generic_handler(service, {name: handler})]
    )
    server.add_insecure_port(f"unix:{folder / 'kubelet.sock'}")
    await server.start()
    return server
