//! Backslashes and comments that do not mean what they look like.

use crate::steps::Step;
use crate::syntax::{Script, in_spans};

const MOVE_COMMENT: &str = "move the comment above the command, or delete it";

/// A place where a command does not get the arguments that its author meant.
#[derive(Debug)]
pub struct Slip {
    /// Whether a comment is the cause, and not a `\`.
    pub by_comment: bool,
    pub offset: usize,
    pub message: String,
    pub fix: &'static str,
}

impl Slip {
    fn comment(offset: usize, message: impl Into<String>, fix: &'static str) -> Self {
        Self { by_comment: true, offset, message: message.into(), fix }
    }

    fn backslash(offset: usize, message: impl Into<String>, fix: &'static str) -> Self {
        Self { by_comment: false, ..Self::comment(offset, message, fix) }
    }
}

impl Script {
    pub fn slips(&self, steps: &[Step]) -> Vec<Slip> {
        let mut slips = Vec::new();
        for (offset, next) in self.escaped_blanks() {
            let rest = &self.text[next..];
            if rest.starts_with('#') {
                let message =
                    "a comment follows the `\\`, so the line is not continued and extra arguments are passed";
                slips.push(Slip::comment(offset, message, MOVE_COMMENT));
            } else if rest.starts_with('\n') && !rest[1..].starts_with('\n') && !rest.trim().is_empty() {
                let message = "a space follows the `\\`, so the line is not continued";
                slips.push(Slip::backslash(offset, message, "remove the spaces after it"));
            }
        }
        let mut after_stray = false;
        for step in steps {
            let stray = step.command.literal(0).filter(|name| name.starts_with('-'));
            slips.extend(stray.filter(|_| !after_stray).and_then(|option| self.stray_option(step, option)));
            after_stray = stray.is_some();
            slips.extend(self.slip_in_variable(step));
        }
        slips
    }

    /// Each backslash that escapes a blank, with the offset of what follows the blanks.
    pub fn escaped_blanks(&self) -> impl Iterator<Item = (usize, usize)> {
        let text = &self.text;
        text.match_indices('\\').filter_map(|(offset, _)| {
            let next = text.len() - text[offset + 1..].trim_start_matches([' ', '\t']).len();
            let is_code = !in_spans(&self.quoted, offset) && !in_spans(&self.comments, offset);
            (next > offset + 1 && !text[..offset].ends_with('\\') && is_code).then_some((offset, next))
        })
    }

    fn stray_option(&self, step: &Step, option: &str) -> Option<Slip> {
        let (text, start) = (&self.text, step.statement.span.start);
        let before = text[..start].trim_end();
        let comment =
            self.comments.binary_search_by_key(&before.len(), |comment| text[..comment.end].trim_end().len());
        match comment.map(|index| self.comments[index].start) {
            // These are escaped blanks.
            Ok(comment) if text[..comment].trim_end_matches([' ', '\t']).ends_with('\\') => None,
            Err(_) if before.ends_with('\\') && !text[before.len()..].starts_with('\n') => None,
            Ok(comment) => {
                let message = format!("this comment ends the command, so `{option}` is run as a program");
                Some(Slip::comment(comment, message, MOVE_COMMENT))
            }
            Err(_) => {
                let fix = "end the line before it with `\\`, and leave no empty line or `;` between them";
                let message =
                    format!("`{option}` is run as a program, because the command before it has ended");
                Some(Slip::backslash(start, message, fix))
            }
        }
    }

    /// In a quoted command that is split later, `#` starts no comment.
    fn slip_in_variable(&self, step: &Step) -> Option<Slip> {
        if matches!(step.name(), "echo" | "printf" | "eval") {
            return None;
        }
        let start = step.statement.span.start;
        let split = step.args.windows(2).filter(|pair| pair[0].word == pair[1].word).map(|pair| &pair[1]);
        let mut split = split.filter(|arg| self.text[arg.word.clone()].starts_with('$'));
        if let Some(arg) = split.clone().find(|arg| arg.text.starts_with('#')) {
            let message = format!(
                "`#` does not start a comment inside quotes, so `{}` and the words after it are passed as arguments",
                arg.text
            );
            let fix = "move the comment out of the quotes, or delete it";
            return Some(Slip::comment(self.text.find(&arg.text).unwrap_or(start), message, fix));
        }
        let variable = &self.text[split.find(|arg| arg.text == "\\")?.word.clone()];
        let message = format!("a `\\` in {variable} is followed by a space, so it is passed as an argument");
        Some(Slip::backslash(start, message, "inside the quotes, remove each `\\` and any comment after it"))
    }
}
