//! Commands that start another command without being launchers.

use crate::arg::Arg;
use crate::call::{Call, Tool, listed};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Effect {
    /// It leaves the command as it is, like `time`, or gives it variables, like `env`.
    None,
    /// It changes how the command runs, like `timeout` or `numactl`.
    Control,
    /// It chooses the Python environment, like `conda run`.
    Environment,
    Container,
}

/// A command that starts the rest of its line, and passes its status on.
#[derive(Debug)]
pub struct Wrapper<'a> {
    pub effect: Effect,
    /// Such as `timeout` or `conda run`.
    pub name: String,
    /// Its own words.
    pub words: &'a [Arg],
}

pub const PACKAGE_MANAGERS: &str = "pip pip3 uv apt apt-get dnf yum conda mamba micromamba";
/// Commands that only name a program, and never start it.
const INERT: &str = ": alias awk cat cd chmod cp curl date declare echo export git grep head hostname killall ln local \
    logger ls mkdir mv pgrep pkill printenv printf pwd readonly rm rsync sed set sleep tail tar tee test touch true \
    type ulimit umask unset wait wc wget which break continue exit pushd popd read return shift sort cut tr seq \
    dirname basename realpath uname whoami du df free lscpu nproc";
/// Commands that start their program on another host, or several times.
const ELSEWHERE: &str = "aprun docker horovodrun ibrun jsrun kubectl pdsh podman salloc ssh";

impl<'a> Wrapper<'a> {
    /// The wrapper that a command line begins with, if something is left for it to start.
    pub fn of(args: &'a [Arg]) -> Option<Self> {
        let program = args.first()?.file_name();
        let verb = args.get(1)?.text.as_str();
        // The options that take a value, and the number of operands before the command.
        let (effect, valued, operands) = match (program, verb) {
            ("exec" | "nohup" | "tini" | "dumb-init", _) => (Effect::None, "", 0),
            ("time", _) => (Effect::None, "-f -o", 0),
            ("nice", _) => (Effect::None, "-n", 0),
            ("stdbuf", _) => (Effect::None, "-i -o -e", 0),
            ("env" | "command", _) if !verb.starts_with('-') => (Effect::None, "", 0),
            ("env", _) => (Effect::Control, "-u -C", 0),
            ("timeout", _) => (Effect::Control, "-k -s --kill-after --signal", 1),
            ("numactl", _) => (Effect::Control, "-C -N -i -m -p", 0),
            ("taskset", _) => (Effect::Control, "", 1),
            ("sudo", _) => (Effect::Control, "-g -u", 0),
            ("conda" | "mamba" | "micromamba" | "uv" | "poetry" | "pixi" | "pipenv", "run") => (
                Effect::Environment,
                "-e -n -p --environment --extra --group --manifest-path --name --prefix --project --python --with",
                0,
            ),
            ("singularity" | "apptainer", "exec" | "run") => (
                Effect::Container,
                "-B -H -W -o --bind --cwd --env --env-file --home --mount --overlay --pwd --workdir",
                1,
            ),
            ("shifter", _) => (Effect::Container, "-V -e -i -m -w --env --image --module --volume", 0),
            _ => return None,
        };
        let has_verb = matches!(effect, Effect::Environment | Effect::Container) && program != "shifter";
        let mut end = 1 + usize::from(has_verb);
        while let Some(arg) = args.get(end)
            && (arg.text.starts_with('-') || program == "env" && arg.text.contains('='))
            && !(program == "uv" && arg.text == "-m")
        {
            end += 1 + usize::from(listed(valued, &arg.text));
        }
        // An option in its place means that one before it was misread.
        args.get(end + operands).filter(|inner| !inner.text.starts_with('-'))?;
        let name = if has_verb { format!("{program} {verb}") } else { program.into() };
        Some(Self { effect, name, words: &args[..end + operands] })
    }

    /// All that a command line begins with, outermost first.
    pub fn all(mut args: &'a [Arg]) -> impl Iterator<Item = Self> {
        std::iter::from_fn(move || {
            let wrapper = Self::of(args)?;
            args = &args[wrapper.words.len()..];
            Some(wrapper)
        })
    }
}

pub fn without_wrappers(args: &[Arg]) -> &[Arg] {
    &args[Wrapper::all(args).map(|wrapper| wrapper.words.len()).sum()..]
}

/// Whether a program is an everyday command that starts no other.
pub fn is_inert(program: &str) -> bool {
    listed(INERT, program)
}

pub fn starts_elsewhere(program: &str) -> bool {
    listed(ELSEWHERE, program)
}

/// The launcher, Python program or quoted script among the arguments of a command that is not known. Such a command
/// most likely starts it.
pub fn behind_unknown(args: &[Arg]) -> Option<&[Arg]> {
    let args = without_wrappers(args);
    let name = args.first()?.file_name();
    let manages = listed(PACKAGE_MANAGERS, name) && !args.iter().any(|arg| arg.text == "run");
    if is_inert(name) || manages || name.ends_with(".py") || Call::of(args).is_some() {
        return None;
    }
    (1..args.len().min(MAX_WRAPPER_WORDS)).map(|at| &args[at..]).find(|inner| {
        Call::of(inner).is_some_and(|call| match call.tool {
            Tool::Shell => call.inline_script().is_some(),
            Tool::Srun | Tool::Mpirun | Tool::Hpurun => !call.rest.is_empty(),
            _ => call.has(&["m", "module"]) || call.rest.iter().any(|arg| arg.text.ends_with(".py")),
        })
    })
}

/// Keeps the search of a very long command line from taking quadratic time.
const MAX_WRAPPER_WORDS: usize = 100;

/// Whether `source` or `eval`, with this argument, only sets up conda, a virtual environment or modules.
pub fn activates_environment(command: &str, argument: &str) -> bool {
    let argument = argument.trim_matches(['"', '\'']);
    let mentions = |parts: &str| parts.split(' ').any(|part| argument.contains(part));
    let file = argument.rsplit('/').next().unwrap_or_default();
    match command {
        "source" | "." => {
            listed("activate conda.sh mamba.sh .bashrc .bash_profile .profile", file)
                || mentions("/etc/profile lmod/ /init/ setup-env.sh")
        }
        "eval" => argument.starts_with("$(") && mentions("conda mamba spack pyenv"),
        _ => false,
    }
}
