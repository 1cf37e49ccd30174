//! Rank counts, known now or as shell arithmetic.

use hpurun_shell::Arg;

use crate::allocation::Allocation;
use crate::slurm_only;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum Ranks {
    /// One process, started without a launcher.
    #[default]
    Single,
    Count(u32),
    /// Shell arithmetic whose value is known only at run time.
    Expression(String),
}

/// The GPUs in `0,2,3`.
pub fn list_length(list: &str) -> Option<u32> {
    list.split(',').try_fold(0, |length: u32, number| number.parse::<u32>().ok().and(length.checked_add(1)))
}

/// The GPUs in deepspeed's `host:0,1@other`.
pub fn included(hosts: &Arg, per_node: u32) -> Ranks {
    if hosts.known().is_none() {
        let commas = format!("$(tr -cd , <<<{} | wc -c)", hosts.source());
        return Ranks::Expression(format!("1 + {commas}"));
    }
    let on_host =
        |host: &str| host.split_once(':').and_then(|(_, list)| list_length(list)).unwrap_or(per_node);
    Ranks::Count(hosts.text.split('@').map(on_host).fold(0, u32::saturating_add))
}

pub fn amount(arg: &Arg, allocation: &Allocation) -> Ranks {
    let mut source = arg.text.clone();
    for start in ["$(nvidia-smi", "$(scontrol"] {
        let command = source.find(start).and_then(|at| Some(at..at + source[at..].find(')')? + 1));
        if let Some((count, command)) =
            command.and_then(|span| Some((slurm_only::count(&source[span.clone()], allocation)?, span)))
        {
            source.replace_range(command, &count.to_string());
        }
    }
    let one_command = arg.pieces.len() == 1 && !source.starts_with("$((");
    let counted = slurm_only::count(&source, allocation).filter(|_| one_command);
    source.parse().ok().or(counted).map_or(Ranks::Expression(source), Ranks::Count)
}

pub fn product(left: Ranks, right: Ranks) -> Ranks {
    let source = |ranks| match ranks {
        Ranks::Single => "1".into(),
        Ranks::Count(count) => u32::to_string(&count),
        Ranks::Expression(source) => source,
    };
    match (left, right) {
        (Ranks::Count(left), Ranks::Count(right)) => Ranks::Count(left.saturating_mul(right)),
        (only, Ranks::Count(1)) => only,
        (left, right) => Ranks::Expression(format!("{} * {}", source(left), source(right))),
    }
}
