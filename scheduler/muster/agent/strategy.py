"""The ways of telling a container runtime which cards a container gets."""

from enum import StrEnum


class DeviceListStrategy(StrEnum):
    """The names are those of NVIDIA's device plugin."""

    ENVVAR = "envvar"
    VOLUME_MOUNTS = "volume-mounts"
    CDI_CRI = "cdi-cri"
    CDI_ANNOTATIONS = "cdi-annotations"

    @property
    def uses_cdi(self) -> bool:
        return self in (self.CDI_CRI, self.CDI_ANNOTATIONS)
