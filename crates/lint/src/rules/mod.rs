//! One file a rule or family of rules, each with its list `RULES` and its `check`.

mod continuation;
mod document;
mod exit_status;
mod fields;
mod idle_time;
mod limits;
mod mode;
mod mounts;
mod mpi_job;
mod mpirun;
mod names;
mod placeholder;
mod ranks;
mod release;
mod resources;
pub mod secrets;
mod shell;
mod sshd;
mod training_memory;
mod variables;

use hpurun_job::Site;

use crate::report::{Report, Rule};
use crate::workload::Workload;
use crate::yaml::Stream;

type Family = (&'static [&'static Rule], fn(&Workload, &mut Report));

const FAMILIES: [Family; 19] = [
    (fields::RULES, fields::check),
    (names::RULES, names::check),
    (placeholder::RULES, placeholder::check),
    (secrets::RULES, secrets::check),
    (mounts::RULES, mounts::check),
    (resources::RULES, resources::check),
    (training_memory::RULES, training_memory::check),
    (limits::RULES, limits::check),
    (mpi_job::RULES, mpi_job::check),
    (sshd::RULES, sshd::check),
    (ranks::RULES, ranks::check),
    (mpirun::RULES, mpirun::check),
    (shell::RULES, shell::check),
    (continuation::RULES, continuation::check),
    (variables::RULES, variables::check),
    (exit_status::RULES, exit_status::check),
    (idle_time::RULES, idle_time::check),
    (release::RULES, release::check),
    (mode::RULES, mode::check),
];

/// Every rule, from the form of the file to the meaning of its scripts.
pub fn all() -> impl Iterator<Item = &'static Rule> {
    document::RULES.iter().chain(FAMILIES.iter().flat_map(|(rules, _)| *rules)).copied()
}

pub fn check(stream: &Stream, file: &str, site: &Site, report: &mut Report) {
    for (kind, root, comments) in document::workloads(stream, file, report) {
        let programs = kind.programs(root, file);
        let workload = Workload::new(kind, root, &programs, site, comments);
        FAMILIES.iter().for_each(|(_, check)| check(&workload, report));
    }
}
