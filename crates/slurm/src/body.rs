//! The converted body of a batch script, and the variables that it needs from the job.

mod report;
mod rewrite;
mod survey;

use std::collections::BTreeMap;

use hpurun_job::Job;
use hpurun_shell::{Script, Unreadable, Variables};

use self::survey::free_variables;
use crate::allocation::Allocation;
use crate::direct::Direct;
use crate::launch::{Place, Ranks};
use crate::notes::Notes;
use crate::script::Surroundings;

pub struct Body {
    pub text: String,
    /// Set if the text comes to no more than one launch.
    pub direct: Option<Direct>,
    /// The variables that the text reads and does not set, with a line that reads each.
    pub free: BTreeMap<String, usize>,
    /// The first line that stays shell and runs a program.
    first_kept: Option<usize>,
}

struct Rewriter<'a, 'n> {
    surroundings: &'a Surroundings<'a>,
    allocation: &'a Allocation,
    variables: Variables,
    notes: &'a mut Notes<'n>,
    /// The most ranks of any launch, with its line. An unknown count is taken to use every card.
    widest: Option<(u32, usize)>,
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
        surroundings: &Surroundings,
        allocation: &Allocation,
        job: &Job,
        notes: &mut Notes,
    ) -> Option<Self> {
        let line_at =
            |offset: usize| 1 + text.as_bytes()[..offset].iter().filter(|byte| **byte == b'\n').count();
        let script = match Script::parse(text) {
            Ok(script) => script,
            Err(unreadable) => {
                let (line, message) = match unreadable {
                    Unreadable::Syntax(offset) => {
                        (line_at(offset), "the script does not parse from about here")
                    }
                    Unreadable::TooLarge => (1, "the script is nested too deeply"),
                };
                notes.error(
                    "unreadable",
                    line,
                    message,
                    "check it with `bash -n`; if that passes, move this part to a file of its own",
                );
                return None;
            }
        };
        if script.statements.is_empty() {
            notes.error(
                "no-launch",
                1,
                "the file has no commands",
                "name the script that you would give to sbatch",
            );
            return None;
        }
        let variables = surroundings.known_variables(allocation, job);
        let mut rewriter = Rewriter {
            surroundings,
            allocation,
            variables,
            notes,
            widest: None,
            in_background: 0,
            first_kept: None,
        };
        let place = Place {
            allocation,
            variables: Variables::default(),
            copies: Ranks::Alone,
            visible: None,
            repeated: false,
            background: false,
        };
        let (converted, direct) =
            rewriter.rewrite(&script, &Outer { line: None, depth: 0, tolerated: false, place });
        rewriter.check_use_of_cards();
        let first_kept = rewriter.first_kept;

        let Ok(result) = Script::parse(&converted) else {
            notes.error(
                "unreadable",
                1,
                "the converted script does not parse",
                "write each launch as a plain command on lines of its own",
            );
            return None;
        };
        let first_use = |name: &str| {
            script.uses.iter().find(|used| used.name == name).map_or(1, |used| line_at(used.span.start))
        };
        let free =
            free_variables(&result).into_keys().map(|name| (name.to_owned(), first_use(name))).collect();
        let body = Self { text: converted, direct, free, first_kept };
        for (name, guarded) in free_variables(&result) {
            if !guarded && !surroundings.provides(name, allocation, job) {
                let fix = if name.starts_with(char::is_numeric) {
                    "give the script's arguments after --".into()
                } else {
                    format!("pass --env {name}=VALUE, or set it in the script")
                };
                notes.warning(
                    "unset-variable",
                    body.free[name],
                    format!("nothing sets ${name} in the job"),
                    fix,
                );
            }
        }
        Some(body)
    }

    /// Says where the parts that stay shell will run.
    pub fn explain_script(&self, allocation: &Allocation, notes: &mut Notes) {
        if let Some(line) = self.first_kept.filter(|_| allocation.pods > 1) {
            let message = "this and all else but the launches runs on the MPIJob's launcher, which has no cards and its own /scratch";
            notes.note(
                "on-launcher",
                line,
                message,
                "put `srun` before what must run on the workers, and keep shared files on a volume",
            );
        }
    }
}
