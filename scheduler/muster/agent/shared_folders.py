"""The host's folders that slice containers share with the MPS daemons, and the bound on one."""

import ctypes
import errno
import os
import re
import shutil
from contextlib import suppress
from pathlib import Path

import structlog

from muster.model.errors import InputError, quoted

log = structlog.get_logger()

_OPEN_TO_ALL_USERS = 0o1777
_SELINUX = Path("/sys/fs/selinux")
_CONTAINER_LABEL = b"system_u:object_r:container_file_t:s0"
_MS_NOSUID, _MS_NODEV, _MS_NOEXEC, _MS_REMOUNT = 2, 4, 8, 32


def share(folder: Path) -> None:
    """Make a folder that every container may write, whatever its user and its SELinux level."""
    folder.mkdir(parents=True, exist_ok=True)
    folder.chmod(_OPEN_TO_ALL_USERS)
    if not _SELINUX.exists():
        return
    try:
        os.setxattr(folder, "security.selinux", _CONTAINER_LABEL)
    except OSError as error:
        # Only a policy that lacks this label is excused: a client that is kept out runs uncapped.
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):
            raise
        log.warning("SELinux does not take the label for containers", folder=str(folder))


def mount_shm(folder: Path, size: str) -> None:
    """Give the slices' /dev/shm a tmpfs of its own. One that exists is kept, and resized."""
    if not re.fullmatch("([1-9][0-9]?|100)%|[1-9][0-9]{0,6}[MG]i", size):
        raise InputError(f"--mount-shm is {quoted(size)}, but must be like 50%, 512Mi or 16Gi")
    options = f"size={size.removesuffix('i')}"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        if folder.is_mount():
            _resize(folder, options)
        elif _is_a_containers_shm(folder):
            # Those containers would keep the plain folder, and no longer share one with MPS.
            log.warning("slices use /dev/shm, so it stays unbounded until the agent's next pod")
        else:
            _empty(folder)  # A mount would hide these files, and they would keep their room.
            _mount(folder, 0, options)
            log.info("mounted the slices' /dev/shm", size=size)
    except OSError as error:
        raise InputError(f"cannot mount a tmpfs at {folder}: {error.strerror}") from error


def _resize(folder: Path, options: str) -> None:
    try:
        _mount(folder, _MS_REMOUNT, options)
    except OSError as error:  # Its files take more than the new size, for one.
        log.warning("the slices' /dev/shm keeps its size", error=error.strerror)


def _is_a_containers_shm(folder: Path) -> bool:
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):  # The process has ended, or has no /dev/shm.
            if folder.samefile(process / "root/dev/shm"):
                return True
    return False


def _empty(folder: Path) -> None:
    for path in folder.iterdir():
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)
        else:
            path.unlink()


def _mount(folder: Path, flags: int, options: str) -> None:
    """The system call, since the image need not have a `mount` program."""
    all_flags = ctypes.c_ulong(flags | _MS_NOSUID | _MS_NODEV | _MS_NOEXEC)
    libc = ctypes.CDLL(None, use_errno=True)
    if libc.mount(b"shm", bytes(folder), b"tmpfs", all_flags, options.encode()):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
