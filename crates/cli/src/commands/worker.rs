//! `hpurun worker`

use std::path::PathBuf;

use hpurun_core::{Result, variables};

#[derive(clap::Args)]
pub struct Args {
    /// The port to listen on; the launcher reads the same variable
    #[arg(long, env = variables::SSH_PORT, default_value_t = 22)]
    port: u16,

    /// The MPIJob's sshAuthMountPath; the launcher reads the same variable [default: ~/.ssh]
    #[arg(long, env = variables::SSH_DIR, value_name = "DIR")]
    ssh_dir: Option<PathBuf>,
}

pub fn run(args: Args) -> Result<u8> {
    hpurun_launch::serve_as_worker(args.port, args.ssh_dir)
}
