//! Which files are a project's code, and copies of them.

use std::collections::{HashMap, HashSet};
use std::ffi::OsString;
use std::fs::Permissions;
use std::os::unix::fs::{MetadataExt, PermissionsExt, chown};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Mutex;
use std::time::Duration;

use hpurun_core::job_record::JOB_FILE;
use hpurun_core::{Result, files, secrets};
use hpurun_node::command;
use ignore::{DirEntry, WalkBuilder};

use crate::{make_folder_once, short_digest};

const SOURCE: [&str; 12] = ["py", "pyx", "sh", "bash", "sbatch", "slurm", "c", "cc", "cpp", "cu", "h", "hpp"];
const SETTINGS: [&str; 8] = ["yaml", "yml", "toml", "json", "cfg", "ini", "gin", "jsonnet"];
const MAX_FILE_BYTES: u64 = 1 << 20;
const MAX_BYTES: u64 = 16 << 20;
const MAX_FILES: usize = 2000;
/// A folder with more entries below it is a data set, and reading it all would take minutes.
const MAX_ENTRIES_PER_FOLDER: usize = 5000;
const MAX_ENTRIES: usize = 50_000;

/// The script, and the small source and configuration files of its working folder that git does not ignore.
pub struct Code {
    root: PathBuf,
    files: Vec<File>,
    /// How many more were too large or too many.
    pub beyond_limits: usize,
    pub sha256: String,
}

struct File {
    /// Within the copy.
    name: PathBuf,
    path: PathBuf,
    content: Vec<u8>,
}

impl Code {
    /// `command` is the script and its arguments. The script, and the files of the project that the arguments name,
    /// are code even if git ignores them.
    pub fn of(root: &Path, command: &[OsString]) -> Self {
        let named =
            command.iter().skip(1).filter_map(|word| Some(root.join(word.to_str()?.rsplit('=').next()?)));
        let named = named.filter(|path| is_code(path) && inside(path, root).is_some());
        let named: Vec<_> =
            command.first().map(|script| root.join(script)).into_iter().chain(named).collect();
        let mut paths = candidates(root);
        // If not all fit, the source is kept first.
        paths.sort_by_cached_key(|path| {
            (!has_extension(path, &SOURCE), path.components().count(), path.clone())
        });
        let (mut files, mut bytes, mut beyond_limits) = (Vec::new(), 0, 0);
        let mut names = HashSet::new();
        for path in named.into_iter().filter(|path| path.is_file()).chain(paths) {
            let name = inside(&path, root).or(path.file_name().map(Path::new)).unwrap_or(&path);
            let name: PathBuf = name.components().collect();
            if !names.insert(name.clone()) {
                continue;
            }
            let size = path.metadata().map_or(0, |file| file.len());
            if size > MAX_FILE_BYTES || bytes + size > MAX_BYTES || files.len() == MAX_FILES {
                beyond_limits += 1;
            } else if let Ok(content) = std::fs::read(&path) {
                bytes += size;
                files.push(File { name, path, content });
            }
        }
        let parts = files.iter().flat_map(|file| [file.name.as_os_str().as_encoded_bytes(), &file.content]);
        Self { root: root.to_owned(), sha256: short_digest(parts), files, beyond_limits }
    }

    /// `time` is in seconds since 1970.
    pub fn changed_since(&self, time: f64) -> Vec<&Path> {
        // Unlike the time of the content, this one also moves when a file is renamed into place.
        let changed = |file: &&File| {
            file.path.metadata().is_ok_and(|it| it.ctime() as f64 + it.ctime_nsec() as f64 / 1e9 > time)
        };
        self.files.iter().filter(changed).map(|file| file.name.as_path()).collect()
    }

    /// The files that stay out of a run folder, which people share.
    pub fn with_secrets(&self) -> Vec<&Path> {
        self.files.iter().filter(|file| file.has_secret()).map(|file| file.name.as_path()).collect()
    }

    /// Copies all but `left_out` to a new folder, which is no easier to read than the project.
    pub fn copy_to(&self, folder: &Path, left_out: &[&Path]) -> Result<()> {
        make_folder_once(folder, |draft| {
            keep_private_as(&self.root, draft)?;
            for file in self.files.iter().filter(|file| !left_out.contains(&file.name.as_path())) {
                let below: Vec<_> = file.name.ancestors().skip(1).collect();
                for name in below.into_iter().rev().filter(|name| !draft.join(name).exists()) {
                    fs_err::create_dir(draft.join(name))?;
                    keep_private_as(&self.root.join(name), &draft.join(name))?;
                }
                files::create_as_private_as(&file.path, &draft.join(&file.name), &file.content)?;
            }
            Ok(())
        })
    }
}

/// Gives a new folder its model's owner, and closes it unless everybody can reach and read the model.
pub(crate) fn keep_private_as(model: &Path, folder: &Path) -> Result<()> {
    let real = fs_err::canonicalize(model)?;
    let allows = |path: &Path, bits: u32| path.metadata().is_ok_and(|it| it.mode() & bits == bits);
    let is_public = allows(&real, 0o004) && real.ancestors().all(|path| allows(path, 0o001));
    let owner = fs_err::metadata(&real)?;
    // Only root may give a folder away.
    let _ = chown(folder, Some(owner.uid()), Some(owner.gid()));
    Ok(fs_err::set_permissions(folder, Permissions::from_mode(if is_public { 0o755 } else { 0o700 }))?)
}

impl File {
    fn has_secret(&self) -> bool {
        let is_source = has_extension(&self.name, &SOURCE);
        let stem = self.name.file_stem().unwrap_or_default().to_string_lossy().to_lowercase();
        let by_name = ["secret", "credential", "password", "kaggle"].iter().any(|word| stem.contains(word));
        let text = String::from_utf8_lossy(&self.content);
        let sets_secret = |line: &str| {
            let (name, value) = line.split_once(['=', ':'])?;
            let (name, value) =
                (name.trim_matches([' ', '\t', '"', '\'']), value.trim().trim_end_matches(','));
            let literal = value.trim_matches(['"', '\'']);
            // In Python, only a string can be a secret: `token = next(tokens)` is not one.
            let is_literal = literal.len() + 2 == value.len() || !has_extension(&self.name, &["py"]);
            let is_word =
                literal.chars().all(|it| it.is_ascii_alphanumeric() || "-_+/=.!@#%^&*".contains(it));
            Some(is_literal && is_word && literal.len() >= 8 && secrets::is_secret(name, literal))
        };
        (by_name && !is_source)
            || text.contains("PRIVATE KEY-----")
            || secrets::has_secret_shape(&text)
            || text.lines().any(|line| sets_secret(line) == Some(true))
    }
}

fn has_extension(path: &Path, extensions: &[&str]) -> bool {
    path.extension().is_some_and(|own| extensions.iter().any(|it| own.eq_ignore_ascii_case(it)))
}

fn candidates(root: &Path) -> Vec<PathBuf> {
    let (seen, top) = (Mutex::new(HashMap::<PathBuf, usize>::new()), root.to_owned());
    let within_limits = move |entry: &DirEntry| {
        let first = entry.path().strip_prefix(&top).ok()?.iter().next()?;
        let mut seen = seen.lock().ok()?;
        let count = seen.entry(first.into()).or_default();
        *count += 1;
        Some(*count <= MAX_ENTRIES_PER_FOLDER)
    };
    let in_repository = repository(root).is_some();
    let walk = WalkBuilder::new(root)
        .follow_links(true)
        .parents(in_repository)
        .require_git(in_repository)
        // The login node and the Pod may not share the user's own settings.
        .git_global(false)
        .sort_by_file_name(Ord::cmp)
        .filter_entry(move |entry| within_limits(entry) != Some(false) && !is_made_by_a_tool(entry))
        .build();
    walk.flatten().take(MAX_ENTRIES).map(DirEntry::into_path).filter(|path| is_code(path)).collect()
}

fn is_code(path: &Path) -> bool {
    let name = path.file_name().unwrap_or_default().to_string_lossy().to_lowercase();
    let lists_packages =
        name.ends_with(".txt") && ["requirements", "constraints"].iter().any(|it| name.contains(it));
    (lists_packages || has_extension(path, &SOURCE) || has_extension(path, &SETTINGS)) && path.is_file()
}

fn inside<'a>(path: &'a Path, root: &Path) -> Option<&'a Path> {
    path.strip_prefix(root).ok().filter(|name| !name.iter().any(|part| part == ".."))
}

/// Installed packages, build output, run folders, and folders that are too large to hold code.
fn is_made_by_a_tool(entry: &DirEntry) -> bool {
    if !entry.file_type().is_some_and(|kind| kind.is_dir()) {
        return false;
    }
    let (path, name) = (entry.path(), entry.file_name().to_string_lossy());
    ["site-packages", "node_modules", "__pycache__", "hpurun-runs", "wandb"].contains(&&*name)
        || ["pyvenv.cfg", "conda-meta", "CACHEDIR.TAG", ".running.lock"]
            .iter()
            .any(|it| path.join(it).exists())
        || (path.join(JOB_FILE).exists() && path.join("logs").exists())
        || (name == "build" && path.join("lib").exists())
        || path.read_dir().is_ok_and(|mut entries| entries.nth(MAX_ENTRIES_PER_FOLDER).is_some())
}

/// A home folder under version control is no project.
fn repository(folder: &Path) -> Option<&Path> {
    let home = std::env::home_dir();
    folder.ancestors().take_while(|it| Some(*it) != home.as_deref()).find(|it| it.join(".git").exists())
}

/// The commit that is checked out, if the folder is in a repository and this machine has git.
pub fn commit(folder: &Path) -> Option<String> {
    let mut git = Command::new("git");
    // A Pod may run as another user than the owner. This command runs nothing of the repository's.
    git.current_dir(repository(folder)?).args(["-c", "safe.directory=*", "rev-parse", "--verify", "HEAD"]);
    let answer = command::ask(&mut git, Duration::from_secs(20)).ok()?;
    Some(answer.stdout.trim().to_owned()).filter(|commit| !commit.is_empty())
}
