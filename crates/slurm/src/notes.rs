//! The account of one conversion.

use hpurun_core::{Finding, Severity};

pub struct Notes<'a> {
    file: &'a str,
    findings: Vec<Finding>,
}

impl<'a> Notes<'a> {
    pub fn new(file: &'a str) -> Self {
        Self { file, findings: Vec::new() }
    }

    /// The job cannot be converted.
    pub fn error(&mut self, rule: &str, line: usize, message: impl Into<String>, fix: impl Into<String>) {
        self.findings.push(Finding::new(rule, Severity::Error, message, fix).at(self.file, line));
    }

    /// The job will not do what it did under Slurm.
    pub fn warning(&mut self, rule: &str, line: usize, message: impl Into<String>, fix: impl Into<String>) {
        self.findings.push(Finding::new(rule, Severity::Warning, message, fix).at(self.file, line));
    }

    /// The job gets the same done in another way.
    pub fn note(&mut self, rule: &str, line: usize, message: impl Into<String>, fix: impl Into<String>) {
        self.findings.push(Finding::new(rule, Severity::Note, message, fix).at(self.file, line));
    }

    pub fn finish(mut self) -> Vec<Finding> {
        self.findings.sort_by_key(|finding| finding.line);
        self.findings.dedup();
        self.findings
    }
}
