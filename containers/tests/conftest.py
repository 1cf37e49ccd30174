"""`make test-cluster`: the real image on a real kubelet, scaled down. See docs/development/cluster-tests.md."""

import contextlib
import fcntl
import os
import re
import shutil
import subprocess
import sys

import cluster
import images
import pytest
from machine import until
from operator_stand_in import Operator
from tenant import CACHE, SCHEMAS, Tenant, install_schema, kubectl

FAILED = pytest.StashKey[bool]()


@contextlib.contextmanager
def running_cluster():
    if os.environ.get("HPURUN_TEST_CLUSTER_IS_UP"):
        yield
        return
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, cluster.__file__], start_new_session=True, **pipes) as keeper:
        assert keeper.stdout.readline() == b"ready\n", f"no cluster; its logs are in {cluster.STATE}"
        yield
    assert keeper.returncode == 0, "the machine's settings were not all restored"


@pytest.hookimpl(wrapper=True)
def pytest_runtestloop(session):
    """pytest's first process keeps the one cluster that its workers share."""
    if hasattr(session.config, "workerinput") or session.config.option.collectonly:
        return (yield)
    images.build()
    shutil.rmtree(CACHE / "environments", ignore_errors=True)
    with running_cluster():
        images.load([cluster.BIN / "ctr", "--namespace", "k8s.io", "images", "import", "-"])
        install_schema(SCHEMAS[-1])
        return (yield)


def needs_the_whole_cluster(item):
    return item.get_closest_marker("whole_cluster") is not None


def pytest_collection_modifyitems(items):
    """The longest tests start first, and those that must wait for all others last."""
    longest = ("test_tutorials.py", "test_images.py", "test_studies.py", "test_idle_cards.py")
    items.sort(key=lambda item: (needs_the_whole_cluster(item), item.path.name not in longest))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    item.stash[FAILED] = item.stash.get(FAILED, False) or report.failed
    return report


@pytest.fixture(autouse=True)
def node(request, monkeypatch):
    for name in [name for name in os.environ if name.startswith("HPURUN_") and "_TEST_" not in name]:
        monkeypatch.delenv(name)
    # First on PATH, this kubectl is also the one that hpurun finds. Any other would have nowhere to go.
    monkeypatch.setenv("PATH", f"{cluster.BIN}:{os.environ['PATH']}")
    monkeypatch.setenv("KUBECONFIG", str(cluster.STATE / "kubeconfig"))
    with open(cluster.STATE / "tests.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX if needs_the_whole_cluster(request.node) else fcntl.LOCK_SH)
        yield


@pytest.fixture
def demo(node, request, tmp_path):
    """The user demo, with a namespace, a home and a site profile that no other test shares."""
    stem = re.sub("[^a-z0-9]+", "-", request.node.name.lower())[5:45]
    tenant = Tenant(f"{stem}-{os.urandom(3).hex()}", tmp_path)
    yield tenant
    for process in tenant.started:
        process.kill()
    if request.node.stash[FAILED]:
        print(tenant.kubectl("get", "pods,jobs,events", "-o", "wide"))
        for pod in tenant.kubectl("get", "pods", "-o", "name").split():
            print(f"--- {pod}\n{tenant.kubectl('logs', '--tail=60', pod, check=False)}")
    tenant.kubectl("delete", "mpijobs,jobs", "--all", "--wait=false")

    def emptied():
        tenant.kubectl("delete", "pods", "--all", "--grace-period=1", "--wait=false", check=False)
        return not tenant.get("pods")["items"]

    until(emptied, "the test's Pods to go")
    kubectl("delete", "namespace", tenant.namespace, "--wait=false")


@pytest.fixture
def operator(demo):
    with Operator(demo) as operator:
        yield operator
