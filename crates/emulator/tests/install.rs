//! Installing for Pythons that cannot have the emulator. python/tests has those that can.

use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{io, thread};

use hpurun_core::ErrorKind;
use hpurun_emulator::install;

/// A virtual environment with no packages, and its folder for them.
fn bare_python(root: &Path) -> io::Result<(PathBuf, PathBuf)> {
    assert!(Command::new("python3").args(["-m", "venv", "--without-pip"]).arg(root).status()?.success());
    let version = fs_err::read_dir(root.join("lib"))?.next().ok_or(io::ErrorKind::NotFound)??;
    Ok((root.join("bin/python"), version.path().join("site-packages")))
}

#[test]
fn many_callers_unpack_one_whole_folder() {
    let root = tempfile::tempdir().unwrap();
    let (python, _) = bare_python(&root.path().join("venv")).unwrap();
    let cache = root.path().join("cache");
    thread::scope(|scope| {
        for _ in 0..8 {
            scope.spawn(|| {
                let error = install(&python, &cache).unwrap_err();
                assert_eq!(error.kind, ErrorKind::Usage);
                assert!(error.message.contains("needs PyTorch"), "{error}");
            });
        }
    });

    let entries = fs_err::read_dir(cache.join("emulator")).unwrap().map(|entry| entry.unwrap().path());
    let folders: Vec<_> = entries.filter(|path| path.is_dir()).collect();
    assert_eq!(folders.len(), 1);
    assert!(folders[0].join("habana_frameworks/torch/core/__init__.py").is_file());
    assert!(!folders[0].join("habana_frameworks/__pycache__").exists());
}

#[test]
fn a_real_bridge_is_never_shadowed() {
    let root = tempfile::tempdir().unwrap();
    let (python, packages) = bare_python(&root.path().join("venv")).unwrap();
    fs_err::create_dir_all(packages.join("habana_frameworks/torch")).unwrap();
    let error = install(&python, root.path()).unwrap_err();
    assert_eq!(error.kind, ErrorKind::Usage);
    assert!(error.message.contains("has Intel's Gaudi bridge in"), "{error}");
}

#[test]
fn a_program_that_is_not_python_is_named() {
    let root = tempfile::tempdir().unwrap();
    let python = root.path().join("python");
    assert!(install(&python, root.path()).unwrap_err().message.starts_with("cannot start"));
    symlink("/bin/false", &python).unwrap();
    assert!(
        install(&python, root.path()).unwrap_err().message.contains("could not prepare the HPU emulator")
    );
}
