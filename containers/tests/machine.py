"""The machine-wide settings that a kubelet needs. Each is noted before it is made, so a killed run can be undone."""

import json
import subprocess
import time
from pathlib import Path

SHARED = Path("/run/hpurun-test-cluster")
JOURNAL = SHARED / "journal.json"
CGROUP = "hpurun-test"
CGROUPS = Path("/sys/fs/cgroup")
HUGETLB = CGROUPS / "hugetlb"
HUGE_PAGES = Path("/proc/sys/vm/nr_hugepages")
# For three tests at a time, each with two workers of 16 MiB.
RESERVED_PAGES = 48


def until(condition, what, seconds=300):
    """Returns the condition's first true value."""
    start = time.monotonic()
    while not (value := condition()):
        waited = time.monotonic() - start
        assert waited < seconds, f"timed out waiting for {what}"
        # A look can take four runs of kubectl, which the Pods would have to share the CPUs with.
        time.sleep(min(1 + waited / 3, 8))
    return value


def hierarchies():
    mounts = subprocess.check_output(["findmnt", "-rn", "-t", "cgroup,cgroup2", "-o", "TARGET"], text=True)
    return [Path(line) for line in mounts.splitlines()]


def prepare():
    pages = int(HUGE_PAGES.read_text())
    # With cgroup v1, a container sees its huge-page limit only if that controller is mounted there too.
    add_hugetlb = (CGROUPS / "memory").is_dir() and not HUGETLB.exists()
    noted = JOURNAL.with_suffix(".new")
    noted.write_text(json.dumps({"huge_pages": pages, "added_hugetlb": add_hugetlb}))
    noted.replace(JOURNAL)

    def reserved():
        HUGE_PAGES.write_text(str(pages + RESERVED_PAGES))
        return int(HUGE_PAGES.read_text()) == pages + RESERVED_PAGES

    until(reserved, f"{RESERVED_PAGES} huge pages", 60)
    if add_hugetlb:
        HUGETLB.mkdir()


def make_cgroups():
    """Runs in the cluster's mount namespace."""
    if json.loads(JOURNAL.read_text())["added_hugetlb"]:
        mount = ["mount", "-t", "cgroup", "-o", "hugetlb", "cgroup", HUGETLB]
        until(lambda: subprocess.run(mount).returncode == 0, "the hugetlb controller", 60)
    for hierarchy in hierarchies():
        (hierarchy / CGROUP).mkdir(exist_ok=True)
    for name in ("cpuset.cpus", "cpuset.mems"):
        if (CGROUPS / "cpuset" / name).exists():
            (CGROUPS / "cpuset" / CGROUP / name).write_text((CGROUPS / "cpuset" / name).read_text())


def restore():
    if not JOURNAL.exists():
        return
    journal = json.loads(JOURNAL.read_text())
    HUGE_PAGES.write_text(str(journal["huge_pages"]))
    remove = f'[ ! -d "$0/{CGROUP}" ] || find "$0/{CGROUP}" -depth -type d -delete'
    for hierarchy in hierarchies():
        until(lambda at=hierarchy: subprocess.run(["sh", "-c", remove, at]).returncode == 0, "empty cgroups", 60)

    def hugetlb_released():
        # The kernel gives the controller back only at an unmount, once the last child group has finished dying.
        script = f'mount -t cgroup -o hugetlb cgroup "$0" && {{ {remove}; umount "$0"; }}'
        subprocess.run(["unshare", "--mount", "sh", "-c", script, HUGETLB])
        time.sleep(0.5)
        return "hugetlb\t0\t" in Path("/proc/cgroups").read_text()

    if journal["added_hugetlb"] and HUGETLB.exists():
        until(hugetlb_released, "the hugetlb controller to return to cgroup v2", 60)
        HUGETLB.rmdir()
    JOURNAL.unlink()
