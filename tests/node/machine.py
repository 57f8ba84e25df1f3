"""One real node: containerd, a kubelet and the agent, with pods that say what they were given."""

import hashlib
import io
import json
import os
import re
import shutil
import subprocess
import sys
import tarfile
from collections import Counter
from contextlib import suppress
from pathlib import Path

import yaml

from muster.agent import cdi
from muster.sandbox.binaries import find_binary
from tests.node.isolate import NODE_ADDRESS
from tests.node.programs import HAS_OVERLAYS, IMAGE_TOOLS, MPS, SEARCH_PATH
from tests.support.command import ROOT
from tests.support.service import MUSTER

NODE = "n1"
CARDS_GB = (40, 40, 40, 40)
IMAGE = "muster.test/busybox:1"
LOG_TAIL = 10_000

_SOCKET = "/run/containerd/containerd.sock"
_SNAPSHOTTER = "overlayfs" if HAS_OVERLAYS else "native"
_CONTAINERD = f"""
version = 2
disabled_plugins = ["io.containerd.internal.v1.opt"]
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "{IMAGE}"
restrict_oom_score_adj = true
disable_apparmor = true
enable_cdi = true
cdi_spec_dirs = ["{cdi.HOST_FOLDER}"]
disable_hugetlb_controller = true
containerd.snapshotter = "{_SNAPSHOTTER}"
cni.conf_dir = "/run/cni"
cni.bin_dir = "{IMAGE_TOOLS}/usr/lib/cni"
"""
_POD_NETWORK = {
    "cniVersion": "1.0.0",
    "name": "pods",
    "plugins": [
        {
            "type": "ptp",
            "ipam": {
                "type": "host-local",
                "subnet": "10.98.0.0/24",
                "routes": [{"dst": "0.0.0.0/0"}],
            },
        }
    ],
}
_API_SERVICE_ADDRESS = "10.96.0.1"
_KUBELET = {
    "apiVersion": "kubelet.config.k8s.io/v1beta1",
    "kind": "KubeletConfiguration",
    "containerRuntimeEndpoint": f"unix://{_SOCKET}",
    "cgroupDriver": "cgroupfs",
    "cgroupsPerQOS": False,
    "enforceNodeAllocatable": [],
    "failSwapOn": False,
    "makeIPTablesUtilChains": False,
    "localStorageCapacityIsolation": False,
    "imageGCHighThresholdPercent": 100,
    "evictionHard": {"memory.available": "1Ki"},
    "enableServer": False,
    "healthzPort": 0,
    "resolvConf": "",
    "volumePluginDir": "/run/volume-plugins",
    "nodeStatusUpdateFrequency": "1s",
}


class Machine:
    def __init__(self, plane):
        self._plane = plane
        self._workspace = plane.workspace
        path = f"{SEARCH_PATH}:{ROOT}/tests/support/bin:{os.environ['PATH']}"
        self._environment = os.environ | {"PATH": path}
        self.reports = plane.workspace.directory / "reports"
        self.reports.mkdir()
        self.reports.chmod(0o777)
        Path("/var/lib/kubelet/device-plugins").mkdir(parents=True)
        cdi.HOST_FOLDER.mkdir()
        self._start_containerd()
        self.start_kubelet()
        self.agent = None

    @property
    def programs(self):
        return [each for each in (self.kubelet, self.agent) if each]

    def load_image(self, archive):
        ctr = [_tool("ctr"), "--namespace=k8s.io", "--connect-timeout=60s"]
        command = [*ctr, "images", "import", f"--snapshotter={_SNAPSHOTTER}", archive]
        subprocess.run(command, check=True)

    def start_pod_network(self):
        """Gives pods addresses, and plays kube-proxy's part for the API server's Service."""
        Path("/run/cni/pods.conflist").write_text(json.dumps(_POD_NETWORK))
        address = f"{_API_SERVICE_ADDRESS}/32"
        subprocess.run([_tool("busybox"), "ip", "address", "add", address, "dev", "lo"], check=True)
        relay = ("-m", "tests.node.relay", _API_SERVICE_ADDRESS, str(self._plane.port))
        self._start(sys.executable, *relay)

    def start_kubelet(self):
        config = self._write("kubelet.yaml", yaml.safe_dump(_KUBELET).encode())
        self.kubelet = self._start(
            find_binary("kubelet"),
            f"--config={config}",
            f"--kubeconfig={self._plane.kubeconfig}",
            f"--hostname-override={NODE}",
            f"--node-ip={NODE_ADDRESS}",
            "--node-labels=muster.dev/gpu-slicing=mps",
        )

    def start_agent(self, *flags):
        self.agent = self._start(
            MUSTER,
            "agent",
            f"--node-name={NODE}",
            f"--kubeconfig={self._plane.kubeconfig}",
            f"--pretend-gpus={','.join(map(str, CARDS_GB))}",
            *flags,
        )

    def start_agent_with_mps(self, strategy="envvar", driver=None):
        """With a `driver`, the daemons are NVIDIA's own of that version, and not a stand-in."""
        command = ("-m", "tests.node.agent_with_mps", self._plane.kubeconfig, strategy)
        first = f"{MPS[driver]}/usr/bin:" if driver else ""
        self.agent = self._start(sys.executable, *command, PATH=first + self._environment["PATH"])

    def stop_agent(self):
        if self.agent:
            self.agent.kill()
        self.agent = None

    def registrations(self):
        """How often the present agent has registered each resource."""
        return Counter(re.findall(r'"resource":"([^"]+)".*"event":"registered"', self.agent.log))

    def runs_of(self, pod, container):
        """The card and the cap that a container saw, each time it started."""
        report = self.reports / f"{pod['metadata']['uid']}.{container}"
        lines = report.read_text().splitlines() if report.exists() else []
        return [tuple(line.split("|")) for line in lines]

    def processes_of(self, container_id):
        with suppress(OSError):  # The cgroup goes with the container.
            return Path(f"/sys/fs/cgroup/memory/k8s.io/{container_id}/tasks").read_text().split()
        return []

    def _start_containerd(self):
        config = self._write("containerd.toml", _CONTAINERD.encode())
        self._start(_tool("containerd"), f"--config={config}")
        self.load_image(self._write("image.tar", _image()))

    def _start(self, program, *arguments, **variables):
        environment = self._environment | variables
        return self._workspace.start(Path(program).name, [program, *arguments], environment)

    def _write(self, name, content):
        path = self._workspace.directory / name
        path.write_bytes(content)
        return path


def _tool(name):
    return shutil.which(name, path=SEARCH_PATH)


def _image():
    """Busybox alone, in the form that `docker save` writes. It also serves as the pause image."""
    layer = _tar({"busybox": Path(_tool("busybox")).read_bytes()})
    config = {
        "architecture": "amd64",
        "os": "linux",
        "config": {"Entrypoint": ["/busybox", "sleep", "3600"]},
        "rootfs": {"type": "layers", "diff_ids": [f"sha256:{hashlib.sha256(layer).hexdigest()}"]},
    }
    manifest = [{"Config": "config.json", "RepoTags": [IMAGE], "Layers": ["layer.tar"]}]
    documents = {"config.json": config, "manifest.json": manifest}
    files = {name: json.dumps(document).encode() for name, document in documents.items()}
    return _tar(files | {"layer.tar": layer})


def _tar(files):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        for name, content in files.items():
            entry = tarfile.TarInfo(name)
            entry.size, entry.mode = len(content), 0o755
            archive.addfile(entry, io.BytesIO(content))
    return buffer.getvalue()
