//! Runs, studies and comparisons, for people and for programs.
//!
//! Each subject is first laid out as a [`layout::Section`], which the terminal and the HTML page then show in
//! their own ways. So the two cannot disagree, and text is escaped in one place for each.

mod attempts;
mod comparison;
mod history;
mod html;
mod layout;
mod plot;
mod progress;
mod rows;
mod run;
mod sizing;
mod study;
mod tensorboard;
mod terminal;
mod units;
mod usage;

use std::path::{Path, PathBuf};

use hpurun_core::record::{METRICS_FILE, RESULT_FILE};
use hpurun_core::{Error, Result};
use hpurun_study::comparison::{COMPARISON_FILE, Comparison};
use hpurun_study::scaling::{STUDY_FILE, Study};
use serde::Serialize;

pub use self::history::History;
pub use crate::html::PAGE_TITLE;
use crate::layout::Section;
pub use crate::progress::slow_rank;
pub use crate::run::Run;
pub use crate::sizing::sizing;
pub use crate::terminal::table;
pub use crate::units::figure;

/// The version of the JSON document.
const FORMAT: u32 = 1;
/// Any one of these makes a folder a subject.
const KNOWN_FILES: [&str; 5] = [STUDY_FILE, COMPARISON_FILE, RESULT_FILE, METRICS_FILE, run::MARKER_FILE];
/// How far below a given folder subjects are looked for. The copies of an array are two levels below a site's runs.
const DEPTH: u32 = 3;

#[derive(Debug, Serialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
pub enum Content {
    /// Of `train` or `run`.
    Run(Box<Run>),
    /// Of `bench`.
    Study(Box<Study>),
    /// Of `compare`.
    Comparison(Box<Comparison>),
}

#[derive(Debug, Serialize)]
pub struct Subject {
    /// As the user named it.
    pub folder: String,
    #[serde(skip)]
    path: PathBuf,
    #[serde(flatten)]
    pub content: Content,
}

impl Subject {
    fn new(path: &Path, content: Content) -> Self {
        Self { folder: path.display().to_string(), path: path.to_owned(), content }
    }

    fn read(folder: &Path) -> Result<Self> {
        let content = if folder.join(STUDY_FILE).exists() {
            Content::Study(Study::read(folder)?.into())
        } else if folder.join(COMPARISON_FILE).exists() {
            Content::Comparison(Comparison::read(folder)?.into())
        } else {
            Content::Run(Run::read(folder)?.into())
        };
        Ok(Self::new(folder, content))
    }
}

/// The JSON document of `hpurun report`.
#[derive(Debug, Serialize)]
pub struct Report {
    format: u32,
    /// In the order given.
    pub reports: Vec<Subject>,
}

impl Report {
    /// Of one thing that has just been measured.
    pub fn of(folder: &Path, content: Content) -> Self {
        Self { format: FORMAT, reports: vec![Subject::new(folder, content)] }
    }

    /// Each path is a subject's folder, one of its files, or a folder with such folders below it.
    pub fn read(paths: &[PathBuf]) -> Result<Self> {
        let mut reports = Vec::new();
        for path in paths {
            for folder in folders(path)? {
                reports.push(Subject::read(&folder)?);
            }
        }
        Ok(Self { format: FORMAT, reports })
    }

    fn sections(&self) -> Vec<Section> {
        let runs = self.reports.iter().filter_map(|subject| match &subject.content {
            Content::Run(run) => Some((subject.folder.as_str(), &**run)),
            _ => None,
        });
        let own = self.reports.iter().map(|Subject { folder, content, .. }| match content {
            Content::Run(run) => run.section(folder),
            Content::Study(found) => study::section(folder, found),
            Content::Comparison(found) => comparison::section(folder, found),
        });
        run::overview(&runs.collect::<Vec<_>>()).into_iter().chain(own).collect()
    }

    /// Tables for a terminal of this many columns.
    pub fn text(&self, width: u16) -> String {
        terminal::render(&self.sections(), width)
    }

    /// One page that needs no other file, no network and no script.
    pub fn html(&self) -> String {
        html::render(&self.sections())
    }

    /// A row for each run, each size of a study, and each layer and step of a comparison.
    pub fn csv(&self) -> Result<String> {
        rows::csv(&self.reports)
    }

    /// Writes a folder of events for each run that has metrics, and says how many there were.
    pub fn write_tensorboard(&self, folder: &Path) -> Result<usize> {
        tensorboard::write(&self.reports, folder)
    }
}

fn folders(path: &Path) -> Result<Vec<PathBuf>> {
    if path.is_file() && KNOWN_FILES.iter().any(|name| path.ends_with(name)) {
        let parent = path.parent().filter(|parent| !parent.as_os_str().is_empty());
        return Ok(vec![parent.unwrap_or(".".as_ref()).to_owned()]);
    }
    let refuse = |why: String| {
        Error::usage(why).fix(
            "pass the output folder of train, run, bench or compare: one in hpurun-runs/, or for a job the one \
             that `hpurun status NAME` shows",
        )
    };
    match subjects_in(path, DEPTH).map_err(|error| refuse(error.to_string()))? {
        none if none.is_empty() => {
            Err(refuse(format!("{} contains no run, study or comparison", path.display())))
        }
        found => Ok(found),
    }
}

fn subjects_in(folder: &Path, depth: u32) -> std::io::Result<Vec<PathBuf>> {
    if KNOWN_FILES.iter().any(|name| folder.join(name).exists()) {
        return Ok(vec![folder.to_owned()]);
    }
    let Some(depth) = depth.checked_sub(1) else { return Ok(Vec::new()) };
    let mut inside: Vec<_> = fs_err::read_dir(folder)?.flatten().map(|entry| entry.path()).collect();
    // By number where names are numbers, as an array's are.
    inside.sort_by_cached_key(|path| {
        (path.file_name().and_then(|name| name.to_str()?.parse::<u64>().ok()), path.clone())
    });
    Ok(inside.iter().flat_map(|path| subjects_in(path, depth).unwrap_or_default()).collect())
}
