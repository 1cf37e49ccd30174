"""What a user of the test cluster has and does."""

import json
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import cluster
import images
from machine import until

HPURUN = Path(sys.executable).with_name("hpurun")
MANIFESTS = images.ROOT / "manifests"
# Oldest first.
SCHEMAS = [Path(path).resolve() for path in os.environ["MPIJOB_SCHEMAS"].split()]
# Kept between runs, since the emulator takes a while to compile.
CACHE = images.STATE / "hpurun-cache"
# The node has room for three tests at a time, each with two such workers and a launcher.
SMALL_NODE = {"cpu": "200m", "memory": "3Gi", "hugepages-2Mi": "16Mi", "habana.ai/gaudi": "2"}
QUICK_TRAINING = ["--emulate-hpu", "--dataset", "sample", "--max-training-step", "5"]


def kubectl_result(*args, stdin=None):
    text = stdin if isinstance(stdin, str | None) else json.dumps(stdin)
    return subprocess.run([cluster.BIN / "kubectl", *args], input=text, text=True, capture_output=True, timeout=600)


def kubectl(*args, stdin=None, check=True):
    done = kubectl_result(*args, stdin=stdin)
    assert done.returncode == 0 or not check, f"kubectl {args}: {done.stderr}"
    return done.stdout


def read(yaml):
    """Every object in a text, as kubectl itself reads it."""
    objects, rest = [], kubectl("create", "--dry-run=client", "--validate=false", "-o", "json", "-f", "-", stdin=yaml)
    while rest := rest.lstrip():
        found, end = json.JSONDecoder().raw_decode(rest)
        objects, rest = [*objects, found], rest[end:]
    return objects


def pod_specs(job):
    spec = job["spec"]
    holders = spec["mpiReplicaSpecs"].values() if job["kind"] == "MPIJob" else [spec]
    return [holder["template"]["spec"] if "template" in holder else holder for holder in holders]


def install_schema(path):
    kubectl("delete", "crd", "mpijobs.kubeflow.org", "--ignore-not-found")
    kubectl("create", "-f", path)
    until(lambda: kubectl("get", "mpijobs.kubeflow.org", "-o", "json", check=False), "the MPIJob kind")


def make_account(namespace):
    for account in (
        {"kind": "Namespace", "metadata": {"name": namespace}},
        {"kind": "ServiceAccount", "metadata": {"name": "demo", "namespace": namespace}},
    ):
        # Unlike the client's, the server's apply lets two tests make the same account at once.
        kubectl("apply", "--server-side", "-f", "-", stdin={"apiVersion": "v1", **account})


class Tenant:
    def __init__(self, namespace, folder):
        self.namespace, self.home, self.ceph = namespace, folder / "home", folder / "ceph"
        self.profile, self.cache, self.started = folder / "site.toml", CACHE, []
        for shared in (self.home, self.ceph, CACHE):
            shared.mkdir(parents=True, exist_ok=True)
            shared.chmod(0o777)
        make_account(namespace)
        self.configure()

    def configure(self, settings="", cards=2):
        """Writes the site profile: Voyager's, shrunk to fit the node. `settings` are TOML lines with dotted keys."""
        self.profile.write_text(f"""
            extends = "voyager"
            user = "demo"
            namespace = "{self.namespace}"
            {settings}
            image = {{ name = "{images.PROJECT}", has_hpurun = true }}
            nodes.gaudi = {{ cards = {cards}, cpus = 0.2, memory = "3Gi", huge_pages = "16Mi" }}
            nodes.gaudi2 = ""
            cpu_nodes = {{ cpus = 0.4, memory = "6Gi" }}
            launcher = {{ cpus = 0.1, memory = "1Gi" }}
            storage = {{ home = "{self.home}", runs = "{self.ceph}/hpurun-runs", cache = "{CACHE}" }}
            volumes = {{ home.path = "{self.home}", ceph.path = "{self.ceph}", cache.path = "{CACHE}" }}
        """)

    def write(self, name, text):
        (self.home / name).write_text(textwrap.dedent(text))

    def kubectl(self, *args, **options):
        return kubectl("--namespace", self.namespace, *args, **options)

    def get(self, *what):
        return json.loads(self.kubectl("get", *what, "-o", "json"))

    def create(self, item):
        item["metadata"]["namespace"] = self.namespace
        return json.loads(self.kubectl("create", "-f", "-", "-o", "json", stdin=item))

    def set_quota(self, cards):
        self.kubectl("create", "quota", "cards", f"--hard=requests.habana.ai/gaudi={cards}")
        until(lambda: self.get("quota", "cards")["status"].get("used"), "the quota to count")

    def drain(self, pod):
        """As `kubectl drain` does for each Pod of a node."""
        eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": pod}}
        kubectl("create", "--raw", f"/api/v1/namespaces/{self.namespace}/pods/{pod}/eviction", "-f-", stdin=eviction)

    def start(self, *args):
        env = {**os.environ, "HPURUN_SITE": str(self.profile)}
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        self.started.append(subprocess.Popen([HPURUN, *args], cwd=self.home, env=env, text=True, **pipes))
        return self.started[-1]

    def hpurun(self, *args, code=0):
        """Runs hpurun as on the login node, and checks its exit code (`code=None` accepts any)."""
        env = {**os.environ, "HPURUN_SITE": str(self.profile)}
        done = subprocess.run([HPURUN, *args], cwd=self.home, env=env, text=True, capture_output=True, timeout=900)
        assert code is None or done.returncode == code, f"exit {done.returncode}\n{done.stdout}\n{done.stderr}"
        return done

    def submit(self, *args, code=0):
        """Returns the job's name."""
        return self.hpurun("submit", *args, code=code).stdout.strip()

    def status(self, name):
        (job,) = json.loads(self.hpurun("status", name, "--json", code=None).stdout)["jobs"]
        return job

    def status_when(self, name, *wanted):
        """Waits for a state or a reason."""

        def reached():
            job = self.status(name)
            found = job["state"] in wanted or (job["why"] or {}).get("reason") in wanted
            assert found or job["exit_code"] is None, f"ended before it was {wanted}: {job}"
            return found and job

        return until(reached, f"{name} to be {wanted}", 600)

    def logs(self, name):
        return self.hpurun("logs", name, code=None).stdout

    def run_folder(self, name):
        return Path(self.status(name)["run_folder"].replace("/voyager/ceph/users/demo", str(self.ceph)))

    def result(self, name):
        return json.loads((self.run_folder(name) / "result.json").read_text())

    def shipped(self, name, *flags):
        """A tutorial manifest with two cards a node, the test image and more flags, and otherwise as it is."""
        (job,) = read((MANIFESTS / f"{name}.yaml").read_text())
        on_this_node = {"/home/demo": self.home, "/voyager/ceph/users/demo": self.ceph}
        for spec in pod_specs(job):
            (container,) = spec["containers"]
            container["image"] = images.PROJECT
            limits = container["resources"]["limits"]
            limits.update({resource: SMALL_NODE[resource] for resource, amount in limits.items() if amount != "1"})
            if container["args"] != ["worker"]:
                container["args"] = [{"8": "2", "16": "4"}.get(arg, arg) for arg in container["args"]] + list(flags)
            for volume in spec["volumes"]:
                if "hostPath" in volume:
                    volume["hostPath"]["path"] = str(on_this_node[volume["hostPath"]["path"]])
            spec["volumes"].append({"name": "cache", "hostPath": {"path": str(CACHE)}})
            container["volumeMounts"].append({"name": "cache", "mountPath": "/voyager/ceph/users/demo/hpurun-cache"})
        if job["kind"] == "MPIJob":
            job["spec"]["slotsPerWorker"] = 2
        return job
