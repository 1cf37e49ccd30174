//! Converts a Slurm batch script to a [`Job`], without running any of it.
//!
//! The header becomes the job's size and settings. In the body each launch becomes `hpurun run`, and what only
//! Slurm needs is dropped. If one launch is all that is left it is the job's command; otherwise the job runs a
//! script. Every line that does not keep its meaning gets a [`Finding`].

mod allocation;
mod body;
mod direct;
mod edits;
mod header;
mod launch;
mod notes;
mod script;
mod settings;
mod slurm_only;
mod values;
mod variables;

use hpurun_core::{Error, Finding, Result, Severity};
use hpurun_job::{Job, Script, Secret, Site, Task, name_from};
use sha2::{Digest, Sha256};

use allocation::Allocation;
use body::Body;
use header::Header;
use notes::Notes;

/// The size limit with which callers read an sbatch file.
pub const MAX_BYTES: usize = hpurun_shell::MAX_BYTES;

/// What `sbatch` would take from its own command line and environment.
#[derive(Clone, Debug, Default)]
pub struct Submission<'a> {
    /// The file's name, for findings and for a job that has no name of its own.
    pub file: &'a str,
    /// The folder that the job is submitted from, if Pods mount it.
    pub folder: Option<&'a str>,
    pub chdir: Option<&'a str>,
    pub cards: Option<u32>,
    pub time: Option<std::time::Duration>,
    pub arguments: &'a [String],
    pub variables: &'a [(String, String)],
    pub secrets: &'a [Secret],
    /// The names of the submitting shell's variables, which sbatch would pass on.
    pub shell_variables: &'a [String],
    /// Whether the job gets Python packages of its own, in the place of the script's environment.
    pub has_requirements: bool,
}

#[derive(Debug)]
pub struct Conversion {
    /// The job, unless a finding is an error. A script's path is a bare file name, for the caller to place.
    pub job: Option<Job>,
    /// The site, as the header's partition, output folder and the like change it.
    pub site: Site,
    /// What was changed, dropped or refused, by line.
    pub findings: Vec<Finding>,
}

/// Converts the text of an sbatch file for a site whose `{user}` has been filled in.
pub fn convert(text: &str, submission: &Submission, site: &Site) -> Result<Conversion> {
    let file = submission.file;
    if text.len() > MAX_BYTES || text.contains('\0') {
        let message = format!("{file} is not a text file");
        return Err(Error::usage(message).fix("pass the script that you would give to sbatch"));
    }
    if text.contains('\r') && !text.contains('\n') {
        return Err(
            Error::usage(format!("{file} has CR line endings")).fix("save it with LF (Unix) line endings")
        );
    }
    let text = text.trim_start_matches('\u{feff}').replace("\r\n", "\n");
    let mut notes = Notes::new(file);
    let mut site = site.clone();
    let mut header = Header::read(&text, &mut notes);
    // As for sbatch, the command line wins by coming last.
    let minutes = submission.time.map(|time| time.as_secs().div_ceil(60).to_string());
    for (name, value) in [("chdir", submission.chdir.map(String::from)), ("time", minutes)] {
        header.directives.extend(value.map(|value| header::Directive { name, value, line: 1 }));
    }
    let stated = header.directives.clone();
    settings::map_through_profile(&mut header, &mut site, &mut notes);
    let allocation = Allocation::read(&mut header, submission.cards, &site, &mut notes)?;

    let file_name = file.rsplit('/').next().unwrap_or(file);
    let slurm_name = header.take("job-name").map(|option| option.value);
    let name = name_from(slurm_name.as_deref().unwrap_or(file_name.split('.').next().unwrap_or_default()));
    let mut job = Job::new(name, Task::Shell, allocation.cards, &site);
    job.working_dir = submission.folder.map(Into::into);
    allocation.size(&mut header, &mut job, &site, &mut notes)?;
    let slurm_name = slurm_name.as_deref().unwrap_or(file_name);
    let settings = settings::apply(&mut header, slurm_name, &allocation, &mut job, &mut site, &mut notes);
    settings::report_unused(&header, &mut notes);

    let mut variables = variables::of_job(&stated, &allocation);
    let folder = submission.folder.unwrap_or(&site.storage.home);
    variables.extend([("SLURM_JOB_NAME", slurm_name.to_owned()), ("SLURM_SUBMIT_DIR", folder.to_owned())]);
    job.env.extend(submission.variables.iter().cloned());
    variables.retain(|(name, _)| !job.env.contains_key(*name));
    let context =
        script::Context { submission, site: &site, settings, variables, options: header.shell_options };
    if let Some(body) = Body::convert(&text, &context, &allocation, &job, &mut notes)
        && !direct::fill(&body, &context, &mut job)
    {
        let text = script::write(&body, &context, &allocation);
        // Named by its content, so that converting again never changes a job that is still waiting.
        let path = format!("{}-{}.sh", job.name, hex::encode(&Sha256::digest(&text)[..4]));
        job.task = Task::Script(Script { path, text });
    }
    let runs_script = matches!(job.task, Task::Script(_));
    tracing::debug!(cards = job.cards, tasks = allocation.tasks, runs_script, "converted {file}");
    let findings = notes.finish();
    let refused = findings.iter().any(|finding| finding.severity == Severity::Error);
    Ok(Conversion { job: (!refused).then_some(job), site, findings })
}
