//! The commands that a container runs, through its functions and its scripts in quotes.

use hpurun_shell::{Call, Step, Tool};

use crate::activity::{Activity, started};
use crate::program::Program;

pub struct Command<'a> {
    pub step: Step<'a>,
    pub activity: Activity,
    pub line: usize,
    /// The script that it is part of.
    pub program: &'a Program,
    /// The commands of the script in quotes that it runs, or that each of its ranks does.
    pub inner: Vec<Command<'a>>,
}

impl<'a> Command<'a> {
    /// A script's own commands, with those of a function after each call of it.
    pub fn of(program: &'a Program) -> Vec<Self> {
        let command = |(index, step): (usize, Step<'a>)| {
            let inner = program.nested.get(&index).map(Self::of).unwrap_or_default();
            let activity = match inner.iter().map(|command| command.activity).max() {
                Some(most) if !is_launcher(&step) => most,
                _ if step.calls_function => Activity::Utility,
                most => Activity::of(&step.args).max(most.unwrap_or(Activity::Utility)),
            };
            Self { activity, line: program.line(step.statement.span.start), step, program, inner }
        };
        program.steps().into_iter().enumerate().map(command).collect()
    }

    /// What runs in the container itself, in order.
    pub fn flattened(commands: Vec<Self>) -> Vec<Self> {
        let mut all = Vec::new();
        for command in commands.into_iter().filter(|command| !command.step.calls_function) {
            if command.inner.is_empty() || is_launcher(&command.step) {
                all.push(command);
                continue;
            }
            for mut inner in Self::flattened(command.inner) {
                inner.step.context.repeated |= command.step.context.repeated;
                inner.step.context.substituted |= command.step.context.substituted;
                all.push(inner);
            }
        }
        all
    }

    pub fn launch(&self) -> Option<Call<'_>> {
        Call::of(started(&self.step.args))
    }

    pub fn call(&self, tool: Tool) -> Option<Call<'_>> {
        self.launch().filter(|call| call.tool == tool)
    }
}

fn is_launcher(step: &Step) -> bool {
    Call::of(started(&step.args)).is_some_and(|call| call.tool.is_launcher())
}
