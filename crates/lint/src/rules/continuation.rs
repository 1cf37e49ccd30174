//! Backslashes and comments that do not mean what they look like in the manifest.

use hpurun_shell::Script;

use crate::program::Program;
use crate::report::{Report, rules};
use crate::workload::Workload;

rules! {
    COMMENT: Error "comment-after-continuation" "A comment after or between continued lines ends the command early or is passed as arguments";
    BROKEN: Error "broken-continuation" "A `\\` does not join its line to the next, or is missing before a line of options";
    FOLDED: Error "folded-comment" "YAML joins the next lines to a shell comment, so they never run";
}

pub fn check(workload: &Workload, report: &mut Report) {
    let programs =
        workload.containers().flat_map(|container| container.program).flat_map(Program::with_nested);
    for program in programs.filter(|program| program.shell.is_some()) {
        let Ok(script) = &program.script else { continue };
        for slip in script.slips(&program.steps()) {
            let rule = if slip.by_comment { COMMENT } else { BROKEN };
            report.add(rule, program.line(slip.offset), slip.message, slip.fix);
        }
        check_folding(program, script, report);
    }
}

/// The slips that YAML makes, by joining lines.
fn check_folding(program: &Program, script: &Script, report: &mut Report) {
    for (offset, next) in script.escaped_blanks() {
        let line = program.line(offset);
        if !script.text[next..].starts_with(['\n', '#']) && program.line(next) > line {
            let message = "YAML joins this line to the next with a space, which the `\\` then makes part of the next word";
            report.add(BROKEN, line, message, "start the script with `|`, or indent the next line further");
        }
    }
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
