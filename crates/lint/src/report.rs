//! Rules, and the findings of one file.

use std::collections::{HashMap, HashSet};

use hpurun_core::{Finding, Severity};
use serde::Serialize;

#[derive(Debug, Serialize)]
pub struct Rule {
    /// Its name in findings and in `--allow`.
    #[serde(rename = "rule")]
    pub name: &'static str,
    pub severity: Severity,
    pub summary: &'static str,
}

/// Declares a file's rules as constants, and `RULES` as their list.
macro_rules! rules {
    ($($constant:ident: $severity:ident $name:literal $summary:literal;)+) => {
        $(const $constant: &$crate::Rule =
            &$crate::Rule { name: $name, severity: hpurun_core::Severity::$severity, summary: $summary };)+
        pub const RULES: &[&$crate::Rule] = &[$($constant),+];
    };
}
pub(crate) use rules;

pub struct Report<'a> {
    file: &'a str,
    findings: Vec<Finding>,
    allowed: HashSet<&'static str>,
    /// The lines on which this rule explains what other rules find.
    explained: HashMap<usize, &'static str>,
}

impl<'a> Report<'a> {
    pub fn new(file: &'a str) -> Self {
        Self { file, findings: Vec::new(), allowed: HashSet::new(), explained: HashMap::new() }
    }

    pub fn add(&mut self, rule: &Rule, line: usize, message: impl Into<String>, fix: impl Into<String>) {
        self.findings.push(Finding::new(rule.name, rule.severity, message, fix).at(self.file, line));
    }

    /// Adds a finding that takes the place of the other errors on its line.
    pub fn supersede(
        &mut self,
        rule: &Rule,
        line: usize,
        message: impl Into<String>,
        fix: impl Into<String>,
    ) {
        self.explained.insert(line, rule.name);
        self.add(rule, line, message, fix);
    }

    pub fn allow(&mut self, rule: &Rule) {
        self.allowed.insert(rule.name);
    }

    pub fn finish(mut self) -> Vec<Finding> {
        // What an anchor holds is checked at each alias, but reported once.
        let mut seen = HashSet::new();
        self.findings.retain(|finding| {
            let cause = finding.line.and_then(|line| self.explained.get(&line));
            !self.allowed.contains(finding.rule.as_str())
                && cause.is_none_or(|rule| *rule == finding.rule || finding.severity != Severity::Error)
                && seen.insert((finding.line, finding.message.clone()))
        });
        self.findings.sort_by_key(|finding| (finding.line, finding.severity));
        self.findings
    }
}

/// The candidate that `written` is most likely a typo of.
pub fn nearest<'a>(written: &str, candidates: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    let written: String = written.to_lowercase().chars().take(80).collect();
    let scored =
        candidates.into_iter().map(|name| (strsim::osa_distance(&written, &name.to_lowercase()), name));
    scored.filter(|(distance, name)| distance * 3 <= name.len()).min().map(|(_, name)| name)
}
