"""The project's image, and the route through an image that lacks hpurun."""

import json
import re
import subprocess

import images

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


def test_a_stock_image_runs_scripts_at_once_and_trains_without_a_separate_install(demo, operator):
    demo.write("look.py", "import shutil; assert not shutil.which('hpurun')")
    demo.submit(*STOCK, "--cards", "0", "--wait", "--", "run", "look.py")

    # The node has no network, so the job gets Rust and cargo's cache as the image's build did.
    rust, registry, target = images.rust_volumes().values()
    flags = [f"--mount={rust}", f"--mount={registry}", f"--mount={target}", f"--env=CARGO_TARGET_DIR={target}"]
    flags += [f"--env=PATH=/opt/torch/bin:{rust}/bin:/usr/sbin:/usr/bin", "--env=PROFILE=dev"]
    flags += ["--env=CARGO_NET_OFFLINE=true", "--stock-image", images.STOCK_WITH_TOOLCHAIN]
    train = ["--", "train", "--dataset=sample", "--device=cpu", "--max-training-step=5"]
    assert "builds hpurun's engine" in demo.hpurun("submit", *flags, "--cards=4", "--name=m", "--wait", *train).stderr
    assert (demo.result("m")["world_size"], demo.result("m")["steps"]) == (4, 5)
    assert "builds" not in demo.hpurun("submit", *flags, "--cards=1", *train).stderr

    # A manifest that is created with kubectl finds it too.
    job = json.loads(demo.hpurun("manifest", *flags, "--cards=0", "--json", *train, "--plan").stdout)
    demo.status_when(demo.create(job)["metadata"]["name"], "succeeded")


def test_a_stock_image_taken_for_one_with_hpurun_is_explained(demo):
    name = demo.submit("--image", images.STOCK, "--cards", "0", "--", "check")
    assert demo.status_when(name, "failed")["why"]["reason"] == "cannot-start"
