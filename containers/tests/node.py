"""Runs one Kubernetes node until stdin closes. cluster.py starts it in namespaces of its own, with no route out."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import machine

NAME = "node-0"
ADDRESS = "10.244.0.1"
API = "https://127.0.0.1:6443"
CARDS = 16
# The kubelet rewrites these for the whole machine, so it gets copies.
SYSCTLS = [
    "vm/overcommit_memory",
    "vm/panic_on_oom",
    "kernel/panic",
    "kernel/panic_on_oops",
    "kernel/keys/root_maxkeys",
    "kernel/keys/root_maxbytes",
]


def run(line):
    subprocess.run(line.split(), check=True, stdout=sys.stderr)


def start(line):
    program, *args = line.split()
    with open(f"{program}.log", "w") as log:
        subprocess.Popen([program, *args], stdin=subprocess.DEVNULL, stdout=log, stderr=log)


def works(line):
    machine.until(lambda: subprocess.run(line.split(), capture_output=True).returncode == 0, line)


def write(name, settings):
    Path(name).write_text(json.dumps(settings))


def isolate():
    run("mount --make-rshared /")
    machine.make_cgroups()
    socket.sethostname(NAME)
    for folder in ("/run", "/var/log"):
        run(f"mount -t tmpfs none {folder}")
    Path("var-lib").mkdir()
    run("mount --bind var-lib /var/lib")
    for path in ["/etc/resolv.conf", *(f"/proc/sys/{name}" for name in SYSCTLS)]:
        copy = Path(Path(path).name)
        copy.write_text(Path(path).read_text() if path.startswith("/proc") else "")
        run(f"mount --bind {copy} {path}")
    for change in (
        "link set lo up",
        # Otherwise its address changes as Pods come and go, and the others lose DNS for half a minute.
        "link add cni0 address 02:00:00:00:00:01 type bridge",
        f"addr add {ADDRESS}/24 dev cni0",
        "link set cni0 up",
    ):
        run(f"ip {change}")


def credentials():
    """One administrator's certificate serves every component."""
    new = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2"
    run(f"{new} -subj /CN=test-ca -keyout ca.key -out ca.crt")
    for name, subject in (("server", "/CN=server"), ("admin", "/O=system:masters/CN=admin")):
        run(
            f"{new} -CA ca.crt -CAkey ca.key -subj {subject} -keyout {name}.key -out {name}.crt "
            f"-addext basicConstraints=CA:FALSE -addext subjectAltName=IP:127.0.0.1,IP:{ADDRESS}"
        )
    run("openssl genrsa -out accounts.key 2048")
    settings = {
        "clusters": [{"name": "test", "cluster": {"server": API, "certificate-authority": "ca.crt"}}],
        "users": [{"name": "test", "user": {"client-certificate": "admin.crt", "client-key": "admin.key"}}],
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
    }
    write("kubeconfig", {"apiVersion": "v1", "kind": "Config", "current-context": "test", **settings})


def control_plane():
    etcd, peer = "http://127.0.0.1:2379", "http://127.0.0.1:2380"
    start(
        f"etcd --data-dir /run/etcd --listen-client-urls {etcd} --advertise-client-urls {etcd} "
        f"--listen-peer-urls {peer} --initial-advertise-peer-urls {peer} --initial-cluster default={peer}"
    )
    start(
        f"kube-apiserver --etcd-servers {etcd} --bind-address 127.0.0.1 --advertise-address 127.0.0.1 "
        "--endpoint-reconciler-type none --service-cluster-ip-range 10.96.0.0/24 --authorization-mode RBAC "
        "--tls-cert-file server.crt --tls-private-key-file server.key --client-ca-file ca.crt "
        f"--service-account-issuer {API} --service-account-key-file accounts.key "
        "--service-account-signing-key-file accounts.key --kubelet-preferred-address-types InternalIP "
        "--kubelet-client-certificate admin.crt --kubelet-client-key admin.key"
    )
    works("kubectl get --raw /readyz")
    common = "--kubeconfig kubeconfig --leader-elect=false --secure-port 0"
    # Without the life-cycle controller's evictions, a starved machine only makes the tests slow.
    start(
        f"kube-controller-manager {common} --service-account-private-key-file accounts.key --root-ca-file ca.crt "
        "--flex-volume-plugin-dir /run/flex --node-monitor-grace-period 30m"
    )
    start(f"kube-scheduler {common}")


def kubelet():
    Path("/run/cni").mkdir()
    addresses = {"type": "host-local", "subnet": "10.244.0.0/24"}
    bridge = {"type": "bridge", "bridge": "cni0", "isGateway": True, "hairpinMode": True, "ipam": addresses}
    write("/run/cni/10-test.conflist", {"cniVersion": "1.0.0", "name": "test", "plugins": [bridge]})
    Path("containerd.toml").write_text("""
        version = 2
        disabled_plugins = ["io.containerd.internal.v1.opt"]
        [plugins."io.containerd.grpc.v1.cri"]
        sandbox_image = "localhost/pause:test"
        restrict_oom_score_adj = true
        disable_hugetlb_controller = false
        cni = { bin_dir = "/usr/lib/cni", conf_dir = "/run/cni" }
    """)
    start("containerd --config containerd.toml")
    works("ctr version")
    settings = {
        "address": ADDRESS,
        "authentication": {"x509": {"clientCAFile": "ca.crt"}},
        "containerRuntimeEndpoint": "unix:///run/containerd/containerd.sock",
        "cgroupDriver": "cgroupfs",
        "cgroupRoot": f"/{machine.CGROUP}",
        "failCgroupV1": False,
        "failSwapOn": False,
        # Pods ask for slivers of a CPU so that several fit, and would crawl if held to them.
        "cpuCFSQuota": False,
        "oomScoreAdj": 0,
        "maxOpenFiles": 4096,
        "clusterDNS": [ADDRESS],
        "clusterDomain": "cluster.local",
        "resolvConf": "",
        "volumePluginDir": "/run/flex",
        "makeIPTablesUtilChains": False,
        "imageGCHighThresholdPercent": 100,
        "evictionHard": {"memory.available": "100Mi"},
        "nodeStatusUpdateFrequency": "2s",
        "volumeStatsAggPeriod": "3s",
    }
    write("kubelet.json", {"apiVersion": "kubelet.config.k8s.io/v1beta1", "kind": "KubeletConfiguration", **settings})
    start(
        f"kubelet --config kubelet.json --kubeconfig kubeconfig --node-ip {ADDRESS} "
        "--node-labels brightcomputing.com/node-category=compute"
    )
    Path("Corefile").write_text(
        f".:53 {{\n bind {ADDRESS}\n kubernetes cluster.local {{\n kubeconfig kubeconfig test\n }}\n}}"
    )
    start("coredns -conf Corefile")
    works(f"kubectl wait --for=condition=Ready node/{NAME} --timeout=5s")
    # Cards exist for the scheduler and the quota only.
    capacity = json.dumps({"status": {"capacity": {"habana.ai/gaudi": str(CARDS)}}}).replace(" ", "")
    run(f"kubectl patch node {NAME} --subresource=status --type=merge -p {capacity}")
    works(rf"kubectl wait node/{NAME} --for=jsonpath={{.status.allocatable.habana\.ai/gaudi}}={CARDS} --timeout=5s")
    works("kubectl get serviceaccount default")


if __name__ == "__main__":
    os.environ.update(KUBECONFIG=str(Path("kubeconfig").resolve()), KUBECACHEDIR="/run/kube-cache")
    isolate()
    credentials()
    control_plane()
    kubelet()
    print("ready", flush=True)
    sys.stdin.read()
