//! `--requirements`: a virtual environment over another Python's packages, in which that Python's torch stays.

use std::collections::BTreeMap;
use std::io;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::Duration;

use hpurun_core::{Device, Error, Result, counted};
use hpurun_node::command;
use hpurun_port::{Packages, Requirement};
use serde::Deserialize;

use crate::{Code, draft_beside, short_digest};

const LIST_PACKAGES: &str = include_str!("../../../python/list_packages.py");
/// Packages that are built together with torch, or the starts of their names.
const COMPANIONS: [&str; 6] =
    ["torch", "torchvision", "torchaudio", "torchtext", "habana", "neural-compressor"];
/// Where an editable package lists what it depends on.
const PACKAGING: [&str; 4] = ["pyproject.toml", "setup.py", "setup.cfg", "requirements.txt"];

/// What a Python has.
#[derive(Deserialize)]
pub struct Installed {
    python: String,
    versions: BTreeMap<String, String>,
    folders: Vec<String>,
}

impl Installed {
    pub fn of(python: &Path) -> Result<Self> {
        let unusable =
            |why: &str| Error::usage(format!("{} cannot list its packages: {why}", python.display()));
        let answer = command::ask(Command::new(python).args(["-c", LIST_PACKAGES]), Duration::from_secs(120))
            .map_err(|error| unusable(&error.to_string()))?;
        // A sitecustomize may print before the answer.
        serde_json::from_str(answer.stdout.lines().last().unwrap_or_default())
            .map_err(|_| unusable(answer.last_line()))
    }

    /// In the form of `pip freeze`.
    pub fn pins(&self) -> String {
        self.versions.iter().map(|(name, version)| format!("{name}=={version}\n")).collect()
    }

    /// The packages that must not be replaced.
    fn kept(&self) -> BTreeMap<&str, &str> {
        let is_companion = |name: &str| {
            COMPANIONS.iter().any(|it| name == *it || (!it.starts_with("torch") && name.starts_with(it)))
        };
        let versions = self.versions.iter().map(|(name, version)| (name.as_str(), version.as_str()));
        versions.filter(|(name, _)| is_companion(name)).collect()
    }
}

/// A requirements file, with the files that it includes.
pub struct Requirements {
    packages: Packages,
    /// Where its relative paths start, as for pip.
    folder: PathBuf,
    /// Of what would be installed. Comments and layout do not count, and local packages do.
    pub sha256: String,
}

impl Requirements {
    pub fn read(file: &Path, folder: &Path, device: Device) -> Result<Self> {
        let mut packages = Packages::read(&folder.join(file), device)?;
        let mut parts = Vec::new();
        for line in &mut packages.kept {
            line.whole = with_absolute_links(line);
            parts.push(format!("{} {}", line.installs, line.whole).into_bytes());
            if let Some(path) = local_path(&line.whole, folder) {
                parts.push(path.as_os_str().as_encoded_bytes().into());
                parts.push(match path.is_dir() {
                    true if is_editable(&line.whole) => {
                        short_digest(PACKAGING.map(|name| std::fs::read(path.join(name)).unwrap_or_default()))
                            .into()
                    }
                    true => Code::of(&path, &[]).sha256.into(),
                    false => short_digest([fs_err::read(&path)?]).into(),
                });
            }
        }
        Ok(Self { packages, folder: folder.to_owned(), sha256: short_digest(parts) })
    }

    pub fn has_editable_package(&self) -> bool {
        self.packages.kept.iter().any(|line| is_editable(&line.whole))
    }

    /// Says which packages are left out, and refuses scripts that cannot start without them.
    pub fn check(&self, scripts: &[PathBuf]) -> Result<()> {
        scripts.iter().try_for_each(|script| self.packages.check_imports(&self.folder.join(script)))?;
        let names: Vec<_> = self.packages.for_cuda.iter().map(|line| line.name.as_str()).collect();
        if !names.is_empty() {
            tracing::warn!(
                fix = "`hpurun port` shows where the code uses them, and what to use on a Gaudi",
                "left out {} built for NVIDIA GPUs: {}",
                counted(names.len(), "package"),
                names.join(", ")
            );
        }
        Ok(())
    }

    /// Its environment's folder, over the packages of the image or Python that `base` names.
    pub fn environment(&self, cache: &Path, base: &str) -> PathBuf {
        cache.join("environments").join(short_digest([base, &self.sha256]))
    }

    /// Makes the environment on this machine, unless it is there, and returns its Python.
    pub fn provide(&self, python: &Path, cache: &Path) -> Result<PathBuf> {
        let base = Installed::of(python)?;
        let environment =
            self.environment(cache, &format!("{} {:?} {}", base.python, base.folders, base.pins()));
        self.make(python, &environment)?;
        Ok(environment.join("bin/python"))
    }

    /// A virtual environment cannot be moved. So each maker fills a folder of its own, and `into` becomes a link to
    /// the first that is complete.
    pub fn make(&self, python: &Path, into: &Path) -> Result<()> {
        if into.exists() {
            return Ok(());
        }
        let (base, draft) = (Installed::of(python)?, draft_beside(into)?);
        tracing::info!("installing the requirements in {}", into.display());
        let without_pip = base.versions.contains_key("pip").then_some("--without-pip");
        run(Command::new(python).args(["-m", "venv"]).args(without_pip).arg(draft.path()), "venv")?;
        let own = draft.path().join("bin/python");
        // --system-site-packages would miss the packages of a base that is itself a virtual environment.
        let added: String = (base.folders.iter())
            .map(|folder| {
                format!("import site; site.addsitedir({})\n", serde_json::Value::from(folder.as_str()))
            })
            .collect();
        for folder in Installed::of(&own)?.folders.iter().filter(|it| Path::new(it).starts_with(draft.path()))
        {
            fs_err::write(Path::new(folder).join("zz-base.pth"), &added)?;
        }
        self.install(&own, &base)?;
        let installed = Installed::of(&own)?;
        if let Some((name, version)) =
            base.kept().into_iter().find(|it| installed.kept().get(it.0) != Some(&it.1))
        {
            return Err(Error::failed(format!("the requirements have replaced {name} {version}"))
                .fix(format!("remove the line that installs another {name}")));
        }
        fs_err::write(draft.path().join("packages.txt"), installed.pins())?;
        // A link whose folder was deleted is in the way.
        if into.is_symlink() && !into.exists() {
            fs_err::remove_file(into)?;
        }
        match fs_err::os::unix::fs::symlink(draft.path().file_name().unwrap_or_default(), into) {
            Ok(()) => drop(draft.keep()),
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {}
            Err(error) => return Err(error.into()),
        }
        Ok(())
    }

    fn install(&self, python: &Path, base: &Installed) -> Result<()> {
        let kept = base.kept();
        let mut wanted = String::new();
        let mut constraints: String =
            kept.iter().map(|(name, version)| format!("{name}=={version}\n")).collect();
        for line in &self.packages.kept {
            match kept.get(line.name.as_str()) {
                Some(version) if line.allows(version) => {}
                Some(version) => tracing::warn!(
                    "{}:{}: left out `{}`, so that {} stays at {version}",
                    line.file,
                    line.line,
                    line.text,
                    line.name
                ),
                None if line.installs => wanted += &format!("{}\n", line.whole),
                None => constraints += &format!("{}\n", line.whole),
            }
        }
        // These may hold an index's password, so they stay out of the environment's folder.
        let files = [("--requirement", wanted), ("--constraint", constraints)];
        let (private, mut pip) = (tempfile::tempdir()?, Command::new(python));
        pip.args([
            "-m",
            "pip",
            "install",
            "--disable-pip-version-check",
            "--no-warn-script-location",
            "--no-input",
        ]);
        for (flag, text) in files {
            let file = private.path().join(format!("{}s.txt", &flag[2..]));
            hpurun_core::files::create_private(&file, text.as_bytes())?;
            pip.arg(flag).arg(file);
        }
        pip.current_dir(&self.folder).envs([("PIP_ROOT_USER_ACTION", "ignore"), ("PIP_USER", "false")]);
        run(&mut pip, "pip").map_err(|error| match kept.get("torch") {
            Some(torch) => error.fix(format!(
                "its message is above; if a package needs another torch than {torch}, choose an older release of it"
            )),
            None => error,
        })
    }
}

fn run(command: &mut Command, name: &str) -> Result<()> {
    command::log_start(command);
    match command.stdin(Stdio::null()).stdout(io::stderr()).status()? {
        status if status.success() => Ok(()),
        _ => Err(Error::failed(format!("{name} failed, so the requirements are not installed"))
            .fix("its message is above")),
    }
}

fn is_editable(line: &str) -> bool {
    line.starts_with("-e") || line.starts_with("--editable")
}

/// The file or folder that a line installs, if it is on this machine.
fn local_path(line: &str, folder: &Path) -> Option<PathBuf> {
    let line = line.trim_start_matches("--editable").trim_start_matches("-e").trim_start_matches([' ', '=']);
    let named = line.split_once("file://").map_or(line, |(_, path)| path);
    let path = named.split(['[', ';', '#', ' ']).next()?;
    let is_path =
        path.starts_with('.') || path.contains('/') || path.ends_with(".whl") || path.ends_with(".gz");
    Some(folder.join(path)).filter(|path| is_path && path.exists())
}

/// pip looks for the folder of `--find-links` beside the file that names it.
fn with_absolute_links(line: &Requirement) -> String {
    let links = line.whole.strip_prefix("--find-links").or(line.whole.strip_prefix("-f"));
    let folder = links.map(|it| Path::new(&line.file).with_file_name(it.trim_matches([' ', '=', '"', '\''])));
    match folder.filter(|folder| folder.exists()) {
        Some(folder) => format!("--find-links \"{}\"", folder.display()),
        None => line.whole.clone(),
    }
}
