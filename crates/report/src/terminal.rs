//! Sections as plain text.

use comfy_table::{CellAlignment, ContentArrangement, presets};
use hpurun_core::text::one_line;

use crate::layout::{Block, Section, Table, labelled};

pub fn render(sections: &[Section], width: u16) -> String {
    let section = |section: &Section| {
        let title = one_line(&labelled(format!("{} {}", section.kind, section.name), &section.labels));
        let blocks = section.blocks.iter().map(|block| self::block(block, width));
        [title].into_iter().chain(blocks).filter(|text| !text.is_empty()).collect::<Vec<_>>().join("\n\n")
            + "\n"
    };
    sections.iter().map(section).collect::<Vec<_>>().join("\n\n")
}

fn block(block: &Block, width: u16) -> String {
    match block {
        Block::Facts(facts) => {
            let margin = facts.iter().map(|(name, _)| name.len()).max().unwrap_or(0);
            let line = |(name, value): &(&str, String)| format!("  {name:margin$}  {}", one_line(value));
            facts.iter().map(line).collect::<Vec<_>>().join("\n")
        }
        Block::Table(content) if !content.columns.is_empty() => titled_table(content),
        Block::Note(note) => one_line(note),
        Block::Conclusion { headline, reasons, .. } => {
            reasons.iter().fold(one_line(headline), |text, reason| text + "\n  " + &one_line(reason))
        }
        Block::Code { title, columns } => code(title, columns, width),
        Block::Table(_) | Block::Plots(_) | Block::Breakdown(_) => String::new(),
    }
}

/// Left-aligned columns with no borders, two spaces apart. Every line ends in a newline. Without `headings` there is
/// no header line.
pub fn table(headings: &[&str], rows: Vec<Vec<String>>) -> String {
    let mut table = borderless(headings, rows);
    for column in table.column_iter_mut() {
        column.set_padding((0, 2));
    }
    table.lines().map(|line| format!("{}\n", line.trim_end())).collect()
}

fn borderless(headings: &[&str], rows: impl IntoIterator<Item = Vec<String>>) -> comfy_table::Table {
    let mut table = comfy_table::Table::new();
    table.load_style(presets::NOTHING);
    if !headings.is_empty() {
        table.set_header(headings.iter().map(|heading| one_line(heading)));
    }
    for row in rows {
        table.add_row(row.iter().map(|cell| one_line(cell)));
    }
    table
}

fn titled_table(content: &Table) -> String {
    let headings: Vec<_> = content.columns.iter().map(|column| column.heading.as_str()).collect();
    let rows = content.rows().map(|row| row.map(|(_, cell)| cell.to_owned()).collect());
    let mut table = borderless(&headings, rows);
    for (shown, column) in table.column_iter_mut().zip(&content.columns) {
        shown.set_padding((2, 0));
        shown.set_cell_alignment(if column.is_numeric { CellAlignment::Right } else { CellAlignment::Left });
    }
    format!("{}\n{}", one_line(&content.title), table.trim_fmt())
}

fn code(title: &str, columns: &[(String, String)], width: u16) -> String {
    // A table drops spaces at the start of a line that it wraps, so no-break spaces stand in for the indentation.
    let indented = |line: &str| {
        let text = line.trim_start_matches(' ');
        "\u{a0}".repeat(line.len() - text.len()) + &one_line(text)
    };
    let mut table = comfy_table::Table::new();
    table
        .load_style(presets::ASCII_FULL)
        .set_content_arrangement(ContentArrangement::Dynamic)
        .set_width(width);
    table.set_header(columns.iter().map(|(heading, _)| one_line(heading)));
    table.add_row(columns.iter().map(|(_, text)| text.lines().map(indented).collect::<Vec<_>>().join("\n")));
    format!("{}\n{}", one_line(title), table.trim_fmt().replace('\u{a0}', " "))
}

#[test]
fn a_table_has_no_borders_and_no_trailing_blanks() {
    let rows = || vec![vec!["a".into(), "long cell".into()], vec!["b\u{1b}".into(), String::new()]];
    assert_eq!(table(&["name", "value"], rows()), "name     value\na        long cell\nb\\u{1b}\n");
    assert_eq!(table(&[], rows()), "a        long cell\nb\\u{1b}\n");
    assert_eq!(table(&[], Vec::new()), "");
}
