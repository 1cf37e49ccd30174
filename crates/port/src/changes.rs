//! Collects the edits that rules propose, and picks those that one pass can make.

use std::collections::BTreeMap;

use crate::edit::Edit;
use crate::reach::Devices;
use crate::script::Script;
use crate::syntax::Node;
use crate::template::Names;

/// Edits that are made together or not at all.
struct Change<'a> {
    rule: &'static str,
    node: Node<'a>,
    edits: Vec<Edit>,
}

pub struct Changes<'s, 'a> {
    script: &'s Script<'a>,
    pub rule: &'static str,
    /// The imported names that the file used before any pass.
    pub used_at_first: &'s [String],
    proposed: Vec<Change<'a>>,
}

pub struct Accepted {
    /// In order of position.
    pub edits: Vec<Edit>,
    /// The rule and line of each change.
    pub made: Vec<(&'static str, usize)>,
}

impl<'s, 'a> Changes<'s, 'a> {
    pub fn new(script: &'s Script<'a>, used_at_first: &'s [String]) -> Self {
        Self { script, rule: "", used_at_first, proposed: Vec::new() }
    }

    /// Proposes edits at `node`, unless that code never runs on a Gaudi.
    pub fn make(&mut self, node: Node<'a>, edits: Vec<Edit>) {
        let prelude = &self.script.prelude;
        let too_early = prelude.follows(node) && edits.iter().any(|edit| edit.text.contains('$'));
        if !too_early && !prelude.holds(node) && self.script.reach(node).has(Devices::HPU) {
            self.proposed.push(Change { rule: self.rule, node, edits });
        }
    }

    /// Picks changes that do not touch, outermost first. The others are proposed again in the next pass.
    pub fn accept(mut self) -> Option<Accepted> {
        self.proposed.sort_by_key(|change| change.node.id);
        let first =
            self.proposed.iter().find(|change| change.edits.iter().any(|edit| edit.text.contains('$')));
        let first = first.or(self.proposed.first())?.node;
        let mut names = Names::choose(self.script, first);
        let mut taken: BTreeMap<usize, usize> = BTreeMap::new();
        let mut accepted = Accepted { edits: Vec::new(), made: Vec::new() };
        for Change { rule, node, edits } in self.proposed {
            let touches = |edit: &Edit| {
                taken.range(..=edit.range.end).next_back().is_some_and(|(_, end)| *end >= edit.range.start)
            };
            let Some(quote) = quote_at(node, names.quote).filter(|_| !edits.iter().any(touches)) else {
                continue;
            };
            for Edit { range, text } in edits {
                let end = taken.entry(range.start).or_default();
                *end = range.end.max(*end);
                accepted.edits.push(Edit { range, text: names.fill(&text, quote) });
            }
            accepted.made.push((rule, node.line()));
        }
        accepted.edits.splice(0..0, names.definitions());
        accepted.edits.sort_by_key(|edit| (edit.range.start, edit.range.end));
        (!accepted.made.is_empty()).then_some(accepted)
    }
}

/// Before Python 3.12, code inside an f-string cannot use that string's own quote.
fn quote_at(node: Node, preferred: char) -> Option<char> {
    let closes =
        |quote: char| node.lineage().skip(1).any(|outer| outer.is("string") && outer.text().ends_with(quote));
    [preferred, '"', '\''].into_iter().find(|quote| !closes(*quote))
}
