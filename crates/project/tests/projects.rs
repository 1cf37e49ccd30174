//! Which files are kept, what a snapshot sees, and what names an environment.
#![cfg(test)]

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use hpurun_core::Device;
use hpurun_project::{Code, Requirements, snapshot};
use tempfile::TempDir;

fn folder_with(files: &[(&str, &str)]) -> TempDir {
    let folder = TempDir::new().unwrap();
    for (name, text) in files {
        let path = folder.path().join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, text).unwrap();
    }
    folder
}

fn names(folder: &Path) -> Vec<String> {
    let files = ignore::WalkBuilder::new(folder).standard_filters(false).sort_by_file_name(Ord::cmp).build();
    let files = files.flatten().map(|entry| entry.into_path()).filter(|path| path.is_file());
    files.map(|path| path.strip_prefix(folder).unwrap().display().to_string()).collect()
}

#[test]
fn the_copy_has_the_code_and_no_data_tools_or_secrets() {
    let large = "x".repeat(2 << 20);
    let project = folder_with(&[
        (".gitignore", "generated/\r\nrun-me\r\n"),
        ("run-me", "#!/bin/sh"),
        ("Src/Model.PY", "token = next(tokens)\nheader = f'Bearer {token}'\neos_token = '<|endoftext|>'"),
        ("configs/a.yaml", "lr: 0.1\ntokenizer: bert-base-uncased"),
        ("requirements-dev.txt", ""),
        ("corpus.txt", ""),
        ("large.json", &large),
        ("generated/a.py", ""),
        ("env/pyvenv.cfg", ""),
        ("env/lib/a.py", ""),
        (".env", "A=1"),
        ("secrets.yaml", "a: b"),
        ("configs/hub.yaml", "  hub_token: 0123456789"),
        ("login.py", "WANDB_API_KEY = '0123456789abcdef'"),
        ("get.sh", "curl https://me:pass@example.org"),
    ]);
    let (code, runs) = (Code::of(project.path(), &["run-me".into()]), TempDir::new().unwrap());
    code.copy_to(&runs.path().join("code"), &code.with_secrets()).unwrap();
    assert_eq!(
        names(&runs.path().join("code")),
        ["Src/Model.PY", "configs/a.yaml", "requirements-dev.txt", "run-me"]
    );
    assert_eq!((code.beyond_limits, code.with_secrets().len()), (1, 4));
}

#[test]
fn linked_packages_and_the_files_that_the_command_names_are_code_too() {
    let top =
        folder_with(&[("p/.gitignore", "*.yaml"), ("p/a.yaml", ""), ("p/b.yaml", ""), ("common/lib.py", "")]);
    let (project, copy) = (top.path().join("p"), top.path().join("copy"));
    std::os::unix::fs::symlink("../common", project.join("lib")).unwrap();
    std::os::unix::fs::symlink(".", project.join("loop")).unwrap();
    let command = ["python", "--config=./a.yaml", "a.yaml", "../common/lib.py"].map(Into::into);
    Code::of(&project, &command).copy_to(&copy, &[]).unwrap();
    assert_eq!(names(&copy), ["a.yaml", "lib/lib.py"]);
}

#[test]
fn the_copy_of_a_private_project_is_private() {
    let (top, runs) = (folder_with(&[("project/a.py", "")]), TempDir::new().unwrap());
    for (mode, expected) in [(0o700, 0o700), (0o755, 0o755)] {
        fs::set_permissions(top.path(), PermissionsExt::from_mode(mode)).unwrap();
        let copy = runs.path().join(mode.to_string());
        Code::of(&top.path().join("project"), &[]).copy_to(&copy, &[]).unwrap();
        assert_eq!(copy.metadata().unwrap().permissions().mode() & 0o777, expected);
    }
}

#[test]
fn a_snapshot_has_the_old_code_and_the_present_data() {
    let secret = "KEY = 'hf_abcdefghijklmnopqrstuvwxyz'";
    let top = folder_with(&[
        ("p/src/a.py", "old"),
        ("p/only/hub.py", secret),
        ("p/src/table.csv", "old"),
        ("data/b", "old"),
    ]);
    let (project, store) = (top.path().join("p"), TempDir::new().unwrap());
    let (taken, work) = (store.path().join("taken"), store.path().join("work"));
    Code::of(&project, &[]).copy_to(&taken, &[]).unwrap();
    for name in ["src/a.py", "only/hub.py", "src/table.csv", "../data/b"] {
        fs::write(project.join(name), "new").unwrap();
    }
    let folder = snapshot::lay_out(&taken, &Code::of(&taken, &[]), &project, &work).unwrap();
    let read = |name: &str| fs::read_to_string(folder.join(name)).unwrap();
    assert_eq!(
        ["src/a.py", "only/hub.py", "src/table.csv", "../data/b"].map(read),
        ["old", secret, "new", "new"]
    );
    // The run folder itself holds no secret.
    assert!(folder.join("only/hub.py").is_symlink());
}

#[test]
fn an_environment_is_named_by_what_would_be_installed() {
    let name = |files: &[(&str, &str)], image: &str| -> PathBuf {
        let folder = folder_with(files);
        Requirements::read("r.txt".as_ref(), folder.path(), Device::Hpu)
            .unwrap()
            .environment("/cache".as_ref(), image)
    };
    let plain = name(&[("r.txt", "a==1\n-r s.txt\n"), ("s.txt", "b")], "image");
    let as_saved = [("r.txt", "\u{feff}# why\r\n\r\na==1  # c\r\ntriton\r\n-r s.txt"), ("s.txt", "b\r\n")];
    assert_eq!(name(&as_saved, "image"), plain);
    assert_ne!(name(&as_saved, "another image"), plain);
    assert_ne!(name(&[("r.txt", "a==1\n-r s.txt\n"), ("s.txt", "b==2")], "image"), plain);
    assert_ne!(name(&[("r.txt", "a==1\n-c s.txt\n"), ("s.txt", "b")], "image"), plain);

    for (line, changed, is_new) in
        [("./own", "a.py", true), ("-e ./own", "a.py", false), ("-e ./own", "setup.py", true)]
    {
        let folder = folder_with(&[("r.txt", line), ("own/a.py", "1")]);
        let digest = || Requirements::read("r.txt".as_ref(), folder.path(), Device::Hpu).unwrap().sha256;
        let before = digest();
        fs::write(folder.path().join("own").join(changed), "2").unwrap();
        assert_eq!(digest() != before, is_new, "{line} {changed}");
    }
}

#[test]
fn a_package_for_cuda_is_left_out_only_for_other_cards() {
    let folder = folder_with(&[("r.txt", "flash-attn"), ("train.py", "import flash_attn")]);
    let check = |device| {
        Requirements::read("r.txt".as_ref(), folder.path(), device).unwrap().check(&["train.py".into()])
    };
    assert!(check(Device::Hpu).unwrap_err().message.contains("train.py:1 imports flash_attn"));
    assert_eq!(check(Device::Cuda), Ok(()));
}
