"""Compiles the device once for each torch and Python. Finding the result does not import torch.

hpurun runs this file as `build.py status` and `build.py compile`, and reads one line of JSON.
"""

import fcntl
import hashlib
import importlib.machinery
import importlib.util
import json
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

NATIVE = Path(__file__).absolute().with_name("native")
# Beside the unpacked folder, so that a change to the Python files alone compiles nothing.
DEVICES = NATIVE.parents[2] / "devices"
OLDEST_TORCH = (2, 6)


class BuildError(ImportError):
    """The device cannot be built here."""

    def __init__(self, message: str, fix: str) -> None:
        super().__init__(f"{message}\n  fix: {fix}")
        self.message, self.fix = message, fix


def real_bridge() -> str | None:
    """Return the folder of a `habana_frameworks` that is not an emulator's."""
    path = [entry for entry in sys.path if not Path(entry, "hpurun_emulator").is_dir()]
    spec = importlib.machinery.PathFinder.find_spec("habana_frameworks", path)
    folders = spec.submodule_search_locations if spec else None
    return next((folder for folder in folders or () if Path(folder, "torch").is_dir()), None)


def torch_folder() -> Path:
    spec = importlib.util.find_spec("torch")
    if spec is None or spec.origin is None:
        raise BuildError(
            f"the HPU emulator needs PyTorch, and {sys.executable} has none",
            f"{shlex.quote(sys.executable)} -m pip install torch==2.6.0, or choose another Python with --python",
        )
    return Path(spec.origin).resolve().parent


def library_path() -> Path:
    torch = torch_folder()
    digest = hashlib.sha256(os.fsencode(f"{torch} {sys.implementation.cache_tag} {os.uname().machine}"))
    # Builds of one version differ in their C++ ABI.
    digest.update(str((torch / "lib" / "libtorch_cpu.so").stat().st_size).encode())
    for source in [torch / "version.py", Path(__file__), *sorted(NATIVE.iterdir())]:
        digest.update(source.read_bytes())
    return DEVICES / f"{digest.hexdigest()[:16]}.so"


def compile_command(output: Path) -> list[str]:
    compiler = shlex.split(os.environ.get("CXX") or "c++")
    if shutil.which(compiler[0]) is None:
        raise BuildError(
            f"the HPU emulator is compiled once for your PyTorch, and the C++ compiler `{compiler[0]}` was not found",
            "install one (sudo apt-get install g++), or set CXX to your compiler",
        )
    import torch

    version = tuple(int(part) for part in torch.__version__.split(".")[:2])
    if version < OLDEST_TORCH:
        raise BuildError(
            f"the HPU emulator needs PyTorch 2.6 or later, and {sys.executable} has {torch.__version__}",
            "install torch==2.6.0, or choose another Python with --python",
        )
    folder = torch_folder()
    return [
        *compiler,
        *("-std=c++17" if version <= (2, 10) else "-std=c++20", "-O1", "-shared", "-fPIC", "-w"),
        f"-D_GLIBCXX_USE_CXX11_ABI={int(torch._C._GLIBCXX_USE_CXX11_ABI)}",
        # conda keeps torch's headers in the environment's own folder.
        *(f"-I{folder / 'include'}", f"-I{Path(sys.base_prefix, 'include')}"),
        *(str(NATIVE / "device.cpp"), "-o", str(output)),
        *(f"-L{folder / 'lib'}", "-lc10", "-ltorch_cpu"),
    ]


def ensure_library() -> Path:
    """Return the device's library, after compiling it if no other process has."""
    library = library_path()
    if library.exists():
        return library
    DEVICES.mkdir(exist_ok=True)
    with library.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not library.exists():
            partial, log = library.with_suffix(".partial"), library.with_suffix(".log")
            command = compile_command(partial)
            with log.open("wb") as output:
                # The compiler keeps the lock, since it may outlive this process.
                done = subprocess.run(
                    command, stdin=subprocess.DEVNULL, stdout=output, stderr=output, pass_fds=[lock.fileno()]
                )
            if done.returncode != 0:
                raise BuildError(
                    f"`{command[0]}` could not compile the HPU emulator; its output is in {log}",
                    "use PyTorch 2.6 to 2.10 and g++ 9 or later (set CXX to choose the compiler)",
                )
            with partial.open("rb") as written:
                os.fsync(written.fileno())
            partial.replace(library)
    return library


def answer(command: str) -> dict[str, object]:
    try:
        if bridge := real_bridge():
            raise BuildError(
                f"{sys.executable} has Intel's Gaudi bridge in {bridge}, so it cannot use the emulator",
                "remove --emulate-hpu to use the cards, or choose a Python without the bridge with --python",
            )
        return {"compiled": (ensure_library() if command == "compile" else library_path()).exists()}
    except BuildError as error:
        return {"message": error.message, "fix": error.fix}


if __name__ == "__main__":
    # Under a nested hpurun, importing torch would load the device and wait for this process's lock.
    os.environ["TORCH_DEVICE_BACKEND_AUTOLOAD"] = "0"
    print("\n" + json.dumps(answer(sys.argv[1])))
