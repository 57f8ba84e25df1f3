"""`muster agent` with input that it cannot use."""

import pytest

from tests.support.command import complaint, muster


@pytest.mark.parametrize(
    ("arguments", "culprit"),
    [
        ([], "--node-name"),
        (["--node-name=a&b"], "is not a node's name"),
        (["--node-name=n1", "--pretend-gpus=80,0"], "--pretend-gpus"),
        (["--mps-daemons", "--pretend-gpus=80"], "only one"),
        (["--mount-shm=0%"], "must be like 50%"),
        (["--node-name=n1", "--pretend-gpus=80", "--kubeconfig=missing"], "kubeconfig missing"),
    ],
)
def test_bad_input_is_named_in_one_line(arguments, culprit, tmp_path):
    result = muster("agent", f"--kubelet-dir={tmp_path}", *arguments, env={"NODE_NAME": ""})
    assert culprit in complaint(result)
