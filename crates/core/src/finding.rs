//! What `lint`, `port`, `check` and a rehearsal report.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::text::one_line;

/// The most characters shown of a source line.
const LONGEST_SOURCE: usize = 160;

/// How much a finding matters. The most serious sorts first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Severity {
    /// It cannot work, or it hides a failure.
    Error,
    /// It works, at a cost.
    Warning,
    Note,
}

impl fmt::Display for Severity {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(match self {
            Self::Error => "error",
            Self::Warning => "warning",
            Self::Note => "note",
        })
    }
}

/// One problem, with its remedy.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Finding {
    /// A stable name in kebab case.
    pub rule: String,
    pub severity: Severity,
    pub message: String,
    pub fix: String,
    /// The file, as the user named it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub file: Option<String>,
    /// The line in that file, from 1.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub line: Option<usize>,
}

impl Finding {
    /// A finding that belongs to no file.
    pub fn new(rule: &str, severity: Severity, message: impl Into<String>, fix: impl Into<String>) -> Self {
        Self {
            rule: rule.to_owned(),
            severity,
            message: message.into(),
            fix: fix.into(),
            file: None,
            line: None,
        }
    }

    /// Places the finding in a file.
    #[must_use]
    pub fn at(self, file: impl Into<String>, line: usize) -> Self {
        Self { file: Some(file.into()), line: Some(line), ..self }
    }

    /// The finding as every command prints it, with the text of its line if that is given.
    pub fn with_source(&self, source: Option<&str>) -> String {
        let place = match (&self.file, self.line) {
            (Some(file), Some(line)) => format!("{}:{line}: ", one_line(file)),
            (Some(file), None) => format!("{}: ", one_line(file)),
            (None, _) => String::new(),
        };
        let visible = |line: &str| {
            line.trim().chars().filter(|c| !c.is_control()).take(LONGEST_SOURCE).collect::<String>()
        };
        let source = source.map(|line| format!("\n    | {}", visible(line))).unwrap_or_default();
        let Self { severity, rule, message, fix, .. } = self;
        format!("{place}{severity}[{rule}]: {}{source}\n  fix: {}", one_line(message), one_line(fix))
    }

    /// Shows it on stderr, among hpurun's other messages.
    pub fn log(&self) {
        let Self { rule, message, fix, file, line, .. } = self;
        match self.severity {
            Severity::Note => tracing::info!(rule, fix, file, line, "{message}"),
            Severity::Warning => tracing::warn!(rule, fix, file, line, "{message}"),
            Severity::Error => tracing::error!(rule, fix, file, line, "{message}"),
        }
    }
}

impl fmt::Display for Finding {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.with_source(None))
    }
}

/// The JSON document of a command that reports findings.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Findings {
    /// In the order to read them.
    pub findings: Vec<Finding>,
}

impl Findings {
    /// How many have this severity.
    pub fn count(&self, severity: Severity) -> usize {
        self.findings.iter().filter(|finding| finding.severity == severity).count()
    }

    /// 1 if any finding is an error, otherwise 0.
    pub fn exit_code(&self) -> u8 {
        u8::from(self.count(Severity::Error) > 0)
    }
}
