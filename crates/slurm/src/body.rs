//! The converted body of a batch script, and the variables that it needs from the job.

mod analysis;
mod cards;
mod paths;
mod quoted;
mod report;
mod rewrite;

use std::collections::{BTreeMap, HashSet};

use hpurun_job::{Job, Secret};
use hpurun_shell::{ParseError, Script, Statement, Variables, listed, with_here_scripts_quoted};

use self::analysis::{exported, free_variables};
use crate::allocation::Allocation;
use crate::direct::Direct;
use crate::launch::{Place, Ranks};
use crate::notes::Notes;
use crate::script::Context;
use crate::variables::OF_A_STEP;

/// hpurun, or its mpirun, gives these to each of several ranks.
const OF_A_RANK: &str = "RANK WORLD_SIZE LOCAL_RANK LOCAL_WORLD_SIZE MASTER_ADDR MASTER_PORT OMPI_COMM_WORLD_RANK \
    OMPI_COMM_WORLD_SIZE OMPI_COMM_WORLD_LOCAL_RANK OMPI_COMM_WORLD_LOCAL_SIZE SLURM_LAUNCH_NODE_IPADDR";

pub struct Body {
    pub text: String,
    /// Set if the text is only one launch.
    pub direct: Option<Direct>,
    /// The variables that the text reads and does not set.
    pub free: HashSet<String>,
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
    /// Whether hpurun connects the ranks of every launch so far, if there is one.
    connected: Option<bool>,
    /// Whether it now calls a function of the script around it.
    needs_script: bool,
    /// Whether it runs another file in its own shell.
    sources: bool,
    exported: HashSet<String>,
    /// The variables that may hold `cuda` or `nccl`, each with that word.
    cuda_words: BTreeMap<String, String>,
    /// Whether the text itself has `/scratch`, and not only a variable for the node's disk.
    names_scratch: bool,
    /// The top folders of the paths that have been reported.
    unmounted: HashSet<String>,
    /// The variables from which a launcher's numbers are computed.
    in_counts: HashSet<String>,
    /// The variables that the ranks' quoted scripts read and do not set: where, and whether they may be unset.
    read_by_ranks: BTreeMap<String, (usize, bool)>,
}

/// The command that holds a script in quotes.
struct Outer<'a> {
    line: usize,
    /// The line on which the script begins, if its lines are those of the file.
    first_line: Option<usize>,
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
        let requoted = with_here_scripts_quoted(text);
        let text = requoted.as_deref().unwrap_or(text);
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
            connected: None,
            needs_script: false,
            sources: false,
            exported: exported(&script).map(String::from).collect(),
            cuda_words: BTreeMap::new(),
            names_scratch: text.lines().any(|line| !line.starts_with('#') && line.contains("/scratch")),
            unmounted: HashSet::new(),
            in_counts: HashSet::new(),
            read_by_ranks: BTreeMap::new(),
        };
        let place = Place {
            allocation,
            variables: Variables::default(),
            copies: Ranks::Single,
            srun: None,
            visible: None,
            repeated: false,
            background: false,
            piles_up: false,
        };
        let (converted, direct) = rewriter
            .rewrite(&script, &Outer { line: 1, first_line: Some(1), depth: 0, tolerated: false, place });
        rewriter.check_use_of_cards();
        let Rewriter { sources, in_counts, mut read_by_ranks, .. } = rewriter;

        let Ok(result) = Script::parse(&converted) else {
            let fix = "write each launch as a simple command on its own lines";
            notes.error("unreadable", 1, "the converted script cannot be parsed", fix);
            return None;
        };
        let first_use = |name: &str| {
            script.uses.iter().find(|used| used.name == name).map_or(1, |used| line_at(used.span.start))
        };
        let set: HashSet<_> = script.all_statements().flat_map(Statement::defines).collect();
        read_by_ranks.retain(|name, _| {
            !set.contains(name.as_str()) && !listed(OF_A_STEP, name) && !listed(OF_A_RANK, name)
        });
        let mut free = read_by_ranks;
        free.extend(
            free_variables(&result)
                .into_iter()
                .map(|(name, guarded)| (name.into(), (first_use(name), guarded))),
        );
        let has_whole_secret = context.secrets(job).any(|secret| matches!(secret, Secret::Whole(_)));
        for (name, &(line, guarded)) in
            free.iter().filter(|(name, _)| !context.provides(name, allocation, job))
        {
            let fix = match name {
                _ if guarded => continue,
                _ if name.starts_with(char::is_numeric) => "pass the script's arguments after --".into(),
                _ => format!("pass --env {name}=VALUE, or set it in the script"),
            };
            if in_counts.contains(name) && !sources && !has_whole_secret {
                notes.error(
                    "unset-variable",
                    line,
                    format!("${name} is not set in the job, and a launcher needs it as a number"),
                    fix,
                );
            } else {
                let unless = if sources { ", unless a file after `source` sets it" } else { "" };
                notes.warning("unset-variable", line, format!("${name} is not set in the job{unless}"), fix);
            }
        }
        let mut told = HashSet::new();
        for used in script.uses.iter().filter(|used| used.guarded && told.insert(&used.name)) {
            let name = &used.name;
            if context.submission.shell_variables.contains(name) && !context.provides(name, allocation, job) {
                let message =
                    format!("sbatch would pass ${name} on from this shell, but the job does not get it");
                notes.warning(
                    "unset-variable",
                    line_at(used.span.start),
                    message,
                    format!("pass --env {name}"),
                );
            }
        }
        Some(Self { text: converted, direct, free: free.into_keys().collect() })
    }
}
