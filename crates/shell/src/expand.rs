//! Expands words as far as the script's text determines them.

use std::cell::Cell;
use std::collections::HashMap;

use crate::syntax::{Arithmetic, Assignment, Part, Span, Word};

/// Once a script's variables have expanded to this many bytes they count as unknown, so that a value which
/// doubles on every line costs little.
const EXPANSION_BUDGET: usize = 2 << 20;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Piece {
    Known(String),
    /// Shell source whose value is known only at run time.
    Unknown {
        /// Such as `${HOME}` or `$(date)`.
        source: String,
        /// Whether the result is kept from being split into words.
        quoted: bool,
    },
}

/// One argument after expansion.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Arg {
    /// The argument, with unknown pieces as they are written.
    pub text: String,
    pub pieces: Vec<Piece>,
    /// The word that it came from, which several arguments can share.
    pub word: Span,
}

impl Arg {
    pub fn literal(text: &str) -> Self {
        let mut arg = Self::default();
        arg.push(Piece::Known(text.into()));
        arg
    }

    /// An argument of the form `NAME=value`, as a shell assignment.
    pub fn as_assignment(&self) -> String {
        let name = self.text.split('=').next().unwrap_or_default();
        format!("{name}={}", self.after(name.len() + 1).source())
    }

    /// The text, if all of it is known.
    pub fn known(&self) -> Option<&str> {
        self.pieces.iter().all(|piece| matches!(piece, Piece::Known(_))).then_some(&self.text)
    }

    pub fn count(&self) -> Option<u32> {
        self.known()?.parse().ok()
    }

    /// What follows the last `/`.
    pub fn file_name(&self) -> &str {
        self.text.rsplit('/').next().unwrap_or_default()
    }

    /// Shell source that expands to this argument.
    pub fn source(&self) -> String {
        if self.pieces.is_empty() {
            return "''".into();
        }
        let written = self.pieces.iter().map(|piece| match piece {
            Piece::Known(text) => shlex::try_quote(text).unwrap_or_default().into_owned(),
            Piece::Unknown { source, quoted: true } => format!("\"{source}\""),
            Piece::Unknown { source, quoted: false } => source.clone(),
        });
        written.collect()
    }

    /// The argument as a script for `eval` or `sh -c`, in which the unknown pieces are still expanded.
    pub fn as_script(&self) -> String {
        let (mut script, mut quote, mut escaped) = (String::new(), None, false);
        for piece in &self.pieces {
            match piece {
                Piece::Unknown { source, .. } if quote == Some('\'') => script += &format!("'\"{source}\"'"),
                Piece::Unknown { source, .. } => script += source,
                Piece::Known(text) => {
                    for next in text.chars() {
                        match (next, quote) {
                            _ if std::mem::take(&mut escaped) => {}
                            ('\\', None | Some('"')) => escaped = true,
                            ('\'' | '"', None) => quote = Some(next),
                            _ if quote == Some(next) => quote = None,
                            _ => {}
                        }
                    }
                    script += text;
                }
            }
        }
        script
    }

    /// The argument without its first `bytes`, which must be known text.
    pub(crate) fn after(&self, bytes: usize) -> Self {
        let mut rest = Self { word: self.word.clone(), ..Self::default() };
        for (index, piece) in self.pieces.iter().enumerate() {
            rest.push(match piece {
                Piece::Known(text) if index == 0 => {
                    Piece::Known(text.get(bytes..).unwrap_or_default().into())
                }
                other => other.clone(),
            });
        }
        rest
    }

    fn push(&mut self, piece: Piece) {
        let (Piece::Known(text) | Piece::Unknown { source: text, .. }) = &piece;
        self.text.push_str(text);
        match (self.pieces.last_mut(), piece) {
            (_, Piece::Known(text)) if text.is_empty() => {}
            (Some(Piece::Known(last)), Piece::Known(text)) => last.push_str(&text),
            (_, piece) => self.pieces.push(piece),
        }
    }
}

/// The variables at one point of a script. A name that is absent is taken to be unset only where the script
/// gives a default for it.
#[derive(Clone, Debug, Default)]
pub struct Variables {
    /// The elements of each variable: one, unless it is an array. `None` is set but unknown.
    values: HashMap<String, Option<Vec<Arg>>>,
    spent: Cell<usize>,
}

impl Variables {
    pub fn set(&mut self, name: &str, text: Option<&str>) {
        self.values.insert(name.into(), text.map(|text| vec![Arg::literal(text)]));
    }

    pub fn extend(&mut self, other: &Self) {
        self.values.extend(other.values.iter().map(|(name, value)| (name.clone(), value.clone())));
    }

    pub(crate) fn only<'n>(&self, names: impl IntoIterator<Item = &'n str>) -> Self {
        let entry = |name: &str| {
            self.values.contains_key(name).then(|| (name.to_owned(), self.get(name).map(<[Arg]>::to_vec)))
        };
        Self { values: names.into_iter().filter_map(entry).collect(), spent: Cell::default() }
    }

    pub(crate) fn remove(&mut self, name: &str) {
        self.values.remove(name);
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
        self.values.insert(name.clone(), elements);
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
                                open.get_or_insert_with(empty).push(Piece::Known(field.into()));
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
            Part::Variable { name, default: Some(default), .. } if !self.values.contains_key(name) => {
                default.parts.iter().flat_map(|(part, _)| self.pieces(part, quoted, script)).collect()
            }
            Part::Variable { name, default, span } => match self.get(name).and_then(<[Arg]>::first) {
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

fn has_several_words(value: &Arg) -> bool {
    value.pieces.iter().any(|piece| matches!(piece, Piece::Known(text) if text.contains(char::is_whitespace)))
}
