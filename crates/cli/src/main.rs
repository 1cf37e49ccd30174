//! The `hpurun` command. It links no Python, MPI or torch, so it starts anywhere.

mod commands;
mod launching;
mod logging;
mod output;
#[cfg(test)]
mod reference;
mod sequence;

use std::process::ExitCode;

use clap::Parser;
use hpurun_core::secrets;
use hpurun_core::variables;

/// Train on Intel Gaudi cards, from a laptop rehearsal to an MPIJob.
#[derive(Parser)]
#[command(name = "hpurun", version, max_term_width = 110)]
struct Cli {
    #[command(subcommand)]
    command: commands::Command,

    /// How progress and messages are written to stderr
    #[arg(long, global = true, env = variables::LOG_FORMAT, default_value = "auto", display_order = 900)]
    log_format: logging::LogFormat,
}

fn main() -> ExitCode {
    let cli = Cli::parse();
    remember_secrets();
    logging::start(cli.log_format);
    ExitCode::from(cli.command.run().unwrap_or_else(|error| {
        logging::report(&error);
        error.exit_code()
    }))
}

fn remember_secrets() {
    let text = |word: std::ffi::OsString| word.to_string_lossy().into_owned();
    let mut words: Vec<_> = std::env::args_os().map(text).collect();
    // Before a job's command, `--secret` only names a Kubernetes Secret.
    if words.get(1).is_some_and(|command| ["submit", "manifest"].contains(&command.as_str())) {
        let own = words.iter_mut().take_while(|word| *word != "--");
        own.filter(|word| word.starts_with("--secret")).for_each(String::clear);
    }
    secrets::remember(secrets::find(
        &words,
        std::env::vars_os().map(|(name, value)| (text(name), text(value))),
    ));
}
