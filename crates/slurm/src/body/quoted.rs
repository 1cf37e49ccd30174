//! Scripts in quotes: those that hold a launch, and those that are the ranks' own program.

use std::collections::HashSet;

use hpurun_shell::{Arg, Call, Piece, Script, Step, Tool, Use, Variables, in_spans, is_inert, listed};

use super::analysis::free_variables;
use super::{Outer, Rewriter};
use crate::edits::Edits;
use crate::launch::{self, Launch, Ranks};
use crate::slurm_only::{self, Reason};
use crate::variables::OF_A_TASK;

/// How many scripts in quotes may lie inside each other.
const MAX_NESTING: usize = 4;

impl Rewriter<'_, '_> {
    fn parse_quoted(&mut self, text: &str, depth: usize, line: usize) -> Option<Script> {
        let parsed = Script::parse(text).ok().filter(|_| depth <= MAX_NESTING);
        if parsed.is_none() {
            let fix = "write its commands directly in the sbatch file";
            self.notes.error("unreadable", line, "the quoted script cannot be parsed", fix);
        }
        parsed
    }

    /// Converts a script in quotes, and puts it in the place of the command that holds it.
    pub(super) fn inline(
        &mut self,
        script: &Script,
        step: &Step,
        launch: &Launch,
        text: &str,
        inner: &Outer,
        edits: &mut Edits,
    ) {
        let line = inner.line;
        let Some(parsed) = self.parse_quoted(text, inner.depth, line) else { return };
        let (text, _) = self.rewrite(&parsed, inner);
        if text == parsed.text && launch.replaced.is_empty() {
            return self.keep(script, step, line, edits);
        }
        self.report_warnings(launch, line);
        self.check_repeated(script, &step.args, line);
        if launch.ranks != Ranks::Single {
            self.check_runs_once(&text, line);
        }
        let written =
            step.command.assignments.iter().map(|assignment| script.text[assignment.span.clone()].into());
        let exports = written.chain(launch.variables.iter().map(Arg::as_assignment));
        let mut start: String = exports.map(|assignment: String| format!("export {assignment}\n")).collect();
        let is_eval = step.name() == "eval";
        // A new shell has only the options on its own command line.
        let shell = (0..step.args.len())
            .rev()
            .find_map(|at| Call::of(&step.args[at..]).filter(|it| it.tool == Tool::Shell));
        let errexit = shell.is_some_and(|shell| shell.has(&["e"]));
        if !is_eval && errexit != (step.context.errexit || self.context.options.concat().contains('e')) {
            start += if errexit { "set -e\n" } else { "set +e\n" };
        }
        let (open, close) = if is_eval { ('{', '}') } else { ('(', ')') };
        edits.replace(&step.command.span, format!("{open}\n{start}{text}{close}"));
    }

    /// A new shell saw only exported variables, and a subshell sees all.
    pub(super) fn check_exported(&mut self, step: &Step, unexported: &HashSet<&str>, line: usize) {
        let pieces =
            step.args.last().into_iter().flat_map(|text| &text.pieces).filter(|_| step.name() != "eval");
        let deferred =
            pieces.filter_map(|piece| if let Piece::Known(text) = piece { Some(text) } else { None });
        let mut read = deferred.flat_map(|text| text.split('$').skip(1)).filter_map(|rest| {
            rest.trim_start_matches('{').split(|c: char| !c.is_alphanumeric() && c != '_').next()
        });
        let is_given =
            |name: &str| name.starts_with("SLURM") || step.assigned.iter().any(|(given, _)| *given == name);
        if let Some(name) = read.find(|name| unexported.contains(name) && !is_given(name)) {
            let message = format!("the quoted script now sees ${name}, although that is not exported");
            self.notes.warning(
                "not-translated",
                line,
                message,
                "export it if that is what you meant, or rename it",
            );
        }
    }

    /// Every task ran this script, and now it runs once.
    fn check_runs_once(&mut self, converted: &str, line: usize) {
        let script = Script::parse(converted).unwrap_or_default();
        let steps = script.steps(Variables::default(), &[]);
        let fix = "give each other command an `srun` of its own, and let the program read its place from RANK or GROUP_RANK";
        let printed = steps.iter().filter(|step| step.name() == "echo" && !step.context.substituted);
        let printed = Vec::from_iter(printed.map(|step| step.command.span.clone()));
        let of_a_task = |used: &&Use| listed(OF_A_TASK, &used.name) && !in_spans(&printed, used.span.start);
        if let Some(Use { name, .. }) = script.uses.iter().find(of_a_task) {
            let message =
                format!("the quoted script runs once, not once in each task, so ${name} is the first task's");
            self.notes.warning("not-translated", line, message, fix);
        }
        for step in &steps {
            let is_launch = listed("must_launch try_launch last_launch", step.name());
            let what = match step.name() {
                _ if is_launch && step.args.get(1).is_some_and(|word| !word.text.contains("torchrun")) => {
                    "a program".into()
                }
                "" | "source" | "." | "job_hosts" | "first_host" => continue,
                name if is_launch || is_inert(name) && !listed("cp rsync tar", name) => continue,
                name => format!("`{name}`"),
            };
            let message = format!("{what} in the quoted script runs once, not once in each task");
            self.notes.warning("not-translated", line, message, fix);
        }
    }

    /// Checks the script that each rank runs, and returns it without what only Slurm needs, if it has any of that.
    pub(super) fn rank_script(
        &mut self,
        text: &Arg,
        named: &Variables,
        depth: usize,
        line: usize,
    ) -> Option<Arg> {
        let script = self.parse_quoted(&text.text, depth, line)?;
        let mut variables = self.variables.clone();
        variables.extend(named);
        OF_A_TASK.split(' ').for_each(|name| variables.set(name, None));
        let steps = script.steps(variables, &[]);
        self.check_slips(&script, &steps, |_| line);
        for (name, guarded) in free_variables(&script) {
            self.read_by_ranks.entry(name.into()).or_insert((line, guarded));
        }
        let mut edits = Edits::default();
        for step in &steps {
            match slurm_only::reason(step) {
                // Ranks have a stand-in for this.
                Some(Reason::Query) if slurm_only::lists_hosts(step) => {}
                Some(reason) => {
                    self.report(step, reason, line, &script);
                    edits.replace(&step.command.span, ":".into());
                }
                None if launch::starts_ranks(step) => {
                    let message = format!("`{}` in this quoted script cannot be converted", step.name());
                    let fix = "write the launch as a simple command, and give the quoted script no arguments";
                    self.notes.error("unsupported", line, message, fix);
                }
                None => {
                    self.chosen_gpus(step, line);
                    self.check_search_paths(step, line);
                    self.check_paths(step, step.program(), line);
                    self.check_arguments(step.program(), line);
                    self.drop_wrappers(step, line, &mut edits);
                    match Call::of(&step.args).and_then(|call| call.inline_script()) {
                        Some(inner) => {
                            let changed = self.rank_script(inner, &step.named, depth + 1, line);
                            changed.inspect(|changed| edits.replace(&inner.word, changed.source()));
                        }
                        None => self.check_kept(step, line),
                    }
                }
            }
        }
        edits.applied_to(text)
    }
}
