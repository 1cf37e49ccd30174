//! `hpurun port`

use std::fmt::Write;
use std::path::PathBuf;

use hpurun_core::{Result, Severity};
use hpurun_port::{Mode, Port};

use crate::output;

#[derive(clap::Args)]
pub struct Args {
    /// A Python file, a notebook, or a project's folder
    path: PathBuf,

    /// Change the files, instead of showing a diff
    #[arg(long)]
    write: bool,

    /// Print the findings and the diffs as one JSON document
    #[arg(long)]
    json: bool,
}

pub fn run(args: Args) -> Result<u8> {
    let port = hpurun_port::port(&args.path, args.write)?;
    if args.json {
        output::json(&port)?;
    } else {
        let mut text: String = port.changed.iter().filter(|_| !args.write).map(|file| &*file.diff).collect();
        if !text.is_empty() && !port.findings.findings.is_empty() {
            text.push('\n');
        }
        for finding in &port.findings.findings {
            let _ = writeln!(text, "{finding}");
        }
        output::text(&text)?;
    }
    summarise(&port);
    Ok(port.findings.exit_code())
}

fn summarise(port: &Port) {
    let counted = |count: usize, noun: &str| format!("{count} {noun}{}", if count == 1 { "" } else { "s" });
    let changes = counted(port.changed.iter().map(|file| file.rewrites.len()).sum(), "change");
    let (changed, scripts) = (port.changed.len(), counted(port.scripts, "file"));
    match (changed, port.written) {
        (0, _) => tracing::info!("no change to make in {scripts}"),
        (_, true) => tracing::info!("made {changes} in {changed} of {scripts}"),
        (_, false) => tracing::info!("{changes} to make in {changed} of {scripts}; add --write to make them"),
    }
    let count =
        |severity| port.findings.findings.iter().filter(|finding| finding.severity == severity).count();
    let (mode, flag) = match port.mode {
        Mode::Auto => ("lazy or eager", ""),
        Mode::Lazy => ("lazy", " --mode lazy"),
        Mode::Eager => ("eager", " --mode eager"),
        Mode::Compile => ("compile", " --mode compile"),
    };
    tracing::info!("execution mode: {mode}");
    match (count(Severity::Error), counted(count(Severity::Warning), "warning")) {
        (0, warnings) => {
            tracing::info!(
                "no blocker found, {warnings}; rehearse with `hpurun run --emulate-hpu{flag} SCRIPT`"
            );
        }
        (errors, warnings) => {
            tracing::error!("not ready for a Gaudi: {} to fix by hand, {warnings}", counted(errors, "error"));
        }
    }
}
