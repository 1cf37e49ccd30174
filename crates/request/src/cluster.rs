//! The commands that describe jobs or talk to the cluster.

use std::path::PathBuf;
use std::time::Duration;

use hpurun_core::{Device, parse_duration, parse_time_limit, variables};
use hpurun_job::{Array, Bytes, Cpus, Secret};
use macro_rules_attribute::apply;

use crate::flags::flags;
use crate::script::shell_words;

/// The cluster, and who you are there.
#[apply(flags)]
#[command(next_help_heading = "Site")]
pub struct SiteFlags {
    /// The site profile [default: ~/.config/hpurun/site.toml if it exists, else voyager]
    #[arg(long, env = variables::SITE, value_name = "voyager|FILE")]
    pub site: Option<String>,

    /// Your user name at the site [default: your login name]
    #[arg(long, value_name = "NAME")]
    pub user: Option<String>,

    /// The Kubernetes namespace [default: from the site profile]
    #[arg(long, value_name = "NAME")]
    pub namespace: Option<String>,
}

/// A job.
#[apply(flags)]
pub struct JobFlags {
    /// The total number of cards: part of one node, whole nodes, or 0 for none
    #[arg(long, value_name = "N", required_unless_present_any = ["install", "from_sbatch"])]
    pub cards: Option<u32>,

    /// Instead of a command: convert a Slurm batch script. Flags override its #SBATCH lines, and its arguments go
    /// after --
    #[arg(long, value_name = "FILE", conflicts_with_all = ["shell", "install", "array"])]
    pub from_sbatch: Option<String>,

    /// The job's name [default: from the command]
    #[arg(long)]
    pub name: Option<String>,

    /// The time limit, such as 90m, 2h or 02:00:00 [default: 1h]
    #[arg(long, value_parser = parse_time_limit)]
    pub time: Option<Duration>,

    /// Create a plain Pod, not a Job
    #[arg(long, conflicts_with_all = ["retries", "keep"])]
    pub pod: bool,

    /// Instead of a command: start a Pod for an interactive shell, until --time is over
    #[arg(long, conflicts_with_all = ["command", "install", "retries", "keep"])]
    pub shell: bool,

    /// Instead of a command: build hpurun in the stock image, for manifests that you create with kubectl
    #[arg(long, conflicts_with_all = ["command", "image", "array", "requirements"])]
    pub install: bool,

    /// Run N copies, at most LIMIT at a time; each has its index in $JOB_COMPLETION_INDEX
    #[arg(long, value_name = "N[%LIMIT]")]
    pub array: Option<Array>,

    /// CPUs for each Pod [default: its cards' share of the node]
    #[arg(long, value_name = "N", help_heading = "Resources")]
    pub cpus: Option<Cpus>,

    /// Memory for each Pod, such as 64Gi [default: its cards' share of the node]
    #[arg(long, value_name = "SIZE", help_heading = "Resources")]
    pub memory: Option<Bytes>,

    /// Run only on this generation of cards, as the site profile names it
    #[arg(long, value_name = "NAME", help_heading = "Resources")]
    pub generation: Option<String>,

    /// Nodes to avoid
    #[arg(long, value_name = "NODE,...", value_delimiter = ',', help_heading = "Resources")]
    pub exclude: Vec<String>,

    /// An image that has hpurun
    #[arg(long, value_name = "NAME", help_heading = "Container")]
    pub image: Option<String>,

    /// An image without hpurun, which then runs from your home folder [default: Intel's, on Voyager]
    #[arg(long, value_name = "NAME", conflicts_with = "image", help_heading = "Container")]
    pub stock_image: Option<String>,

    /// The working folder [default: this one if Pods mount it, else your home]
    #[arg(long, value_name = "DIR", help_heading = "Container")]
    pub chdir: Option<PathBuf>,

    /// Also mount this folder of the nodes, at the same path
    #[arg(long, value_name = "DIR[:ro]", help_heading = "Container")]
    pub mount: Vec<String>,

    /// Install this file's packages over the image's own, once, in a job without cards; the image's torch stays
    #[arg(long, value_name = "FILE", help_heading = "Container")]
    pub requirements: Option<PathBuf>,

    /// Run a copy of the working folder's code as it is now, not as it is when the job starts
    #[arg(long, conflicts_with_all = ["shell", "install"], help_heading = "Container")]
    pub snapshot: bool,

    /// Set an environment variable; without a value, it is copied from this shell. A token goes into a Secret
    #[arg(long, value_name = "NAME[=VALUE]", value_parser = variable, help_heading = "Container")]
    pub env: Vec<(String, String)>,

    /// Set environment variables from a Kubernetes Secret: all of its keys, or one
    #[arg(long, value_name = "SECRET|NAME=SECRET/KEY", help_heading = "Container")]
    pub secret: Vec<Secret>,

    /// How many times to restart a failed job, resuming from its checkpoint [default: 0]
    #[arg(long, value_name = "N", help_heading = "Ending")]
    pub retries: Option<u32>,

    /// How long the program has to save and exit after SIGTERM [default: 60s]
    #[arg(long, value_name = "TIME", value_parser = parse_duration, help_heading = "Ending")]
    pub grace: Option<Duration>,

    /// How long a finished job stays listed [default: 7d]
    #[arg(long, value_name = "TIME", value_parser = parse_time_limit, help_heading = "Ending")]
    pub keep: Option<Duration>,

    /// The hpurun command to run in the job, such as `run train.py --epochs 3`
    #[arg(last = true, required_unless_present_any = ["shell", "install", "from_sbatch"])]
    pub command: Vec<String>,

    #[command(flatten)]
    pub site: SiteFlags,
}

fn variable(text: &str) -> Result<(String, String), String> {
    match text.split_once('=') {
        Some((name, value)) => Ok((name.into(), value.into())),
        None => Ok((text.into(), std::env::var(text).map_err(|_| format!("{text} is not set here"))?)),
    }
}

/// `hpurun manifest`.
#[apply(flags)]
#[command(
    after_help = "Example:\n  hpurun manifest --cards 8 --time 2h -- run train.py --epochs 3 > job.yaml"
)]
pub struct Manifest {
    /// Print JSON, not YAML
    #[arg(long)]
    pub json: bool,

    #[command(flatten)]
    pub job: JobFlags,
}

/// `hpurun submit`.
#[apply(flags)]
#[command(after_help = "Example:\n  hpurun submit --cards 16 --time 2h -- run train.py --epochs 3")]
pub struct Submit {
    /// Wait for the job to end, and exit with its exit code
    #[arg(long)]
    pub wait: bool,

    /// Only check that the cluster would accept the job
    #[arg(long, conflicts_with_all = ["wait", "json"])]
    pub dry_run: bool,

    /// Print the job's status as JSON, instead of its name
    #[arg(long)]
    pub json: bool,

    #[command(flatten)]
    pub job: JobFlags,
}

/// `hpurun resubmit`.
#[apply(flags)]
#[command(after_help = "What you do not change stays as it was submitted.\n\n\
    Example:\n  hpurun resubmit train-1a2b3 --time 8h --on-retry '--resume last.pt'")]
pub struct Resubmit {
    /// The job, as `status` or `history` names it
    #[arg(value_name = "NAME")]
    pub job: String,

    /// Wait for the job to end, and exit with its exit code
    #[arg(long)]
    pub wait: bool,

    /// Print the job's status as JSON, instead of its name
    #[arg(long)]
    pub json: bool,

    /// The time limit
    #[arg(long, value_parser = parse_time_limit, help_heading = "Changes")]
    pub time: Option<Duration>,

    /// Add these arguments to the script's, such as '--resume last.pt'
    #[arg(long, value_name = "ARGS", allow_hyphen_values = true, value_parser = shell_words, help_heading = "Changes")]
    pub on_retry: Option<String>,

    /// The total number of cards
    #[arg(long, value_name = "N", help_heading = "Changes")]
    pub cards: Option<u32>,

    /// CPUs for each Pod
    #[arg(long, value_name = "N", help_heading = "Changes")]
    pub cpus: Option<Cpus>,

    /// Memory for each Pod
    #[arg(long, value_name = "SIZE", help_heading = "Changes")]
    pub memory: Option<Bytes>,

    /// Run only on this generation of cards
    #[arg(long, value_name = "NAME", help_heading = "Changes")]
    pub generation: Option<String>,

    /// More nodes to avoid
    #[arg(long, value_name = "NODE,...", value_delimiter = ',', help_heading = "Changes")]
    pub exclude: Vec<String>,

    /// Set an environment variable; without a value, it is copied from this shell
    #[arg(long, value_name = "NAME[=VALUE]", value_parser = variable, help_heading = "Changes")]
    pub env: Vec<(String, String)>,

    /// How many times to restart it after a failure
    #[arg(long, value_name = "N", help_heading = "Changes")]
    pub retries: Option<u32>,

    /// How long the program has to save and exit after SIGTERM
    #[arg(long, value_name = "TIME", value_parser = parse_duration, help_heading = "Changes")]
    pub grace: Option<Duration>,

    #[command(flatten)]
    pub site: SiteFlags,
}

/// `hpurun history`.
#[apply(flags)]
pub struct History {
    /// The folder that holds the run folders [default: the site's, or hpurun-runs if this machine does not have that]
    #[arg(value_name = "FOLDER")]
    pub folder: Option<PathBuf>,

    /// Only what has run within this time, such as 7d
    #[arg(long, value_name = "TIME", value_parser = parse_time_limit)]
    pub since: Option<Duration>,

    /// Print JSON
    #[arg(long)]
    pub json: bool,

    #[command(flatten)]
    pub site: SiteFlags,
}

/// `hpurun cards`.
#[apply(flags)]
pub struct Cards {
    /// Print JSON
    #[arg(long)]
    pub json: bool,

    #[command(flatten)]
    pub site: SiteFlags,
}

/// The hidden command that runs a converted batch script as a job.
#[apply(flags)]
pub struct Batch {
    /// The bash script
    pub script: PathBuf,
}

/// The hidden command of the Job that `submit --requirements` starts first.
#[apply(flags)]
#[command(args_override_self = true)]
pub struct MakeEnvironment {
    /// The requirements file
    #[arg(long)]
    pub requirements: PathBuf,

    /// The digest that it had at submission
    #[arg(long)]
    pub sha256: String,

    /// The environment's folder
    #[arg(long)]
    pub into: PathBuf,

    /// The kind of card that the packages are for [default: hpu]
    #[arg(long)]
    pub device: Option<Device>,
}

/// `hpurun status`.
#[apply(flags)]
pub struct Status {
    /// The job to describe [default: list all in your namespace]
    #[arg(value_name = "NAME")]
    pub job: Option<String>,

    /// Print JSON
    #[arg(long)]
    pub json: bool,

    #[command(flatten)]
    pub site: SiteFlags,
}

/// `hpurun logs`.
#[apply(flags)]
pub struct Logs {
    /// The job
    #[arg(value_name = "NAME")]
    pub job: String,

    /// Wait for the job to start, and follow its output, including retries, until it ends
    #[arg(short, long)]
    pub follow: bool,

    /// Start this many lines before the end
    #[arg(long, value_name = "LINES")]
    pub tail: Option<u32>,

    /// For an array, the index of the copy to show [default: 0]
    #[arg(long, value_name = "N")]
    pub index: Option<u32>,

    #[command(flatten)]
    pub site: SiteFlags,
}

/// `hpurun cancel`.
#[apply(flags)]
pub struct Cancel {
    /// The jobs, by their full names
    #[arg(value_name = "NAME", required = true)]
    pub jobs: Vec<String>,

    #[command(flatten)]
    pub site: SiteFlags,
}
