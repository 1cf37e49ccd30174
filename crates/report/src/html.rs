//! Sections as one page. maud escapes all text; only constants and the plots, which hold no names, are inserted raw.

use hpurun_study::percent;
use maud::{DOCTYPE, Markup, PreEscaped, html};

use crate::layout::{Block, Section, Table};
use crate::plot::{self, Plot};

/// Identifies a page that hpurun wrote.
pub const PAGE_TITLE: &str = "<title>hpurun report</title>";

pub fn render(sections: &[Section]) -> String {
    let page = html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta name="viewport" content="width=device-width, initial-scale=1";
                meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'";
                (PreEscaped(PAGE_TITLE))
                style { (PreEscaped(include_str!("page.css"))) }
            }
            body {
                h1 { "hpurun report" }
                @for Section { kind, name, labels, blocks } in sections {
                    section {
                        h2 {
                            small { (kind) } " " (name)
                            @for label in labels { " " mark title=(label.meaning()) { (label) } }
                        }
                        @for content in blocks { (block(content)) "\n" }
                    }
                }
                footer { "hpurun " (env!("CARGO_PKG_VERSION")) }
            }
        }
    };
    page.into_string() + "\n"
}

fn block(block: &Block) -> Markup {
    html! {
        @match block {
            Block::Facts(facts) => dl { @for (name, value) in facts { dt { (name) } dd { (value) } } },
            Block::Table(content) => @if !content.columns.is_empty() { (table(content)) },
            Block::Note(note) => p.note { (note) },
            Block::Conclusion { headline, reasons, is_bad } => div.conclusion.bad[*is_bad] {
                strong { (headline) }
                @for reason in reasons { p { (reason) } }
            },
            Block::Code { title, columns } => {
                h3 { (title) }
                div.code { @for (heading, code) in columns { figure { figcaption { (heading) } pre { (code) } } } }
            },
            Block::Plots(plots) => div.plots { @for plot in plots { (figure(plot)) } },
            Block::Breakdown(bars) => @if !bars.is_empty() { (breakdown(bars)) },
        }
    }
}

fn table(table: &Table) -> Markup {
    let class = |is_numeric: bool| is_numeric.then_some("number");
    html! {
        h3 { (table.title) }
        div.wide { table {
            tr { @for column in &table.columns { th class=[class(column.is_numeric)] { (column.heading) } } }
            @for row in table.rows() {
                tr { @for (column, cell) in row { td class=[class(column.is_numeric)] { (cell) } } }
            }
        } }
    }
}

fn legend_entry(colour: &str, name: &str) -> Markup {
    html! { li { i style={ "background:" (colour) } {} (name) } }
}

fn figure(plot: &Plot) -> Markup {
    let drawn = plot.lines.iter().enumerate().filter(|(_, line)| !line.points.is_empty());
    html! {
        @if let Some(svg) = plot.svg() {
            figure {
                figcaption { (plot.title) }
                (PreEscaped(svg))
                ul.keys { @for (index, line) in drawn { (legend_entry(&plot::css_colour(index, line), &line.name)) } }
            }
        }
    }
}

fn breakdown(bars: &[(String, f64, Option<f64>)]) -> Markup {
    const PARTS: [(&str, &str); 4] = [
        ("computing", "#0072b2"),
        ("communication", "#d55e00"),
        ("data", "#009e73"),
        ("computing and communication, not measured separately", "#8a94a0"),
    ];
    let shares = |data: f64, communication| match communication {
        Some(communication) => [1.0 - data - communication, communication, data, 0.0],
        None => [0.0, 0.0, data, 1.0 - data],
    };
    let legend = if bars.iter().all(|bar| bar.2.is_some()) { &PARTS[..3] } else { &PARTS };
    html! {
        h3 { "Time breakdown of a step" }
        dl {
            @for (name, data, communication) in bars {
                dt { (name) }
                dd.bar {
                    @for ((part, colour), share) in PARTS.iter().zip(shares(*data, *communication)) {
                        @if share > 0.0 {
                            @let style = format!("width:{:.2}%;background:{colour}", 100.0 * share);
                            span style=(style) title={ (part) ": " (percent(share)) } {
                                @if share >= 0.05 { (percent(share)) }
                            }
                        }
                    }
                }
            }
        }
        ul.keys { @for (part, colour) in legend { (legend_entry(colour, part)) } }
    }
}
