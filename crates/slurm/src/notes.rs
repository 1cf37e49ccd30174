//! The findings of one conversion.

use hpurun_core::{Finding, Severity};

pub struct Notes<'a> {
    file: &'a str,
    findings: Vec<Finding>,
}

impl<'a> Notes<'a> {
    pub fn new(file: &'a str) -> Self {
        Self { file, findings: Vec::new() }
    }

    pub fn add(&mut self, severity: Severity, rule: &str, line: usize, message: String, fix: String) {
        self.findings.push(Finding::new(rule, severity, message, fix).at(self.file, line));
    }

    /// The job cannot be converted.
    pub fn error(&mut self, rule: &str, line: usize, message: impl Into<String>, fix: impl Into<String>) {
        self.add(Severity::Error, rule, line, message.into(), fix.into());
    }

    /// The job will not do what it did under Slurm.
    pub fn warning(&mut self, rule: &str, line: usize, message: impl Into<String>, fix: impl Into<String>) {
        self.add(Severity::Warning, rule, line, message.into(), fix.into());
    }

    /// The job does the same in a different way.
    pub fn note(&mut self, rule: &str, line: usize, message: impl Into<String>, fix: impl Into<String>) {
        self.add(Severity::Note, rule, line, message.into(), fix.into());
    }

    pub fn finish(mut self) -> Vec<Finding> {
        self.findings.sort_by_key(|finding| finding.line);
        self.findings.dedup();
        self.findings
    }
}
