//! What a report says, free of how it is shown. All text in it is plain.

use hpurun_study::Label;

use crate::plot::Plot;

/// What stands for a figure that there is not.
pub const NONE: &str = "-";

pub struct Section {
    pub kind: &'static str,
    pub name: String,
    pub labels: Vec<Label>,
    pub blocks: Vec<Block>,
}

pub enum Block {
    Facts(Vec<(&'static str, String)>),
    Table(Table),
    Note(String),
    /// What the reader came for, and its grounds.
    Conclusion {
        headline: String,
        reasons: Vec<String>,
        is_bad: bool,
    },
    /// One or two listings side by side, each with its heading.
    Code {
        title: String,
        columns: Vec<(String, String)>,
    },
    /// Only on the page.
    Plots(Vec<Plot>),
    /// Only on the page: for each name, the shares of a step spent on data and on communication.
    Breakdown(Vec<(String, f64, Option<f64>)>),
}

pub struct Column {
    pub heading: String,
    pub is_numeric: bool,
    pub cells: Vec<String>,
}

pub struct Table {
    pub title: String,
    pub columns: Vec<Column>,
}

impl Table {
    pub fn rows(&self) -> impl Iterator<Item = impl Iterator<Item = (&Column, &str)>> {
        let rows = self.columns.first().map_or(0, |column| column.cells.len());
        (0..rows).map(|row| self.columns.iter().map(move |column| (column, column.cells[row].as_str())))
    }
}

/// Builds a table with a row for each item. A column that no item has a value for is left out.
pub struct TableOf<'a, T> {
    items: &'a [T],
    table: Table,
}

impl<'a, T> TableOf<'a, T> {
    pub fn new(title: impl Into<String>, items: &'a [T]) -> Self {
        Self { items, table: Table { title: title.into(), columns: Vec::new() } }
    }

    pub fn text(self, heading: &str, cell: impl Fn(&T) -> Option<String>) -> Self {
        self.column(heading, false, cell)
    }

    pub fn number(self, heading: &str, cell: impl Fn(&T) -> Option<String>) -> Self {
        self.column(heading, true, cell)
    }

    fn column(mut self, heading: &str, is_numeric: bool, cell: impl Fn(&T) -> Option<String>) -> Self {
        let cells: Vec<_> = self.items.iter().map(cell).collect();
        if cells.iter().any(Option::is_some) {
            let cells = cells.into_iter().map(|cell| cell.unwrap_or_else(|| NONE.into())).collect();
            self.table.columns.push(Column { heading: heading.to_owned(), is_numeric, cells });
        }
        self
    }

    pub fn block(self) -> Block {
        Block::Table(self.table)
    }
}

/// Such as "emulated, shared-cores".
pub fn listed(labels: &[Label]) -> Option<String> {
    (!labels.is_empty()).then(|| labels.iter().map(Label::to_string).collect::<Vec<_>>().join(", "))
}

/// Such as "8 cards (emulated)".
pub fn labelled(name: impl std::fmt::Display, labels: &[Label]) -> String {
    format!("{name}{}", listed(labels).map(|labels| format!(" ({labels})")).unwrap_or_default())
}

/// A command as it would be typed.
pub fn shell_command<'a>(words: impl IntoIterator<Item = &'a String>) -> String {
    let quoted = |word: &String| match word.split_once('=') {
        Some((flag, value)) if flag.starts_with("--") && !flag.contains(' ') => {
            format!("{flag}={}", shlex::try_quote(value).unwrap_or_default())
        }
        _ => shlex::try_quote(word).unwrap_or_default().into_owned(),
    };
    words.into_iter().map(quoted).collect::<Vec<_>>().join(" ")
}
