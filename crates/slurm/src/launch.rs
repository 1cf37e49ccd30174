//! Reads a chain such as `srun torchrun train.py` down to a rank count and a program.

mod distributed;
mod ranks;
mod tasks;

use hpurun_shell::{Arg, Call, Script, Step, Tool, Variables, without_wrappers};

pub use self::ranks::{Ranks, list_length};
use crate::allocation::Allocation;
use crate::plumbing;

/// Options that say how many ranks there are, how they meet, or where they sit, all of which hpurun settles.
const SETTLED: &str = "n np N c ntasks nodes ntasks-per-node tasks-per-node npernode ppn perhost pernode nproc nproc-per-node \
    nnodes num-processes num-machines num-gpus num-nodes node-rank machine-rank master-addr master-port main-process-ip \
    main-process-port rdzv-id rdzv-backend rdzv-endpoint rdzv-conf standalone max-restarts monitor-interval role tee t \
    multi-gpu same-network use-env no-local-rank m module no-python mixed-precision hostfile machinefile H host launcher \
    allow-run-as-root oversubscribe bind-to map-by rank-by report-bindings tag-output merge-stderr-to-stdout prefix mca \
    x export mpi cpus-per-task cpu-bind gpu-bind mem-bind accel-bind distribution hint gres gpus G gpus-per-task \
    gpus-per-node mem l label u unbuffered K kill-on-bad-exit W wait jobid exact exclusive overlap v verbose J job-name gpu-ids i include";
const TOOL_MODULES: [&str; 6] =
    ["pip", "venv", "tensorboard.main", "json.tool", "http.server", "torch.utils.collect_env"];

/// What `hpurun run` is to do.
#[derive(Clone, Debug, Default)]
pub struct Launch {
    pub ranks: Ranks,
    /// The GPUs that `srun` gives each copy of the program, if it says.
    gpus: Option<u32>,
    /// Variables for this launch alone, as `NAME=value`.
    pub variables: Vec<Arg>,
    /// The program is these words and then `rest`, which ends the original command too.
    pub lead: Vec<String>,
    pub rest: Vec<Arg>,
    /// The launchers that it replaces.
    pub replaced: Vec<&'static str>,
    /// What is lost, and the remedy.
    pub losses: Vec<(String, &'static str)>,
}

pub enum Reading {
    /// The command launches nothing.
    Other,
    Launch(Launch),
    /// It is this script in quotes that must be converted, and the launch is what stands before it.
    Inline(Launch, String),
    /// The reason and the remedy.
    Refused(&'static str, &'static str),
}

/// Where in the script a command stands.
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

const WRITE_PLAINLY: &str = "write it as one launcher with plain options and one program";

pub fn read(args: &[Arg], place: &Place) -> Reading {
    let mut launch = Launch::default();
    let mut args = args;
    loop {
        args = launch.unwrap(args);
        let Some(program) = args.first() else { return Reading::Other };
        let Some(call) = Call::of(args).filter(|call| call.tool != Tool::Hpurun) else {
            if program.text == "eval" {
                return Reading::Inline(
                    launch,
                    Vec::from_iter(args[1..].iter().map(Arg::as_script)).join(" "),
                );
            }
            return if !launch.replaced.is_empty() || program.text.ends_with(".py") {
                launch.of(&[], args)
            } else {
                Reading::Other
            };
        };
        match call.tool {
            Tool::Srun | Tool::Mpirun
                if call.has(&["multi-prog", "app"]) || call.rest.iter().any(|arg| arg.text == ":") =>
            {
                return Reading::Refused(
                    "a launch of several different programs cannot be converted",
                    WRITE_PLAINLY,
                );
            }
            Tool::Srun | Tool::Mpirun => launch.read_tasks(&call, place.allocation),
            Tool::Shell => return launch.read_shell(&call, args, place),
            Tool::Python => return launch.read_python(&call, args),
            _ => return launch.read_distributed(&call, place),
        }
        args = call.rest;
    }
}

/// Whether a step's program is a launcher.
pub fn starts_ranks(step: &Step) -> bool {
    Call::of(Launch::default().unwrap(&step.args))
        .is_some_and(|call| !matches!(call.tool, Tool::Python | Tool::Shell))
}

impl Launch {
    fn of(mut self, lead: &[&str], rest: &[Arg]) -> Reading {
        (self.lead, self.rest) = (lead.iter().map(|word| word.to_string()).collect(), rest.to_vec());
        Reading::Launch(self)
    }

    /// Skips `env`, `timeout`, containers and environments, none of which can call a shell function.
    fn unwrap<'a>(&mut self, mut args: &'a [Arg]) -> &'a [Arg] {
        loop {
            let inner = without_wrappers(args);
            for arg in &args[..args.len() - inner.len()] {
                if arg.text.contains('=') && !arg.text.starts_with('-') {
                    self.variables.push(arg.clone());
                } else if arg.file_name() == "timeout" {
                    self.losses.push(("`timeout` is dropped".into(), "the job's time limit stops it"));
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
            self.losses.push((message, "install what it needs there, and pass --mount for other folders"));
            args = inner.get(skipped + operands..).unwrap_or_default();
        }
    }

    fn report_options(&mut self, call: &Call, name: &'static str) {
        self.replaced.push(name);
        let lost = call.flags.iter().filter(|flag| !SETTLED.split(' ').any(|settled| settled == flag.name));
        let lost: Vec<_> = lost
            .map(|flag| format!("{}{}", if flag.name.len() > 1 { "--" } else { "-" }, flag.name))
            .collect();
        if !lost.is_empty() {
            self.losses.push((
                format!("{name} loses {}", lost.join(", ")),
                "set the same in the program or the script, if it matters",
            ));
        }
    }

    /// A script in quotes is converted, unless it is the ranks' own program.
    fn read_shell(mut self, call: &Call, args: &[Arg], place: &Place) -> Reading {
        let launched = !self.replaced.is_empty();
        let Some(text) = call.inline_script().filter(|_| call.rest.len() == 1).map(Arg::as_script) else {
            return if launched { self.of(&[], args) } else { Reading::Other };
        };
        let script = Script::parse(&text).unwrap_or_default();
        let steps = script.steps(place.variables.clone(), &[]);
        let runs_once = self.ranks == Ranks::Alone && place.allocation.pods == 1;
        let trains = |step: &Step| {
            step.name().starts_with("python") && matches!(read(&step.args, place), Reading::Launch(_))
        };
        if !launched || runs_once && steps.iter().any(trains) || steps.iter().any(starts_ranks) {
            return Reading::Inline(self, text);
        }
        if let Some(step) = steps.iter().find(|step| plumbing::reason(step).is_some()) {
            let message =
                format!("each rank runs the script in quotes as it is, and its `{}` will fail", step.name());
            self.losses.push((message, "remove that command: the job's image supplies Python and PyTorch"));
        }
        self.of(&[], args)
    }

    fn read_python(mut self, call: &Call, args: &[Arg]) -> Reading {
        let target = call.module().or(call.rest.first().map(|script| script.text.as_str()));
        let chore = call.has(&["c", "V", "version"])
            || target.is_none_or(|target| target == "-" || TOOL_MODULES.contains(&target));
        if chore && self.replaced.is_empty() {
            return Reading::Other;
        }
        self.replaced.push("python");
        if args[0].text.contains('/') {
            self.losses.push((
                format!("the image's Python runs in place of {}", args[0].text),
                "install what the program needs for that one",
            ));
        }
        let options = &args[1..args.len() - call.rest.len()];
        // hpurun turns buffering off itself.
        let plain: Vec<_> = options.iter().filter(|option| option.text != "-u").collect();
        match plain[..] {
            [] if !chore && target.is_some_and(|script| script.ends_with(".py")) => self.of(&[], call.rest),
            [option, _] if option.text == "-m" => self.of(&["-m"], &args[options.len()..]),
            _ => self.of(&["python3"], &args[1..]),
        }
    }

    /// hpurun's option for the ranks. One process gets none where it may start ranks of its own.
    pub fn rank_option(&self, allocation: &Allocation) -> Vec<String> {
        let (option, value) = match &self.ranks {
            Ranks::Alone if allocation.cards != 1 && allocation.pods == 1 => return Vec::new(),
            Ranks::Alone => ("-n", "1".into()),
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
