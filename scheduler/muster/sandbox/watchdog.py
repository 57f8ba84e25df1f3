"""A script that cleans up after a `Workspace` whose owner died without doing so.

The script leads the workspace's process group. Its stdin is a pipe from the owner, which the kernel
closes however the owner ends, SIGKILL included.
"""

import os
import shutil
import signal
import sys


def main(directory: str) -> None:
    for ignored in (signal.SIGHUP, signal.SIGINT, signal.SIGTERM):
        signal.signal(ignored, signal.SIG_IGN)
    sys.stdin.buffer.read()

    # A leader cannot leave its group, and one process must outlive the group to delete its files.
    group = os.getpgrp()
    if os.fork():
        os.wait()
    else:
        os.setsid()
        os.killpg(group, signal.SIGKILL)
        shutil.rmtree(directory, ignore_errors=True)


if __name__ == "__main__":
    main(sys.argv[1])
