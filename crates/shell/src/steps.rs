//! Walks a script in order, following its variables and shell options.

use std::collections::{HashMap, HashSet};

use crate::arg::Arg;
use crate::expand::Variables;
use crate::syntax::{Command, Join, Kind, Script, Statement};
use crate::wrappers::{activates_environment, without_wrappers};

const POSITIONAL: [&str; 9] = ["1", "2", "3", "4", "5", "6", "7", "8", "9"];
/// How deep calls of functions are followed, and how many bytes of their bodies in all.
const MAX_CALL_DEPTH: usize = 8;
const MAX_FOLLOWED_BYTES: usize = 256 << 10;

/// A simple command with what is known when it runs.
#[derive(Debug)]
pub struct Step<'a> {
    /// The statement, with its redirections.
    pub statement: &'a Statement,
    pub command: &'a Command,
    pub args: Vec<Arg>,
    pub assigned: Vec<(&'a str, Arg)>,
    /// What its redirections name.
    pub redirected_to: Vec<Arg>,
    /// The variables that the arguments name without expanding them, as a script in single quotes does.
    pub named: Variables,
    pub context: Context,
    /// In [`Script::trace`]: the calls that lead here, outermost first, each with the function's body.
    pub callers: Vec<(&'a Statement, &'a [Statement])>,
    /// Whether the command is one of the script's functions.
    pub calls_function: bool,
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
    pub background: bool,
    /// Where the innermost loop or function begins.
    pub block: Option<usize>,
    pub in_function: bool,
    pub substituted: bool,
}

struct Walk<'a> {
    script: &'a Script,
    variables: Variables,
    /// Where each variable is set last.
    last_set: HashMap<&'a str, usize>,
    /// Where code that cannot be read runs last.
    last_unread: Option<usize>,
    /// Any call may change these.
    set_by_functions: HashSet<&'a str>,
    /// Each function so far, with whether it runs code that cannot be read.
    functions: HashMap<&'a str, (&'a Statement, bool)>,
    /// The bytes of functions that may still be walked where they are called. `None` walks each where it is defined.
    to_follow: Option<usize>,
    callers: Vec<(&'a Statement, &'a [Statement])>,
    context: Context,
    steps: Vec<Step<'a>>,
}

impl Script {
    /// Every simple command in the order of the text, then those in substitutions. `options` are the shell's
    /// own, such as `-e`.
    pub fn steps(&self, variables: Variables, options: &[&str]) -> Vec<Step<'_>> {
        self.walk(variables, options, None)
    }

    /// Like [`Self::steps`], but a function's commands come after each call of it, with that call's arguments.
    pub fn trace(&self, variables: Variables, options: &[&str]) -> Vec<Step<'_>> {
        self.walk(variables, options, Some(MAX_FOLLOWED_BYTES))
    }

    fn walk(&self, variables: Variables, options: &[&str], to_follow: Option<usize>) -> Vec<Step<'_>> {
        let mut walk = Walk {
            script: self,
            variables,
            last_set: HashMap::new(),
            last_unread: None,
            set_by_functions: HashSet::new(),
            functions: HashMap::new(),
            to_follow,
            callers: Vec::new(),
            context: Context::default(),
            steps: Vec::new(),
        };
        let assigning = self.uses.iter().filter(|used| used.assigns);
        walk.last_set.extend(assigning.map(|used| (used.name.as_str(), usize::MAX)));
        for statement in self.statements.iter().flat_map(Statement::descendants) {
            for name in statement.defines() {
                let last = walk.last_set.entry(name).or_default();
                *last = statement.span.start.max(*last);
            }
            if statement.command().is_some_and(|command| walk.is_unread(command)) {
                walk.last_unread = Some(statement.span.start);
            }
        }
        walk.set_options(options);
        self.statements.iter().for_each(|statement| walk.statement(statement));
        walk.context.substituted = true;
        for statement in &self.substitutions {
            walk.variables = Variables::default();
            walk.variables.allow_others();
            walk.statement(statement);
        }
        walk.steps
    }
}

impl<'a> Walk<'a> {
    fn statement(&mut self, statement: &'a Statement) {
        let outer = self.context;
        self.context.background |= statement.background;
        match &statement.kind {
            Kind::Command(command) => self.command(statement, command),
            Kind::Test => self.forget(statement),
            Kind::Group(body) | Kind::Not(body) => body.iter().for_each(|inner| self.statement(inner)),
            Kind::List(members) => {
                members.iter().for_each(|(_, member)| self.statement(member));
                // `cd x && A=1` sets A in practice, and `grep -q x y && A=1` may not.
                let succeeds = |member: &Statement| {
                    member.command().is_some_and(|command| {
                        command.declares
                            || command.words.is_empty()
                            || matches!(
                                command.literal(0),
                                Some("cd" | "mkdir" | "echo" | "set" | "source" | ".")
                            )
                    })
                };
                let sure =
                    members.windows(2).take_while(|pair| succeeds(&pair[0].1) && pair[1].0 == Join::And);
                members.iter().skip(1 + sure.count()).for_each(|(_, member)| self.forget(member));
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
                (self.context.repeated, self.context.block) = (true, Some(statement.span.start));
                self.conditional(conditions);
                self.conditional(body);
                (self.context.repeated, self.context.block) = (outer.repeated, outer.block);
            }
            Kind::Function { name, body } => {
                self.functions.insert(name, (statement, self.holds_unread(statement)));
                if self.to_follow.is_none() {
                    self.definition(statement, body);
                }
                let is_local = |inner: &Statement| {
                    inner.command().is_some_and(|command| command.literal(0) == Some("local"))
                };
                for name in statement
                    .descendants()
                    .into_iter()
                    .filter(|it| !is_local(it))
                    .flat_map(Statement::defines)
                {
                    self.variables.set(name, None);
                    self.set_by_functions.insert(name);
                }
            }
        }
        self.context.background = outer.background;
    }

    /// A function runs later, with arguments of its own, and when other variables may have been set again.
    fn definition(&mut self, definition: &'a Statement, body: &'a [Statement]) {
        let read = || names_in(&self.script.text[definition.span.clone()]);
        let mut inner = self.variables.only(read());
        if self.last_unread.is_some_and(|offset| offset >= definition.span.end) {
            inner.forget_all();
        }
        let set_later =
            |name: &&str| self.last_set.get(name).is_some_and(|offset| *offset >= definition.span.end);
        read().filter(set_later).chain(POSITIONAL).for_each(|name| inner.set(name, None));
        let outer = (self.context, std::mem::replace(&mut self.variables, inner));
        (self.context.in_function, self.context.block) = (true, Some(definition.span.start));
        body.iter().for_each(|statement| self.statement(statement));
        let inner = std::mem::replace(&mut self.variables, outer.1);
        self.variables.charge(&inner);
        self.context = outer.0;
    }

    /// Walks the function that the last step calls.
    fn follow_call(&mut self, definition: &'a Statement) {
        let (Kind::Function { body, .. }, Some(call)) = (&definition.kind, self.steps.last()) else { return };
        let left = self.to_follow.and_then(|left| left.checked_sub(definition.span.len()));
        if left.is_none() || self.callers.len() >= MAX_CALL_DEPTH {
            return;
        }
        self.to_follow = left;
        self.callers.push((call.statement, body));
        // After an argument that may be any number of words, no position is known.
        let placed = call.args[1..].iter().position(Arg::is_anything).unwrap_or(usize::MAX);
        let mut given: Vec<_> = (POSITIONAL.into_iter().enumerate())
            .map(|(index, name)| match call.args.get(index + 1) {
                _ if index >= placed => (name, Some(None)),
                arg => (name, arg.map(|arg| Some(vec![arg.clone()]))),
            })
            .collect();
        given.extend(call.assigned.iter().map(|(name, value)| (*name, Some(Some(vec![value.clone()])))));
        let saved: Vec<_> =
            given.into_iter().map(|(name, value)| (name, self.variables.swap(name, value))).collect();
        let was_in_function = std::mem::replace(&mut self.context.in_function, true);
        self.conditional(body);
        self.context.in_function = was_in_function;
        saved.into_iter().rev().for_each(|(name, value)| drop(self.variables.swap(name, value)));
        self.callers.pop();
    }

    /// Walks statements whose assignments may not take effect.
    fn conditional(&mut self, body: &'a [Statement]) {
        body.iter().for_each(|statement| self.statement(statement));
        body.iter().for_each(|statement| self.forget(statement));
    }

    /// Makes unknown whatever a statement may set.
    fn forget(&mut self, statement: &Statement) {
        if self.holds_unread(statement) {
            self.variables.forget_all();
        }
        let in_words = self.script.uses_in(&statement.span).iter().filter(|used| used.assigns);
        let defined = statement.descendants().into_iter().flat_map(Statement::defines);
        defined
            .chain(in_words.map(|used| used.name.as_str()))
            .for_each(|name| self.variables.set(name, None));
    }

    fn holds_unread(&self, statement: &Statement) -> bool {
        statement
            .descendants()
            .into_iter()
            .filter_map(Statement::command)
            .any(|command| self.is_unread(command))
    }

    /// Whether a command may set variables that its text does not name.
    fn is_unread(&self, command: &Command) -> bool {
        let source =
            |index: usize| command.words.get(index).map_or("", |word| &self.script.text[word.span.clone()]);
        match command.literal(0) {
            Some(name) if activates_environment(name, source(1)) => false,
            Some("source" | ".") => true,
            Some("eval") => {
                self.script.text[command.span.clone()].contains(['(', '`']) || source(1).contains('=')
            }
            _ if command.declares => {
                (1..command.words.len()).any(|index| source(index).contains(['$', '`', '=']))
            }
            name => name.and_then(|name| self.functions.get(name)).is_some_and(|(_, unread)| *unread),
        }
    }

    fn command(&mut self, statement: &'a Statement, command: &'a Command) {
        let text = &self.script.text;
        let [args, redirected_to] = [&command.words, &command.redirected_to]
            .map(|words| Vec::from_iter(words.iter().flat_map(|word| self.variables.split(word, text))));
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
        let operands = || args.iter().skip(1).map(|arg| arg.text.as_str());
        match command.literal(0) {
            Some("set") if !operands().any(|word| word == "--") => {
                self.set_options(&Vec::from_iter(operands()))
            }
            Some("set" | "shift") => POSITIONAL.iter().for_each(|name| self.variables.set(name, None)),
            Some("unset") => operands().for_each(|name| self.variables.set(name, None)),
            Some("cd" | "pushd" | "popd") => self.variables.set("PWD", None),
            Some("eval")
                if args.get(1).is_some_and(may_assign) && !activates_environment("eval", &args[1].text) =>
            {
                self.variables.forget_all()
            }
            _ => {}
        }
        let function =
            args.first().and_then(|name| self.functions.get(name.text.as_str())).map(|(it, _)| *it);
        let (context, callers, calls_function) = (self.context, self.callers.clone(), function.is_some());
        self.steps.push(Step {
            statement,
            command,
            args,
            assigned,
            redirected_to,
            named,
            context,
            callers,
            calls_function,
        });
        if let Some(definition) = function {
            self.follow_call(definition);
        }
        if !persistent || self.is_unread(command) {
            self.forget(statement);
        }
        let in_words = self.script.uses_in(&statement.span).iter().filter(|used| used.assigns);
        in_words.for_each(|used| self.variables.set(&used.name, None));
    }

    fn set_options(&mut self, options: &[&str]) {
        let mut on = true;
        for &option in options {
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

/// Whether the first argument of `eval` may begin an assignment.
fn may_assign(first: &Arg) -> bool {
    let word = first.text.split_whitespace().next().unwrap_or_default();
    word.contains(['$', '=']) || ["export", "declare", "source", "."].contains(&word)
}
