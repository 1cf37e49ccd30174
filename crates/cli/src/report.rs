//! `hpurun report`.

use hpurun_core::{Error, Result, counted, files};
use hpurun_report::Report;

use crate::output;

/// Enough for two listings side by side.
const WIDTH_WITHOUT_A_TERMINAL: u16 = 160;

pub fn run(args: &hpurun_request::Report) -> Result<u8> {
    let report = Report::read(&args.folders)?;
    if let Some(page) = &args.html {
        // `--html results/result.json DIR` is a mistake, and must not destroy the file.
        let is_page = page
            .extension()
            .is_some_and(|kind| ["html", "htm"].iter().any(|it| kind.eq_ignore_ascii_case(it)));
        if page.exists() && !is_page {
            return Err(Error::usage(format!("{} exists, and is not an .html file", page.display()))
                .fix("name the page to write, as in --html report.html"));
        }
        if std::fs::read_to_string(page).is_ok_and(|old| old.contains(hpurun_report::PAGE_TITLE)) {
            files::write_atomic(page, report.html().as_bytes())?;
        } else if let Some(old) = files::write_keeping_old(page, report.html().as_bytes())? {
            tracing::info!(
                "the earlier {} was not an hpurun report, and is now {}",
                page.display(),
                old.display()
            );
        }
        tracing::info!("wrote {}", page.display());
    }
    if let Some(folder) = &args.tensorboard {
        match report.write_tensorboard(folder)? {
            0 => tracing::warn!("no run here has metrics, so there is nothing for TensorBoard"),
            runs => tracing::info!(
                "wrote {} for `tensorboard --logdir {}`",
                counted(runs, "run"),
                folder.display()
            ),
        }
    }
    match (args.json, args.csv) {
        (true, _) => output::json(&report)?,
        (_, true) => output::text(&report.csv()?)?,
        _ => print(&report)?,
    }
    Ok(0)
}

pub fn print(report: &Report) -> Result<()> {
    let width = terminal_size::terminal_size_of(std::io::stdout()).map(|(width, _)| width.0);
    output::text(&report.text(width.unwrap_or(WIDTH_WITHOUT_A_TERMINAL)))
}
