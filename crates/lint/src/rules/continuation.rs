//! Backslashes and comments that do not mean what they look like in the manifest.

use hpurun_shell::{Script, in_spans};

use crate::program::Program;
use crate::report::{Report, rules};
use crate::workload::{Container, Workload};

rules! {
    COMMENT: Error "comment-after-continuation" "A comment after or between continued lines ends the command early or is passed as arguments";
    BROKEN: Error "broken-continuation" "A `\\` does not join its line to the next, or is missing before a line of options";
    FOLDED: Error "folded-comment" "YAML joins the next lines to a shell comment, so they never run";
}

const MOVE_COMMENT: &str = "move the comment above the command, or delete it";

pub fn check(workload: &Workload, report: &mut Report) {
    for container in workload.containers() {
        let Some(program) = container.program.filter(|program| program.shell.is_some()) else { continue };
        let Ok(script) = &program.script else { continue };
        check_backslashes(program, script, report);
        check_comments(program, script, report);
        check_commands(container, program, script, report);
    }
}

/// A backslash that seems to end a line, but is followed by a space, which it then escapes.
fn check_backslashes(program: &Program, script: &Script, report: &mut Report) {
    let text = &program.text;
    for (offset, _) in text.match_indices('\\') {
        let after = &text[offset + 1..];
        let rest = after.trim_start_matches([' ', '\t']);
        let line = program.line(offset);
        if rest.len() == after.len()
            || text[..offset].ends_with('\\')
            || in_spans(&script.quoted, offset)
            || in_spans(&script.comments, offset)
        {
            continue;
        }
        if rest.starts_with('#') {
            let message =
                "a comment follows the `\\`, so the line is not continued and extra arguments are passed";
            report.add(COMMENT, line, message, MOVE_COMMENT);
        } else if rest.starts_with('\n') && !rest[1..].starts_with('\n') && !rest.trim().is_empty() {
            let fix = "remove the spaces after it";
            report.add(BROKEN, line, "a space follows the `\\`, so the line is not continued", fix);
        } else if !rest.starts_with('\n') && program.line(text.len() - rest.len()) > line {
            let message = "YAML joins this line to the next with a space, which the `\\` then makes part of the next word";
            report.add(BROKEN, line, message, "start the script with `|`, or indent the next line further");
        }
    }
}

fn check_comments(program: &Program, script: &Script, report: &mut Report) {
    for comment in &script.comments {
        let line = program.line(comment.start);
        if let Some(start) =
            program.line_starts(comment.clone()).find(|start| !program.text[*start..].starts_with('#'))
        {
            let message =
                format!("YAML joins line {} to this comment, so it never runs", program.line(start));
            let fix = "start the script with `|`, or leave an empty line after the comment";
            report.add(FOLDED, line, message, fix);
        }
    }
}

fn check_commands(container: &Container, program: &Program, script: &Script, report: &mut Report) {
    let mut after_stray = false;
    for command in &container.commands {
        let stray = command.step.command.literal(0).filter(|name| name.starts_with('-'));
        if let Some(option) = stray.filter(|_| !after_stray) {
            let start = command.step.statement.span.start;
            let before = program.text[..start].trim_end();
            let comment = script.comments.binary_search_by_key(&before.len(), |comment| {
                program.text[..comment.end.min(program.text.len())].trim_end().len()
            });
            match comment.map(|index| script.comments[index].start) {
                // `check_backslashes` has reported these.
                Ok(comment) if program.text[..comment].trim_end_matches([' ', '\t']).ends_with('\\') => {}
                Err(_) if before.ends_with('\\') && !program.text[before.len()..].starts_with('\n') => {}
                Ok(comment) => {
                    let message = format!(
                        "this comment ends the command, so `{option}` on line {} is run as a program",
                        command.line
                    );
                    report.add(COMMENT, program.line(comment), message, MOVE_COMMENT);
                }
                Err(_) => {
                    let fix = "end the line before it with `\\`, and leave no empty line or `;` between them";
                    let message =
                        format!("`{option}` is run as a program, because the command before it has ended");
                    report.add(BROKEN, command.line, message, fix);
                }
            }
        }
        after_stray = stray.is_some();
        // In a quoted command that is split later, `#` starts no comment.
        if matches!(command.step.name(), "echo" | "printf" | "eval") {
            continue;
        }
        for pair in command.step.args.windows(2) {
            if pair[0].word != pair[1].word || !program.text[pair[1].word.clone()].starts_with('$') {
                continue;
            }
            if pair[1].text == "\\" && !command.step.args.iter().any(|arg| arg.text.starts_with('#')) {
                let variable = &program.text[pair[1].word.clone()];
                let message =
                    format!("a `\\` in {variable} is followed by a space, so it is passed as an argument");
                let fix = "inside the quotes, remove each `\\` and any comment after it";
                report.add(BROKEN, command.line, message, fix);
                break;
            }
            if pair[1].text.starts_with('#') {
                let line =
                    program.text.find(&pair[1].text).map_or(command.line, |offset| program.line(offset));
                let message = format!(
                    "`#` does not start a comment inside quotes, so `{}` and the words after it are passed as arguments",
                    pair[1].text
                );
                report.add(COMMENT, line, message, "move the comment out of the quotes, or delete it");
                break;
            }
        }
    }
}
