//! What hpurun is asked to do, as a value.
//!
//! A [`Request`] is parsed from a command line, or built in code by a command that starts another. The law that
//! holds the two together is `Request::parse(request.to_args()) == request`.

mod cluster;
mod flags;
mod launching;
mod script;
mod studies;
mod tools;
mod training;

use std::ffi::{OsStr, OsString};

use clap::{CommandFactory, FromArgMatches, Parser, Subcommand, ValueEnum};
use hpurun_core::{Error, variables};
use macro_rules_attribute::apply;

pub use self::cluster::*;
use self::flags::flags;
pub use self::flags::{Flags, Forwarded};
pub use self::launching::*;
pub use self::script::*;
pub use self::studies::*;
pub use self::tools::*;
pub use self::training::*;

/// Train on Intel Gaudi cards, from a laptop rehearsal to an MPIJob.
#[derive(Debug, Parser)]
#[command(name = "hpurun", version, max_term_width = 110)]
pub struct CommandLine {
    #[command(subcommand)]
    pub request: Request,

    #[command(flatten)]
    pub logging: LoggingFlags,
}

/// What hpurun writes to stderr.
#[apply(flags)]
pub struct LoggingFlags {
    /// How progress and messages are written to stderr [default: auto]
    #[arg(long, global = true, env = variables::LOG_FORMAT, display_order = 900)]
    pub log_format: Option<LogFormat>,

    /// Show what hpurun decides and each program that it starts; -vv adds variables and signals
    #[arg(short, long, global = true, action = clap::ArgAction::Count, display_order = 901)]
    pub verbose: u8,

    /// Show only warnings and errors
    #[arg(short, long, global = true, conflicts_with = "verbose", display_order = 902)]
    pub quiet: bool,
}

/// The form of hpurun's messages.
#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum LogFormat {
    /// Progress bars on a terminal, otherwise plain
    Auto,
    /// Progress bars
    Bars,
    /// One line per message
    Plain,
    /// One JSON object per line
    Json,
}

macro_rules! requests {
    ($($(#[$about:meta])* $variant:ident = $name:literal),+ $(,)?) => {
        /// One command with its flags.
        #[derive(Clone, Debug, PartialEq, Subcommand)]
        #[command(about = None, long_about = None)]
        pub enum Request {
            $($(#[$about])* #[command(name = $name)] $variant(Box<$variant>)),+
        }

        impl Request {
            /// The command's name.
            pub fn name(&self) -> &'static str {
                match self { $(Self::$variant(_) => $name),+ }
            }

            /// The command's name and its arguments.
            pub fn to_args(&self) -> Vec<OsString> {
                let flags = match self { $(Self::$variant(flags) => flags.to_args()),+ };
                [vec![self.name().into()], flags].concat()
            }
        }

        $(impl From<$variant> for Request {
            fn from(flags: $variant) -> Self {
                Self::$variant(flags.into())
            }
        })+
    };
}

requests! {
    /// Train a built-in model on Gaudi cards, GPUs or the CPU
    Train = "train",
    /// Run your own script, module or program on one rank or many
    Run = "run",
    /// Check whether this container can train, and what to change if not
    Check = "check",
    /// Print the Kubernetes manifest that runs an hpurun command
    Manifest = "manifest",
    /// Find mistakes in any Kubernetes manifest for training
    Lint = "lint",
    /// Submit an hpurun command to the cluster, like sbatch
    Submit = "submit",
    /// Show the state of your jobs, and why one is pending or failed
    Status = "status",
    /// Show a job's output
    Logs = "logs",
    /// Stop a job and remove it; its run folder stays
    Cancel = "cancel",
    /// Submit a job that has ended again, to continue in the same run folder
    Resubmit = "resubmit",
    /// List past jobs and their card-hours, also those that Kubernetes has forgotten
    History = "history",
    /// Show the free and used cards, and your quota
    Cards = "cards",
    /// Rewrite a CUDA script, notebook or project so that it also runs on Gaudi
    Port = "port",
    /// Find whether your script fits on a card, what would make it fit, and how long a step may take
    Fit = "fit",
    /// Measure how training scales with the number of cards, and advise how many to use
    Bench = "bench",
    /// Compare two devices: their code, and their results from the same initial weights
    Compare = "compare",
    /// Show what a run did and which resources it used, in the terminal or as one HTML page
    Report = "report",
    /// Test a release on real cards, and collect the results in one folder
    Validate = "validate",
    /// Print a script that completes hpurun's commands and flags in your shell
    Completions = "completions",
    /// Run as an MPIJob's worker: accept the launcher's ssh connection
    Worker = "worker",
    /// Internal: the first process of a job that runs a bash script
    #[command(hide = true)]
    Batch = "batch",
    /// Internal: makes the environment for --requirements
    #[command(hide = true)]
    MakeEnvironment = "make-environment",
    /// Internal: a launcher's ssh session on a worker
    #[command(hide = true)]
    WorkerSession = "worker-session",
    /// Internal: the parent process of one rank
    #[command(hide = true)]
    SuperviseRank = "supervise-rank",
    /// Internal: one rank of a check
    #[command(hide = true)]
    CheckRank = "check-rank",
}

impl Request {
    /// Reads a command and its arguments. This process's variables play no part, so it suits a command that will run
    /// elsewhere.
    pub fn parse(args: impl IntoIterator<Item = impl AsRef<OsStr>>) -> Result<Self, Error> {
        let without_variables = |command: clap::Command| command.mut_args(|flag| flag.env(None));
        Self::parse_with(without_variables(CommandLine::command()).mut_subcommands(without_variables), args)
    }

    /// The request as a child process would read it, with this process's variables filling in for missing flags.
    pub fn with_variables(&self) -> Result<Self, Error> {
        Self::parse_with(CommandLine::command(), self.to_args())
    }

    fn parse_with(
        grammar: clap::Command,
        args: impl IntoIterator<Item = impl AsRef<OsStr>>,
    ) -> Result<Self, Error> {
        let args = args.into_iter().map(|arg| arg.as_ref().to_owned());
        let matches = grammar.no_binary_name(true).try_get_matches_from(args);
        let parsed = matches.and_then(|matches| CommandLine::from_arg_matches(&matches));
        parsed.map(|line| line.request).map_err(|error| Error::usage(cause(&error)))
    }

    /// Whether hpurun has a command of this name.
    pub fn is_command(name: &str) -> bool {
        Self::has_subcommand(name)
    }

    /// As [`Self::to_args`], for a record or a manifest.
    pub fn to_words(&self) -> Vec<String> {
        flags::words(self.to_args())
    }

    /// The most ranks that it asks to run at the same time, each on a card of its own.
    pub fn rank_count(&self) -> RankCount {
        match self {
            Self::Train(train) => train.ranks.count(),
            Self::Run(run) => run.ranks.count(),
            Self::Check(check) => check.ranks.count(),
            Self::Validate(validate) => validate.ranks.map_or(RankCount::Unstated, RankCount::Total),
            // With --submit, each size is a job of its own.
            Self::Bench(bench) if bench.submit.is_none() => {
                bench.cards.iter().copied().max().map_or(RankCount::Unstated, RankCount::Total)
            }
            Self::Compare(_) => RankCount::Total(1),
            _ => RankCount::Unstated,
        }
    }

    /// Whether it has the flag `-n`.
    pub fn takes_rank_count(&self) -> bool {
        matches!(self, Self::Train(_) | Self::Run(_) | Self::Check(_) | Self::Validate(_))
    }

    /// Whether its flags keep it off real cards.
    pub fn avoids_cards(&self) -> bool {
        match self {
            Self::Train(train) => train.device.avoids_cards(),
            Self::Run(run) => run.device.avoids_cards(),
            Self::Check(check) => check.device.avoids_cards(),
            Self::Bench(bench) => bench.device.avoids_cards(),
            Self::Compare(compare) => compare.card.emulation.emulate_hpu,
            Self::Validate(validate) => validate.emulation.emulate_hpu,
            Self::Fit(_) => true,
            _ => false,
        }
    }

    /// The user's script, module or program, if it runs one.
    pub fn script(&self) -> Option<&ScriptFlags> {
        match self {
            Self::Run(run) => Some(&run.script),
            Self::Fit(fit) => Some(&fit.script),
            Self::Bench(bench) => Some(&bench.script).filter(|script| !script.command.is_empty()),
            Self::Compare(compare) => Some(&compare.script).filter(|script| !script.command.is_empty()),
            _ => None,
        }
    }

    /// The user's own script with its arguments, or the batch script. It is empty for any other command.
    pub fn own_command(&self) -> Vec<OsString> {
        match self {
            Self::Batch(batch) => vec![batch.script.clone().into()],
            _ => self.script().map(|script| script.command.clone()).unwrap_or_default(),
        }
    }

    /// The Python files that the user's own command names, or may mean by a module's name.
    pub fn python_files(&self) -> Vec<std::path::PathBuf> {
        let Some(ScriptFlags { module, command, .. }) = self.script() else { return Vec::new() };
        let words =
            match command.first().filter(|_| *module).map(|name| name.to_string_lossy().replace('.', "/")) {
                Some(path) => vec![format!("{path}.py").into(), format!("{path}/__main__.py").into()],
                None => command.clone(),
            };
        words.into_iter().filter(|word| word.as_encoded_bytes().ends_with(b".py")).map(Into::into).collect()
    }

    /// `--python` and `--requirements`, if it has them.
    pub fn python_mut(&mut self) -> Option<&mut PythonFlag> {
        Some(match self {
            Self::Train(train) => &mut train.ranks.hosts.python,
            Self::Run(run) => &mut run.ranks.hosts.python,
            Self::Check(check) => &mut check.ranks.hosts.python,
            Self::Fit(fit) => &mut fit.python,
            Self::Bench(bench) => &mut bench.hosts.0.python,
            Self::Compare(compare) => &mut compare.python.0,
            Self::Validate(validate) => &mut validate.python.0,
            _ => return None,
        })
    }

    pub fn needs_kubectl(&self) -> bool {
        use Request::{Cancel, Cards, Logs, Resubmit, Status, Submit};
        matches!(self, Submit(_) | Resubmit(_) | Status(_) | Logs(_) | Cancel(_) | Cards(_))
    }

    /// Whether it trains a built-in model, and so needs an engine.
    pub fn needs_engine(&self) -> bool {
        matches!(self, Self::Train(_) | Self::Bench(_) | Self::Compare(_) | Self::Validate(_))
            && self.script().is_none()
    }

    /// `--out`.
    pub fn out(&self) -> Option<&std::path::Path> {
        match self {
            Self::Train(train) => train.run.folder.out.as_deref(),
            Self::Run(run) => run.run.folder.out.as_deref(),
            Self::Check(check) => check.out.as_deref(),
            Self::Bench(bench) => bench.results.folder.out.as_deref(),
            Self::Compare(compare) => compare.results.folder.out.as_deref(),
            Self::Validate(validate) => validate.results.folder.out.as_deref(),
            _ => None,
        }
    }

    /// `--grace`.
    pub fn grace(&self) -> Option<std::time::Duration> {
        match self {
            Self::Train(train) => train.run.launch.supervision.grace,
            Self::Run(run) => run.run.launch.supervision.grace,
            Self::Bench(bench) => bench.launch.supervision.grace,
            Self::Compare(compare) => compare.supervision.grace,
            _ => None,
        }
    }
}

/// clap's message, without the usage and the pointer to `--help`.
fn cause(error: &clap::Error) -> String {
    let text = error.render().to_string();
    let cause = ["\n\nUsage", "\n\nFor more"]
        .iter()
        .fold(text.as_str(), |text, end| text.split(end).next().unwrap_or(text));
    cause.trim_start_matches("error: ").replace("\n\n", "\n")
}
