//! Judging whether a container can train: facts about the node go in, and one line a question comes out.

mod cards;
mod resources;
mod software;

use std::path::Path;

use crate::python::Interpreter;
use crate::{Environment, Node, is_writable};
use hpurun_core::{Error, Finding, Severity};
use serde::{Deserialize, Serialize};

pub use self::cards::{card_count, hl_smi, unusable_cards, wait_for_cards};
pub use self::resources::{cpu_limit, folder, huge_pages, memory_limit, shared_memory};
pub use self::software::{mpi, torch};

/// The answer to one question. The worst sorts last.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Verdict {
    Pass,
    Skip,
    Warn,
    Fail,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Line {
    /// The question's stable name.
    pub rule: String,
    pub verdict: Verdict,
    pub message: String,
    /// What to do, unless it passed.
    pub fix: Option<String>,
}

/// A question, by its stable name.
#[derive(Clone, Copy)]
pub struct Rule(pub &'static str);

impl Rule {
    fn line(self, verdict: Verdict, message: impl Into<String>, fix: Option<String>) -> Line {
        Line { rule: self.0.to_owned(), verdict, message: message.into(), fix }
    }

    pub fn pass(self, message: impl Into<String>) -> Line {
        self.line(Verdict::Pass, message, None)
    }

    pub fn skip(self, message: impl Into<String>, fix: impl Into<String>) -> Line {
        self.line(Verdict::Skip, format!("not checked: {}", message.into()), Some(fix.into()))
    }

    pub fn warn(self, message: impl Into<String>, fix: impl Into<String>) -> Line {
        self.line(Verdict::Warn, message, Some(fix.into()))
    }

    pub fn fail(self, message: impl Into<String>, fix: impl Into<String>) -> Line {
        self.line(Verdict::Fail, message, Some(fix.into()))
    }

    /// Training will not work, for a reason found elsewhere.
    pub fn failed_with(self, error: Error) -> Line {
        self.fail(error.message, error.fix.unwrap_or_else(|| "fix the cause above, and check again".into()))
    }
}

impl Line {
    pub fn finding(&self) -> Option<Finding> {
        let severity = match self.verdict {
            Verdict::Pass => return None,
            Verdict::Skip => Severity::Note,
            Verdict::Warn => Severity::Warning,
            Verdict::Fail => Severity::Error,
        };
        Some(Finding::new(&self.rule, severity, &self.message, self.fix.clone().unwrap_or_default()))
    }
}

/// The checks of a node with Gaudi cards that run no program. `train` and `run` make them before they start.
pub fn before_training(node: &Node, python: Option<&Interpreter>) -> Vec<Line> {
    let mut lines =
        vec![cards::status(node), software::driver(node, python), resources::huge_pages(node, true)];
    lines.extend(python.map(software::bridge));
    lines
}

pub fn log_folder(environment: &Environment) -> Line {
    let home = Path::new(environment.get("HOME").unwrap_or("/")).join(".habana_logs");
    let logs = environment.get("HABANA_LOGS").map_or(home, Into::into);
    let rule = Rule("log-folder");
    if is_writable(&logs) {
        return rule.pass(format!("{} is writable", logs.display()));
    }
    let message = format!(
        "{} is not writable, so hl-smi fails by itself; hpurun sends the logs elsewhere",
        logs.display()
    );
    rule.warn(message, "set HABANA_LOGS to a writable folder, such as /tmp/habana_logs")
}
