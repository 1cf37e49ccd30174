//! The converted body of a batch script, and the variables that it needs from the job.

mod analysis;
mod report;
mod rewrite;

use std::collections::BTreeMap;

use hpurun_job::Job;
use hpurun_shell::{ParseError, Script, Variables};

use self::analysis::free_variables;
use crate::allocation::Allocation;
use crate::direct::Direct;
use crate::launch::{Place, Ranks};
use crate::notes::Notes;
use crate::script::Context;

pub struct Body {
    pub text: String,
    /// Set if the text is only one launch.
    pub direct: Option<Direct>,
    /// The variables that the text reads and does not set, with a line that reads each.
    pub free: BTreeMap<String, usize>,
    /// The first line that stays shell and runs a program.
    first_kept: Option<usize>,
}

struct Rewriter<'a, 'n> {
    context: &'a Context<'a>,
    allocation: &'a Allocation,
    variables: Variables,
    notes: &'a mut Notes<'n>,
    /// The most ranks of any launch, with its line. An unknown count is taken to use every card.
    max_ranks: Option<(u32, usize)>,
    /// The ranks of the launches so far that run in the background.
    in_background: u32,
    first_kept: Option<usize>,
}

/// The command that holds a script in quotes. The body itself has no line.
struct Outer<'a> {
    line: Option<usize>,
    depth: usize,
    tolerated: bool,
    place: Place<'a>,
}

impl Body {
    pub fn convert(
        text: &str,
        context: &Context,
        allocation: &Allocation,
        job: &Job,
        notes: &mut Notes,
    ) -> Option<Self> {
        let line_at =
            |offset: usize| 1 + text.as_bytes()[..offset].iter().filter(|byte| **byte == b'\n').count();
        let script = match Script::parse(text) {
            Ok(script) => script,
            Err(error) => {
                let (line, message) = match error {
                    ParseError::Syntax(offset) => {
                        (line_at(offset), "the script cannot be parsed near this line")
                    }
                    ParseError::TooLarge => (1, "the script is too long or too deeply nested"),
                };
                let fix = "check it with `bash -n`; if that passes, move this part to a separate file";
                notes.error("unreadable", line, message, fix);
                return None;
            }
        };
        if script.statements.is_empty() {
            let fix = "pass the script that you would give to sbatch";
            notes.error("no-launch", 1, "the file has no commands", fix);
            return None;
        }
        let variables = context.known_variables(allocation, job);
        let mut rewriter = Rewriter {
            context,
            allocation,
            variables,
            notes,
            max_ranks: None,
            in_background: 0,
            first_kept: None,
        };
        let place = Place {
            allocation,
            variables: Variables::default(),
            copies: Ranks::Single,
            visible: None,
            repeated: false,
            background: false,
        };
        let (converted, direct) =
            rewriter.rewrite(&script, &Outer { line: None, depth: 0, tolerated: false, place });
        rewriter.check_use_of_cards();
        let first_kept = rewriter.first_kept;

        let Ok(result) = Script::parse(&converted) else {
            let fix = "write each launch as a simple command on its own lines";
            notes.error("unreadable", 1, "the converted script cannot be parsed", fix);
            return None;
        };
        let first_use = |name: &str| {
            script.uses.iter().find(|used| used.name == name).map_or(1, |used| line_at(used.span.start))
        };
        let free =
            free_variables(&result).into_keys().map(|name| (name.to_owned(), first_use(name))).collect();
        let body = Self { text: converted, direct, free, first_kept };
        for (name, guarded) in free_variables(&result) {
            if !guarded && !context.provides(name, allocation, job) {
                let fix = if name.starts_with(char::is_numeric) {
                    "pass the script's arguments after --".into()
                } else {
                    format!("pass --env {name}=VALUE, or set it in the script")
                };
                let message = format!("${name} is not set in the job");
                notes.warning("unset-variable", body.free[name], message, fix);
            }
        }
        Some(body)
    }

    /// Says where the parts that stay shell will run.
    pub fn explain_script(&self, allocation: &Allocation, notes: &mut Notes) {
        if let Some(line) = self.first_kept.filter(|_| allocation.pods > 1) {
            let message = "this command, like all except the launch commands, runs on the MPIJob's launcher, which has no cards and a separate /scratch";
            let fix =
                "put `srun` before commands that must run on the workers, and keep shared files on a volume";
            notes.note("on-launcher", line, message, fix);
        }
    }
}
