import itertools
import os

import pytest

from tests.cluster.control_plane import control_plane
from tests.cluster.release import RACK, ZONE, Release
from tests.cluster.stand_ins.kubelet import Kubelet
from tests.cluster.stand_ins.leader_worker_sets import LeaderWorkerSets
from tests.cluster.stand_ins.network import Network, ip

_numbers = itertools.count()


@pytest.fixture(scope="session")
def isolated():
    """Whether `make cluster` has given the tests a network of their own."""
    if found := os.environ.get("CLUSTER_ISOLATED") == "1":
        ip("link set lo up")
    return found


@pytest.fixture(scope="session")
def network(isolated):
    if not isolated:
        stop = pytest.fail if os.environ.get("CI") else pytest.skip
        stop("pods need `make cluster`, on a system that allows user namespaces")
    return Network()


@pytest.fixture(scope="session")
def cluster(isolated, tmp_path_factory):
    """Two nodes without GPUs, and two zones of four racks of two nodes with four GPUs each."""
    folder = tmp_path_factory.mktemp("cluster")
    with control_plane(folder) as kubernetes:
        for number in range(2):
            _add_node(kubernetes, f"plain-{number}", {})
        for zone, rack, number in itertools.product("ab", "1234", "12"):
            labels = {ZONE: zone, RACK: zone + rack}
            devices = {"nvidia.com/gpu": "4", "rdma/hca": "4"}
            _add_node(kubernetes, f"gpu-{zone}{rack}-{number}", labels, devices)
        kubelet = Kubelet(kubernetes, folder)
        groups = LeaderWorkerSets(kubernetes, kubelet.pods)
        groups.start()
        yield kubernetes, folder / "kubeconfig", kubelet, groups
        groups.stopping.set()
        groups.join()


@pytest.fixture
def release(cluster):
    """Its pods are scheduled, and not started."""
    release = Release(*cluster, f"space-{next(_numbers)}")
    yield release
    print(release.describe())  # pytest shows it if the test fails
    release.helm("uninstall", release.name, "--ignore-not-found")
    release.groups.refusal = None


def _add_node(kubernetes, name, labels, devices=None):
    taints = [{"key": "nvidia.com/gpu", "effect": "NoSchedule"}] if devices else []
    capacity = {"cpu": "64", "memory": "512Gi", "ephemeral-storage": "100Gi", "pods": "110"} | (
        devices or {}
    )
    node = {
        "metadata": {"name": name, "labels": labels | {"kubernetes.io/hostname": name}},
        "spec": {"taints": taints},
        "status": {"capacity": capacity},
    }
    kubernetes.create("nodes", None, node)
