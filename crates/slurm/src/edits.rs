//! Replacements in a text.

use std::collections::BTreeMap;

use hpurun_shell::{Arg, Span};

/// The changes to one script, by where they begin. None lies inside another.
#[derive(Default)]
pub struct Edits(BTreeMap<usize, (usize, String)>);

impl Edits {
    pub fn covers(&self, offset: usize) -> bool {
        self.0.range(..=offset).next_back().is_some_and(|(_, (end, _))| offset < *end)
    }

    pub fn replace(&mut self, span: &Span, text: String) {
        if !self.covers(span.start) {
            let inner: Vec<usize> = self.0.range(span.clone()).map(|(start, _)| *start).collect();
            inner.iter().for_each(|start| drop(self.0.remove(start)));
            self.0.insert(span.start, (span.end, text));
        }
    }

    pub fn spans(&self) -> Vec<Span> {
        self.0.iter().map(|(start, (end, _))| *start..*end).collect()
    }

    pub fn added(&self) -> String {
        self.0.values().flat_map(|(_, text)| [text, " "]).collect()
    }

    /// The argument whose text was edited, if there are any edits.
    pub fn applied_to(&self, arg: &Arg) -> Option<Arg> {
        let edits = Vec::from_iter(self.0.iter().map(|(start, (end, text))| (*start..*end, text.as_str())));
        (!edits.is_empty()).then(|| arg.spliced(&edits))
    }

    pub fn apply(&self, text: &str) -> String {
        let (mut result, mut from) = (String::new(), 0);
        for (start, (end, replacement)) in &self.0 {
            result.extend([&text[from..*start], replacement]);
            from = *end;
        }
        result + &text[from..]
    }
}
