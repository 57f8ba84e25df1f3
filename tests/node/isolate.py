"""Runs this folder's tests inside namespaces, where a kubelet cannot touch the machine.

It starts itself twice. The first copy makes a cgroup below the caller's, and removes it afterwards.
The second has every namespace to itself, so its mounts and processes all end with it.
With `--check`, it only says whether this machine can run the tests. With `--without-image`, it
neither builds the image nor runs the test that installs it. Other arguments go to pytest.
"""

import os
import platform
import secrets
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

from muster.sandbox.binaries import find_binary
from tests.node.image import build_image
from tests.node.programs import (
    BASE_FILES,
    CONTAINERD,
    IMAGE_TOOLS,
    MPS,
    RUNTIME,
    SEARCH_PATH,
    fetch,
)

ISOLATED = "MUSTER_TEST_ISOLATED"
BUILT_IMAGE = "MUSTER_TEST_IMAGE"
NODE_ADDRESS = "10.99.0.1"

_WITHOUT_IMAGE = "--without-image"
_CGROUPS = Path("/sys/fs/cgroup")
_COVERED = ("/run", "/var/lib", "/var/log")
_OUTER = ["unshare", "--mount", "--cgroup", "--propagation=private"]
_INNER = [*_OUTER, "--net", "--pid", "--uts", "--ipc", "--fork", "--kill-child", "--mount-proc"]
_ITSELF = [sys.executable, "-m", "tests.node.isolate"]
# The kubelet sets these unless they have its values already, and no namespace covers them.
_TUNABLES = {
    "vm/overcommit_memory": 1,
    "vm/panic_on_oom": 0,
    "kernel/panic": 10,
    "kernel/panic_on_oops": 1,
    "kernel/keys/root_maxkeys": 1_000_000,
    "kernel/keys/root_maxbytes": 25_000_000,
}


def obstacle():
    if (platform.system(), platform.machine()) != ("Linux", "x86_64"):
        return "it needs Linux on x86-64"
    if os.geteuid() != 0:
        return "it needs root"
    for tool in ("apt-get", "dpkg", "mount", "unshare"):
        if not shutil.which(tool):
            return f"it needs {tool}"
    if "memory" not in hierarchies():
        return "it needs cgroup v1"
    if not os.access("/dev/kmsg", os.R_OK):
        return "the kubelet needs /dev/kmsg"
    for needed in (Path(__file__), Path(sys.executable), RUNTIME):
        if any(map(needed.resolve().is_relative_to, _COVERED)):
            return f"its own mounts would hide {needed}"
    trial = f"mount -t cgroup -o memory cgroup {_CGROUPS} && test -w {_CGROUPS}"
    if subprocess.run([*_INNER, "sh", "-c", trial], capture_output=True).returncode:
        return "it needs the right to make namespaces and mount cgroups"
    return None


def hierarchies():
    lines = Path("/proc/self/cgroup").read_text().splitlines()
    return [controllers for line in lines if (controllers := line.split(":")[1])]


def mount(*arguments):
    subprocess.run(["mount", "--no-mtab", *arguments], check=True)


def mount_cgroups():
    """Mounted afresh, each hierarchy has this namespace's cgroup as its root."""
    mount("-t", "tmpfs", "tmpfs", _CGROUPS)
    roots = []
    for controllers in hierarchies():
        roots.append(_CGROUPS / controllers.removeprefix("name="))
        roots[-1].mkdir()
        options = f"none,{controllers}" if controllers.startswith("name=") else controllers
        mount("-t", "cgroup", "-o", options, "cgroup", roots[-1])
    return roots


def with_image(arguments):
    """The build comes first, since it needs the network, which the tests do not have."""
    if _WITHOUT_IMAGE in arguments:
        return in_own_cgroup([each for each in arguments if each != _WITHOUT_IMAGE])
    with tempfile.TemporaryDirectory(dir=RUNTIME.parent) as scratch:
        print("Building the Containerfile", file=sys.stderr)
        os.environ[BUILT_IMAGE] = str(build_image(Path(scratch)))
        return in_own_cgroup(arguments)


def in_own_cgroup(arguments):
    name = f"muster-test-{secrets.token_hex(4)}"
    groups = [root / name for root in mount_cgroups()]

    def join():
        for group in groups:
            (group / "cgroup.procs").write_text("0")

    try:
        for group in groups:
            group.mkdir()
            for setting in ("cpuset.cpus", "cpuset.mems"):
                if (group / setting).exists():
                    (group / setting).write_text((group.parent / setting).read_text())
        tests = subprocess.Popen([*_INNER, *_ITSELF, "--inner", *arguments], preexec_fn=join)
        for number in (signal.SIGHUP, signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda *_: tests.kill())
        return tests.wait()
    finally:
        for group in groups:
            remove_cgroup(group)


def remove_cgroup(group):
    for folder, _, _ in os.walk(group, topdown=False):
        while Path(folder, "tasks").read_text():  # The kernel has killed them, but they take time.
            os.sched_yield()
        Path(folder).rmdir()


def in_own_namespaces(arguments):
    mount_cgroups()
    for folder in _COVERED:
        mount("-t", "tmpfs", "tmpfs", folder)
    # As under systemd, so that a pod can mount there. The new tmpfs has no peer on the machine.
    mount("--make-shared", "/run")
    for name, value in _TUNABLES.items():
        stand_in = Path("/run", name.replace("/", "."))
        stand_in.write_text(f"{value}\n")
        mount("--bind", stand_in, f"/proc/sys/{name}")
    ip = [shutil.which("busybox", path=SEARCH_PATH), "ip"]
    subprocess.run([*ip, "link", "set", "lo", "up"], check=True)
    subprocess.run([*ip, "address", "add", f"{NODE_ADDRESS}/32", "dev", "lo"], check=True)
    environment = os.environ | {ISOLATED: "1", "TMPDIR": "/run"}
    command = [sys.executable, "-m", "pytest", Path(__file__).parent, *arguments]
    tests = subprocess.Popen(command, env=environment)
    while True:  # As process 1, this inherits every orphan.
        pid, status = os.wait()
        if pid == tests.pid:
            return os.waitstatus_to_exitcode(status)


def main(arguments):
    match arguments:
        case ["--outer", *rest]:
            return with_image(rest)
        case ["--inner", *rest] if os.getpid() == 1:
            return in_own_namespaces(rest)
    if reason := obstacle():
        return f"This machine cannot run a real kubelet: {reason}."
    if arguments != ["--check"]:
        for_image = () if _WITHOUT_IMAGE in arguments else (IMAGE_TOOLS, BASE_FILES)
        fetch(RUNTIME, CONTAINERD, *MPS.values(), *for_image)
        for name in ("etcd", "kubelet", "helm"):
            find_binary(name)
        os.execvp(_OUTER[0], [*_OUTER, *_ITSELF, "--outer", *arguments])
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
