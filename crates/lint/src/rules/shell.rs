//! Whether the command can be started, and its script read.

use hpurun_shell::{Kind, MAX_BYTES, MAX_DEPTH, ParseError, Statement};

use crate::program::Program;
use crate::report::{Report, rules};
use crate::workload::{Container, Workload};

rules! {
    SPLIT: Error "split-command" "A whole command line is one list item, or a script is split into several items";
    QUOTE: Error "unclosed-quote" "A quote in the script is not closed";
    UNREAD: Warning "unread-script" "The script cannot be parsed or is too large, so its rules are skipped";
    BASH: Warning "needs-bash" "The script uses Bash-only commands but is run by Ubuntu's `/bin/sh`";
}

pub fn check(workload: &Workload, report: &mut Report) {
    for container in workload.containers() {
        if let Some(first) = container.node.items_at("command").first()
            && first.text().split_once(char::is_whitespace).is_some_and(|(head, rest)| {
                !head.contains('/') || rest.starts_with(['-', '/']) || head.contains("bin/")
            })
        {
            let message =
                "the first item of `command` must be only the program's name, but it includes arguments";
            let fix = "make each word a separate list item, or write `command: [/bin/bash, -c, SCRIPT]`";
            report.add(SPLIT, first.line, message, fix);
        }
        let Some(program) = container.program else { continue };
        check_syntax(program, report);
        let Some(shell) = &program.shell else { continue };
        let reads_arguments = ["$0", "$1", "$2", "$@", "$*", "${0", "${1", "${@", "${*"]
            .iter()
            .any(|sign| program.text.contains(sign));
        if let Some(line) = shell.further_argument.filter(|_| !reads_arguments) {
            let message =
                format!("`{} -c` runs only the item that follows it, and this one is ignored", shell.name);
            report.add(SPLIT, line, message, "join the items into one script");
        }
        if shell.name == "sh" && container.node.text_at("image").contains("ubuntu") {
            check_bash_only(container, program, report);
        }
    }
}

fn check_syntax(program: &Program, report: &mut Report) {
    match program.script {
        Ok(_) => {}
        // The grammar also rejects a few valid scripts, so shlex must agree before this is an error.
        Err(ParseError::Syntax(offset))
            if shlex::split(&format!("{}\n", program.text)).is_none() && !program.text.contains("<<") =>
        {
            let fix = "close it; `bash -n` checks a script without running it";
            report.add(QUOTE, program.line(offset), "a quote near this line is not closed", fix);
        }
        Err(ParseError::Syntax(offset)) => {
            let fix =
                "check it with `bash -n`; YAML's `>` joins lines, so use `|` or end each command with `;`";
            let message = "the script cannot be parsed near this line, so it is not checked";
            report.add(UNREAD, program.line(offset), message, fix);
        }
        Err(ParseError::TooLarge) => {
            let message = format!(
                "the script is longer than {} KiB or deeper than {MAX_DEPTH} levels, so it is not checked",
                MAX_BYTES >> 10
            );
            report.add(UNREAD, program.line(0), message, "move it to a file in a mounted folder");
        }
    }
}

fn check_bash_only(container: &Container, program: &Program, report: &mut Report) {
    let own = container.commands.iter().filter(|command| std::ptr::eq(command.program, program));
    let commands = own.filter_map(|command| match command.step.name() {
        name @ ("declare" | "source" | "pushd" | "popd" | "shopt") => Some((command.line, name)),
        _ => None,
    });
    let statements =
        program.script.iter().flat_map(|script| &script.statements).flat_map(Statement::descendants);
    let tests = statements.filter(|statement| {
        matches!(statement.kind, Kind::Test) && program.text[statement.span.start..].starts_with("[[")
    });
    if let Some((line, name)) = commands.chain(tests.map(|test| (program.line(test.span.start), "[["))).min()
    {
        let fix = "run the script with /bin/bash";
        report.add(BASH, line, format!("`{name}` needs Bash; this image's /bin/sh does not support it"), fix);
    }
}
