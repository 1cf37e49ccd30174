//! Reads a chain such as `srun torchrun train.py` down to a rank count and a program.

mod distributed;
mod ranks;
mod tasks;

use hpurun_shell::{
    Arg, Call, Effect, Script, Step, Tool, Variables, Wrapper, behind_unknown, listed, without_wrappers,
};

pub use self::ranks::{Ranks, list_length};
use crate::allocation::Allocation;

#[derive(Clone, Debug, Default)]
pub struct Launch {
    pub ranks: Ranks,
    pub srun: Option<Srun>,
    /// Whether its ranks get torchrun's variables.
    as_torchrun: bool,
    /// hpurun's options other than the rank count.
    options: Vec<Arg>,
    /// Variables for this launch alone, as `NAME=value`.
    pub variables: Vec<Arg>,
    /// The program is these words and then `rest`, which ends the original command too.
    pub prefix: Vec<String>,
    pub rest: Vec<Arg>,
    /// The launchers that it replaces.
    pub replaced: Vec<&'static str>,
    /// The wrappers that it drops, with what they did.
    pub wrappers: Vec<(Effect, String)>,
    /// What cannot be converted, and the fix.
    pub warnings: Vec<(String, &'static str)>,
}

/// What an `srun` was asked for.
#[derive(Clone, Debug)]
pub struct Srun {
    tasks: Ranks,
    nodes: Option<Ranks>,
    /// The GPUs that it gives each task, if it says.
    gpus: Option<u32>,
    labels_lines: bool,
}

pub enum Parsed {
    Other,
    Launch(Launch),
    /// It is this script in quotes that must be converted, and the launch is what stands before it.
    Inline(Launch, String),
    /// The reason and the fix.
    Unsupported(String, &'static str),
}

#[derive(Clone)]
pub struct Place<'a> {
    pub allocation: &'a Allocation,
    /// The variables, for a script in quotes.
    pub variables: Variables,
    /// How many times a launcher further out starts it.
    pub copies: Ranks,
    /// Set if that launcher is `srun`.
    pub srun: Option<Srun>,
    /// How many GPUs `CUDA_VISIBLE_DEVICES` leaves it.
    pub visible: Option<u32>,
    /// Whether it is in a loop or a function.
    pub repeated: bool,
    pub background: bool,
    /// Whether it may be started again before it has ended.
    pub piles_up: bool,
}

const USE_ONE_LAUNCHER: &str = "use one launcher, with literal options and one program";

pub fn read(args: &[Arg], place: &Place) -> Parsed {
    let mut launch = Launch { srun: place.srun.clone(), ..Launch::default() };
    let mut args = args;
    loop {
        args = launch.drop_wrappers(args);
        let Some(program) = args.first() else { return Parsed::Other };
        let Some(call) = Call::of(args).filter(|call| call.tool != Tool::Hpurun) else {
            if program.text == "eval" {
                let words: Vec<_> = args[1..].iter().map(Arg::as_script).collect();
                return Parsed::Inline(launch, words.join(" "));
            }
            return launch.read_program(args, place);
        };
        if let Some(reason) = unreadable(&call) {
            return Parsed::Unsupported(reason, USE_ONE_LAUNCHER);
        }
        match call.tool {
            Tool::Srun | Tool::Mpirun if call.rest.is_empty() => return Parsed::Other,
            Tool::Srun | Tool::Mpirun => launch.read_tasks(&call, place.allocation),
            Tool::Shell => return launch.read_shell(&call, args, place),
            Tool::Python => return launch.read_python(&call, args),
            _ => return launch.read_distributed(&call, place),
        }
        args = call.rest;
    }
}

/// Why it cannot be told what a launcher starts, or how often.
fn unreadable(call: &Call) -> Option<String> {
    let name = call.tool.name();
    let starts_any = matches!(call.tool, Tool::Srun | Tool::Mpirun);
    if starts_any && (call.has(&["multi-prog", "app"]) || call.rest.iter().any(|arg| arg.text == ":")) {
        return Some("a launch of several different programs cannot be converted".into());
    }
    if call.tool == Tool::Srun && call.rest.is_empty() && !call.has(&["V", "version", "h", "help"]) {
        return Some("srun has no program to start".into());
    }
    let counts = call.total().into_iter().chain(call.nodes()).cloned().chain(call.per_node());
    if let Some(count) = counts.into_iter().find(|count| !ranks::is_count(count)) {
        return Some(format!("`{}` cannot be read as a number for {name}", count.text));
    }
    // A variable in the program's place is the program, unless more options or a program come after it.
    let unknown = call.rest.iter().take_while(|arg| arg.is_anything()).count();
    let after = call.rest.get(unknown..).filter(|_| unknown > 0 && call.tool.is_launcher())?;
    let next = &after.first()?.text;
    let names_program = |arg: &Arg| arg.text.ends_with(".py") && !arg.text.starts_with('-');
    let holds_options = match starts_any {
        true => Call::of(after).is_some() || behind_unknown(call.rest).is_some(),
        false => names_program(&after[0]) || next.starts_with('-') && distributed::is_option(next),
    };
    let variable = &call.rest[0].text;
    holds_options
        .then(|| format!("{variable} may hold options of {name}, and its value is known only at run time"))
}

/// Whether a command starts a launcher, also behind a command that is not known.
pub fn starts_ranks(step: &Step) -> bool {
    let args = behind_unknown(&step.args).unwrap_or(&step.args);
    Call::of(args).is_some_and(|call| call.tool.is_launcher() && !call.rest.is_empty())
}

impl Launch {
    fn of(mut self, prefix: &[&str], rest: &[Arg]) -> Parsed {
        (self.prefix, self.rest) = (prefix.iter().map(|word| word.to_string()).collect(), rest.to_vec());
        Parsed::Launch(self)
    }

    /// Drops `env`, `timeout`, containers and environments, none of which can call a shell function.
    fn drop_wrappers<'a>(&mut self, args: &'a [Arg]) -> &'a [Arg] {
        for Wrapper { effect, name, words } in Wrapper::all(args) {
            let assignments = words.iter().filter(|arg| arg.text.contains('=') && !arg.text.starts_with('-'));
            self.variables.extend(assignments.filter(|_| name == "env").cloned());
            self.wrappers.push((effect, name));
        }
        without_wrappers(args)
    }

    fn report_options(&mut self, call: &Call, replaced: &str) {
        let name = call.tool.name();
        self.replaced.push(name);
        let lost: Vec<_> = (call.flags.iter().filter(|flag| !listed(replaced, &flag.name)))
            .map(|flag| format!("{}{}", if flag.name.len() > 1 { "--" } else { "-" }, flag.name))
            .collect();
        if !lost.is_empty() {
            self.warnings.push((
                format!("these options of {name} are dropped: {}", lost.join(", ")),
                "if you need them, make the same settings in the program or the script",
            ));
        }
    }

    /// A program that is not known, and that may start a launcher itself.
    fn read_program(self, args: &[Arg], place: &Place) -> Parsed {
        let launched = !self.replaced.is_empty();
        let hidden = behind_unknown(args).and_then(Call::of).filter(|call| call.tool.is_launcher());
        let works_unconverted = !launched && place.copies == Ranks::Single && place.allocation.pods == 1;
        match hidden {
            Some(call) if call.tool == Tool::Srun || !works_unconverted => Parsed::Unsupported(
                format!(
                    "`{}` is behind `{}`, a command that hpurun does not know",
                    call.tool.name(),
                    args[0].text
                ),
                "remove that command, so that the line starts with its launchers",
            ),
            _ if launched || args[0].text.ends_with(".py") => self.of(&[], args),
            _ => Parsed::Other,
        }
    }

    /// A script in quotes is converted, unless it is the ranks' own program.
    fn read_shell(self, call: &Call, args: &[Arg], place: &Place) -> Parsed {
        let launched = !self.replaced.is_empty();
        let Some(text) = call.inline_script().filter(|_| call.rest.len() == 1).map(Arg::as_script) else {
            return if launched { self.of(&[], args) } else { Parsed::Other };
        };
        let script = Script::parse(&text).unwrap_or_default();
        let is_launch = |step: &Step| !step.context.substituted && starts_ranks(step);
        if launched && !script.steps(place.variables.clone(), &[]).iter().any(is_launch) {
            return self.of(&[], args);
        }
        Parsed::Inline(self, text)
    }

    fn read_python(mut self, call: &Call, args: &[Arg]) -> Parsed {
        if call.is_python_utility() && self.replaced.is_empty() {
            return Parsed::Other;
        }
        self.replaced.push("python");
        if args[0].text.contains('/') || args[0].is_anything() {
            self.wrappers.push((Effect::Environment, args[0].text.clone()));
        }
        let options = &args[1..args.len() - call.rest.len()];
        // hpurun turns buffering off itself.
        let plain: Vec<_> = options.iter().filter(|option| option.text != "-u").collect();
        match plain[..] {
            [] if call.rest.first().is_some_and(|script| script.text.ends_with(".py")) => {
                self.of(&[], call.rest)
            }
            [option, module] if option.text == "-m" && options.last() == Some(module) => {
                self.of(&["-m"], &args[options.len()..])
            }
            _ => self.of(&["python3"], &args[1..]),
        }
    }

    /// hpurun's options, as shell source. One process gets no count where it may start ranks of its own.
    pub fn options(&self, allocation: &Allocation) -> Vec<String> {
        let count = match &self.ranks {
            Ranks::Single if allocation.pods == 1 => None,
            // `-n` would fill the first node before it used the next.
            Ranks::Count(count)
                if *count < allocation.cards
                    && allocation.pods > 1
                    && count.is_multiple_of(allocation.pods) =>
            {
                Some(["--nproc-per-node".into(), (count / allocation.pods).to_string()])
            }
            ranks => Some(["-n".into(), ranks.source()]),
        };
        let mut words: Vec<String> =
            count.into_iter().flatten().chain(self.options.iter().map(Arg::source)).collect();
        if self.prefix.is_empty() && self.rest.first().is_some_and(Arg::is_anything) {
            words.push("--".into());
        }
        words
    }

    /// The value of `HPURUN_REPLACES`, as shell source.
    pub fn replaces(&self) -> String {
        let mut words = Vec::new();
        if let Some(Srun { tasks, nodes, labels_lines, .. }) = &self.srun {
            words.push("srun".into());
            words.extend(labels_lines.then(|| "label".into()));
            words.extend((*tasks != self.ranks).then(|| format!("tasks={}", tasks.source())));
            words.extend(nodes.iter().map(|nodes| format!("nodes={}", nodes.source())));
        }
        words.extend(self.as_torchrun.then(|| "torchrun".into()));
        if words.is_empty() { "plain".into() } else { words.join(",") }
    }

    /// Whether hpurun gives its ranks all that they need to find each other.
    pub fn connects_ranks(&self, allocation: &Allocation) -> bool {
        self.as_torchrun
            || matches!(self.ranks, Ranks::Count(count) if count > 1 && count >= allocation.cards)
    }
}
