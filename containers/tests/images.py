"""Builds the CPU image with podman, on a base made from Debian's packages, so that no image registry is needed."""

import hashlib
import os
import shutil
import ssl
import subprocess
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
STATE = ROOT / ".tools" / "images"
# Cargo's outputs. They start as a copy of the checkout's, and the install Job uses them again.
CARGO_TARGET = STATE / "target"
# Cargo compiles a crate again if its sources are at another path, so the images have them where this machine does.
CARGO_HOME = Path(os.environ.get("CARGO_HOME") or Path.home() / ".cargo")

PROJECT = "localhost/hpurun:test"
# The stages that stand in for a vendor's image, neither with hpurun. Only the second can build it offline.
STOCK = "localhost/runtime:test"
STOCK_WITH_TOOLCHAIN = "localhost/toolchain:test"
PAUSE = "localhost/pause:test"


def podman(*args):
    """The command line of a podman that has its own storage, and leaves no mount or process even if it is killed."""
    alone = ["unshare", "--mount", "--pid", "--fork", "--kill-child", "--mount-proc"]
    own_run = ["sh", "-c", 'mount -t tmpfs none /run && "$@"', "sh"]
    # crun refuses hybrid cgroups.
    options = ["--root", STATE / "storage", "--runtime", "runc", "--cgroup-manager", "cgroupfs"]
    return [*alone, *own_run, "podman", *options, "--events-backend", "none", *args]


def run(command):
    done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, cwd=ROOT)
    assert done.returncode == 0, f"{command} failed:\n{done.stdout[-8000:]}"


def base():
    """Debian with micromamba, like the CPU image's real base, and with the certificates that this machine trusts."""
    STATE.mkdir(parents=True, exist_ok=True)
    certificates = Path(os.environ.get("SSL_CERT_FILE") or ssl.get_default_verify_paths().cafile)
    variables = {
        "PATH": "/rust/bin:/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin",
        "CARGO_HOME": CARGO_HOME,
        "CARGO_TARGET_DIR": "/target",
        # Incremental builds are another profile to cargo, which would share nothing with the checkout's.
        "CARGO_INCREMENTAL": "0",
        "CARGO_HTTP_CAINFO": "/etc/certificates.crt",
        "MAMBA_SSL_VERIFY": "/etc/certificates.crt",
    }
    name = f"localhost/base:{hashlib.sha256(certificates.read_bytes() + str(variables).encode()).hexdigest()[:12]}"
    if subprocess.run(podman("image", "exists", name)).returncode == 0:
        return name
    apt = subprocess.check_output(["apt-config", "dump", "Acquire"], text=True).splitlines()
    sources = Path("/etc/apt/sources.list.d/debian.sources")
    archive = STATE / "base.tar"
    run(
        [
            *["unshare", "--mount", "mmdebstrap", "--variant=apt", "--dpkgopt=force-unsafe-io"],
            *[f"--aptopt={line}" for line in apt if "::Check-" in line or "::Proxy" in line],
            f"--customize-hook=upload {certificates} /etc/certificates.crt",
            f"--customize-hook=upload {shutil.which('micromamba')} /usr/local/bin/micromamba",
            '--customize-hook=chmod 755 "$1/usr/local/bin/micromamba"',
            *["bookworm", archive, *([sources] if sources.exists() else [])],
        ]
    )
    run(podman("import", *[f"--change=ENV={key}={value}" for key, value in variables.items()], archive, name))
    archive.unlink()
    return name


def rust_volumes():
    """This machine's compiler and what it has compiled, by their paths in a container."""
    compiler = subprocess.check_output(["rustc", "--print", "sysroot"], text=True, cwd=ROOT).strip()
    return {"/rust": compiler, CARGO_HOME / "registry": CARGO_HOME / "registry", "/target": CARGO_TARGET}


def build_command(target, **arguments):
    arguments = {
        "BASE": arguments.get("BASE") or base(),
        "TORCH": "conda",
        "RUST": "debian",
        "PROFILE": "dev",
    } | arguments
    return podman(
        *["build", "--file", "containers/Containerfile", "--pull-never", "--network", "host"],
        # podman's own limits are above what a machine without CAP_SYS_RESOURCE can grant.
        *["--ulimit", "nofile=4096:4096", "--ulimit", "nproc=4096:4096"],
        *[f"--build-arg={key}={value}" for key, value in arguments.items()],
        *target,
        ROOT,
    )


def build_stock():
    """Builds the images that need nothing of hpurun. Stages that have not changed come from podman's cache."""
    run(build_command(["--target", "runtime", "--tag", STOCK]))
    run(build_command(["--target", "toolchain", "--tag", STOCK_WITH_TOOLCHAIN]))
    # catatonit is static, and -P makes it a pause process.
    archive = STATE / "pause.tar"
    run(["tar", "-C", "/usr/bin", "-chf", archive, "catatonit"])
    run(podman("import", '--change=ENTRYPOINT=["/catatonit","-P"]', archive, PAUSE))


def build():
    """Builds every image that the tests run."""
    build_stock()
    run([ROOT / ".ci/share-build", CARGO_TARGET])
    volumes = [f"--volume={outside}:{inside}" for inside, outside in rust_volumes().items()]
    run(build_command([*volumes, "--tag", PROJECT]))
    # What earlier runs built from other sources.
    run(podman("image", "prune", "--force", "--filter=until=24h"))


def load(importer):
    """Pipes the images into a container runtime's import command."""
    save = podman("save", "--quiet", "--multi-image-archive", PROJECT, STOCK, STOCK_WITH_TOOLCHAIN, PAUSE)
    with subprocess.Popen(save, stdout=subprocess.PIPE) as saving:
        subprocess.run(importer, stdin=saving.stdout, check=True)
    assert saving.returncode == 0


if __name__ == "__main__":
    build_stock()
