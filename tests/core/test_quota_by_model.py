"""Quota by GPU model: what a pod costs, and where a bound on a model lets it go."""

import pytest

from muster.kube.wire.queues import write_quota
from tests.support.core import Core
from tests.support.manifests import node, pod, queue, slice_of, sliced_node

GPU = "nvidia.com/gpu"
H100 = f"{GPU}@H100"
PRODUCT = "nvidia.com/gpu.product"
A = {"labels": {"muster.dev/queue": "a"}}


def of_model(product, name, gpus, gb=None):
    manifest = sliced_node(name, gpus, gb=gb) if gb else node(name, gpus=gpus)
    manifest["metadata"]["labels"][PRODUCT] = product
    return manifest


def used(core, name="a"):
    amounts = write_quota(core.state.views.accounts.used(name))
    return {key.partition("@")[2]: amount for key, amount in amounts.items() if "@" in key}


@pytest.mark.parametrize(
    ("product", "expected"),
    [
        ("NVIDIA-H100-80GB-HBM3", {"H100": "1", "h100-80gb": "1"}),
        ("NVIDIA-A100-SXM4-40GB", {}),
        ("NVIDIA-A10", {"A10": "1"}),
    ],
)
def test_a_pod_counts_toward_each_model_that_is_whole_words_of_its_product(product, expected):
    limit = {f"{GPU}@{model}": 4 for model in ("H100", "h100-80gb", "A10")}
    core = Core(of_model(product, "n1", 1), queue("a", limit=limit), pod("p", 1, **A))
    assert used(core) == expected


def test_charges_follow_the_named_models_and_the_label():
    core = Core(of_model("H100", "n1", 1, gb=80), queue("a"), pod("p", requests=slice_of(20), **A))
    assert used(core) == {}
    core.add(queue("b", guarantee={H100: "0.5"}, reclaim="FairShare"))
    assert core.state.views.accounts.tree.queues["b"].takes_fair_share
    assert used(core) == {"H100": "0.25"}
    assert all(H100 not in past for past in core.state.views.usage_history().values())
    core.patch("Node", "n1", {"metadata": {"labels": {PRODUCT: "T4"}}})
    assert used(core) == {}
