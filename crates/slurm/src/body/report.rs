//! What the user is told about launches and dropped commands.

use hpurun_core::{MAX_RANKS, Severity};
use hpurun_shell::{
    Arg, Call, Effect, Script, Statement, Step, Tool, Variables, behind_unknown, is_inert, listed, names_in,
    starts_elsewhere,
};

use super::Rewriter;
use crate::allocation::Allocation;
use crate::launch::{self, Launch, Place, Ranks};
use crate::slurm_only::{self, Reason};

/// They may set any variable, besides the Python environment.
const LOGIN_FILES: &str = ".bashrc .bash_profile .profile";
const USE_REQUIREMENTS: &str = "list the packages that the job needs in a file, and pass --requirements FILE; the image provides Python and PyTorch";

impl Rewriter<'_, '_> {
    pub(super) fn check(
        &mut self,
        script: &Script,
        step: &Step,
        launch: &Launch,
        place: &Place,
        line: usize,
    ) {
        let Allocation { cards, pods, resized, .. } = *self.allocation;
        let ranks = match launch.ranks {
            Ranks::Single => 1,
            Ranks::Count(count) => count,
            Ranks::Expression(_) => cards.max(1),
        };
        self.take_cards(ranks, place, line);
        self.connected = Some(self.connected != Some(false) && launch.connects_ranks(self.allocation));
        if ranks == 0 || ranks > if cards > 0 { cards } else { MAX_RANKS } {
            let cards = hpurun_core::counted(cards, "card");
            let message = format!("this starts {ranks} ranks on {cards}, but each rank needs its own card");
            let fix = "start one task for each GPU, or pass --cards";
            return self.notes.error("too-many-ranks", line, message, fix);
        }
        let option = launch.options(self.allocation).iter().flat_map(|word| [" ", word]).collect::<String>();
        let from = if launch.replaced.is_empty() {
            "this".into()
        } else {
            format!("`{}`", launch.replaced.join(" "))
        };
        let fix = "if the program is written for CUDA, convert it with `hpurun port`";
        self.notes.note("launch", line, format!("{from} becomes `hpurun run{option}`"), fix);
        self.report_warnings(launch, line);
        let counts = format!("{option} {}", launch.replaces());
        self.in_counts
            .extend(counts.split("${").skip(1).filter_map(|rest| Some(rest.split_once('}')?.0.into())));
        if resized && matches!(launch.ranks, Ranks::Expression(_)) {
            let message = "this number of ranks is known only at run time, so --cards does not change it";
            self.notes.warning(
                "resized",
                line,
                message,
                "compute it from $SLURM_NNODES and $SLURM_GPUS_ON_NODE",
            );
        }
        let redirections = &script.text[step.command.span.end..step.statement.span.end];
        if redirections.lines().next().is_some_and(|line| line.contains('<')) && (pods > 1 || ranks > 1) {
            let message = "the ranks do not get this command's input, as they would from srun";
            self.notes.warning("not-translated", line, message, "let the program read a file");
        }
        if launch.prefix.is_empty() {
            self.check_program(&launch.rest, line);
        }
        self.check_arguments(&launch.rest, line);
        self.check_paths(step, &launch.rest, line);
        self.check_exported_values(step, line);
    }

    /// What the ranks run is not Python.
    fn check_program(&mut self, args: &[Arg], line: usize) {
        let program = &args[0];
        if program.text.ends_with(".ipynb") {
            let fix = "turn it into a script with `jupyter nbconvert --to script`";
            return self.notes.error("unsupported", line, format!("{} is a notebook", program.text), fix);
        }
        let is_own = program.text.contains('/') || program.text.ends_with(".py");
        let is_there = is_inert(&program.text) || listed("env false hl-smi printenv", &program.text);
        let is_wrapper = hides_work(args);
        if !self.check_opaque(args, line) && Call::of(args).is_none() && (is_wrapper || !is_own && !is_there)
        {
            let message = format!("each rank runs `{}`, which the job's image may not have", program.text);
            let fix = match is_wrapper {
                true => "remove it, if it only enters a container or an environment of the old cluster",
                false => "install it in the image or with --requirements FILE, or write its path",
            };
            self.notes.warning("not-read", line, message, fix);
        }
    }

    pub(super) fn check_arguments(&mut self, args: &[Arg], line: usize) {
        let Some((_, args)) = args.split_first().filter(|(program, _)| !is_inert(&program.text)) else {
            return;
        };
        let mut undecided = args.iter().flat_map(Arg::unknown).flat_map(names_in);
        if let Some(arg) = args.iter().find(|arg| names_cuda(&arg.text)) {
            self.report_cuda(format!("gets the argument `{}`", arg.text), line);
        } else if let Some((name, word)) = undecided.find_map(|name| self.cuda_words.get_key_value(name)) {
            self.report_cuda(format!("may get `{word}` from ${name}"), line);
        }
    }

    /// Notes each variable that is given a word for CUDA anywhere, since a run may decide which value counts.
    pub(super) fn find_cuda_words(&mut self, script: &Script) {
        let commands = script.all_statements().filter_map(Statement::command);
        for assignment in commands.flat_map(|command| &command.assignments) {
            let source = script.text[assignment.span.clone()].replace(":-", " ");
            if let Some(word) = source.split(|c| " \t\n\"'()}".contains(c)).find(|word| names_cuda(word)) {
                self.cuda_words.insert(assignment.name.clone(), value_of(word).into());
            }
        }
    }

    pub(super) fn check_exported_values(&mut self, step: &Step, line: usize) {
        let is_for_cuda =
            |(name, value): &&(&str, Arg)| self.exported.contains(*name) && names_cuda(&value.text);
        if let Some((name, value)) = step.assigned.iter().find(is_for_cuda) {
            self.report_cuda(format!("gets `{name}={}`", value.text), line);
        }
        for (name, _) in &step.assigned {
            if let Some(inside) =
                ["SINGULARITYENV_", "APPTAINERENV_"].iter().find_map(|it| name.strip_prefix(it))
            {
                let message = format!("{name} no longer sets {inside} for the program");
                self.notes.warning("not-translated", line, message, format!("export {inside} itself"));
            }
        }
    }

    fn report_cuda(&mut self, what: String, line: usize) {
        if self.for_gaudi() {
            let message = format!("the program {what}, but a Gaudi node has no CUDA or NCCL");
            let fix = "write hpu for the device, and hccl for the backend";
            self.notes.warning("not-translated", line, message, fix);
        }
    }

    pub(super) fn report_warnings(&mut self, launch: &Launch, line: usize) {
        for (message, fix) in &launch.warnings {
            self.notes.warning("not-translated", line, message, *fix);
        }
        launch.wrappers.iter().for_each(|(effect, name)| self.report_wrapper(*effect, name, line));
    }

    pub(super) fn report_wrapper(&mut self, effect: Effect, name: &str, line: usize) {
        let fix = match effect {
            Effect::None => return,
            Effect::Environment => {
                return self
                    .report_environment(format!("the image's Python is used instead of `{name}`"), line);
            }
            Effect::Container => {
                "the job runs in its own image: pass --requirements FILE for packages, --mount for folders and --env for variables"
            }
            Effect::Control if name == "timeout" => "use the job's time limit (--time) instead",
            Effect::Control => "make the same settings in the script; hpurun binds each rank to CPUs itself",
        };
        self.notes.warning("not-translated", line, format!("`{name}` is dropped with its options"), fix);
    }

    fn report_environment(&mut self, message: String, line: usize) {
        match self.context.submission.has_requirements {
            true => self.notes.note(
                "dropped",
                line,
                message,
                "nothing to do, if --requirements lists its packages",
            ),
            false => self.notes.warning("dropped", line, message, USE_REQUIREMENTS),
        }
    }

    pub(super) fn check_slips(&mut self, script: &Script, steps: &[Step], line_at: impl Fn(usize) -> usize) {
        for slip in script.slips(steps) {
            let rule = if slip.by_comment { "comment-after-continuation" } else { "broken-continuation" };
            self.notes.warning(rule, line_at(slip.offset), slip.message, slip.fix);
        }
    }

    /// These arguments are written out, so a command that ran when their variable was set runs again.
    pub(super) fn check_repeated(&mut self, script: &Script, args: &[Arg], line: usize) {
        let changes = |source: &&str| {
            source.starts_with('`')
                || source.starts_with("$(") && !source.starts_with("$((")
                || source.contains("RANDOM")
        };
        for arg in args {
            let word = &script.text[arg.word.clone()];
            if let Some(source) = arg.unknown().filter(changes).find(|source| !word.contains(source)) {
                let message =
                    format!("{source} is evaluated again here, and not only where its variable is set");
                self.notes.warning(
                    "not-translated",
                    line,
                    message,
                    "keep its result in a variable of its own",
                );
            }
        }
    }

    /// A command that stays as it is may not work here.
    pub(super) fn check_kept(&mut self, step: &Step, line: usize) {
        let program = step.program();
        if self.check_opaque(program, line) {
            return;
        }
        if hides_work(program) || starts_elsewhere(step.name()) {
            let message = format!("`{}` and what it starts are not converted", step.name());
            let fix = "start the program directly, or with srun for several ranks";
            self.notes.warning("not-read", line, message, fix);
        } else if installs_packages(step) {
            let (rule, message) = match self.allocation.pods {
                1 => (
                    "not-translated",
                    "this installs while the job holds its cards, may replace the image's torch, and with --user has no effect",
                ),
                _ => ("on-launcher", "this installs on the launcher only, and the ranks run on the workers"),
            };
            let fix = "remove the line, list the packages in a file, and pass --requirements FILE";
            self.notes.warning(rule, line, message, fix);
        } else if listed("apptainer enroot singularity", step.name()) {
            let message = format!("the job's image has no `{}`", step.name());
            self.notes.warning(
                "not-read",
                line,
                message,
                "remove the line; the job is already in a container",
            );
        } else if step.name() == "trap" && step.args.iter().any(|arg| slurm_only::mentions_slurm(&arg.text)) {
            let message = "the Slurm command in this trap will fail";
            self.notes.warning("not-read", line, message, "remove it; use --retries to restart a failed job");
        } else if self.for_gaudi() && step.args.iter().any(|arg| arg.text.contains("torch.cuda")) {
            let fix = "remove it if the job depends on its result; `hpurun check` shows the cards";
            let message = "this calls torch.cuda, but a Gaudi node has no CUDA";
            self.notes.warning("not-translated", line, message, fix);
        }
    }

    /// Under Slurm, the script's own commands ran on the first node.
    pub(super) fn check_on_launcher(&mut self, script: &Script, step: &Step, line: usize) {
        let source = &script.text[step.statement.span.clone()];
        let is_local = |arg: &Arg| {
            ["/scratch/", "/tmp/", "/dev/shm/"].iter().any(|disk| format!("{}/", arg.text).starts_with(disk))
        };
        let uses_disk = source.contains("TMPDIR") || step.args.iter().any(is_local);
        let is_shell = step.calls_function || listed("source . trap env kill", step.name());
        let (message, fix) = match step.name() {
            "" | "echo" | "export" => return,
            _ if installs_packages(step) => return,
            name if uses_disk || !is_shell && !is_inert(name) => (
                "this runs on the MPIJob's launcher, which has no cards and does not share /scratch or /tmp with the ranks",
                "put `srun` before a command that must run on the workers, and keep shared files on a volume",
            ),
            _ => return,
        };
        self.notes.warning("on-launcher", line, message, fix);
    }

    /// Another script, or a command in a variable, may hold more of Slurm. Returns whether this is one.
    fn check_opaque(&mut self, args: &[Arg], line: usize) -> bool {
        let shell = Call::of(args).filter(|call| call.tool == Tool::Shell);
        let target = match args {
            [source, script, ..] if matches!(source.text.as_str(), "source" | ".") => {
                self.sources = true;
                Some(script)
            }
            [program, ..] if shell.is_some() => shell
                .filter(|call| !call.has(&["c", "version"]))
                .map(|call| call.rest.first().unwrap_or(program)),
            [program, ..] => Some(program)
                .filter(|program| program.text.ends_with(".sh") || program.file_name().starts_with('$')),
            [] => None,
        };
        if let Some(target) = target {
            let message = format!("the commands in {} are not converted", target.text);
            let fix = "if they use srun, torchrun or modules, write those lines in this file";
            self.notes.warning("not-read", line, message, fix);
        }
        target.is_some()
    }

    pub(super) fn report(&mut self, step: &Step, reason: Reason, line: usize, script: &Script) {
        let source = &script.text[step.statement.span.clone()];
        let start: String = source.chars().take_while(|next| *next != '\n').take(80).collect();
        let more = if start.len() < source.len() { "..." } else { "" };
        let message = format!("`{}{more}` is dropped", start.trim_end_matches(['\\', ' ']));
        let fix = match reason {
            Reason::Environment if step.args.iter().any(|arg| listed(LOGIN_FILES, arg.file_name())) => {
                let fix = "export the variables that the job needs in this file, and pass --requirements FILE for packages";
                return self.notes.warning("dropped", line, message, fix);
            }
            Reason::Environment => return self.report_environment(message, line),
            Reason::System => {
                "the job's image provides Python and PyTorch; install other packages for that Python"
            }
            Reason::Terminal => "nothing to do: a job has no terminal",
            Reason::Nvidia => "`hpurun check` shows the cards, and the run folder records their utilization",
            Reason::Query => "use `hpurun status` and `hpurun report` for information about a job",
            Reason::Rendezvous => {
                "nothing to do: hpurun connects the ranks and sets their environment variables"
            }
            Reason::Control => {
                "use --retries to restart a failed job, and `hpurun submit --wait` to chain jobs"
            }
        };
        let severity = if reason == Reason::Control || step.context.substituted {
            Severity::Warning
        } else {
            Severity::Note
        };
        self.notes.add(severity, "dropped", line, message, fix.into());
    }
}

fn installs_packages(step: &Step) -> bool {
    let mut from_pip = step.args.iter().skip_while(|arg| !arg.file_name().starts_with("pip"));
    step.name() != "echo" && from_pip.any(|arg| arg.text == "install")
}

fn value_of(word: &str) -> &str {
    word.rsplit('=').next().unwrap_or_default()
}

fn names_cuda(word: &str) -> bool {
    let value = value_of(word);
    ["cuda", "nccl"].contains(&value) || value.starts_with("cuda:")
}

/// Whether a command that is not known seems to start a launcher or a Python program, also from a text in quotes.
fn hides_work(args: &[Arg]) -> bool {
    let launches = |text: &Arg| {
        let script =
            text.text.contains(' ').then(|| Script::parse(&text.text).ok()).flatten().unwrap_or_default();
        script.steps(Variables::default(), &[]).iter().any(launch::starts_ranks)
    };
    let may_start = args.first().is_some_and(|program| !is_inert(program.file_name()));
    behind_unknown(args).is_some() || may_start && args.iter().any(launches)
}
