//! Finds what is wrong with Pods, Jobs and MPIJobs, from their text alone.
//!
//! The text becomes a tree with line numbers (`yaml`), each object a `Workload` with its commands parsed, and
//! every file in `rules` looks at that. Where the text does not decide a question, no rule reports an error.

mod activity;
mod command;
mod launch;
mod program;
mod report;
mod rules;
mod workload;
mod yaml;

use hpurun_core::{Error, Finding, Result};
use hpurun_job::Site;

pub use report::Rule;
pub use rules::all as rules;

use report::Report;

/// The rule whose lines must not be shown.
pub const SECRET_RULE: &str = rules::secrets::RULES[0].name;

/// The size limit with which callers read a manifest.
pub const MAX_BYTES: usize = 4 << 20;

/// Checks the YAML or JSON in `text` and returns its findings by line, placed in `file`.
///
/// Text that is not YAML is a finding. Only too much nesting or alias expansion is an error.
pub fn lint(file: &str, text: &str, site: &Site) -> Result<Vec<Finding>> {
    let refuse = |reason: String| {
        Error::usage(format!("{file} {reason}"))
            .fix("split it into smaller files, or check that it is a manifest")
    };
    if text.len() > MAX_BYTES {
        return Err(refuse(format!("is larger than {} MiB", MAX_BYTES >> 20)));
    }
    let text = text.trim_start_matches('\u{feff}');
    let stream = yaml::read(text).map_err(refuse)?;
    let mut report = Report::new(file);
    rules::check(&stream, text, site, &mut report);
    Ok(report.finish())
}

/// Looks a rule up, by the name given to `--allow`.
pub fn rule(name: &str) -> Result<&'static Rule> {
    rules().find(|rule| rule.name == name).ok_or_else(|| {
        let fix = match report::nearest(name, rules().map(|rule| rule.name)) {
            Some(nearest) => format!("write {nearest}"),
            None => "`hpurun lint --rules` lists them".into(),
        };
        Error::usage(format!("there is no rule named {name:?}")).fix(fix)
    })
}
