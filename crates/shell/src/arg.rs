//! One argument of a command, as far as it is known.

use crate::syntax::Span;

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
    /// Whether an unquoted variable gave it a `*`, `?` or `[`, so that the shell may put file names in its place.
    pub(crate) is_pattern: bool,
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
        (!self.is_pattern && self.unknown().next().is_none()).then_some(&self.text)
    }

    /// The source of each piece that is known only at run time.
    pub fn unknown(&self) -> impl Iterator<Item = &str> {
        self.pieces.iter().filter_map(|piece| match piece {
            Piece::Unknown { source, .. } => Some(source.as_str()),
            Piece::Known(_) => None,
        })
    }

    /// Whether nothing is known of it, not even how it begins.
    pub fn is_anything(&self) -> bool {
        !self.pieces.is_empty() && self.pieces.iter().all(|piece| matches!(piece, Piece::Unknown { .. }))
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
        let escaped = |next: char| {
            let is_plain = next.is_alphanumeric() || "*?[]!^-/.".contains(next);
            (!is_plain).then_some('\\').into_iter().chain([next])
        };
        let written = self.pieces.iter().map(|piece| match piece {
            Piece::Known(text) if self.is_pattern => text.chars().flat_map(escaped).collect(),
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

    /// The argument without the first `bytes` of its text.
    pub fn after(&self, bytes: usize) -> Self {
        self.spliced(&[(0..bytes, "")])
    }

    /// The argument with parts of its text replaced, which are in order. An unknown piece stays or goes as a whole.
    pub fn spliced(&self, edits: &[(Span, &str)]) -> Self {
        let mut result = Self { word: self.word.clone(), is_pattern: self.is_pattern, ..Self::default() };
        let (mut edits, mut offset, mut resume) = (edits.iter().peekable(), 0, 0);
        let mut keep = |piece: Piece, bytes: usize| {
            while let Some((span, text)) = edits.next_if(|(span, _)| span.start <= offset) {
                result.push(Piece::Known((*text).into()));
                resume = span.end;
            }
            if offset >= resume {
                result.push(piece);
            }
            offset += bytes;
        };
        for piece in &self.pieces {
            match piece {
                Piece::Known(text) => text.chars().for_each(|c| keep(Piece::Known(c.into()), c.len_utf8())),
                Piece::Unknown { source, .. } => keep(piece.clone(), source.len()),
            }
        }
        result
    }

    pub(crate) fn push(&mut self, piece: Piece) {
        let (Piece::Known(text) | Piece::Unknown { source: text, .. }) = &piece;
        self.text.push_str(text);
        match (self.pieces.last_mut(), piece) {
            (_, Piece::Known(text)) if text.is_empty() => {}
            (Some(Piece::Known(last)), Piece::Known(text)) => last.push_str(&text),
            (_, piece) => self.pieces.push(piece),
        }
    }
}
