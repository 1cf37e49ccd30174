#!/usr/bin/env bash
# Writes a sample of each stored format into a new folder, with the hpurun and python that are on PATH.
# Usage: write.sh FOLDER
set -euo pipefail
mkdir "$1" && cd "$1"
export OMP_NUM_THREADS=1

# All but a few units of this model are dead and stay zero, so its checkpoint compresses to a few kilobytes.
python - <<'END'
import torch

torch.manual_seed(0)
shapes = {"conv1": (32, 1, 3, 3), "conv2": (64, 32, 3, 3), "fc1": (128, 7744), "fc2": (10, 128)}
alive = {"conv1": (4, 1), "conv2": (2, 4), "fc1": (8, 242), "fc2": (10, 8)}
model = {}
for layer, shape in shapes.items():
    model[f"{layer}.weight"], model[f"{layer}.bias"] = torch.zeros(shape), torch.zeros(shape[0])
    model[f"{layer}.weight"][: alive[layer][0], : alive[layer][1]].normal_(std=0.2)
torch.save(model, "start.pt")
END
train=(train --dataset=sample --max-training-step=6 --log-interval=2 --checkpoint=start.pt)
hpurun "${train[@]}" --out=train
hpurun "${train[@]}" --out=train-on --epochs=2
mv train-on/metrics.jsonl two-epochs.jsonl && rm -r train-on

cat >work.sh <<'END'
echo "HPURUN_THROUGHPUT=$((10 + 40 * ${WORLD_SIZE:-1}))"
exit "${CODE:-0}"
END
CODE=3 hpurun run -n 2 --out=run work.sh || [ $? = 3 ]
hpurun bench --cards=1,2 --repeats=1 --out=study work.sh
hpurun compare --devices=cpu,cuda --dataset=sample --batch-size=8 --max-training-step=10 --out=comparison
hpurun validate --emulate-hpu --modes=lazy --out=validation

cat >site.toml <<'END'
format = 1
extends = "voyager"
user = "demo"
generation = "gaudi2"
nodes.gaudi2.selector = { "example.org/card" = "gaudi2" }
volumes.lab = { path = "/voyager/ceph/groups/abc123", read_only = true }

[defaults]
time = "1-12:00:00"
grace = "2m"
keep = "1d"
wait_for_workers = "45m"
retries = 2
secrets = ["WANDB_API_KEY=wandb/key"]
env = { HF_HOME = "/voyager/ceph/users/{user}/huggingface" }
END
hpurun manifest --site=site.toml --cards=16 --name=sample --json -- check >site-manifest.json
for folder in train run study comparison validation; do hpurun report "$folder" --json >"$folder-report.json"; done

# The traces, and the recordings of the validation, would only repeat comparison/cpu.json.
find . -name trace.json -delete
rm validation/compare/{cpu,hpu}.json
find . -type f -size +24k -exec xz -9 {} +
