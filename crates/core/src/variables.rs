//! Every `HPURUN_*` variable. docs/reference/variables.md describes them, and a test holds the two together.

/// An engine's work, as JSON.
pub const ASSIGNMENT: &str = "HPURUN_ASSIGNMENT";
/// For the script: 1, and one more for each retry.
pub const ATTEMPT: &str = "HPURUN_ATTEMPT";
/// The folder for data sets and the compiled emulator.
pub const CACHE: &str = "HPURUN_CACHE";
/// Lets an hpurun inside a rank tell the thread count that hpurun chose from one that the user set.
pub const CHOSEN_THREADS: &str = "HPURUN_CHOSEN_THREADS";
/// What `--mode auto` means in a job that may land on several generations of card.
pub const DEFAULT_MODE: &str = "HPURUN_DEFAULT_MODE";
/// `--device`.
pub const DEVICE: &str = "HPURUN_DEVICE";
/// The number of emulated cards.
pub const EMULATOR_CARDS: &str = "HPURUN_EMULATOR_CARDS";
/// What a run of `fit` is to change, and where it writes its figures.
pub const EMULATOR_FIT: &str = "HPURUN_EMULATOR_FIT";
/// Their generation.
pub const EMULATOR_GENERATION: &str = "HPURUN_EMULATOR_GENERATION";
/// Their release of the Gaudi software.
pub const EMULATOR_RELEASE: &str = "HPURUN_EMULATOR_RELEASE";
/// The folder for their locks and findings.
pub const EMULATOR_STATE: &str = "HPURUN_EMULATOR_STATE";
/// The folder of the engines' programs.
pub const ENGINE_DIR: &str = "HPURUN_ENGINE_DIR";
/// The descriptor to which an engine writes its events, one JSON object a line.
pub const EVENTS_FD: &str = "HPURUN_EVENTS_FD";
/// `--grace`.
pub const GRACE: &str = "HPURUN_GRACE";
/// Where the head listens for supervisors.
pub const HEAD: &str = "HPURUN_HEAD";
/// The secret without which the head tells a caller nothing. It is never on a command line.
pub const HEAD_TOKEN: &str = "HPURUN_HEAD_TOKEN";
/// The topology of a supervisor that the head starts itself. Others ask their mpirun.
pub const HEAD_TOPOLOGY: &str = "HPURUN_HEAD_TOPOLOGY";
/// `--hostfile`.
pub const HOSTFILE: &str = "HPURUN_HOSTFILE";
/// The cards of the whole job, for `history`.
pub const JOB_CARDS: &str = "HPURUN_JOB_CARDS";
/// The folder of a cluster job's record. An hpurun that has this variable is the job's first process.
pub const JOB_DIR: &str = "HPURUN_JOB_DIR";
/// `--log-format`.
pub const LOG_FORMAT: &str = "HPURUN_LOG_FORMAT";
/// `--mirror`.
pub const MIRRORS: &str = "HPURUN_MIRRORS";
/// The mpirun to use.
pub const MPIRUN: &str = "HPURUN_MPIRUN";
/// `--out`.
pub const OUT: &str = "HPURUN_OUT";
/// `--python`.
pub const PYTHON: &str = "HPURUN_PYTHON";
/// The launchers of an sbatch file that an `hpurun run` stands for, such as `srun,tasks=2,torchrun`.
pub const REPLACES: &str = "HPURUN_REPLACES";
/// Every job gets these, each with its folder in the site's cache.
pub const CACHES: [(&str, &str); 3] =
    [("HF_HOME", "huggingface"), ("TORCH_HOME", "torch"), ("PIP_CACHE_DIR", "pip")];
/// `--resume`.
pub const RESUME: &str = "HPURUN_RESUME";
/// `submit --retries`.
pub const RETRIES: &str = "HPURUN_RETRIES";
/// The run folder, for the script.
pub const RUN_DIR: &str = "HPURUN_RUN_DIR";
/// `weak` or `strong`, for a script under `bench`.
pub const SCALING: &str = "HPURUN_SCALING";
/// `--site`.
pub const SITE: &str = "HPURUN_SITE";
/// An MPIJob's folder of ssh keys.
pub const SSH_DIR: &str = "HPURUN_SSH_DIR";
/// The ssh port of an MPIJob's workers.
pub const SSH_PORT: &str = "HPURUN_SSH_PORT";
/// How the job was submitted, as JSON.
pub const SUBMISSION: &str = "HPURUN_SUBMISSION";
/// The root under which `/dev`, `/proc` and `/sys` are read.
pub const SYSROOT: &str = "HPURUN_SYSROOT";
/// The job's time limit, which a Pod cannot read for itself.
pub const TIME_LIMIT: &str = "HPURUN_TIME_LIMIT";
/// `--wait-for-workers`.
pub const WAIT_FOR_WORKERS: &str = "HPURUN_WAIT_FOR_WORKERS";
/// A worker's own folder, through which it talks to the launcher's ssh sessions.
pub const WORKER_DIR: &str = "HPURUN_WORKER_DIR";
/// The shared folder in which a worker says why it gave up.
pub const WORKER_NOTES: &str = "HPURUN_WORKER_NOTES";
