//! Reads a chain such as `srun torchrun train.py` down to a rank count and a program.

mod distributed;
mod ranks;
mod tasks;

use hpurun_shell::{Arg, Call, Script, Step, Tool, Variables, without_wrappers};

pub use self::ranks::{Ranks, list_length};
use crate::allocation::Allocation;
use crate::slurm_only;

/// Options that say how many ranks there are, how they connect, or where they run. hpurun decides all of that.
const REPLACED_OPTIONS: &str = "n np N c ntasks nodes ntasks-per-node tasks-per-node npernode ppn perhost pernode nproc nproc-per-node \
    nnodes num-processes num-machines num-gpus num-nodes node-rank machine-rank master-addr master-port main-process-ip \
    main-process-port rdzv-id rdzv-backend rdzv-endpoint rdzv-conf standalone max-restarts monitor-interval role tee t \
    multi-gpu same-network use-env no-local-rank m module no-python mixed-precision hostfile machinefile H host launcher \
    allow-run-as-root oversubscribe bind-to map-by rank-by report-bindings tag-output merge-stderr-to-stdout prefix mca \
    x export mpi cpus-per-task cpu-bind gpu-bind mem-bind accel-bind distribution hint gres gpus G gpus-per-task \
    gpus-per-node mem l label u unbuffered K kill-on-bad-exit W wait jobid exact exclusive overlap v verbose J job-name gpu-ids i include";
const TOOL_MODULES: [&str; 6] =
    ["pip", "venv", "tensorboard.main", "json.tool", "http.server", "torch.utils.collect_env"];

#[derive(Clone, Debug, Default)]
pub struct Launch {
    pub ranks: Ranks,
    /// The GPUs that `srun` gives each copy of the program, if it says.
    gpus: Option<u32>,
    /// Variables for this launch alone, as `NAME=value`.
    pub variables: Vec<Arg>,
    /// The program is these words and then `rest`, which ends the original command too.
    pub prefix: Vec<String>,
    pub rest: Vec<Arg>,
    /// The launchers that it replaces.
    pub replaced: Vec<&'static str>,
    /// What cannot be converted, and the fix.
    pub warnings: Vec<(String, &'static str)>,
}

pub enum Parsed {
    Other,
    Launch(Launch),
    /// It is this script in quotes that must be converted, and the launch is what stands before it.
    Inline(Launch, String),
    /// The reason and the fix.
    Unsupported(&'static str, &'static str),
}

#[derive(Clone)]
pub struct Place<'a> {
    pub allocation: &'a Allocation,
    /// The variables, for a script in quotes.
    pub variables: Variables,
    /// How many times an `srun` further out starts it.
    pub copies: Ranks,
    /// How many GPUs `CUDA_VISIBLE_DEVICES` leaves it.
    pub visible: Option<u32>,
    /// Whether it is in a loop or a function.
    pub repeated: bool,
    pub background: bool,
}

const USE_ONE_LAUNCHER: &str = "use one launcher, with literal options and one program";

pub fn read(args: &[Arg], place: &Place) -> Parsed {
    let mut launch = Launch::default();
    let mut args = args;
    loop {
        args = launch.skip_wrappers(args);
        let Some(program) = args.first() else { return Parsed::Other };
        let Some(call) = Call::of(args).filter(|call| call.tool != Tool::Hpurun) else {
            if program.text == "eval" {
                let words: Vec<_> = args[1..].iter().map(Arg::as_script).collect();
                return Parsed::Inline(launch, words.join(" "));
            }
            return if !launch.replaced.is_empty() || program.text.ends_with(".py") {
                launch.of(&[], args)
            } else {
                Parsed::Other
            };
        };
        match call.tool {
            Tool::Srun | Tool::Mpirun
                if call.has(&["multi-prog", "app"]) || call.rest.iter().any(|arg| arg.text == ":") =>
            {
                let reason = "a launch of several different programs cannot be converted";
                return Parsed::Unsupported(reason, USE_ONE_LAUNCHER);
            }
            Tool::Srun | Tool::Mpirun => launch.read_tasks(&call, place.allocation),
            Tool::Shell => return launch.read_shell(&call, args, place),
            Tool::Python => return launch.read_python(&call, args),
            _ => return launch.read_distributed(&call, place),
        }
        args = call.rest;
    }
}

pub fn starts_ranks(step: &Step) -> bool {
    Call::of(Launch::default().skip_wrappers(&step.args))
        .is_some_and(|call| !matches!(call.tool, Tool::Python | Tool::Shell))
}

impl Launch {
    fn of(mut self, prefix: &[&str], rest: &[Arg]) -> Parsed {
        (self.prefix, self.rest) = (prefix.iter().map(|word| word.to_string()).collect(), rest.to_vec());
        Parsed::Launch(self)
    }

    /// Skips `env`, `timeout`, containers and environments, none of which can call a shell function.
    fn skip_wrappers<'a>(&mut self, mut args: &'a [Arg]) -> &'a [Arg] {
        loop {
            let inner = without_wrappers(args);
            for arg in &args[..args.len() - inner.len()] {
                if arg.text.contains('=') && !arg.text.starts_with('-') {
                    self.variables.push(arg.clone());
                } else if arg.file_name() == "timeout" {
                    self.warnings
                        .push(("`timeout` is dropped".into(), "use the job's time limit (--time) instead"));
                }
            }
            let (valued, operands) = match inner {
                [tool, verb, ..] => match (tool.file_name(), verb.text.as_str()) {
                    ("singularity" | "apptainer", "exec" | "run") => {
                        ("-B --bind -H --home -o --overlay --pwd -W --workdir --env --env-file", 1)
                    }
                    ("conda" | "mamba" | "micromamba" | "uv" | "poetry" | "pixi", "run") => {
                        ("-n --name -p --prefix -e --with --project", 0)
                    }
                    _ => return inner,
                },
                _ => return inner,
            };
            let mut skipped = 2;
            while let Some(option) = inner.get(skipped).filter(|arg| arg.text.starts_with('-')) {
                skipped += 1 + usize::from(valued.split(' ').any(|name| name == option.text));
            }
            let message = format!(
                "`{} {}` is dropped with its options, so the program runs in the job's image",
                inner[0].file_name(),
                inner[1].text
            );
            self.warnings.push((
                message,
                "install its dependencies in that image, and pass --mount for other folders",
            ));
            args = inner.get(skipped + operands..).unwrap_or_default();
        }
    }

    fn report_options(&mut self, call: &Call, name: &'static str) {
        self.replaced.push(name);
        let lost =
            call.flags.iter().filter(|flag| !REPLACED_OPTIONS.split(' ').any(|option| option == flag.name));
        let lost: Vec<_> = lost
            .map(|flag| format!("{}{}", if flag.name.len() > 1 { "--" } else { "-" }, flag.name))
            .collect();
        if !lost.is_empty() {
            self.warnings.push((
                format!("these options of {name} are dropped: {}", lost.join(", ")),
                "if you need them, make the same settings in the program or the script",
            ));
        }
    }

    /// A script in quotes is converted, unless it is the ranks' own program.
    fn read_shell(mut self, call: &Call, args: &[Arg], place: &Place) -> Parsed {
        let launched = !self.replaced.is_empty();
        let Some(text) = call.inline_script().filter(|_| call.rest.len() == 1).map(Arg::as_script) else {
            return if launched { self.of(&[], args) } else { Parsed::Other };
        };
        let script = Script::parse(&text).unwrap_or_default();
        let steps = script.steps(place.variables.clone(), &[]);
        let runs_once = self.ranks == Ranks::Single && place.allocation.pods == 1;
        let trains = |step: &Step| {
            step.name().starts_with("python") && matches!(read(&step.args, place), Parsed::Launch(_))
        };
        if !launched || runs_once && steps.iter().any(trains) || steps.iter().any(starts_ranks) {
            return Parsed::Inline(self, text);
        }
        if let Some(step) = steps.iter().find(|step| slurm_only::reason(step).is_some()) {
            let message =
                format!("each rank runs the quoted script unchanged, and its `{}` will fail", step.name());
            self.warnings.push((message, "remove that command: the job's image provides Python and PyTorch"));
        }
        self.of(&[], args)
    }

    fn read_python(mut self, call: &Call, args: &[Arg]) -> Parsed {
        let target = call.module().or(call.rest.first().map(|script| script.text.as_str()));
        let is_utility = call.has(&["c", "V", "version"])
            || target.is_none_or(|target| target == "-" || TOOL_MODULES.contains(&target));
        if is_utility && self.replaced.is_empty() {
            return Parsed::Other;
        }
        self.replaced.push("python");
        if args[0].text.contains('/') {
            self.warnings.push((
                format!("the image's Python is used instead of {}", args[0].text),
                "install the program's dependencies for the image's Python",
            ));
        }
        let options = &args[1..args.len() - call.rest.len()];
        // hpurun turns buffering off itself.
        let plain: Vec<_> = options.iter().filter(|option| option.text != "-u").collect();
        match plain[..] {
            [] if !is_utility && target.is_some_and(|script| script.ends_with(".py")) => {
                self.of(&[], call.rest)
            }
            [option, _] if option.text == "-m" => self.of(&["-m"], &args[options.len()..]),
            _ => self.of(&["python3"], &args[1..]),
        }
    }

    /// hpurun's option for the ranks. One process gets none where it may start ranks of its own.
    pub fn rank_option(&self, allocation: &Allocation) -> Vec<String> {
        let (option, value) = match &self.ranks {
            Ranks::Single if allocation.cards != 1 && allocation.pods == 1 => return Vec::new(),
            Ranks::Single => ("-n", "1".into()),
            // `-n` would fill the first node before it used the next.
            Ranks::Count(count)
                if *count < allocation.cards
                    && allocation.pods > 1
                    && count.is_multiple_of(allocation.pods) =>
            {
                ("--nproc-per-node", (count / allocation.pods).to_string())
            }
            Ranks::Count(count) => ("-n", count.to_string()),
            Ranks::Expression(source) => ("-n", format!("$(({source}))")),
        };
        vec![option.into(), value]
    }
}
