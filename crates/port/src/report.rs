//! What rules have to say about a file's final text.

use std::collections::HashSet;

use hpurun_core::{Finding, Severity};
use serde::Serialize;

use crate::reach::Devices;
use crate::script::Script;
use crate::syntax::Node;

/// The value of `hpurun run --mode` that ported code needs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Mode {
    /// Lazy and eager mode both work.
    Auto,
    Lazy,
    Eager,
    /// Eager mode with `torch.compile`.
    Compile,
}

pub struct Remark {
    pub finding: Finding,
    pub mode: Mode,
}

impl From<Finding> for Remark {
    fn from(finding: Finding) -> Self {
        Self { finding, mode: Mode::Auto }
    }
}

pub struct Report<'s, 'a> {
    script: &'s Script<'a>,
    pub rule: &'static str,
    remarks: Vec<Remark>,
    covered: HashSet<usize>,
}

impl<'s, 'a> Report<'s, 'a> {
    pub fn new(script: &'s Script<'a>) -> Self {
        Self { script, rule: "", remarks: Vec::new(), covered: HashSet::new() }
    }

    pub fn error(&mut self, node: Node<'a>, message: impl Into<String>, fix: &str) {
        self.add(node, Severity::Error, message, fix);
    }

    pub fn warning(&mut self, node: Node<'a>, message: impl Into<String>, fix: &str) {
        self.add(node, Severity::Warning, message, fix);
    }

    pub fn note(&mut self, node: Node<'a>, message: impl Into<String>, fix: &str) {
        self.add(node, Severity::Note, message, fix);
    }

    /// Only the first finding for a node is kept. Code that a Gaudi never reaches gets only a note.
    pub fn add(&mut self, node: Node<'a>, severity: Severity, message: impl Into<String>, fix: &str) {
        if self.script.prelude.holds(node) || !self.covered.insert(node.id) {
            return;
        }
        let finding = if self.script.reach(node).has(Devices::HPU) {
            Finding::new(self.rule, severity, message, fix)
        } else {
            let message = format!("`{}` is skipped on a Gaudi", excerpt(node.text()));
            Finding::new(
                self.rule,
                Severity::Note,
                message,
                "none needed, unless the script needs this code on a Gaudi",
            )
        };
        self.remarks.push(Finding { line: Some(node.line()), ..finding }.into());
    }

    /// Notes a line that works in only one execution mode.
    pub fn needs(&mut self, node: Node<'a>, mode: Mode, message: &str, fix: &str) {
        if self.script.reach(node).has(Devices::HPU) {
            let finding = Finding::new(self.rule, Severity::Note, message, fix);
            self.remarks.push(Remark { finding: Finding { line: Some(node.line()), ..finding }, mode });
        }
    }

    /// In order of lines, without repeats on a line.
    pub fn finish(mut self) -> Vec<Remark> {
        let key =
            |remark: &Remark| (remark.finding.line, remark.finding.severity, remark.finding.message.clone());
        self.remarks.sort_by_cached_key(key);
        self.remarks.dedup_by(|later, earlier| later.finding == earlier.finding);
        self.remarks
    }
}

/// The start of a piece of code, short and safe to print.
pub fn excerpt(code: &str) -> String {
    let code = code.trim();
    let start: String = code.chars().take_while(|c| !c.is_control()).take(60).collect();
    if start.len() < code.len() { start + "..." } else { start }
}
