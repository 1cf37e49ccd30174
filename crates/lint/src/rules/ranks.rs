//! Ranks against slots against cards.

use hpurun_request::Request;
use hpurun_shell::{Arg, Call, Tool};

use crate::activity::{Activity, started};
use crate::command::Command;
use crate::launch::Launch;
use crate::report::{Report, rules};
use crate::workload::{Kind, Role, Workload};
use hpurun_core::counted;

rules! {
    TOO_MANY: Error "too-many-ranks" "More ranks are started than there are slots or cards";
    IDLE: Warning "idle-cards" "Fewer ranks are started than cards are held";
    SLOTS: Warning "slots-mismatch" "`slotsPerWorker` differs from the cards of a worker";
}

const PLACEMENT_VARIABLES: [&str; 3] = [
    "OMPI_MCA_rmaps_base_oversubscribe",
    "PRTE_MCA_rmaps_default_mapping_policy",
    "OMPI_MCA_orte_default_hostfile",
];

struct Room {
    nodes: u32,
    /// On each node, in an MPIJob.
    slots: Option<u32>,
    /// On each node.
    cards: u32,
}

pub fn check(workload: &Workload, report: &mut Report) {
    let Some((driver, host)) = workload.driver().zip(workload.host()) else { return };
    let root = workload.root;
    let room = Room {
        nodes: host.replicas.saturating_add(u32::from(root.is_true("spec.runLauncherAsWorker"))),
        slots: (host.role == Role::Worker).then(|| root.count_at("spec.slotsPerWorker").unwrap_or(1)),
        cards: host.cards,
    };
    if room.nodes == 0 || workload.kind == Kind::MpiJob && host.role != Role::Worker {
        return;
    }
    let cards = room.cards.saturating_mul(room.nodes);
    let mut launches = Vec::new();
    let mut overfull = false;
    // Intel MPI and MPICH put any number of ranks on a slot, and so does Open MPI when a variable tells it to.
    let oversubscribes = matches!(root.text_at("spec.mpiImplementation"), "Intel" | "MPICH")
        || driver
            .containers
            .iter()
            .any(|container| PLACEMENT_VARIABLES.iter().any(|name| container.sets(name)));
    let last_program = driver.commands().filter(|command| command.activity >= Activity::Setup).last();
    for command in driver.commands() {
        let ranks = count(command, &room);
        // hpurun says itself whether its command takes cards, and the last program is what they are held for.
        let trains = command.activity >= Activity::Parallel
            || command.call(Tool::Hpurun).is_some()
            || last_program.is_some_and(|last| std::ptr::eq(last, command));
        if let Some((asked, slots)) = slots_asked(command, &room, oversubscribes).zip(room.slots)
            && asked > slots.saturating_mul(room.nodes)
        {
            let message = format!(
                "{asked} ranks are asked of {} with {} each",
                counted(room.nodes, "worker"),
                counted(slots, "slot")
            );
            let fix = "make the ranks equal to `replicas` times `slotsPerWorker`, and the slots equal to a worker's cards";
            report.add(TOO_MANY, command.line, message, fix);
            overfull = true;
        } else if let Some(ranks) = ranks.filter(|ranks| trains && cards > 0 && *ranks > cards) {
            let message = format!(
                "{ranks} ranks are started on {}, and each rank needs its own",
                counted(cards, "card")
            );
            let launch = command.call(Tool::Hpurun).and_then(|call| Launch::of(&call, room.nodes));
            let fix = match launch.and_then(|launch| ranks_of(launch.program)) {
                Some(2..) => {
                    "hpurun starts the ranks, so give it the script without the other launcher".into()
                }
                _ => format!("start {}, or ask for more cards", counted(cards, "rank")),
            };
            // NVIDIA's cards can be shared.
            if host.has_gaudi {
                report.add(TOO_MANY, command.line, message, fix);
                overfull = true;
            }
        }
        if command.activity >= Activity::Script || ranks.is_some() && trains {
            launches.push((ranks.filter(|_| trains), command.line));
        }
    }
    let known: Option<Vec<_>> = launches.iter().map(|(ranks, line)| Some(((*ranks)?, *line))).collect();
    let most = known.and_then(|all| all.into_iter().max());
    match (most, room.slots) {
        _ if overfull => {}
        (Some((ranks, line)), _) if ranks < cards => {
            let message =
                format!("{} will use only part of the {cards} cards that are held", counted(ranks, "rank"));
            let fix = format!("start {cards} ranks, with one slot for each card, or ask for fewer cards");
            report.add(IDLE, line, message, fix);
        }
        // One slot suits a launcher that is started once on each node.
        (_, Some(slots)) if room.cards > 0 && slots != room.cards && !(slots == 1 && most.is_some()) => {
            let message =
                format!("a worker has {} and {}", counted(slots, "slot"), counted(room.cards, "card"));
            let fix = format!("write `slotsPerWorker: {}`", room.cards);
            report.add(SLOTS, root.line_at("spec.slotsPerWorker"), message, fix);
        }
        _ => {}
    }
}

/// The processes that a command wants of the operator's hostfile.
fn slots_asked(command: &Command, room: &Room, oversubscribes: bool) -> Option<u32> {
    let call = command.launch()?;
    let own_hosts = call.has(&["oversubscribe", "use-hwthread-cpus", "H", "host", "hosts"])
        || call
            .value(&["hostfile", "machinefile", "f"])
            .is_some_and(|file| file.text != "/etc/mpi/hostfile" && !file.text.contains("default_hostfile"))
        || call.values().any(|value| value.text.to_lowercase().contains("oversubscribe"));
    match call.tool {
        Tool::Mpirun if !own_hosts && !oversubscribes => call.total()?.count(),
        Tool::Hpurun => Launch::of(&call, room.nodes)?.ranks,
        _ => None,
    }
}

/// The ranks that a command starts on cards, if the text decides it.
fn count(command: &Command, room: &Room) -> Option<u32> {
    let call = command.launch()?;
    match call.tool {
        Tool::Mpirun => {
            let placed = call.values().any(|value| value.text.starts_with("ppr:"));
            let per_node = call.per_node();
            let copies = match (call.total(), &per_node) {
                (Some(ranks), _) => ranks.count()?,
                (None, Some(ranks)) => ranks.count()?.checked_mul(room.nodes)?,
                (None, None) => room.slots.filter(|_| !placed)?.checked_mul(room.nodes)?,
            };
            let each = |call: Option<Call>| match call? {
                // A program that is started once on each node may start the node's ranks itself.
                Call { tool: Tool::Python, .. } => (copies > room.nodes || per_node.is_none()).then_some(1),
                launcher => local_ranks(&launcher),
            };
            let programs = command.inner.iter().filter(|inner| inner.activity >= Activity::Setup);
            let in_quotes: Option<Vec<_>> = programs.map(|inner| each(inner.launch())).collect();
            copies.checked_mul(in_quotes?.into_iter().max().or_else(|| each(Call::of(started(call.rest))))?)
        }
        Tool::Hpurun => {
            let Launch { request, ranks, program } = Launch::of(&call, room.nodes)?;
            // A script that is given no count may be meant to start its own ranks.
            let is_one = matches!(request, Request::Train(_) | Request::Validate(_)) && room.slots.is_none();
            ranks.or(is_one.then_some(1)).filter(|_| !request.avoids_cards())?.checked_mul(ranks_of(program)?)
        }
        _ if room.slots.is_none() => local_ranks(&call),
        _ => None,
    }
}

fn local_ranks(call: &Call) -> Option<u32> {
    match call.tool {
        Tool::GaudiSpawn if call.has(&["hostfile"]) => None,
        Tool::Torchrun | Tool::TorchLaunch | Tool::GaudiSpawn => {
            call.per_node().as_ref().map_or(Some(1), Arg::count)
        }
        Tool::Accelerate
            if call.nodes().is_none_or(|nodes| nodes.count() == Some(1)) && !call.has(&["config-file"]) =>
        {
            call.total()?.count()
        }
        Tool::Deepspeed => call.per_node()?.count(),
        _ => None,
    }
}

/// The ranks that each copy of a program makes: one, unless it is a launcher itself.
fn ranks_of(program: &[Arg]) -> Option<u32> {
    match Call::of(started(program)) {
        Some(call) if call.tool == Tool::Mpirun => call.total()?.count(),
        Some(call) if call.tool.is_launcher() => local_ranks(&call),
        _ => Some(1),
    }
}
