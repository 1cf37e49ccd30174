//! One module a command: its flags, and a `run` that returns the exit code.

mod bench;
mod cancel;
mod check;
mod compare;
mod completions;
mod from_sbatch;
mod job_args;
mod job_command;
mod lint;
mod logs;
mod manifest;
mod port;
mod report;
mod run;
mod status;
mod submit;
mod train;
mod validate;
mod worker;

use clap::Subcommand;
use hpurun_core::Result;

#[derive(Subcommand)]
pub enum Command {
    /// Train a built-in model on Gaudi cards, GPUs or the CPU
    Train(Box<train::Args>),
    /// Run your own script, module or program on one rank or many
    Run(run::Args),
    /// Say whether this container can train, and what to change if not
    Check(check::Args),
    /// Print the Kubernetes object that runs an hpurun command
    Manifest(manifest::Args),
    /// Find what is wrong with manifests, anyone's
    Lint(lint::Args),
    /// Send an hpurun command to the cluster, as sbatch would
    Submit(submit::Args),
    /// Say how your jobs are doing, and why one is pending or failed
    Status(status::Args),
    /// Show a job's output
    Logs(logs::Args),
    /// Stop a job and remove it; its run folder stays
    Cancel(cancel::Args),
    /// Rewrite a CUDA script, notebook or project so that it also runs on Gaudi
    Port(port::Args),
    /// Measure how training scales with the number of cards, and say how many to use
    Bench(bench::Args),
    /// Put two devices side by side: their code, and their numbers from the same start
    Compare(compare::Args),
    /// Say what a run did and used, in the terminal or as one HTML page
    Report(report::Args),
    /// Try a release on real cards, and gather the evidence in one folder
    Validate(validate::Args),
    /// Print a script that completes hpurun's commands and flags in your shell
    Completions(completions::Args),
    /// Be an MPIJob's worker: serve the launcher over ssh
    Worker(worker::Args),
    #[command(name = hpurun_launch::SUPERVISOR_COMMAND, hide = true)]
    Supervise,
    #[command(name = check::RANK_COMMAND, hide = true)]
    CheckRank(check::RankArgs),
}

impl Command {
    pub fn run(self) -> Result<u8> {
        match self {
            Self::Train(args) => train::run(&args),
            Self::Run(args) => run::run(args),
            Self::Check(args) => check::run(&args),
            Self::Supervise => hpurun_launch::supervise().map(|()| 0),
            Self::CheckRank(args) => check::run_as_rank(&args),
            Self::Manifest(args) => manifest::run(&args),
            Self::Lint(args) => lint::run(args),
            Self::Submit(args) => submit::run(&args),
            Self::Status(args) => status::run(&args),
            Self::Logs(args) => logs::run(&args),
            Self::Cancel(args) => cancel::run(&args),
            Self::Worker(args) => worker::run(args),
            Self::Port(args) => port::run(args),
            Self::Bench(args) => bench::run(&args),
            Self::Compare(args) => compare::run(&args),
            Self::Report(args) => report::run(&args),
            Self::Validate(args) => validate::run(&args),
            Self::Completions(args) => completions::run(&args),
        }
    }
}
