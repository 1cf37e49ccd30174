//! Rank counts, known now or as shell arithmetic.

use hpurun_shell::{Arg, Piece};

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

impl Ranks {
    /// The number, as shell source.
    pub fn source(&self) -> String {
        match self {
            Self::Single => "1".into(),
            Self::Count(count) => count.to_string(),
            Self::Expression(source) => format!("$(({source}))"),
        }
    }
}

/// Whether a launcher's argument is a number, a known range of numbers, or a word for all cards.
pub fn is_count(arg: &Arg) -> bool {
    let is_digits = |piece: &Piece| match piece {
        Piece::Known(text) => text.bytes().all(|byte| byte.is_ascii_digit()),
        Piece::Unknown { .. } => true,
    };
    match arg.known() {
        Some(text) => {
            ["gpu", "auto"].contains(&text) || text.split([':', '-']).all(|end| end.parse::<u32>().is_ok())
        }
        None => most(arg).pieces.iter().all(is_digits),
    }
}

/// The upper end of a range such as `1:4`.
pub fn most(range: &Arg) -> Arg {
    let start = range.text.trim_start_matches(|c: char| c.is_ascii_digit()).strip_prefix([':', '-']);
    range.after(start.map_or(0, |rest| range.text.len() - rest.len()))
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
    if ["gpu", "auto"].contains(&arg.text.as_str()) {
        return Ranks::Count(allocation.cards_per_node());
    }
    let mut source = most(arg).text;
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
        (only, Ranks::Count(1)) | (Ranks::Count(1) | Ranks::Single, only) => only,
        (left, right) => Ranks::Expression(format!("{} * {}", source(left), source(right))),
    }
}
