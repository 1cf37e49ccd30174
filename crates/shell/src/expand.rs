//! Expands words as far as the script's text determines them.

use std::cell::Cell;
use std::collections::HashMap;
use std::rc::Rc;

use crate::arg::{Arg, Piece};
use crate::steps::names_in;
use crate::syntax::{Arithmetic, Assignment, Part, Word};

/// Once a script's variables have expanded to this many bytes they count as unknown, so that a value which
/// doubles on every line costs little.
const EXPANSION_BUDGET: usize = 2 << 20;

/// The variables at one point of a script. A name that is absent is taken to be unset only where the script
/// gives a default for it, and only until code that cannot be read has run.
#[derive(Clone, Debug, Default)]
pub struct Variables {
    /// The elements of each variable: one, unless it is an array. `None` is set but unknown.
    values: HashMap<String, Option<Vec<Arg>>>,
    /// For each name, the variables with an unknown piece that reads it.
    readers: HashMap<String, Vec<String>>,
    /// Those that code which cannot be read is trusted to leave alone.
    trusted: Rc<Vec<String>>,
    /// Whether any variable may be set.
    open: bool,
    spent: Cell<usize>,
}

impl Variables {
    pub fn set(&mut self, name: &str, text: Option<&str>) {
        self.store(name, text.map(|text| vec![Arg::literal(text)]));
    }

    /// Sets a variable that no other script has a reason to change.
    pub fn set_trusted(&mut self, name: &str, text: &str) {
        self.set(name, Some(text));
        Rc::make_mut(&mut self.trusted).push(name.into());
    }

    /// From here on, a variable that is not set here may be set all the same.
    pub fn allow_others(&mut self) {
        self.open = true;
    }

    pub fn extend(&mut self, other: &Self) {
        if other.open {
            self.forget_all();
        }
        self.values.extend(other.values.iter().map(|(name, value)| (name.clone(), value.clone())));
    }

    /// After code that cannot be read.
    pub(crate) fn forget_all(&mut self) {
        *self = Self { open: true, spent: self.spent.clone(), ..self.only([]) };
    }

    /// These variables, and the trusted ones.
    pub(crate) fn only<'n>(&'n self, names: impl IntoIterator<Item = &'n str>) -> Self {
        let mut chosen = Self { trusted: Rc::clone(&self.trusted), open: self.open, ..Self::default() };
        for name in names.into_iter().chain(self.trusted.iter().map(String::as_str)) {
            if self.values.contains_key(name) && !chosen.values.contains_key(name) {
                chosen.insert(name, self.get(name).map(<[Arg]>::to_vec));
            }
        }
        chosen.spent = self.spent.clone();
        chosen
    }

    /// Takes over what another set has spent of the budget.
    pub(crate) fn charge(&mut self, other: &Self) {
        self.spent.set(self.spent.get().max(other.spent.get()));
    }

    /// Gives a variable another value, and returns the one before. `None` is unset.
    pub(crate) fn swap(&mut self, name: &str, value: Option<Option<Vec<Arg>>>) -> Option<Option<Vec<Arg>>> {
        let before = self.values.remove(name);
        self.values.extend(value.map(|value| (name.into(), value)));
        before
    }

    fn insert(&mut self, name: &str, elements: Option<Vec<Arg>>) {
        for read in reads(elements.as_deref()) {
            self.readers.entry(read.into()).or_default().push(name.into());
        }
        self.values.insert(name.into(), elements);
    }

    /// An unknown piece stands for what a variable was when the piece was made, so it does not outlast that value.
    fn store(&mut self, name: &str, elements: Option<Vec<Arg>>) {
        self.insert(name, elements);
        for reader in self.readers.remove(name).unwrap_or_default() {
            if let Some(value) = self.values.get_mut(&reader) {
                value.take_if(|elements| reads(Some(elements)).any(|read| read == name));
            }
        }
    }

    fn get(&self, name: &str) -> Option<&[Arg]> {
        let elements = self.values.get(name)?.as_deref()?;
        let cost = elements.first().map_or(0, |first| first.text.len() + elements.len());
        self.spent.set(self.spent.get().saturating_add(cost));
        (self.spent.get() < EXPANSION_BUDGET).then_some(elements)
    }

    /// Applies an assignment, and returns the value.
    pub(crate) fn assign(&mut self, assignment: &Assignment, script: &str) -> Arg {
        let Assignment { name, values, .. } = assignment;
        let earlier = if assignment.appends { self.get(name).map(<[Arg]>::to_vec) } else { Some(Vec::new()) };
        let elements = earlier.map(|mut elements| {
            if assignment.array {
                elements.extend(values.iter().flat_map(|word| self.split(word, script)));
                return elements;
            }
            let mut value = elements.pop().unwrap_or_default();
            self.value(assignment, script).pieces.into_iter().for_each(|piece| value.push(piece));
            vec![value]
        });
        let first = elements.as_ref().map(|elements| elements.first().cloned().unwrap_or_default());
        self.store(name, elements);
        first.unwrap_or_else(|| {
            let mut unknown = Arg::default();
            unknown.push(Piece::Unknown { source: format!("${{{name}}}"), quoted: true });
            unknown
        })
    }

    pub(crate) fn value(&self, assignment: &Assignment, script: &str) -> Arg {
        let mut value = Arg { word: assignment.span.clone(), ..Arg::default() };
        for (part, quoted) in assignment.values.iter().flat_map(|word| &word.parts) {
            self.pieces(part, *quoted, script).into_iter().for_each(|piece| value.push(piece));
        }
        value
    }

    /// The arguments that a word becomes.
    pub(crate) fn split(&self, word: &Word, script: &str) -> Vec<Arg> {
        let empty = || Arg { word: word.span.clone(), ..Arg::default() };
        if let [(Part::Elements(name, _), _)] = word.parts.as_slice()
            && let Some(elements) = self.get(name)
        {
            self.spent
                .set(self.spent.get() + elements.iter().map(|element| element.text.len()).sum::<usize>());
            return elements
                .iter()
                .map(|element| Arg { word: word.span.clone(), ..element.clone() })
                .collect();
        }
        let (mut args, mut open) = (Vec::new(), None);
        for (part, quoted) in &word.parts {
            if *quoted {
                open.get_or_insert_with(empty);
            }
            for piece in self.pieces(part, *quoted, script) {
                match piece {
                    Piece::Known(text) if !quoted && !matches!(part, Part::Text(_)) => {
                        for (index, field) in text.split([' ', '\t', '\n']).enumerate() {
                            if index > 0 {
                                args.extend(open.take());
                            }
                            if !field.is_empty() {
                                let arg = open.get_or_insert_with(empty);
                                arg.push(Piece::Known(field.into()));
                                arg.is_pattern |= field.contains(['*', '?', '[']);
                            }
                        }
                    }
                    piece => open.get_or_insert_with(empty).push(piece),
                }
            }
        }
        args.extend(open);
        args
    }

    fn pieces(&self, part: &Part, quoted: bool, script: &str) -> Vec<Piece> {
        let unknown = |source: &str| vec![Piece::Unknown { source: source.into(), quoted }];
        match part {
            Part::Text(text) => vec![Piece::Known(text.clone())],
            Part::Opaque(span) | Part::Elements(_, span) => unknown(&script[span.clone()]),
            Part::Arithmetic(expression, span) => match self.evaluate(expression) {
                Some(number) => vec![Piece::Known(number.to_string())],
                None => unknown(&script[span.clone()]),
            },
            // It is split at other characters than blanks.
            Part::Variable { span, .. } if !quoted && self.values.contains_key("IFS") => {
                unknown(&script[span.clone()])
            }
            Part::Variable { name, default: Some(default), or_empty, .. } if self.lacks(name, *or_empty) => {
                default.parts.iter().flat_map(|(part, _)| self.pieces(part, quoted, script)).collect()
            }
            Part::Variable { name, default, span, .. } => match self.get(name).and_then(<[Arg]>::first) {
                // A single word that is partly unknown stays a reference: `run-$(date)` is evaluated once.
                Some(value) if value.known().is_some() || has_several_words(value) => {
                    let requote = |piece: &Piece| match piece {
                        Piece::Unknown { source, .. } => Piece::Unknown { source: source.clone(), quoted },
                        known => known.clone(),
                    };
                    value.pieces.iter().map(requote).collect()
                }
                _ if default.is_some() => unknown(&script[span.clone()]),
                _ => unknown(&format!("${{{name}}}")),
            },
        }
    }

    fn lacks(&self, name: &str, or_empty: bool) -> bool {
        match self.values.get(name) {
            None => !self.open,
            Some(Some(elements)) => or_empty && elements.first().is_none_or(|first| first.text.is_empty()),
            Some(None) => false,
        }
    }

    fn evaluate(&self, expression: &Arithmetic) -> Option<i64> {
        match expression {
            Arithmetic::Operand(text) => {
                // A leading zero makes a number octal.
                let decimal =
                    |text: &str| text.parse().ok().filter(|_| text == "0" || !text.starts_with('0'));
                decimal(text).or_else(|| decimal(self.get(text)?.first()?.known()?))
            }
            Arithmetic::Binary(operator, operands) => {
                let (left, right) = (self.evaluate(&operands[0])?, self.evaluate(&operands[1])?);
                match operator {
                    '+' => left.checked_add(right),
                    '-' => left.checked_sub(right),
                    '*' => left.checked_mul(right),
                    '/' => left.checked_div(right),
                    '%' => left.checked_rem(right),
                    _ => None,
                }
            }
            Arithmetic::Other => None,
        }
    }
}

fn reads(elements: Option<&[Arg]>) -> impl Iterator<Item = &str> {
    elements.into_iter().flatten().flat_map(Arg::unknown).flat_map(names_in)
}

fn has_several_words(value: &Arg) -> bool {
    value.pieces.iter().any(|piece| matches!(piece, Piece::Known(text) if text.contains(char::is_whitespace)))
}
