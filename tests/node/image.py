"""Builds the real Containerfile with buildah, on a base of the machine's own distribution.

No image registry is needed. pip inside the build is given this machine's index and authorities.
"""

import json
import os
import ssl
import subprocess
import sys

from tests.node.programs import BASE_FILES, HAS_OVERLAYS, IMAGE_TOOLS
from tests.support.command import ROOT

REPOSITORY = "muster.test/muster"
TAG = "built"


def build_image(scratch):
    """Returns the image's file, in the form that `docker save` writes.

    It mounts over the machine's files, so call it only in a mount namespace of your own.
    """
    archive, pip, policy = scratch / "image.tar", scratch / "pip.conf", scratch / "policy.json"
    pip.write_text(f"[global]\ncert = /etc/authorities.pem\n{_index_setting()}")
    # Only the base that is made below can be used.
    local = {"containers-storage": {"": [{"type": "insecureAcceptAnything"}]}}
    policy.write_text(json.dumps({"default": [{"type": "reject"}], "transports": local}))
    environment = os.environ | {"TMPDIR": str(scratch)}
    # It starts itself again with an empty environment, so LD_LIBRARY_PATH would not do.
    libraries = scratch / "ld.so.cache"
    folders = IMAGE_TOOLS.glob("**/lib/*-linux-gnu")
    subprocess.run(["/sbin/ldconfig", "-X", "-C", libraries, *folders], check=True)
    subprocess.run(["mount", "--no-mtab", "--bind", libraries, "/etc/ld.so.cache"], check=True)
    # It keeps a cache here whatever its --root, and overlays work on a tmpfs whatever the disk is.
    subprocess.run(["mount", "--no-mtab", "-t", "tmpfs", "tmpfs", "/var/lib"], check=True)
    driver = "overlay" if HAS_OVERLAYS else "vfs"
    storage = ["--root=/var/lib/images", "--runroot=/var/lib/run", f"--storage-driver={driver}"]

    def buildah(*arguments):
        command = [IMAGE_TOOLS / "usr/bin/buildah", *storage, *arguments]
        done = subprocess.run(command, env=environment, capture_output=True, text=True)
        if done.returncode:
            sys.exit(f"buildah {arguments[0]} failed:\n{done.stdout}{done.stderr}")

    trust = f"--signature-policy={policy}"
    buildah("from", trust, "--name=base", "scratch")
    buildah("copy", "base", BASE_FILES, "/")
    buildah("config", "--env=PATH=/usr/bin:/bin", "base")
    buildah("commit", trust, "--rm", "base", "localhost/base")
    buildah(
        "build",
        trust,
        "--isolation=chroot",
        "--pull-never",
        "--build-arg=BASE_IMAGE=localhost/base",
        f"--volume={pip}:/etc/pip.conf:ro",
        f"--volume={ssl.get_default_verify_paths().cafile}:/etc/authorities.pem:ro",
        f"--tag=docker-archive:{archive}:{REPOSITORY}:{TAG}",
        f"--file={ROOT}/Containerfile",
        ROOT,
    )
    return archive


def _index_setting():
    ask = [sys.executable, "-m", "pip", "config", "get", "global.index-url"]
    configured = subprocess.run(ask, capture_output=True, text=True).stdout.strip()
    url = os.environ.get("PIP_INDEX_URL", configured)
    return f"index-url = {url}\n" if url else ""
