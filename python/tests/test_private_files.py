"""The user's files are never lost or opened to others, and their secrets are never recorded."""

import json
import os
import struct

import pytest

ACL = "system.posix_acl_access"
# Owner rw, user 4242 rw, group nothing, mask rw, others nothing: `ls` shows the mask as if it were the group's.
ENTRIES = [(1, 6, -1), (2, 6, 4242), (4, 0, -1), (16, 6, -1), (32, 0, -1)]
FOR_ONE_COLLEAGUE = struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *entry) for entry in ENTRIES)
SBATCH = "#!/bin/bash\n#SBATCH -t 10 --gpus=1\nexport WANDB_API_KEY=0123abcd\npython train.py\n"


def access(path):
    return path.stat().st_mode, path.stat().st_gid, {name: os.getxattr(path, name) for name in os.listxattr(path)}


@pytest.mark.parametrize("acl", [False, True])
def test_the_script_of_an_sbatch_file_is_as_private_as_that_file(hpurun, tmp_path, acl):
    sbatch = tmp_path / "job.sbatch"
    sbatch.write_text(SBATCH)
    sbatch.chmod(0o600)
    # What the folder hands to new files must not count either.
    os.setxattr(*((sbatch, ACL) if acl else (tmp_path, "system.posix_acl_default")), FOR_ONE_COLLEAGUE)
    done = hpurun("manifest", "--user=demo", "--from-sbatch=job.sbatch")
    (script,) = set(tmp_path.iterdir()) - {sbatch}
    assert "0123abcd" in script.read_text() and "0123abcd" not in done.stdout + done.stderr
    assert access(script) == access(sbatch)


def test_a_token_among_an_sbatch_files_arguments_stays_out_of_the_manifest(hpurun, tmp_path):
    (tmp_path / "job.sbatch").write_text("#!/bin/bash\n#SBATCH -t 10 --gpus=1\npython train.py --token 0123abcd\n")
    assert "0123abcd" not in hpurun("manifest", "--user=demo", "--from-sbatch=job.sbatch").stdout


def test_a_ported_file_keeps_its_acl_and_its_hard_links(hpurun, tmp_path):
    script, link = tmp_path / "train.py", tmp_path / "link"
    script.write_text("import torch\nx = torch.ones(1).cuda()\n")
    os.link(script, link)
    os.setxattr(script, ACL, FOR_ONE_COLLEAGUE)
    before = access(script)
    hpurun("port", "--write", "train.py")
    assert ".cuda()" not in link.read_text() and link.samefile(script) and access(script) == before
    assert set(tmp_path.iterdir()) == {script, link}


def test_a_page_replaces_only_an_earlier_report_and_is_as_private(hpurun, tmp_path):
    hpurun("run", "--out=run", "true")
    page = tmp_path / "index.html"
    page.write_text("mine")
    os.setxattr(page, ACL, FOR_ONE_COLLEAGUE)
    before = access(page)
    for _ in range(2):
        hpurun("report", "run", "--html=index.html")
    assert {path.name: path.read_text() for path in tmp_path.glob("index.*.html")} == {"index.1.html": "mine"}
    assert "hpurun report" in page.read_text() and access(page) == before


def test_no_secret_is_recorded_or_shown_and_the_script_still_gets_it(hpurun, tmp_path):
    secrets = ["plain-word", "hf_" + "Ab1" * 11, "from-the-variable"]
    (tmp_path / "work.sh").write_text(
        '[ "$2" = plain-word ] || exit 9\necho "$@" "$WANDB_API_KEY" HPURUN_THROUGHPUT=5 >&2\n[ "$WORLD_SIZE" = 1 ]\n'
    )
    script, env = ("work.sh", "--token", secrets[0], "-t", secrets[1]), {"WANDB_API_KEY": secrets[2]}
    study = ("bench", "--cards=1,2", "--repeats=1", "--out=study", "--resume")
    shown = [hpurun(*study, *script, env=env, code=1).stdout, hpurun(*study, "other.sh", code=2).stderr]
    assert [len(point["samples"]) for point in json.loads((tmp_path / "study/study.json").read_text())["points"]] == [
        1,
        0,
    ]
    shown += [hpurun("run", "--plan", *flags, *script, env=env).stdout for flags in ([], ["--json"])]
    shown += [
        hpurun("report", "study", "study/cards-2", "--html=study/page.html", flag).stdout
        for flag in ("--json", "--csv")
    ]
    shown += [path.read_text() for path in (tmp_path / "study").rglob("*") if path.is_file()]
    assert "work.sh --token '***' -t '***'" in shown[0]
    assert [secret for secret in secrets if secret in "".join(shown)] == []
