"""The tutorial manifests against a real API server."""

import json
import shutil
import subprocess

import cluster
import pytest
from tenant import MANIFESTS, SCHEMAS, install_schema, kubectl, make_account, pod_specs, read

SHIPPED = "---\n".join(path.read_text() for path in sorted(MANIFESTS.glob("*.yaml")) if path.stem != "kustomization")
STRICT = ["create", "--dry-run=server", "--validate=strict", "-f", "-"]


@pytest.fixture(params=SCHEMAS, ids=lambda path: path.stem)
def schema(request, node):
    make_account("demo-restricted")
    install_schema(request.param)
    yield
    install_schema(SCHEMAS[-1])


@pytest.mark.whole_cluster
def test_every_manifest_passes_a_strict_dry_run(schema):
    assert kubectl(*STRICT, stdin=SHIPPED).count("created (server dry run)") == 12
    by_hand = [*STRICT[:-1], MANIFESTS / "by-hand", "--namespace=demo-restricted"]
    assert kubectl(*by_hand).count("created (server dry run)") == 2

    misspelt = SHIPPED.replace("slotsPerWorker", "slotPerWorker")
    refused = subprocess.run([cluster.BIN / "kubectl", *STRICT], input=misspelt, text=True, capture_output=True)
    assert "slotPerWorker" in refused.stderr


@pytest.fixture
def shipped(node):
    make_account("demo-restricted")
    return {job["metadata"]["name"]: job for job in read(SHIPPED)}


def test_every_pod_template_passes_as_a_pod(shipped):
    specs = [spec for job in shipped.values() for spec in pod_specs(job)]
    metadata = {"generateName": "template-", "namespace": "demo-restricted"}
    pods = [{"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec} for spec in specs]
    answer = kubectl(*STRICT, stdin={"apiVersion": "v1", "kind": "List", "items": pods})
    assert answer.count("created (server dry run)") == 15


def kustomized(folder, edits):
    shutil.copytree(MANIFESTS, folder / "manifests")
    settings = folder / "manifests" / "kustomization.yaml"
    text = settings.read_text()
    for old, new in edits.items():
        assert old in text
        text = text.replace(old, new)
    settings.write_text(text)
    return {job["metadata"]["name"]: job for job in read(kubectl("kustomize", settings.parent))}


def test_kustomize_sets_the_user_and_the_registry(shipped, tmp_path):
    edits = {"user=demo": "user=a-da", "newName: hpurun": "newName: example.org/lab/hpurun"}
    expected = json.dumps(shipped).replace("demo", "a-da").replace('"hpurun:', '"example.org/lab/hpurun:')
    assert kustomized(tmp_path, edits) == json.loads(expected)


def test_kustomize_switches_to_the_stock_image(shipped, tmp_path):
    stock = pod_specs(shipped["install"])[0]["containers"][0]["image"]
    for name in shipped.keys() - {"install", "mnist-cuda"}:
        for spec in pod_specs(shipped[name]):
            spec["containers"][0].update(image=stock, command=["/home/demo/.hpurun/bin/hpurun"])
    edits = {"user=demo": "user=ada", "# - kustomize/stock-image": "- kustomize/stock-image"}
    assert kustomized(tmp_path, edits) == json.loads(json.dumps(shipped).replace("demo", "ada"))
