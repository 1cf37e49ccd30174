//! `hpurun port`

use std::fmt::Write;

use hpurun_core::{Result, Severity, counted};
use hpurun_port::{Mode, Port};

use crate::output;

pub fn run(args: &hpurun_request::Port) -> Result<u8> {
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
    let changes = counted(port.changed.iter().map(|file| file.rewrites.len()).sum::<usize>(), "change");
    let (changed, scripts) = (port.changed.len(), counted(port.scripts, "file"));
    match (changed, port.written) {
        (0, _) => tracing::info!("no change to make in {scripts}"),
        (_, true) => tracing::info!("made {changes} in {changed} of {scripts}"),
        (_, false) => tracing::info!("{changes} to make in {changed} of {scripts}; add --write to make them"),
    }
    let count = |severity| port.findings.count(severity);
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
