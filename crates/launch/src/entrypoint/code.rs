//! Records what a job runs: the project's code, its commit and the Python's packages.

use std::path::{Path, PathBuf};

use hpurun_core::{Error, Result, counted, files};
use hpurun_node::{Environment, python};
use hpurun_project::{Code, Installed, snapshot};
use hpurun_request::Request;

use super::Settings;
use super::journal::Journal;

const CODE_FOLDER: &str = "code";
const PACKAGES_FILE: &str = "packages.txt";
const WORK_FOLDER: &str = "work";
const MOST_NAMES_SHOWN: usize = 5;

/// Returns the folder to run in, if the job has a snapshot.
pub fn record(
    request: &Request,
    settings: &Settings,
    journal: &mut Journal,
    environment: &Environment,
) -> Result<Option<PathBuf>> {
    let unrecorded = |error: Error| tracing::warn!("the record of what ran is incomplete: {error}");
    keep_packages(request, &settings.folder, environment).unwrap_or_else(unrecorded);
    let command = request.own_command();
    if command.is_empty() {
        return Ok(None);
    }
    let project = std::env::current_dir()?;
    let submission = settings.submission.clone().unwrap_or_default();
    let code = Code::of(submission.snapshot.as_deref().unwrap_or(&project), &command);
    let is_as_submitted =
        submission.snapshot.is_some() || submission.code_sha256.as_ref() == Some(&code.sha256);
    journal.current.commit = match is_as_submitted {
        true => submission.commit.clone(),
        false => hpurun_project::commit(&project),
    };
    if !is_as_submitted && submission.code_sha256.is_some() {
        tracing::warn!(
            fix = "to run the code as it was at submission, pass --snapshot",
            "the job runs files that have changed since it was submitted: {}",
            listed(&code.changed_since(submission.at)).unwrap_or("some were deleted".into())
        );
    }
    keep_code(&code, &settings.folder, journal).unwrap_or_else(unrecorded);

    let Some(taken) = &submission.snapshot else { return Ok(None) };
    let work = settings.folder.join(WORK_FOLDER);
    if !work.exists() && taken.read_dir().is_err() {
        return Err(
            Error::usage(format!("cannot read the snapshot {}", taken.display())).fix("submit the job again")
        );
    }
    let folder = snapshot::lay_out(taken, &code, &project, &work)?;
    tracing::info!("the snapshot runs in {}, where new files with relative paths go", folder.display());
    Ok(Some(folder))
}

/// A later attempt with other code gets a folder of its own.
fn keep_code(code: &Code, job: &Path, journal: &mut Journal) -> Result<()> {
    let same = journal.earlier_starts().iter().find(|start| start.code_sha256.as_ref() == Some(&code.sha256));
    let name = match same.and_then(|start| start.code.clone()) {
        Some(name) => name,
        None => {
            let mut names =
                [CODE_FOLDER.to_owned()].into_iter().chain((2..).map(|it| format!("{CODE_FOLDER}-{it}")));
            let name = names.find(|name| !job.join(name).exists()).unwrap_or_default();
            let with_secrets = code.with_secrets();
            code.copy_to(&job.join(&name), &with_secrets)?;
            if let Some(names) = listed(&with_secrets) {
                tracing::info!("{name}/ leaves out what seems to hold a secret: {names}");
            }
            if code.beyond_limits > 0 {
                tracing::info!(
                    "{name}/ leaves out {} beyond its size limits",
                    counted(code.beyond_limits, "file")
                );
            }
            name
        }
    };
    (journal.current.code, journal.current.code_sha256) = (Some(name), Some(code.sha256.clone()));
    Ok(())
}

fn keep_packages(request: &Request, job: &Path, environment: &Environment) -> Result<()> {
    let named = request.clone().python_mut().and_then(|python| python.path.clone());
    let named = named.or(environment.get(hpurun_core::variables::PYTHON).map(PathBuf::from));
    // The command itself explains a missing Python, if it needs one.
    let Some(python) =
        python::candidates(named.as_deref(), environment).unwrap_or_default().into_iter().next()
    else {
        return Ok(());
    };
    files::write_keeping_old(&job.join(PACKAGES_FILE), Installed::of(&python.path)?.pins().as_bytes())
        .map(drop)
}

fn listed(paths: &[&Path]) -> Option<String> {
    let names: Vec<_> = paths.iter().take(MOST_NAMES_SHOWN).map(|path| path.display().to_string()).collect();
    let more = paths.len().saturating_sub(MOST_NAMES_SHOWN);
    let more = if more > 0 { format!(", and {more} more") } else { String::new() };
    (!names.is_empty()).then(|| names.join(", ") + &more)
}
