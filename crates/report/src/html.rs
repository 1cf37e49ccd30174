//! Sections as one page. Every piece of text passes through `text`.

use hpurun_study::percent;
use html_escape::encode_quoted_attribute as text;

use crate::layout::{Block, Section, Table};
use crate::plot::{self, Plot};

/// By this, a page that hpurun wrote is known.
pub const PAGE_TITLE: &str = "<title>hpurun report</title>";

pub fn render(sections: &[Section]) -> String {
    format!(
        "<!doctype html>\n<html lang=\"en\">\n<head>\n<meta charset=\"utf-8\">\n\
         <meta name=\"viewport\" content=\"width=device-width, initial-scale=1\">\n\
         <meta http-equiv=\"Content-Security-Policy\" content=\"default-src 'none'; style-src 'unsafe-inline'\">\n\
         {PAGE_TITLE}\n<style>\n{}</style>\n</head>\n<body>\n<h1>hpurun report</h1>\n{}\
         <footer>hpurun {}</footer>\n</body>\n</html>\n",
        include_str!("page.css"),
        each(sections, section),
        env!("CARGO_PKG_VERSION"),
    )
}

fn each<T>(items: impl IntoIterator<Item = T>, markup: impl FnMut(T) -> String) -> String {
    items.into_iter().map(markup).collect()
}

fn section(Section { kind, name, labels, blocks }: &Section) -> String {
    let labels = each(labels, |label| format!(" <mark title=\"{}\">{label}</mark>", text(label.meaning())));
    format!(
        "<section>\n<h2><small>{kind}</small> {}{labels}</h2>\n{}</section>\n",
        text(name),
        each(blocks, block)
    )
}

fn block(block: &Block) -> String {
    match block {
        Block::Facts(facts) => {
            format!(
                "<dl>{}</dl>\n",
                each(facts, |(name, value)| format!("<dt>{name}</dt><dd>{}</dd>", text(value)))
            )
        }
        Block::Table(content) if content.columns.is_empty() => String::new(),
        Block::Table(content) => table(content),
        Block::Note(note) => format!("<p class=\"note\">{}</p>\n", text(note)),
        Block::Conclusion { headline, reasons, is_bad } => format!(
            "<div class=\"conclusion{}\"><strong>{}</strong>{}</div>\n",
            if *is_bad { " bad" } else { "" },
            text(headline),
            each(reasons, |reason| format!("<p>{}</p>", text(reason)))
        ),
        Block::Code { title, columns } => {
            let column = |(heading, code): &(String, String)| {
                format!(
                    "<figure><figcaption>{}</figcaption><pre>{}</pre></figure>",
                    text(heading),
                    text(code)
                )
            };
            format!("<h3>{}</h3><div class=\"code\">{}</div>\n", text(title), each(columns, column))
        }
        Block::Plots(plots) => format!("<div class=\"plots\">{}</div>\n", each(plots, figure)),
        Block::Breakdown(bars) if bars.is_empty() => String::new(),
        Block::Breakdown(bars) => breakdown(bars),
    }
}

fn table(table: &Table) -> String {
    let class = |is_numeric| if is_numeric { " class=\"number\"" } else { "" };
    let head = each(&table.columns, |column| {
        format!("<th{}>{}</th>", class(column.is_numeric), text(&column.heading))
    });
    let rows = each(table.rows(), |row| {
        format!(
            "<tr>{}</tr>\n",
            each(row, |(column, cell)| format!("<td{}>{}</td>", class(column.is_numeric), text(cell)))
        )
    });
    format!(
        "<h3>{}</h3><div class=\"wide\"><table>\n<tr>{head}</tr>\n{rows}</table></div>\n",
        text(&table.title)
    )
}

fn key(colour: &str, name: &str) -> String {
    format!("<li><i style=\"background:{colour}\"></i>{}</li>", text(name))
}

fn figure(plot: &Plot) -> String {
    let Some(svg) = plot.svg() else { return String::new() };
    let drawn = plot.lines.iter().enumerate().filter(|(_, line)| !line.points.is_empty());
    let keys = each(drawn, |(index, line)| key(&plot::css_colour(index, line), &line.name));
    format!(
        "<figure><figcaption>{}</figcaption>{svg}<ul class=\"keys\">{keys}</ul></figure>\n",
        text(plot.title)
    )
}

fn breakdown(bars: &[(String, f64, Option<f64>)]) -> String {
    const PARTS: [(&str, &str); 4] = [
        ("computing", "#0072b2"),
        ("communication", "#d55e00"),
        ("data", "#009e73"),
        ("computing and communication, not measured apart", "#8a94a0"),
    ];
    let bar = |&(ref name, data, communication): &(String, f64, Option<f64>)| {
        let shares = match communication {
            Some(communication) => [1.0 - data - communication, communication, data, 0.0],
            None => [0.0, 0.0, data, 1.0 - data],
        };
        let parts = each(
            PARTS.iter().zip(shares).filter(|(_, share)| *share > 0.0),
            |((part, colour), share)| {
                let (width, told) = (100.0 * share, percent(share));
                let inside = if share >= 0.05 { told.as_str() } else { "" };
                format!(
                    "<span style=\"width:{width:.2}%;background:{colour}\" title=\"{part}: {told}\">{inside}</span>"
                )
            },
        );
        format!("<dt>{}</dt><dd class=\"bar\">{parts}</dd>", text(name))
    };
    let parts = if bars.iter().all(|bar| bar.2.is_some()) { &PARTS[..3] } else { &PARTS };
    let keys = each(parts, |(part, colour)| key(colour, part));
    format!("<h3>Where a step goes</h3><dl>{}</dl><ul class=\"keys\">{keys}</ul>\n", each(bars, bar))
}
