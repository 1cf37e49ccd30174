"""Reconciles a namespace's MPIJobs as the MPI Operator (v0.5 and later) does, with its gaps.

- Workers are made one by one, and a refusal ends the pass before the launcher exists.
- Only a worker that is absent is made again. One that has failed stays.
- An evicted worker fails the MPIJob, but gives it no completion time, so nothing is cleaned up.
- The limits of `runPolicy` go to the launcher's Job. Nothing ever removes the MPIJob.
"""

import copy
import json
import subprocess
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tenant import kubectl_result


class RefusedError(Exception):
    pass


class Operator:
    def __init__(self, tenant):
        self.tenant = tenant
        # Pods of these names get no node, as on a full cluster, until `schedule` is called.
        self.unscheduled = set()
        self.is_down = False
        self._prepared = set()
        self._over = threading.Event()

    def __enter__(self):
        self._pool = ThreadPoolExecutor()
        self._loop = self._pool.submit(self._reconcile_until_over)
        return self

    def __exit__(self, *_):
        self._over.set()
        self._loop.result()
        self._pool.shutdown()

    def schedule(self, name):
        self.unscheduled.discard(name)
        self.tenant.kubectl("patch", "pod", name, "--type=merge", '--patch={"spec": {"schedulingGates": null}}')

    def _reconcile_until_over(self):
        while not self._over.wait(1.5):
            items = [] if self.is_down else self.tenant.get("mpijobs,jobs,pods")["items"]
            for job in (item for item in items if item["kind"] == "MPIJob"):
                Pass(self, job, items).run()


class Pass:
    def __init__(self, operator, job, items):
        self.operator, self.tenant, self.job = operator, operator.tenant, job
        self.name, self.uid, self.spec = job["metadata"]["name"], job["metadata"]["uid"], job["spec"]
        self.status = job.get("status", {})
        self.roles = self.spec["mpiReplicaSpecs"]
        self.labels = {"training.kubeflow.org/job-name": self.name}
        self.workers = [f"{self.name}-worker-{index}" for index in range(self.roles["Worker"]["replicas"])]
        self.owned = {
            item["metadata"]["name"]: item
            for item in items
            if any(owner["uid"] == self.uid for owner in item["metadata"].get("ownerReferences", []))
        }

    def run(self):
        if "completionTime" in self.status:
            return self.clean_up()
        launcher = self.owned.get(f"{self.name}-launcher")
        conditions = (launcher or {}).get("status", {}).get("conditions", [])
        for end in (it for it in conditions if it["type"] in ("Complete", "Failed") and it["status"] == "True"):
            kind = "Succeeded" if end["type"] == "Complete" else "Failed"
            return self.report(kind, end.get("reason", ""), completionTime=end["lastTransitionTime"])
        try:
            self.make_what_is_absent(launcher)
        except RefusedError as refusal:
            return self.warn(f"worker pod created failed: {refusal}")
        if any(self.owned.get(it, {}).get("status", {}).get("reason") == "Evicted" for it in self.workers):
            self.report("Failed", "MPIJobEvicted")

    def make_what_is_absent(self, launcher):
        if self.uid not in self.operator._prepared:
            self.prepare()
            self.operator._prepared.add(self.uid)
        for worker in (name for name in self.workers if name not in self.owned):
            self.create("v1", "Pod", worker, spec=self.pod_spec("Worker", worker, {}))
        if launcher is None:
            self.start_launcher()

    def clean_up(self):
        policy = self.spec["runPolicy"].get("cleanPodPolicy", "None")
        for worker in (name for name in self.workers if name in self.owned and policy != "None"):
            if policy == "All" or self.owned[worker]["status"]["phase"] in ("Running", "Pending"):
                self.tenant.kubectl("delete", "pod", worker, "--wait=false", "--ignore-not-found")

    def report(self, kind, reason, **more):
        status = {"conditions": [{"type": kind, "status": "True", "reason": reason}], "replicaStatuses": {}, **more}
        if status["conditions"] != self.status.get("conditions") or more:
            patch = f"--patch={json.dumps({'status': status})}"
            self.tenant.kubectl(
                "patch", "mpijob", self.name, "--subresource=status", "--type=merge", patch, check=False
            )

    def warn(self, message):
        about = {"kind": "MPIJob", "name": self.name, "namespace": self.tenant.namespace, "uid": self.uid}
        now = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())
        event = {"involvedObject": about, "type": "Warning", "message": message, "lastTimestamp": now}
        self.tenant.create({"apiVersion": "v1", "kind": "Event", "metadata": {"generateName": "mpijob-"}, **event})

    def prepare(self):
        name, slots = self.name, self.spec["slotsPerWorker"]
        hostfile = "".join(f"{worker}.{name}.{self.tenant.namespace}.svc slots={slots}\n" for worker in self.workers)
        with tempfile.TemporaryDirectory() as folder:
            key = Path(folder, "key")
            subprocess.run(
                ["ssh-keygen", "-q", "-t", "ecdsa", "-b", "521", "-m", "PEM", "-N", "", "-f", key], check=True
            )
            public = key.with_suffix(".pub").read_text()
            keys = {"id_rsa": key.read_text(), "id_rsa.pub": public, "authorized_keys": public}
        self.create("v1", "Service", name, spec={"clusterIP": "None", "selector": self.labels})
        self.create("v1", "ConfigMap", f"{name}-config", data={"hostfile": hostfile})
        self.create("v1", "Secret", f"{name}-ssh", stringData=keys)

    def start_launcher(self):
        variables = {
            "NVIDIA_VISIBLE_DEVICES": "",
            "NVIDIA_DRIVER_CAPABILITIES": "",
            "OMPI_MCA_orte_default_hostfile": "/etc/mpi/hostfile",
            "OMPI_MCA_orte_keep_fqdn_hostnames": "true",
            "OMPI_MCA_orte_set_default_slots": str(self.spec["slotsPerWorker"]),
            "OMPI_MCA_plm_rsh_args": "-o ConnectionAttempts=10",
        }
        pod = self.pod_spec("Launcher", f"{self.name}-launcher", variables)
        pod["volumes"].append({"name": "mpi-job-config", "configMap": {"name": f"{self.name}-config"}})
        pod["containers"][0]["volumeMounts"].append({"name": "mpi-job-config", "mountPath": "/etc/mpi"})
        passed_on = {key: value for key, value in self.spec["runPolicy"].items() if key != "cleanPodPolicy"}
        passed_on.pop("suspend", None)
        template = {"metadata": {"labels": self.labels}, "spec": pod}
        self.create("batch/v1", "Job", f"{self.name}-launcher", spec={**passed_on, "template": template})

    def pod_spec(self, role, hostname, variables):
        pod = copy.deepcopy(self.roles[role]["template"]["spec"])
        pod.update(hostname=hostname, subdomain=self.name, restartPolicy=self.roles[role]["restartPolicy"])
        if hostname in self.operator.unscheduled:
            pod["schedulingGates"] = [{"name": "example.org/full"}]
        folder = self.spec.get("sshAuthMountPath", "/root/.ssh")
        mode = {"defaultMode": 0o600} if folder == "/root/.ssh" else {}
        pod["volumes"].append({"name": "ssh-auth", "secret": {"secretName": f"{self.name}-ssh", **mode}})
        container = pod["containers"][0]
        container["volumeMounts"].append({"name": "ssh-auth", "mountPath": folder})
        variables = {"K_MPI_JOB_ROLE": role.lower(), **variables}
        container["env"] = container.get("env", []) + [{"name": key, "value": it} for key, it in variables.items()]
        return pod

    def create(self, version, kind, name, **body):
        owner = {"apiVersion": self.job["apiVersion"], "kind": "MPIJob", "name": self.name, "uid": self.uid}
        metadata = {"name": name, "labels": self.labels, "ownerReferences": [{**owner, "controller": True}]}
        item = {"apiVersion": version, "kind": kind, "metadata": metadata, **body}
        done = kubectl_result("--namespace", self.tenant.namespace, "create", "-f", "-", stdin=item)
        if done.returncode != 0:
            raise RefusedError(done.stderr.strip())
