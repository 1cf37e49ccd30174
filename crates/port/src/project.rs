//! A file or a whole folder: finding the files, porting each, and writing them back.

use std::borrow::Cow;
use std::path::{Path, PathBuf};
use std::time::Duration;

use hpurun_core::{Error, Finding, Findings, Result, Severity, counted, files, text};
use rayon::prelude::*;
use serde::Serialize;

use crate::inputs::{self, Input, Kind, Modules, shown};
use crate::notebook::{self, Notebook};
use crate::passes::{Ported, port_text, unreadable};
use crate::report::{Generation, Mode, Remark};
use crate::{rules, surroundings};

pub(crate) const MAX_SCRIPT_BYTES: usize = 16 << 20;
/// Notebooks also hold their pictures.
const MAX_NOTEBOOK_BYTES: usize = 256 << 20;
/// A login node has many cores, but also many users.
const MAX_THREADS: usize = 8;

/// Which files to change.
#[derive(Clone, Copy, PartialEq)]
pub enum Write {
    Nothing,
    /// The file, or those in the folder.
    Named,
    /// Also the modules that a script imports.
    WithImports,
}

#[derive(Serialize)]
pub struct Port {
    /// What is left to do or to know. Lines are those of the files as they now are on disk.
    #[serde(flatten)]
    pub findings: Findings,
    /// The execution mode that the ported code needs.
    pub mode: Mode,
    /// The oldest card that it runs on.
    pub generation: Generation,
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
    /// Whether the user did not name it, but a script that imports it.
    pub imported: bool,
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

#[derive(Default)]
struct Outcome {
    changed: Option<ChangedFile>,
    remarks: Vec<Remark>,
    imports: Vec<String>,
}

impl Outcome {
    fn only(findings: impl IntoIterator<Item = Finding>) -> Self {
        Self { remarks: findings.into_iter().map(Remark::from).collect(), ..Self::default() }
    }
}

/// Ports a script or a notebook with the modules that it imports, or every one in a folder.
pub fn port(path: &Path, write: Write) -> Result<Port> {
    let (mut inputs, mut skipped) = inputs::find(path)?;
    let threads = std::thread::available_parallelism().map_or(1, usize::from).min(MAX_THREADS);
    let pool = (rayon::ThreadPoolBuilder::new().num_threads(threads).build())
        .map_err(|error| Error::failed(format!("cannot start {threads} threads: {error}")))?;
    let port_all = |inputs: &[Input], write: bool| -> Vec<Outcome> {
        pool.install(|| inputs.par_iter().map(|(path, kind)| port_file(path, *kind, write)).collect())
    };
    let (named, written) = (inputs.len(), write != Write::Nothing);
    let mut outcomes = port_all(&inputs, written);
    if !path.is_dir() {
        let (mut modules, mut followed) = (Modules::of(path), 0);
        while followed < inputs.len() {
            let imports = inputs.iter().zip(&outcomes).skip(followed);
            let imports =
                imports.flat_map(|((file, _), outcome)| outcome.imports.iter().map(move |name| (file, name)));
            let found: Vec<Input> = imports.flat_map(|(file, name)| modules.imported(file, name)).collect();
            followed = inputs.len();
            outcomes.extend(port_all(&found, write == Write::WithImports));
            inputs.extend(found);
        }
        skipped.extend(modules.skipped);
    }
    let (mut changed, mut remarks) = (Vec::new(), Vec::new());
    for (index, ((file, _), mut outcome)) in inputs.iter().zip(outcomes).enumerate() {
        match outcome.changed.map(|file| ChangedFile { imported: index >= named, ..file }) {
            Some(file) if file.imported && write == Write::Named => {
                outcome.remarks.insert(0, unported(&file, path))
            }
            file => changed.extend(file),
        }
        outcome.remarks.iter_mut().for_each(|remark| remark.finding.file = Some(shown(file)));
        remarks.push(outcome.remarks);
    }
    let remarks = surroundings::add(path, &inputs, remarks);
    if written {
        write_all(&changed)?;
    }
    let (mode, generation, findings) =
        rules::conclude(Outcome::only(skipped).remarks.into_iter().chain(remarks).collect());
    let scripts = inputs.iter().filter(|(_, kind)| kind.is_python()).count();
    Ok(Port { findings: Findings { findings }, mode, generation, written, scripts, changed })
}

/// Other scripts may share a module, so `--write` alone changes no file that the user did not name.
fn unported(module: &ChangedFile, script: &Path) -> Remark {
    let changes = counted(module.rewrites.len(), "change");
    let message = format!("the script imports this file, which still needs {changes}");
    let script = shown(script);
    let fix =
        format!("run `hpurun port --write --imports {}`", shlex::try_quote(&script).unwrap_or_default());
    let line = module.rewrites.first().map(|rewrite| rewrite.line);
    Finding { line, ..Finding::new("imported-file", Severity::Error, message, fix) }.into()
}

fn port_file(path: &Path, kind: Kind, write: bool) -> Outcome {
    let outcome = match kind {
        Kind::Kernel => Ok(Outcome::only([rules::kernel_file()])),
        // What a setting means depends on the frameworks, so these wait for the code.
        Kind::Settings => Ok(Outcome::default()),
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
    Ok(Outcome {
        changed: changed_file(path, source, &ported.text, rewrites),
        remarks,
        imports: ported.imports,
    })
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
    let script = before.script();
    let broken = notebook::broken_cells(&script);
    let mut ported = port_text(&script, |text| notebook::python_of(text, &broken))
        .map_err(|finding| locate(&before, finding))?;
    if !broken.is_empty() {
        // Again, for the lines of the new text.
        let broken = notebook::broken_cells(&ported.text).into_iter();
        ported.remarks.extend(broken.map(|(_, finding)| finding.into()));
    }
    ported.remarks.extend(Outcome::only(notebook::magic_findings(&ported.text)).remarks);
    ported.remarks.sort_by_key(|remark| remark.finding.line);
    let new_text = before.with_script(&ported.text);
    let after = parse(&new_text)?;
    let on_disk = if write { &after } else { &before };
    let remarks = placed_remarks(&mut ported, write).into_iter();
    let remarks =
        remarks.map(|Remark { finding, need }| Remark { finding: locate(on_disk, finding), need }).collect();
    let rewrites =
        ported.made.iter().map(|&(rule, line)| Rewritten { rule, line: before.locate(line).0 }).collect();
    Ok(Outcome { changed: changed_file(path, source, &new_text, rewrites), remarks, imports: ported.imports })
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
    Some(ChangedFile { file, diff, rewrites, imported: false, path: path.to_owned(), before, after })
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
