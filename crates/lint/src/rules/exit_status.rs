//! Follows a failure of the training through the rest of the script, to see whether the job fails with it.

use hpurun_shell::{Context, Join, Kind, Script, Statement, Step};

use crate::activity::Activity;
use crate::command::Command;
use crate::report::{Report, rules};
use crate::workload::{Role, Workload};

rules! {
    LOST: Error "lost-exit-status" "The job reports success after its training has failed";
}

/// Commands that clean up or wait, and so cannot be the job's purpose.
const CLEANUP_COMMANDS: [&str; 21] = [
    "", "echo", "printf", "sleep", "tail", "cat", "ls", "date", "cp", "mv", "rm", "rsync", "tar", "chmod",
    "chown", "tee", "true", "exit", "return", "wait", "hl-smi",
];
/// Following one failure takes a pass over the script, so a script of many trainings is sampled from its end.
const MAX_FOLLOWED: usize = 20;

/// What has happened to a failure by the end of a statement.
#[derive(Clone, Copy)]
enum Outcome<'a> {
    /// It is the statement's status. `set -e` ignores that of all but the last part of an `&&` list.
    Propagated { stops_under_errexit: bool },
    /// The script ends with it or looks at it.
    Handled,
    /// This statement's status has taken its place.
    Replaced(&'a Statement, Cause),
}

#[derive(Clone, Copy)]
enum Cause {
    Later,
    Pipe,
    Fallback,
    Background,
}

pub fn check(workload: &Workload, report: &mut Report) {
    for container in
        workload.pods.iter().filter(|pod| pod.role != Role::Worker).flat_map(|pod| &pod.containers)
    {
        check_script(&container.program.map(Command::of).unwrap_or_default(), report);
    }
}

fn check_script(commands: &[Command], report: &mut Report) {
    let Some(program) = commands.first().map(|command| command.program) else { return };
    let Ok(script) = &program.script else { return };
    let followed: Vec<_> = main_commands(commands).into_iter().rev().take(MAX_FOLLOWED).collect();
    let losses: Vec<_> = (followed.iter().copied())
        .map(|work| match follow_calls(script, &work.step) {
            Outcome::Replaced(by, cause) if !is_checked(script, &work.step) => Some((work, by, cause)),
            _ => None,
        })
        .collect();
    // Beside a training whose failure counts, `|| true` marks a step as optional.
    let one_counts = losses.iter().any(Option::is_none);
    let lost =
        losses.into_iter().flatten().find(|(.., cause)| !(one_counts && matches!(cause, Cause::Fallback)));
    let Some((work, by, cause)) = lost else {
        let unchecked = followed.iter().filter(|work| !is_checked(script, &work.step));
        return unchecked.for_each(|work| check_script(&work.inner, report));
    };
    let name = program.text[by.span.start..].split([' ', '\n', ';']).next().unwrap_or_default();
    let (how, fix) = match cause {
        Cause::Later => (
            format!("`{name}` runs later and sets the exit code"),
            "start the script with `set -e`, or make the training the last command",
        ),
        Cause::Pipe => (
            format!("a pipeline returns the exit code of its last command, `{name}`"),
            "run the script with bash, and start it with `set -eo pipefail`",
        ),
        Cause::Fallback => {
            (format!("`|| {name}` turns a failure into success"), "remove it, or write `|| { ...; exit 1; }`")
        }
        Cause::Background => (
            "it runs in the background and its exit code is never checked".into(),
            "remove the `&`, or end with `wait $!`",
        ),
    };
    let message =
        format!("the job reports success even if `{}` on line {} fails: {how}", work.step.name(), work.line);
    report.add(LOST, program.line(by.span.start), message, fix);
}

fn main_commands<'c, 'a>(commands: &'c [Command<'a>]) -> Vec<&'c Command<'a>> {
    let mut found = Vec::new();
    let (mut only_cleanup, mut most_after) = (true, Activity::Utility);
    for command in commands
        .iter()
        .rev()
        .filter(|command| !command.step.calls_function && !command.step.context.substituted)
    {
        let is_main = match command.activity {
            Activity::Training => true,
            Activity::Parallel => matches!(most_after, Activity::Utility | Activity::Compute),
            Activity::Script | Activity::Compute => only_cleanup && !command.step.statement.background,
            _ => false,
        };
        if is_main && !command.step.args.iter().any(|arg| arg.text == "--help" || arg.text == "--version") {
            found.push(command);
        }
        only_cleanup &= CLEANUP_COMMANDS.contains(&command.step.name());
        most_after = most_after.max(command.activity);
    }
    // A program with a name that says nothing is the purpose only if there is no better candidate.
    if found.iter().any(|command| command.activity == Activity::Training) {
        found.retain(|command| command.activity > Activity::Compute);
    }
    found.reverse();
    found
}

/// Whether the script can fail because of the training. If so, it is assumed to do that correctly.
fn is_checked(script: &Script, work: &Step) -> bool {
    let all: Vec<&Statement> = script.statements.iter().flat_map(Statement::descendants).collect();
    let can_fail = |statement: &Statement| {
        statement.command().is_some_and(|command| match command.literal(0) {
            Some("exit" | "return") => command
                .words
                .get(1)
                .is_some_and(|code| !["0", "$?"].contains(&script.text[code.span.clone()].trim_matches('"'))),
            Some("wait") => command.words.len() > 1,
            Some("false" | "kill") => true,
            _ => false,
        })
    };
    let is_test = |statement: &Statement| {
        matches!(statement.kind, Kind::Test)
            || statement.command().is_some_and(|command| matches!(command.literal(0), Some("test" | "grep")))
    };
    let ends_in_test = script.statements.last().is_some_and(|last| match &last.kind {
        Kind::List(members) => {
            members.iter().all(|(join, _)| *join != Join::Or)
                && members.iter().any(|(_, member)| is_test(member))
        }
        _ => is_test(last),
    });
    let trapped = |statement: &Statement| {
        statement.command().is_some_and(|command| command.literal(0) == Some("trap"))
            && script.text[statement.span.clone()].contains("ERR")
    };
    let in_function = |statement: &Statement| {
        matches!(statement.kind, Kind::Function { .. }) && statement.descendants().into_iter().any(can_fail)
    };
    ends_in_test
        || all.into_iter().any(|statement| {
            statement.span.start > work.statement.span.start && can_fail(statement)
                || trapped(statement)
                || in_function(statement)
        })
}

/// A statement that fails, and the shell's options there.
#[derive(Clone, Copy)]
struct Failure<'a> {
    statement: &'a Statement,
    context: Context,
}

/// Follows a failure out of each function that it is in, and then to the end of the script.
fn follow_calls<'a>(script: &'a Script, work: &Step<'a>) -> Outcome<'a> {
    let mut failure = Failure { statement: work.statement, context: work.context };
    for (call, body) in work.callers.iter().rev() {
        match follow(body, failure) {
            Outcome::Propagated { .. } => failure.statement = call,
            settled => return settled,
        }
    }
    follow(&script.statements, failure)
}

fn position<'a>(statements: impl IntoIterator<Item = &'a Statement>, work: Failure) -> Option<usize> {
    statements.into_iter().position(|statement| {
        statement.descendants().into_iter().any(|inner| std::ptr::eq(inner, work.statement))
    })
}

/// `exit` and `exit $?` pass on the status before them, and `is_checked` has dealt with all but `exit 0`.
fn passes_status_on(statement: &Statement) -> bool {
    statement.command().is_some_and(|command| {
        matches!(command.literal(0), Some("exit" | "return")) && command.literal(1) != Some("0")
    })
}

fn follow<'a>(block: &'a [Statement], work: Failure) -> Outcome<'a> {
    let Some(index) = position(block, work) else { return Outcome::Handled };
    let later = &block[index + 1..];
    match follow_into(&block[index], work) {
        _ if block[index].background => Outcome::Replaced(&block[index], Cause::Background),
        Outcome::Propagated { stops_under_errexit: true } if work.context.errexit => Outcome::Handled,
        Outcome::Propagated { .. } if later.first().is_some_and(passes_status_on) => Outcome::Handled,
        carried @ Outcome::Propagated { .. } => later
            .iter()
            .rfind(|statement| !passes_status_on(statement))
            .map_or(carried, |last| Outcome::Replaced(last, Cause::Later)),
        settled => settled,
    }
}

fn follow_into<'a>(statement: &'a Statement, work: Failure) -> Outcome<'a> {
    let carried = Outcome::Propagated { stops_under_errexit: true };
    match &statement.kind {
        Kind::Command(command) if command.literal(0) == Some("exec") => Outcome::Handled,
        Kind::Command(_) => carried,
        Kind::Pipeline(parts) => match (position(parts, work), parts.last()) {
            (Some(index), Some(last)) if index + 1 < parts.len() && !work.context.pipefail => {
                Outcome::Replaced(last, Cause::Pipe)
            }
            (Some(index), _) => follow_into(&parts[index], work),
            _ => Outcome::Handled,
        },
        Kind::List(members) => {
            let Some(index) = position(members.iter().map(|(_, member)| member), work) else {
                return Outcome::Handled;
            };
            let fallback =
                members[index + 1..].iter().find(|(join, _)| *join == Join::Or).map(|(_, member)| member);
            let retries = |fallback: &Statement| {
                fallback.descendants().into_iter().any(|inner| match &inner.kind {
                    Kind::Command(command) => {
                        command.literal(0).is_none_or(|name| !CLEANUP_COMMANDS.contains(&name) && name != ":")
                    }
                    Kind::Group(_) | Kind::Subshell(_) => false,
                    _ => true,
                })
            };
            match (follow_into(&members[index].1, work), fallback) {
                (Outcome::Propagated { .. }, Some(fallback))
                    if passes_status_on(fallback) || retries(fallback) =>
                {
                    Outcome::Handled
                }
                (Outcome::Propagated { .. }, Some(fallback)) => Outcome::Replaced(fallback, Cause::Fallback),
                (Outcome::Propagated { .. }, None) if index + 1 < members.len() => {
                    Outcome::Propagated { stops_under_errexit: false }
                }
                (fate, _) => fate,
            }
        }
        Kind::Group(body) | Kind::Loop { body, .. } => follow(body, work),
        Kind::Subshell(body) => match follow(body, work) {
            replaced @ Outcome::Replaced(..) => replaced,
            _ => carried,
        },
        Kind::Choice { branches, .. } => branches
            .iter()
            .find(|branch| position(*branch, work).is_some())
            .map_or(Outcome::Handled, |branch| follow(branch, work)),
        Kind::Test | Kind::Not(_) | Kind::Function { .. } => Outcome::Handled,
    }
}
