"""The agent's CDI spec, made from that of NVIDIA's toolkit."""

import json

import pytest

from muster.agent.cdi import CdiSpec
from muster.agent.hardware import HardwareError
from tests.support.toolkit import SHARED_NODES, write_management_spec

MINORS = {"GPU-a": 1, "GPU-b": 0}


def written(folder):
    return json.loads((folder / "muster.dev-gpu.json").read_text())


def paths(holder):
    return [node["path"] for node in holder["containerEdits"]["deviceNodes"]]


def test_each_card_gets_its_own_node_and_all_get_the_driver(tmp_path):
    driver = {
        "mounts": [{"hostPath": "/run/nvidia/driver/libcuda.so", "containerPath": "/libcuda.so"}],
        "hooks": [{"hookName": "createContainer", "path": "/usr/local/nvidia/nvidia-cdi-hook"}],
    }
    write_management_spec(tmp_path, 3, env=["NVIDIA_VISIBLE_DEVICES=all", "A=b"], **driver)
    assert CdiSpec(tmp_path).write(MINORS | {"GPU-without-a-node": 9}) == {"GPU-a", "GPU-b"}
    spec = written(tmp_path)
    assert (spec["cdiVersion"], spec["kind"]) == ("0.5.0", "muster.dev/gpu")
    assert {each["name"]: paths(each) for each in spec["devices"]} == {
        "GPU-a": ["/dev/nvidia1"],
        "GPU-b": ["/dev/nvidia0"],
    }
    assert spec["containerEdits"] == driver | {
        "env": ["A=b", "NVIDIA_VISIBLE_DEVICES=void"],
        "deviceNodes": [{"path": path, "hostPath": "/dev/null"} for path in SHARED_NODES],
    }


def test_the_spec_of_a_toolkit_on_the_host_serves_unless_the_operator_has_one(tmp_path):
    cards = {"deviceNodes": [{"path": "/dev/nvidia0"}, {"path": "/dev/nvidia1"}]}
    hosts = {
        "cdiVersion": "0.7.0",
        "kind": "nvidia.com/gpu",
        "devices": [{"name": "all", "containerEdits": cards}],
        "containerEdits": {"deviceNodes": [{"path": "/dev/nvidiactl"}]},
    }
    (tmp_path / "nvidia.json").write_text(json.dumps(hosts))
    spec = CdiSpec(tmp_path)
    spec.write(MINORS)
    assert (written(tmp_path)["cdiVersion"], paths(written(tmp_path))) == (
        "0.7.0",
        ["/dev/nvidiactl"],
    )
    write_management_spec(tmp_path, 2)
    spec.write(MINORS)
    assert paths(written(tmp_path)) == SHARED_NODES


def test_the_file_is_replaced_whole_and_only_when_it_differs(tmp_path):
    source, own = write_management_spec(tmp_path, 2), tmp_path / "muster.dev-gpu.json"
    own.write_text("left by an earlier agent")
    with own.open() as being_read:
        spec = CdiSpec(tmp_path)
        spec.write(MINORS)
        assert being_read.read() == "left by an earlier agent"
    first, inode = written(tmp_path), own.stat().st_ino
    CdiSpec(tmp_path).write(MINORS)
    assert own.stat().st_ino == inode

    source.unlink()  # As while the toolkit's pod restarts.
    own.unlink()
    spec.write(MINORS)
    assert (written(tmp_path), list(tmp_path.iterdir())) == (first, [own])


@pytest.mark.parametrize(
    "text",
    [
        "",
        "kind: [nvidia.com/gpu",
        "kind: nvidia.com/gpu",
        "{cdiVersion: 0.5.0, kind: nvidia.com/gpu, devices: []}",
        "{cdiVersion: 0.5.0, kind: nvidia.com/gpu, devices: [], containerEdits: {env: 7}}",
    ],
)
def test_an_unusable_spec_is_passed_over(tmp_path, text):
    (tmp_path / "other.yaml").write_text(text)
    with pytest.raises(HardwareError, match="has no readable CDI spec"):
        CdiSpec(tmp_path).write(MINORS)
    write_management_spec(tmp_path, 2)
    assert CdiSpec(tmp_path).write(MINORS) == MINORS.keys()


def test_no_card_in_the_source_and_a_file_that_cannot_be_written_are_named(tmp_path):
    write_management_spec(tmp_path, 1)
    with pytest.raises(HardwareError, match="the device node of no card"):
        CdiSpec(tmp_path).write({"GPU-a": 5})
    (tmp_path / "muster.dev-gpu.json").mkdir()
    with pytest.raises(HardwareError, match=r"cannot write .*muster.dev-gpu.json: Is a directory"):
        CdiSpec(tmp_path).write(MINORS)
