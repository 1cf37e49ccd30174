"""`make test-cluster`: the real image on a real kubelet, scaled down. See docs/development/cluster-tests.md."""

import os
import re
import subprocess
import sys

import cluster
import images
import pytest
from machine import until
from tenant import SCHEMAS, Tenant, install_schema, kubectl


@pytest.fixture(scope="session")
def node():
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("HPURUN_") and "_TEST_" not in name]:
            patch.delenv(name)
        # First on PATH, this kubectl is also the one that hpurun finds. Any other would have nowhere to go.
        patch.setenv("PATH", f"{cluster.BIN}:{os.environ['PATH']}")
        patch.setenv("KUBECONFIG", str(cluster.STATE / "kubeconfig"))
        if os.environ.get("HPURUN_TEST_CLUSTER_IS_UP"):
            yield
            return
        command = [sys.executable, cluster.__file__]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        with subprocess.Popen(command, start_new_session=True, **pipes) as keeper:
            assert keeper.stdout.readline() == b"ready\n", f"no cluster; its logs are in {cluster.STATE}"
            yield
        assert keeper.returncode == 0, "the machine's settings were not all restored"


@pytest.fixture(scope="session")
def built():
    images.build()


@pytest.fixture(scope="session")
def loaded(built, node):
    images.load([cluster.BIN / "ctr", "--namespace", "k8s.io", "images", "import", "-"])
    install_schema(SCHEMAS[-1])


@pytest.fixture
def demo(loaded, request, tmp_path):
    """The user demo, with a namespace, a home and a site profile that no other test shares."""
    stem = re.sub("[^a-z0-9]+", "-", request.node.name.lower())[5:45]
    tenant = Tenant(f"{stem}-{os.urandom(3).hex()}", tmp_path)
    yield tenant
    # pytest shows this only if the test failed.
    print(tenant.kubectl("get", "pods,jobs,events", "-o", "wide"))
    for pod in tenant.kubectl("get", "pods", "-o", "name").split():
        print(f"--- {pod}\n{tenant.kubectl('logs', '--tail=60', pod, check=False)}")
    tenant.kubectl("delete", "mpijobs,jobs", "--all", "--wait=false")

    def emptied():
        tenant.kubectl("delete", "pods", "--all", "--grace-period=1", "--wait=false", check=False)
        return not tenant.get("pods")["items"]

    until(emptied, "the test's Pods to go")
    kubectl("delete", "namespace", tenant.namespace, "--wait=false")
