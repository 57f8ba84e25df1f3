"""The names of GPU slices. One gb is 1000 MiB, so that an 80 GB card holds eight 10gb slices."""

import re
from collections.abc import Mapping
from functools import lru_cache
from typing import NamedTuple, TypeAlias

from muster.model.errors import InputError, quoted
from muster.model.resources import Resources

MIB_PER_GB = 1000
# Between a card's id and the rest of the id of a device that stands for a part of it.
REPLICA_SEPARATOR = "::"

_SLICE = re.compile(r"nvidia\.com/gpu-([1-9][0-9]{0,8})gb")
_MEANT_AS_SLICE = re.compile(r"nvidia\.com/gpu-(?:[-0-9.]+|[-0-9.]*[gm]i?b?)", re.IGNORECASE)


class ProfileName(NamedTuple):
    """A size of slice. Profiles are ordered by size."""

    memory_gb: int

    def __str__(self) -> str:
        return f"{self.memory_gb}gb"

    @property
    def resource_name(self) -> str:
        return f"nvidia.com/gpu-{self}"


# How many slices there are of each size. No count is zero.
Geometry: TypeAlias = Mapping[ProfileName, int]


@lru_cache(maxsize=1024)
def extract_profile_name(resource: str) -> ProfileName | None:
    """The size that a resource stands for, or None if it is not a slice."""
    match = _SLICE.fullmatch(resource)
    return ProfileName(int(match[1])) if match else None


def check_slice_name(resource: str) -> None:
    if _MEANT_AS_SLICE.fullmatch(resource) and not extract_profile_name(resource):
        raise InputError(
            f"{quoted(resource)} is not a slice: write nvidia.com/gpu-<N>gb, with a whole N of at "
            "least 1"
        )


def requested_profiles(requests: Resources) -> dict[ProfileName, int]:
    return {
        profile: count
        for name, count in requests.items()
        if (profile := extract_profile_name(name))
    }


def as_resources(geometry: Geometry) -> dict[str, int]:
    return {profile.resource_name: count for profile, count in geometry.items()}


def memory_of(geometry: Geometry) -> int:
    return sum(profile.memory_gb * count for profile, count in geometry.items())


def extract_gpu_id(device_id: str) -> str:
    return device_id.partition(REPLICA_SEPARATOR)[0]
