//! A file or a whole folder: finding the files, porting each, and writing them back.

use std::borrow::Cow;
use std::path::{Path, PathBuf};
use std::time::Duration;

use hpurun_core::{Error, Finding, Findings, Result, Severity, files, text};
use rayon::prelude::*;
use serde::Serialize;
use walkdir::{DirEntry, WalkDir};

use crate::notebook::{self, Notebook};
use crate::passes::{Ported, port_text, unreadable};
use crate::report::{Mode, Remark};
use crate::{rules, settings};

const MAX_SCRIPT_BYTES: usize = 16 << 20;
/// Notebooks also hold their pictures.
const MAX_NOTEBOOK_BYTES: usize = 256 << 20;
/// A login node has many cores, but also many users.
const MAX_THREADS: usize = 8;

#[derive(Serialize)]
pub struct Port {
    /// What is left to do or to know. Lines are those of the files as they now are on disk.
    #[serde(flatten)]
    pub findings: Findings,
    /// The execution mode that the ported code needs.
    pub mode: Mode,
    pub written: bool,
    /// How many scripts and notebooks were looked at.
    pub scripts: usize,
    pub changed: Vec<ChangedFile>,
}

#[derive(Serialize)]
pub struct ChangedFile {
    /// The file, starting as the user named it.
    pub file: String,
    /// The changes as a unified diff.
    pub diff: String,
    pub rewrites: Vec<Rewritten>,
    #[serde(skip)]
    path: PathBuf,
    #[serde(skip)]
    before: String,
    #[serde(skip)]
    after: String,
}

#[derive(Serialize)]
pub struct Rewritten {
    pub rule: &'static str,
    /// The line, before the port.
    pub line: usize,
}

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Script,
    Notebook,
    Kernel,
    Settings,
}

impl Kind {
    fn of(path: &Path) -> Option<Self> {
        match path.extension()?.to_str()?.to_lowercase().as_str() {
            "py" => Some(Self::Script),
            "ipynb" => Some(Self::Notebook),
            "cu" | "cuh" => Some(Self::Kernel),
            extension => settings::EXTENSIONS.contains(&extension).then_some(Self::Settings),
        }
    }

    fn is_python(self) -> bool {
        matches!(self, Self::Script | Self::Notebook)
    }
}

#[derive(Default)]
struct Outcome {
    changed: Option<ChangedFile>,
    remarks: Vec<Remark>,
}

impl Outcome {
    fn only(findings: impl IntoIterator<Item = Finding>) -> Self {
        Self { changed: None, remarks: findings.into_iter().map(Remark::from).collect() }
    }
}

/// Ports a script, a notebook or every one in a folder, and with `write` replaces the files.
pub fn port(path: &Path, write: bool) -> Result<Port> {
    let (inputs, skipped) = find_inputs(path)?;
    let (mut changed, mut remarks) = (Vec::new(), Outcome::only(skipped).remarks);
    let threads = std::thread::available_parallelism().map_or(1, usize::from).min(MAX_THREADS);
    let pool = (rayon::ThreadPoolBuilder::new().num_threads(threads).build())
        .map_err(|error| Error::failed(format!("cannot start {threads} threads: {error}")))?;
    let outcomes: Vec<_> =
        pool.install(|| inputs.par_iter().map(|(path, kind)| port_file(path, *kind, write)).collect());
    for ((path, _), outcome) in inputs.iter().zip(outcomes) {
        changed.extend(outcome.changed);
        let place = |Remark { finding, mode }| Remark {
            finding: Finding { file: Some(shown(path)), ..finding },
            mode,
        };
        remarks.extend(outcome.remarks.into_iter().map(place));
    }
    if write {
        write_all(&changed)?;
    }
    let (mode, findings) = rules::conclude(remarks);
    let scripts = inputs.iter().filter(|(_, kind)| kind.is_python()).count();
    Ok(Port { findings: Findings { findings }, mode, written: write, scripts, changed })
}

fn shown(path: &Path) -> String {
    path.strip_prefix(".").unwrap_or(path).display().to_string()
}

type Input = (PathBuf, Kind);

/// The files to look at, and a finding for each that could not be reached.
fn find_inputs(path: &Path) -> Result<(Vec<Input>, Vec<Finding>)> {
    let what_to_name = "pass a .py file, a .ipynb notebook or a project's folder";
    let metadata =
        fs_err::metadata(path).map_err(|error| Error::usage(error.to_string()).fix(what_to_name))?;
    if !metadata.is_dir() {
        let kind = if path.extension().is_none() { Some(Kind::Script) } else { Kind::of(path) };
        return match kind.filter(|kind| metadata.is_file() && *kind != Kind::Settings) {
            Some(kind) => Ok((vec![(path.to_owned(), kind)], Vec::new())),
            None => Err(Error::usage(format!("{} is not a Python file", path.display())).fix(what_to_name)),
        };
    }
    let (mut inputs, mut skipped) = (Vec::new(), Vec::new());
    let mut skip = |path: &Path, severity, message: String, fix| {
        skipped
            .push(Finding { file: Some(shown(path)), ..Finding::new("unreadable", severity, message, fix) });
    };
    for entry in WalkDir::new(path).min_depth(1).sort_by_file_name().into_iter().filter_entry(is_user_code) {
        match entry.map(|entry| (Kind::of(entry.path()), entry)) {
            Ok((Some(kind), entry)) if entry.file_type().is_file() => inputs.push((entry.into_path(), kind)),
            Ok((kind, entry))
                if entry.path_is_symlink()
                    && (kind.is_some_and(Kind::is_python) || entry.path().is_dir()) =>
            {
                let fix = "if it points to code outside this folder, port that too";
                skip(entry.path(), Severity::Note, "this symbolic link was not followed".to_owned(), fix);
            }
            Ok(_) => {}
            Err(error) => {
                skip(error.path().unwrap_or(path), Severity::Error, error.to_string(), "make it readable")
            }
        }
    }
    if !inputs.iter().any(|(_, kind)| kind.is_python()) {
        return Err(Error::usage(format!("{} contains no Python file", path.display())).fix(what_to_name));
    }
    Ok((inputs, skipped))
}

/// Leaves out hidden files and installed packages.
fn is_user_code(entry: &DirEntry) -> bool {
    let name = entry.file_name().to_string_lossy();
    let environment = || ["pyvenv.cfg", "conda-meta"].iter().any(|marker| entry.path().join(marker).exists());
    let installed = matches!(&*name, "site-packages" | "dist-packages" | "node_modules" | "__pycache__");
    !(name.starts_with('.') || entry.file_type().is_dir() && (installed || environment()))
}

fn port_file(path: &Path, kind: Kind, write: bool) -> Outcome {
    let outcome = match kind {
        Kind::Kernel => Ok(Outcome::only([rules::kernel_file()])),
        Kind::Settings => {
            Ok(Outcome::only(settings::findings(&text::read(path, settings::MAX_BYTES).unwrap_or_default())))
        }
        Kind::Script => read(path, MAX_SCRIPT_BYTES).and_then(|source| port_script(path, &source, write)),
        Kind::Notebook => {
            read(path, MAX_NOTEBOOK_BYTES).and_then(|source| port_notebook(path, &source, write))
        }
    };
    outcome.unwrap_or_else(|finding| Outcome::only([finding]))
}

struct Source {
    /// Written back with the new text. Empty for most files.
    byte_order_mark: String,
    text: String,
}

fn read(path: &Path, limit: usize) -> std::result::Result<Source, Finding> {
    let file =
        fs_err::File::open(path).map_err(|error| unreadable(1, error.to_string(), "make it readable"))?;
    let bytes = text::read_bytes(file, "it", limit)
        .map_err(|error| unreadable(1, error.message, &error.fix.unwrap_or_default()))?;
    // `decode` also reads UTF-16, but writing such a file back would change its encoding.
    let source = text::decode(&bytes).and_then(|text| {
        let byte_order_mark = str::from_utf8(bytes.strip_suffix(text.as_bytes())?).ok()?.to_owned();
        Some(Source { byte_order_mark, text })
    });
    source.ok_or_else(|| unreadable(1, "it is not UTF-8 text", "save it as UTF-8"))
}

fn port_script(path: &Path, source: &Source, write: bool) -> std::result::Result<Outcome, Finding> {
    if source.text.contains('\r') && !source.text.contains('\n') {
        return Err(unreadable(1, "its lines end in CR alone", "save it with LF or CRLF line endings"));
    }
    let mut ported = port_text(&source.text, |text| Cow::Borrowed(text))?;
    let remarks = placed_remarks(&mut ported, write);
    let rewrites = ported.made.iter().map(|&(rule, line)| Rewritten { rule, line }).collect();
    Ok(Outcome { changed: changed_file(path, source, &ported.text, rewrites), remarks })
}

fn port_notebook(path: &Path, source: &Source, write: bool) -> std::result::Result<Outcome, Finding> {
    let parse = |text| {
        Notebook::parse(text).map_err(|error| {
            let message = format!("this is not a valid notebook in nbformat 4 ({error})");
            unreadable(error.line().max(1), message, "open and save it in Jupyter")
        })
    };
    let locate = |notebook: &Notebook, finding: Finding| {
        let (line, place) = notebook.locate(finding.line.unwrap_or(1));
        Finding { line: Some(line), message: format!("{place}: {}", finding.message), ..finding }
    };
    let before = parse(&source.text)?;
    let mut ported =
        port_text(&before.script(), notebook::python_of).map_err(|finding| locate(&before, finding))?;
    ported.remarks.extend(Outcome::only(notebook::magic_findings(&ported.text)).remarks);
    ported.remarks.sort_by_key(|remark| remark.finding.line);
    let new_text = before.with_script(&ported.text);
    let after = parse(&new_text)?;
    let on_disk = if write { &after } else { &before };
    let remarks = placed_remarks(&mut ported, write).into_iter();
    let remarks =
        remarks.map(|Remark { finding, mode }| Remark { finding: locate(on_disk, finding), mode }).collect();
    let rewrites =
        ported.made.iter().map(|&(rule, line)| Rewritten { rule, line: before.locate(line).0 }).collect();
    Ok(Outcome { changed: changed_file(path, source, &new_text, rewrites), remarks })
}

/// Unless the new text is written, the user can only look a finding up in the old one.
fn placed_remarks(ported: &mut Ported, write: bool) -> Vec<Remark> {
    let mut remarks = std::mem::take(&mut ported.remarks);
    for Remark { finding, .. } in remarks.iter_mut().filter(|_| !write) {
        finding.line = finding.line.map(|line| ported.original_line(line));
    }
    remarks
}

fn changed_file(path: &Path, source: &Source, after: &str, rewrites: Vec<Rewritten>) -> Option<ChangedFile> {
    if rewrites.is_empty() {
        return None;
    }
    let [before, after] = [&source.text, after].map(|text| [&source.byte_order_mark, text].concat());
    let file = shown(path);
    // Past the time limit a diff is longer than it need be, but still right.
    let lines = similar::TextDiff::configure().timeout(Duration::from_secs(1)).diff_lines(&before, &after);
    let diff = lines.unified_diff().header(&file, &file).to_string();
    Some(ChangedFile { file, diff, rewrites, path: path.to_owned(), before, after })
}

/// Changes each file in place, and puts the earlier ones back if one fails.
fn write_all(changed: &[ChangedFile]) -> Result<()> {
    let write = |file: &ChangedFile, text: &str| {
        // Through a link, which stays one.
        let path = fs_err::canonicalize(&file.path)?;
        if fs_err::metadata(&path)?.permissions().readonly() {
            return Err(
                Error::failed(format!("{} is read-only", file.file)).fix("make it writable, or port a copy")
            );
        }
        files::rewrite(&path, text.as_bytes())
    };
    for (index, file) in changed.iter().enumerate() {
        if let Err(error) = write(file, &file.after) {
            let stuck = changed[..index].iter().filter(|file| write(file, &file.before).is_err());
            let state = match stuck.map(|file| file.file.as_str()).collect::<Vec<_>>().join(", ") {
                none if none.is_empty() => "no file was changed".to_owned(),
                files => format!("only these were ported: {files}"),
            };
            return Err(Error { message: format!("{}; {state}", error.message), ..error });
        }
    }
    Ok(())
}
