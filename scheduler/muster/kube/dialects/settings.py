"""The `muster.dev/` keys, and other systems' keys for the same. They work in every dialect."""

import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from datetime import datetime
from functools import lru_cache
from typing import Any, NamedTuple

import msgspec

from muster.model import limits
from muster.model.causes import Cause, Reason
from muster.model.durations import parse_duration
from muster.model.errors import InputError, quoted
from muster.model.gangs import GangSpec, Mode
from muster.model.kueue import PODSET
from muster.model.placements import CARDS, PLACEMENT, TRACE_ID
from muster.model.topologies import level_key
from muster.model.wire import Metadata, seconds_of, timestamp

PREFIX = "muster.dev/"
POD_GROUP = "muster.dev/pod-group"
MIN_MEMBER = "muster.dev/min-member"
QUEUE = "muster.dev/queue"
ADMITTED = "muster.dev/admitted"
SIMULATED_RUNTIME = "muster.dev/simulated-runtime"

_NOT_SETTINGS = frozenset({POD_GROUP, ADMITTED, SIMULATED_RUNTIME, CARDS, PLACEMENT, TRACE_ID})
# Other systems' gang keys. A pod with one stays pending, since Muster cannot honour them.
_UNSUPPORTED_KEYS = frozenset(
    {
        "gang.scheduling.koordinator.sh/network-topology-spec",
        "scheduling.volcano.sh/group-min-member",
    }
)
_VOLCANO_QUEUE = "scheduling.volcano.sh/queue-name"
VOLCANO_PREEMPTABLE = "volcano.sh/preemptable"
_GO_TRUE = ("1", "t", "T", "true", "True", "TRUE")
_KUEUE_REQUIRED = f"{PODSET}required-topology"
_KUEUE_PREFERRED = f"{PODSET}preferred-topology"
_SLICE_SIZE = f"{PODSET}slice-size"
_SLICE_REQUIRED = f"{PODSET}slice-required-topology"
_SLICE_LAYERS = f"{_SLICE_REQUIRED}-constraints"
_KAI_QUEUE = "kai.scheduler/queue"
_KAI_TOPOLOGY = "kai.scheduler/topology"
_SEGMENT_SIZE = "kai.scheduler/segment-size"
_SEGMENT_REQUIRED = "kai.scheduler/segment-topology-required-placement"
_SEGMENT_PREFERRED = "kai.scheduler/segment-topology-preferred-placement"
_NEEDS_SIZE = {_SLICE_REQUIRED: _SLICE_SIZE, _SEGMENT_REQUIRED: _SEGMENT_SIZE}
_LABEL = re.compile(r"([a-z0-9][-a-z0-9.]{0,252}/)?[A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?")
_NAME = re.compile(r"[A-Za-z0-9]([-A-Za-z0-9_.]{0,251}[A-Za-z0-9])?")


class _Context(NamedTuple):
    """What the meaning of one key may depend on."""

    namespace: str
    topology: str  # The name of KAI's Topology.


class _SliceLayer(msgspec.Struct):
    topology: str
    size: int


def read_settings(metadata: Metadata) -> GangSpec:
    stated = tuple(
        (key, value)
        for key, value in metadata.annotations.items()
        if (_is_setting(key) or key in _OTHERS_KEYS) and (key, value) != (_VOLCANO_QUEUE, "default")
    )
    for key in (QUEUE, VOLCANO_PREEMPTABLE):
        if key in metadata.labels and key not in metadata.annotations:
            stated += ((key, metadata.labels[key]),)
    if _KAI_QUEUE in metadata.labels:
        stated += ((_KAI_QUEUE, metadata.labels[_KAI_QUEUE]),)
    for key, text in stated:  # Checked here, since `_read` would cache an oversized text.
        if len(text) > limits.ANNOTATION_LENGTH.most:
            return GangSpec(problem=invalid(key, f"it has {limits.ANNOTATION_LENGTH.complaint}"))
    labelled = tuple(filter(_is_setting, metadata.labels))
    return _read(metadata.namespace, stated, labelled)


def admission_mark(uid: str, at: float | None) -> dict[str, str]:
    """The annotation holds the UID, so that a copy of the object does not count as admitted."""
    return {ADMITTED: uid if at is None else f"{uid} {timestamp(at)}"}


def read_admission(metadata: Metadata) -> float | None:
    """When an object was admitted: None without the annotation, zero if it holds no time."""
    uid, _, time = metadata.annotations.get(ADMITTED, "").partition(" ")
    if not uid or uid != metadata.uid:
        return None
    try:
        return seconds_of(msgspec.convert(time, datetime))
    except msgspec.ValidationError:
        return 0.0


def invalid(key: str, problem: object) -> Cause:
    return Cause(Reason.INVALID, f"{key} is invalid: {problem}.")


def unsupported(what: str) -> Cause:
    return Cause(Reason.UNSUPPORTED, f"Muster does not support {what}.")


def gang_name(text: str) -> str:
    if not _NAME.fullmatch(text):
        raise InputError(f"{quoted(text)} is not a name of letters, digits, '-', '_' and '.'")
    return text


def label_key(text: str) -> str:
    if not _LABEL.fullmatch(text):
        raise InputError(f"{quoted(text)} is not the key of a node label")
    return text


def kai_level(level: str, topology: str) -> tuple[str, ...]:
    """The topology key for a level of KAI's Topology, which is a node label or an alias."""
    return (level_key(topology and gang_name(topology), label_key(level)),)


def podset_levels(annotations: Mapping[str, str]) -> set[str]:
    """The node labels that Kueue's annotations name."""
    keys = annotations.keys() & {_KUEUE_REQUIRED, _KUEUE_PREFERRED, _SLICE_REQUIRED}
    levels = {annotations[key] for key in keys}
    with suppress(InputError):
        levels.update(each.topology for each in _slice_layers(annotations.get(_SLICE_LAYERS, "[]")))
    return levels


def whole_number(text: str, least: int = 1) -> int:
    if not re.fullmatch(r"\+?[0-9]{1,10}", text.strip()) or not least <= int(text) < 2**31:
        raise InputError(f"{quoted(text)} is not a whole number of at least {least}")
    return int(text)


def positive_seconds(text: str) -> float:
    seconds = parse_duration(text.strip())
    if seconds <= 0:
        raise InputError(f"{quoted(text)} is not above zero")
    return seconds


def mode(text: str) -> Mode:
    if text not in tuple(Mode):
        raise InputError(f"{quoted(text)} is neither Strict nor NonStrict")
    return Mode(text)


def json_names(text: str) -> list[str]:
    try:
        return msgspec.json.decode(text, type=list[str])
    except (msgspec.MsgspecError, UnicodeError) as error:
        raise InputError(f"{quoted(text)} is not a JSON array of names") from error


def _boolean(text: str) -> bool:
    if text not in ("true", "false"):
        raise InputError(f"{quoted(text)} is neither true nor false")
    return text == "true"


def _levels(text: str) -> tuple[str, ...]:
    """Node labels between commas, the widest first."""
    keys = tuple(dict.fromkeys(label_key(each.strip()) for each in text.split(",")))
    limits.TOPOLOGY_KEYS.check(len(keys))
    return keys


def _slice_layers(text: str) -> list[_SliceLayer]:
    limits.ANNOTATION_LENGTH.check(len(text))
    try:
        return msgspec.json.decode(text, type=list[_SliceLayer])
    except (msgspec.MsgspecError, UnicodeError, RecursionError) as error:
        raise InputError(f"{quoted(text)} is not a JSON array of topologies and sizes") from error


def _slices(text: str) -> dict[str, Any]:
    layers = _slice_layers(text)
    if len(layers) != 1:
        return {"problem": unsupported(f"{len(layers)} layers in the annotation {_SLICE_LAYERS}")}
    size, level = whole_number(str(layers[0].size)), label_key(layers[0].topology)
    return {"subgroup_size": size, "subgroup_topology": (level,)}


def _kai_level(text: str, context: _Context) -> tuple[str, ...]:
    return kai_level(text, context.topology)


def _is_setting(key: str) -> bool:
    """Keys that Muster does not know count too, since one may be a misspelt gang key."""
    return key.startswith(PREFIX) and key not in _NOT_SETTINGS


def _gang_ids(text: str, context: _Context) -> tuple[str, ...]:
    """Each name in a JSON array, or between commas, as "namespace/name"."""
    names = json_names(text) if text.lstrip().startswith("[") else text.split(",")
    limits.GANG_GROUP_SIZE.check(len(set(names)))
    parts = (name.strip().split("/", 1) for name in names)
    return tuple(
        sorted({"/".join(map(gang_name, [context.namespace, *each][-2:])) for each in parts})
    )


_READERS: dict[str, tuple[str, Callable[[str, _Context], Any]]] = {
    MIN_MEMBER: ("min_member", lambda text, _: whole_number(text)),
    f"{PREFIX}mode": ("mode", lambda text, _: mode(text)),
    f"{PREFIX}wait-time": ("wait_seconds", lambda text, _: positive_seconds(text)),
    f"{PREFIX}repair-timeout": ("repair_seconds", lambda text, _: positive_seconds(text)),
    _VOLCANO_QUEUE: ("queue", lambda text, _: gang_name(text)),
    QUEUE: ("queue", lambda text, _: gang_name(text)),
    f"{PREFIX}max-runtime": ("max_runtime", lambda text, _: positive_seconds(text)),
    f"{PREFIX}preemptible": ("preemptible", lambda text, _: _boolean(text)),
    # As in Volcano, a malformed value protects, and a PodGroup's "true" exposes no pod.
    VOLCANO_PREEMPTABLE: ("preemptible", lambda text, _: None if text in _GO_TRUE else False),
    f"{PREFIX}required-topology": ("required_topology", lambda text, _: _levels(text)),
    f"{PREFIX}preferred-topology": ("preferred_topology", lambda text, _: _levels(text)),
    f"{PREFIX}subgroup-size": ("subgroup_size", lambda text, _: whole_number(text)),
    f"{PREFIX}subgroup-topology": ("subgroup_topology", lambda text, _: _levels(text)),
    _KUEUE_REQUIRED: ("required_topology", lambda text, _: (label_key(text),)),
    _KUEUE_PREFERRED: ("preferred_topology", lambda text, _: (label_key(text),)),
    _SLICE_SIZE: ("subgroup_size", lambda text, _: whole_number(text)),
    _SLICE_REQUIRED: ("subgroup_topology", lambda text, _: (label_key(text),)),
    _KAI_QUEUE: ("optional_queue", lambda text, _: text or None),
    f"{_KAI_TOPOLOGY}-required-placement": ("required_topology", _kai_level),
    f"{_KAI_TOPOLOGY}-preferred-placement": ("preferred_topology", _kai_level),
    _SEGMENT_SIZE: ("subgroup_size", lambda text, _: whole_number(text)),
    _SEGMENT_REQUIRED: ("subgroup_topology", _kai_level),
    _SEGMENT_PREFERRED: ("preferred_subgroup_topology", _kai_level),
    f"{PREFIX}gang-group": ("gang_group", _gang_ids),
}
_OTHERS_KEYS = frozenset({*_READERS, *_UNSUPPORTED_KEYS, _SLICE_LAYERS, _KAI_TOPOLOGY})


@lru_cache(maxsize=256)
def _read(
    namespace: str, stated: tuple[tuple[str, str], ...], labelled: tuple[str, ...]
) -> GangSpec:
    fields: dict[str, Any] = {}
    for key in labelled:
        if key not in _READERS:
            fields["problem"] = unsupported(f"the label {key}")
        elif key not in dict(stated):
            fields["problem"] = invalid(key, "it must be an annotation, not a label")
    texts = dict(stated)
    context = _Context(namespace, texts.pop(_KAI_TOPOLOGY, ""))
    for key in sorted(texts, key=_is_setting):  # Our own keys win.
        try:
            fields |= _fields(key, texts[key], context)
        except InputError as error:
            fields["problem"] = invalid(key, error)
    for key in texts.keys() & _NEEDS_SIZE.keys() if "subgroup_size" not in fields else ():
        fields.setdefault("problem", invalid(key, f"it needs {_NEEDS_SIZE[key]}"))
    return GangSpec(**fields)


def _fields(key: str, text: str, context: _Context) -> dict[str, Any]:
    if key == _SLICE_LAYERS:
        return _slices(text)
    if key not in _READERS:
        return {"problem": unsupported(f"the annotation {key} (here {quoted(text)})")}
    name, read = _READERS[key]
    return {name: read(text, context)}
