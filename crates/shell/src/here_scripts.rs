//! A shell that reads its commands from a here-document is read as if it got them after `-c`.

use crate::arg::Arg;
use crate::call::{Call, Tool};
use crate::expand::Variables;
use crate::syntax::{HereDocument, Script};

/// The text with each `bash <<END` written as `bash -c "..."`, and with every line still at its number.
pub fn with_here_scripts_quoted(text: &str) -> Option<String> {
    let script = text.contains("<<").then(|| Script::parse(text).ok())??;
    let steps = script.steps(Variables::default(), &[]);
    let (mut result, mut from) = (String::new(), 0);
    for step in steps.iter().filter(|step| !step.context.substituted && runs_its_input(&step.args)) {
        let Some(document) = step.command.input.as_ref().filter(|it| it.operator.start >= from) else {
            continue;
        };
        let after = &script.text[document.operator.end..document.body.start];
        let rest_of_line = after.lines().next().unwrap_or_default();
        if after.matches('\n').count() == 1 {
            let quoted = quoted(document, &script.text);
            result.extend([&script.text[from..document.operator.start], " -c ", &quoted, rest_of_line]);
            from = document.end;
        }
    }
    (from > 0).then(|| result + text.get(from..).unwrap_or_default())
}

/// srun gives its input to every task, and mpirun only to the first.
fn runs_its_input(args: &[Arg]) -> bool {
    let call = Call::of(args);
    let call = call.and_then(|call| if call.tool == Tool::Srun { Call::of(call.rest) } else { Some(call) });
    call.is_some_and(|call| call.tool == Tool::Shell && call.rest.is_empty() && !call.has(&["c"]))
}

fn quoted(document: &HereDocument, text: &str) -> String {
    let operator = &text[document.operator.clone()];
    let body = &text[document.body.clone()];
    let quoted = if operator.contains(['\'', '"', '\\']) {
        format!("'\n{}'", body.replace('\'', r"'\''"))
    } else {
        let (mut escaped, mut from) = (String::new(), document.body.start);
        for span in &document.expansions {
            escaped.extend([&in_double_quotes(&text[from..span.start]), &text[span.clone()]]);
            from = span.end;
        }
        format!("\"\n{escaped}{}\"", in_double_quotes(&text[from..document.body.end]))
    };
    match operator.starts_with("<<-") {
        true => quoted.split_inclusive('\n').map(|line| line.trim_start_matches('\t')).collect(),
        false => quoted,
    }
}

/// A here-document has the same escapes, apart from `\"`.
fn in_double_quotes(text: &str) -> String {
    let (mut result, mut is_escaped) = (String::new(), false);
    for next in text.chars() {
        if next == '"' {
            result += if is_escaped { r"\\" } else { r"\" };
        }
        result.push(next);
        is_escaped = next == '\\' && !is_escaped;
    }
    result
}
