"""The kubelet's device plugin and pod resources messages, as far as the agent uses them.

A field's protobuf number is its position in its struct, so fields may be added only at the end.
Fields that a struct leaves out are skipped when a message is read.
"""

from collections.abc import Callable
from functools import cache
from typing import TypeVar

import msgspec
from google.protobuf import descriptor_pb2, descriptor_pool, json_format, message, message_factory
from msgspec import inspect

VERSION = "v1beta1"
DEVICE_PLUGIN = "v1beta1.DevicePlugin"
REGISTER = "/v1beta1.Registration/Register"
LIST_POD_RESOURCES = "/v1.PodResourcesLister/List"
HEALTHY, UNHEALTHY = "Healthy", "Unhealthy"


class Message(msgspec.Struct, frozen=True):
    """The base of all messages, and also the empty message."""


class Options(Message, frozen=True):
    pre_start_required: bool = False
    offers_preference: bool = False


class Registration(Message, frozen=True):
    version: str = ""
    socket_name: str = ""
    resource: str = ""
    options: Options = Options()


class Device(Message, frozen=True):
    id: str = ""
    health: str = ""


class Devices(Message, frozen=True):
    devices: tuple[Device, ...] = ()


class DeviceIds(Message, frozen=True):
    ids: tuple[str, ...] = ()


class Choice(Message, frozen=True):
    available: tuple[str, ...] = ()
    required: tuple[str, ...] = ()
    size: int = 0


class Choices(Message, frozen=True):
    containers: tuple[Choice, ...] = ()


class Selection(Message, frozen=True):
    """Both the answer to GetPreferredAllocation and the request of Allocate."""

    containers: tuple[DeviceIds, ...] = ()


class Variable(Message, frozen=True):
    """On the wire, a map of variables or of annotations is a list of entries."""

    name: str = ""
    value: str = ""


class Mount(Message, frozen=True):
    container_path: str = ""
    host_path: str = ""


class CdiDevice(Message, frozen=True):
    name: str = ""


class Grant(Message, frozen=True):
    variables: tuple[Variable, ...] = ()
    mounts: tuple[Mount, ...] = ()
    device_nodes: tuple[Message, ...] = ()  # Never set. It keeps the numbers of the next fields.
    annotations: tuple[Variable, ...] = ()
    cdi_devices: tuple[CdiDevice, ...] = ()


class Grants(Message, frozen=True):
    containers: tuple[Grant, ...] = ()


class HeldDevices(Message, frozen=True):
    resource: str = ""
    ids: tuple[str, ...] = ()


class ContainerResources(Message, frozen=True):
    name: str = ""
    devices: tuple[HeldDevices, ...] = ()


class PodResources(Message, frozen=True):
    name: str = ""
    namespace: str = ""
    containers: tuple[ContainerResources, ...] = ()


class NodeResources(Message, frozen=True):
    pods: tuple[PodResources, ...] = ()


_M = TypeVar("_M", bound=Message)
_Field = descriptor_pb2.FieldDescriptorProto
_SCALARS = {
    inspect.StrType: _Field.TYPE_STRING,
    inspect.BoolType: _Field.TYPE_BOOL,
    inspect.IntType: _Field.TYPE_INT32,
}


def encode(value: Message) -> bytes:
    return _protobuf_classes()[type(value)](**msgspec.to_builtins(value)).SerializeToString()


def decoder(kind: type[_M]) -> Callable[[bytes], _M]:
    def decode(data: bytes) -> _M:
        parsed = _protobuf_classes()[kind].FromString(data)
        fields = json_format.MessageToDict(parsed, preserving_proto_field_name=True)
        return msgspec.convert(fields, kind)

    return decode


@cache
def _protobuf_classes() -> dict[type[Message], type[message.Message]]:
    kinds: list[type[Message]] = [Message, *Message.__subclasses__()]
    file = descriptor_pb2.FileDescriptorProto(name="kubelet.proto", syntax="proto3")
    for kind in kinds:
        fields = enumerate(msgspec.structs.fields(kind), start=1)
        file.message_type.add(name=kind.__name__, field=[_describe(*each) for each in fields])
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return {
        kind: message_factory.GetMessageClass(pool.FindMessageTypeByName(kind.__name__))
        for kind in kinds
    }


def _describe(number: int, field: msgspec.structs.FieldInfo) -> _Field:
    described = _Field(name=field.name, number=number, label=_Field.LABEL_OPTIONAL)
    shape = inspect.type_info(field.type)
    if isinstance(shape, inspect.VarTupleType):
        described.label, shape = _Field.LABEL_REPEATED, shape.item_type
    if isinstance(shape, inspect.StructType):
        described.type, described.type_name = _Field.TYPE_MESSAGE, shape.cls.__name__
    else:
        described.type = _SCALARS[type(shape)]
    return described
