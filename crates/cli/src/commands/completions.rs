//! `hpurun completions`.

use clap::CommandFactory;
use clap_complete::Shell;
use hpurun_core::Result;

use crate::output;

#[derive(clap::Args)]
#[command(after_help = "Example:\n  echo 'source <(hpurun completions bash)' >> ~/.bashrc")]
pub struct Args {
    /// The shell to complete in
    shell: Shell,
}

pub fn run(args: &Args) -> Result<u8> {
    let all = crate::Cli::command();
    // The generator would also offer the commands that only hpurun itself runs.
    let mut offered = clap::Command::new("hpurun")
        .version(env!("CARGO_PKG_VERSION"))
        .args(all.get_arguments())
        .subcommands(all.get_subcommands().filter(|command| !command.is_hide_set()));
    let mut script = Vec::new();
    clap_complete::generate(args.shell, &mut offered, "hpurun", &mut script);
    output::text(&String::from_utf8_lossy(&script)).map(|()| 0)
}
