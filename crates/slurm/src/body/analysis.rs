//! Facts about the whole script that are needed to convert a single command.

use std::collections::{BTreeMap, HashSet};

use hpurun_shell::{Join, Kind, Script, Span, Statement};

/// Each variable that is read and never set, and whether the script expects that.
pub fn free_variables(script: &Script) -> BTreeMap<&str, bool> {
    let mut set = HashSet::new();
    for statement in script.all_statements() {
        set.extend(statement.defines());
        // A function's arguments are not the script's.
        if matches!(statement.kind, Kind::Function { .. }) {
            set.extend(["1", "2", "3", "4", "5", "6", "7", "8", "9"]);
        }
    }
    let mut free = BTreeMap::new();
    let is_slurms = |name: &str| name.starts_with("SLURM") || name == "CUDA_VISIBLE_DEVICES";
    for used in script.uses.iter().filter(|used| !set.contains(used.name.as_str()) || is_slurms(&used.name)) {
        *free.entry(used.name.as_str()).or_default() |= used.guarded || set.contains(used.name.as_str());
    }
    free
}

pub fn exported(script: &Script) -> impl Iterator<Item = &str> {
    let commands = script.all_statements().filter_map(Statement::command);
    commands.filter(|command| command.declares).flat_map(|command| {
        let bare = (1..command.words.len()).filter_map(|index| command.literal(index));
        command.defines().into_iter().chain(bare)
    })
}

/// The variables that the script sets and never exports.
pub fn unexported(script: &Script) -> HashSet<&str> {
    let mut names: HashSet<_> = script.all_statements().flat_map(Statement::defines).collect();
    exported(script).for_each(|name| _ = names.remove(name));
    names
}

/// The start of each statement whose failure the script handles, with a condition or with more than a message.
pub fn tolerated(script: &Script) -> HashSet<usize> {
    let mut handled: Vec<&Statement> = Vec::new();
    for statement in script.statements.iter().flat_map(Statement::descendants) {
        match &statement.kind {
            Kind::Choice { conditions, .. } | Kind::Loop { conditions, .. } => handled.extend(conditions),
            Kind::List(members) => {
                let remarks = |member: &Statement| {
                    let mut commands = member.descendants().into_iter().filter_map(Statement::command);
                    commands.all(|command| matches!(command.literal(0), Some("echo" | "printf")))
                        && !matches!(member.kind, Kind::Test)
                };
                let fallback =
                    members.iter().rposition(|(join, member)| *join == Join::Or && !remarks(member));
                handled.extend(members[..fallback.unwrap_or(0)].iter().map(|(_, member)| member));
            }
            _ => {}
        }
    }
    handled.into_iter().flat_map(Statement::descendants).map(|statement| statement.span.start).collect()
}

pub fn pipelines(script: &Script) -> BTreeMap<usize, Span> {
    script
        .all_statements()
        .filter(|statement| matches!(statement.kind, Kind::Pipeline(_)))
        .map(|pipeline| (pipeline.span.start, pipeline.span.clone()))
        .collect()
}
