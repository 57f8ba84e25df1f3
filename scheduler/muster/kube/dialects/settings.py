"""The `muster.dev/` keys, which work on the pods and PodGroups of every dialect."""

import re
from collections.abc import Callable
from datetime import datetime
from functools import lru_cache
from typing import Any

import msgspec

from muster.model import limits
from muster.model.causes import Cause, Reason
from muster.model.durations import parse_duration
from muster.model.errors import InputError, quoted
from muster.model.gangs import GangSpec, Mode
from muster.model.placements import CARDS, PLACEMENT, TRACE_ID
from muster.model.wire import Metadata, seconds_of, timestamp

PREFIX = "muster.dev/"
POD_GROUP = "muster.dev/pod-group"
QUEUE = "muster.dev/queue"
ADMITTED = "muster.dev/admitted"
SIMULATED_RUNTIME = "muster.dev/simulated-runtime"

_NOT_SETTINGS = frozenset({POD_GROUP, ADMITTED, SIMULATED_RUNTIME, CARDS, PLACEMENT, TRACE_ID})
# Other systems' gang keys. A pod with one stays pending, since Muster cannot honour them.
_UNSUPPORTED_KEYS = frozenset(
    {
        "gang.scheduling.koordinator.sh/network-topology-spec",
        "kueue.x-k8s.io/podset-slice-required-topology",
        "kueue.x-k8s.io/podset-slice-required-topology-constraints",
        "pod-group-name",
        "scheduling.volcano.sh/group-min-member",
    }
)
_VOLCANO_QUEUE = "scheduling.volcano.sh/queue-name"
_KUEUE_REQUIRED = "kueue.x-k8s.io/podset-required-topology"
_KUEUE_PREFERRED = "kueue.x-k8s.io/podset-preferred-topology"
_LABEL = re.compile(r"([a-z0-9][-a-z0-9.]{0,252}/)?[A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?")
_NAME = re.compile(r"[A-Za-z0-9]([-A-Za-z0-9_.]{0,251}[A-Za-z0-9])?")


def read_settings(metadata: Metadata) -> GangSpec:
    stated = tuple(
        (key, value)
        for key, value in metadata.annotations.items()
        if (_is_setting(key) or key in _UNSUPPORTED_KEYS or key in _READERS)
        and (key, value) != (_VOLCANO_QUEUE, "default")
    )
    if QUEUE in metadata.labels and QUEUE not in metadata.annotations:
        stated += ((QUEUE, metadata.labels[QUEUE]),)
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


def _is_setting(key: str) -> bool:
    """Keys that Muster does not know count too, since one may be a misspelt gang key."""
    return key.startswith(PREFIX) and key not in _NOT_SETTINGS


def _gang_ids(text: str, namespace: str) -> tuple[str, ...]:
    """Each name in a JSON array, or between commas, as "namespace/name"."""
    names = json_names(text) if text.lstrip().startswith("[") else text.split(",")
    limits.GANG_GROUP_SIZE.check(len(set(names)))
    parts = (name.strip().split("/", 1) for name in names)
    return tuple(sorted({"/".join(map(gang_name, [namespace, *each][-2:])) for each in parts}))


_READERS: dict[str, tuple[str, Callable[[str, str], Any]]] = {
    f"{PREFIX}min-member": ("min_member", lambda text, _: whole_number(text)),
    f"{PREFIX}mode": ("mode", lambda text, _: mode(text)),
    f"{PREFIX}wait-time": ("wait_seconds", lambda text, _: positive_seconds(text)),
    f"{PREFIX}repair-timeout": ("repair_seconds", lambda text, _: positive_seconds(text)),
    _VOLCANO_QUEUE: ("queue", lambda text, _: gang_name(text)),
    QUEUE: ("queue", lambda text, _: gang_name(text)),
    f"{PREFIX}max-runtime": ("max_runtime", lambda text, _: positive_seconds(text)),
    f"{PREFIX}preemptible": ("preemptible", lambda text, _: _boolean(text)),
    f"{PREFIX}required-topology": ("required_topology", lambda text, _: _levels(text)),
    f"{PREFIX}preferred-topology": ("preferred_topology", lambda text, _: _levels(text)),
    f"{PREFIX}subgroup-size": ("subgroup_size", lambda text, _: whole_number(text)),
    f"{PREFIX}subgroup-topology": ("subgroup_topology", lambda text, _: _levels(text)),
    _KUEUE_REQUIRED: ("required_topology", lambda text, _: (label_key(text),)),
    _KUEUE_PREFERRED: ("preferred_topology", lambda text, _: (label_key(text),)),
    f"{PREFIX}gang-group": ("gang_group", _gang_ids),
}


@lru_cache(maxsize=1024)
def _read(
    namespace: str, stated: tuple[tuple[str, str], ...], labelled: tuple[str, ...]
) -> GangSpec:
    fields: dict[str, Any] = {}
    for key in labelled:
        if key not in _READERS:
            fields["problem"] = unsupported(f"the label {key}")
        elif key not in dict(stated):
            fields["problem"] = invalid(key, "it must be an annotation, not a label")
    for key, text in sorted(stated, key=lambda each: _is_setting(each[0])):  # Our own keys win.
        if key not in _READERS:
            fields["problem"] = unsupported(f"the annotation {key} (here {quoted(text)})")
            continue
        name, read = _READERS[key]
        try:
            fields[name] = read(text, namespace)
        except InputError as error:
            fields["problem"] = invalid(key, error)
    return GangSpec(**fields)
