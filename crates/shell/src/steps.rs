//! Walks a script in order, following its variables and shell options.

use std::collections::{HashMap, HashSet};

use crate::call::without_wrappers;
use crate::expand::{Arg, Variables};
use crate::syntax::{Command, Kind, Script, Statement};

const POSITIONAL: [&str; 9] = ["1", "2", "3", "4", "5", "6", "7", "8", "9"];

/// A simple command with what is known when it runs.
#[derive(Debug)]
pub struct Step<'a> {
    /// The statement, with its redirections.
    pub statement: &'a Statement,
    pub command: &'a Command,
    pub args: Vec<Arg>,
    pub assigned: Vec<(&'a str, Arg)>,
    /// The variables that the arguments name without expanding them, as a script in single quotes does.
    pub named: Variables,
    pub context: Context,
}

impl Step<'_> {
    /// The arguments from the program that does the work, past `exec`, `time`, `env` and the like.
    pub fn program(&self) -> &[Arg] {
        without_wrappers(&self.args)
    }

    /// That program's name without its folder, or `""`.
    pub fn name(&self) -> &str {
        self.program().first().map_or("", Arg::file_name)
    }
}

/// The variables that a text may read: every word after its first `$`, as arithmetic needs no `$` of its own.
pub fn names_in(text: &str) -> impl Iterator<Item = &str> {
    let (_, after) = text.split_once('$').unwrap_or_default();
    after.split(|c: char| !c.is_alphanumeric() && c != '_').filter(|word| !word.is_empty())
}

/// The shell options in force at a command, and what it stands inside.
#[derive(Clone, Copy, Debug, Default)]
pub struct Context {
    pub errexit: bool,
    pub pipefail: bool,
    pub repeated: bool,
    pub in_function: bool,
    pub substituted: bool,
}

struct Walk<'a> {
    script: &'a Script,
    variables: Variables,
    /// Where each variable is set last.
    last_set: HashMap<&'a str, usize>,
    /// Any call may change these.
    set_by_functions: HashSet<&'a str>,
    context: Context,
    steps: Vec<Step<'a>>,
}

impl Script {
    /// Every simple command in the order of the text, then those in substitutions. `options` are the shell's
    /// own, such as `-e`.
    pub fn steps(&self, variables: Variables, options: &[&str]) -> Vec<Step<'_>> {
        let mut last_set = HashMap::new();
        for statement in self.statements.iter().flat_map(Statement::descendants) {
            last_set.extend(statement.defines().into_iter().map(|name| (name, statement.span.start)));
        }
        let mut walk = Walk {
            script: self,
            variables,
            last_set,
            set_by_functions: HashSet::new(),
            context: Context::default(),
            steps: Vec::new(),
        };
        walk.set_options(options);
        self.statements.iter().for_each(|statement| walk.statement(statement));
        (walk.variables, walk.context.substituted) = (Variables::default(), true);
        self.substitutions.iter().for_each(|statement| walk.statement(statement));
        walk.steps
    }
}

impl<'a> Walk<'a> {
    fn statement(&mut self, statement: &'a Statement) {
        let outer = self.context;
        match &statement.kind {
            Kind::Command(command) => self.command(statement, command),
            Kind::Test => {}
            Kind::Group(body) | Kind::Not(body) => body.iter().for_each(|inner| self.statement(inner)),
            Kind::List(members) => {
                members.iter().for_each(|(_, member)| self.statement(member));
                // `cd x && A=1` sets A in practice, and `[ -n "$B" ] && A=1` may not.
                let decides = |member: &Statement| {
                    member.command().is_none_or(|command| command.literal(0) == Some("test"))
                };
                if members.iter().any(|(join, member)| *join == crate::Join::Or || decides(member)) {
                    members.iter().skip(1).for_each(|(_, member)| self.forget(member));
                }
            }
            Kind::Pipeline(body) | Kind::Subshell(body) => {
                self.conditional(body);
                self.context = outer;
            }
            Kind::Choice { conditions, branches } => {
                conditions.iter().for_each(|condition| self.statement(condition));
                branches.iter().for_each(|branch| self.conditional(branch));
            }
            Kind::Loop { conditions, body, .. } => {
                self.forget(statement);
                self.context.repeated = true;
                self.conditional(conditions);
                self.conditional(body);
                self.context.repeated = outer.repeated;
            }
            Kind::Function { body, .. } => self.function(statement, body),
        }
    }

    /// A function runs later, with arguments of its own, and when other variables may have been set again.
    fn function(&mut self, definition: &'a Statement, body: &'a [Statement]) {
        let read = self.script.uses_in(&definition.span).iter().map(|used| used.name.as_str());
        let uncertain: Vec<&str> = read
            .filter(|name| self.last_set.get(name).is_some_and(|offset| *offset >= definition.span.end))
            .chain(POSITIONAL)
            .collect();
        let (outer, saved) = (self.context, self.variables.only(uncertain.iter().copied()));
        uncertain.iter().for_each(|name| self.variables.set(name, None));
        self.context.in_function = true;
        body.iter().for_each(|statement| self.statement(statement));
        self.context = outer;
        uncertain.iter().for_each(|name| self.variables.remove(name));
        self.variables.extend(&saved);
        self.forget(definition);
        let is_local =
            |inner: &Statement| inner.command().is_some_and(|command| command.literal(0) == Some("local"));
        let persistent = definition.descendants().into_iter().filter(|inner| !is_local(inner));
        self.set_by_functions.extend(persistent.flat_map(Statement::defines));
    }

    /// Walks statements whose assignments may not take effect.
    fn conditional(&mut self, body: &'a [Statement]) {
        body.iter().for_each(|statement| self.statement(statement));
        body.iter().for_each(|statement| self.forget(statement));
    }

    fn forget(&mut self, statement: &Statement) {
        for name in statement.descendants().into_iter().flat_map(Statement::defines) {
            self.variables.set(name, None);
        }
    }

    fn command(&mut self, statement: &'a Statement, command: &'a Command) {
        let text = &self.script.text;
        let args: Vec<Arg> = command.words.iter().flat_map(|word| self.variables.split(word, text)).collect();
        let named = self.variables.only(args.iter().flat_map(|arg| names_in(&arg.text)));
        let persistent = command.declares || command.words.is_empty();
        let mut assigned = Vec::new();
        for assignment in &command.assignments {
            let value = if persistent {
                self.variables.assign(assignment, text)
            } else {
                self.variables.value(assignment, text)
            };
            if persistent
                && !self.context.in_function
                && self.set_by_functions.contains(assignment.name.as_str())
            {
                self.variables.set(&assignment.name, None);
            }
            assigned.push((assignment.name.as_str(), value));
        }
        if command.literal(0) == Some("shift")
            || (command.literal(0), command.literal(1)) == (Some("set"), Some("--"))
        {
            POSITIONAL.iter().for_each(|name| self.variables.set(name, None));
        }
        match command.literal(0) {
            Some("set") => {
                self.set_options(&args.iter().skip(1).map(|arg| arg.text.as_str()).collect::<Vec<_>>())
            }
            Some("unset") => args.iter().skip(1).for_each(|name| self.variables.set(&name.text, None)),
            _ if !persistent => self.forget(statement),
            _ => {}
        }
        self.steps.push(Step { statement, command, args, assigned, named, context: self.context });
    }

    fn set_options(&mut self, options: &[&str]) {
        let mut on = true;
        for &option in options.iter().take_while(|option| **option != "--") {
            match option {
                "errexit" => self.context.errexit = on,
                "pipefail" => self.context.pipefail = on,
                _ if option.starts_with(['-', '+']) && !option.starts_with("--") => {
                    on = option.starts_with('-');
                    if option.contains('e') {
                        self.context.errexit = on;
                    }
                }
                _ => {}
            }
        }
    }
}
