"""The project's image, and the route through an image that lacks hpurun."""

import json
import re
import shutil
import subprocess

import images
from operator_stand_in import StandIn
from tenant import QUICK_TRAINING

STOCK = ["--stock-image", images.STOCK]


def test_hpurun_is_the_entrypoint_and_no_host_key_is_shipped(demo):
    demo.kubectl("run", "bare", f"--image={images.PROJECT}", "--restart=Never", "--", "run", "ls", "/etc/ssh")
    demo.status_when("bare", "succeeded")
    assert "sshd_config" in demo.logs("bare")
    assert "ssh_host" not in demo.logs("bare")


def test_the_build_refuses_to_hide_the_bases_torch():
    command = images.build_command(["--target", "runtime"], BASE=images.STOCK, TORCH="conda")
    done = subprocess.run(command, text=True, capture_output=True, cwd=images.ROOT)
    assert done.returncode != 0
    assert "has a torch of its own" in done.stdout + done.stderr


def test_the_rust_that_the_recipe_takes_from_debian_is_new_enough(demo):
    versions = ["sh", "-c", "rustc --version && cargo --version"]
    demo.submit("--stock-image", images.STOCK_WITH_TOOLCHAIN, "--cards=0", "--name=r", "--wait", "--", "run", *versions)
    needed = int(re.search(r'rust-version = "1\.(\d+)"', (images.ROOT / "Cargo.toml").read_text())[1])
    rustc, cargo = map(int, re.findall(r"(?:rustc|cargo) 1\.(\d+)", demo.logs("r")))
    assert min(rustc, cargo) >= needed


def test_a_stock_image_runs_scripts_at_once_and_trains_after_one_install(demo):
    demo.write("look.py", "import shutil; assert not shutil.which('hpurun')")
    demo.submit(*STOCK, "--cards", "0", "--wait", "--", "run", "look.py")
    demo.submit(*STOCK, "--cards", "0", "--wait", "--", "check")
    train = [*STOCK, "--cards", "4", "--name", "m", "--", "train", *QUICK_TRAINING]
    assert "hpurun submit --install" in demo.hpurun("submit", *train, code=2).stderr

    # The node has no network, so the Job gets Rust and cargo's cache as the image's build did.
    source = demo.home / "hpurun"
    source.mkdir()
    for part in ("Cargo.toml", "Cargo.lock", "crates", "python", "containers"):
        (shutil.copytree if (images.ROOT / part).is_dir() else shutil.copy2)(images.ROOT / part, source / part)
    flags = ["--install", "--chdir", source, "--stock-image", images.STOCK_WITH_TOOLCHAIN]
    job = json.loads(
        demo.hpurun("manifest", *flags, "--env=PROFILE=dev", "--env=CARGO_NET_OFFLINE=true", "--json").stdout
    )
    spec = job["spec"]["template"]["spec"]
    for index, (inside, outside) in enumerate(images.rust_volumes().items()):
        spec["volumes"].append({"name": f"rust-{index}", "hostPath": {"path": str(outside)}})
        spec["containers"][0]["volumeMounts"].append({"name": f"rust-{index}", "mountPath": str(inside)})
    demo.create(job)
    demo.status_when("install", "succeeded")

    demo.submit(*train)
    StandIn(demo, "m").start_all()
    demo.status_when("m", "succeeded")
    assert (demo.result("m")["world_size"], demo.result("m")["steps"]) == (4, 5)


def test_a_stock_image_taken_for_one_with_hpurun_is_explained(demo):
    name = demo.submit("--image", images.STOCK, "--cards", "0", "--", "check")
    assert demo.status_when(name, "failed")["why"]["reason"] == "cannot-start"
