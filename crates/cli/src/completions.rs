//! `hpurun completions`.

use clap::CommandFactory;
use hpurun_core::Result;
use hpurun_request::{CommandLine, Completions};

use crate::output;

pub fn run(request: &Completions) -> Result<u8> {
    let all = CommandLine::command();
    // The generator would also offer the commands that only hpurun itself runs.
    let mut offered = clap::Command::new("hpurun")
        .version(env!("CARGO_PKG_VERSION"))
        .args(all.get_arguments())
        .subcommands(all.get_subcommands().filter(|command| !command.is_hide_set()));
    let mut script = Vec::new();
    request
        .shell
        .into_iter()
        .for_each(|shell| clap_complete::generate(shell, &mut offered, "hpurun", &mut script));
    output::text(&String::from_utf8_lossy(&script)).map(|()| 0)
}
