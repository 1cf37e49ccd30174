//! The cards: their number, their state, and what hl-smi makes of them.

use std::time::{Duration, Instant};

use crate::gaudi::IDLE_CARD_MIB;
use crate::hl_smi::{Reading, Trouble};
use crate::{Card, Environment, Node, Root};
use hpurun_core::{Error, counted};

use super::{Line, Rule};

const CONTACT_SUPPORT: &str =
    "submit the job again, and if it happens again, tell the site's support which node it was";

/// The error for a container that was given cards and has none.
pub fn unusable_cards(node: &Node, environment: &Environment) -> Option<Error> {
    if !node.cards.is_empty() {
        return None;
    }
    if let Some(complaint) = environment.get("HABANA_RUNTIME_ERROR") {
        return Some(
            Error::usage(format!("the container runtime could not add the cards: {complaint}"))
                .fix(CONTACT_SUPPORT),
        );
    }
    let (name, cards) =
        ["HABANA_VISIBLE_DEVICES", "HABANA_VISIBLE_MODULES"].into_iter().find_map(|name| {
            Some((name, environment.get(name).filter(|cards| !["none", "void"].contains(cards))?))
        })?;
    Some(
        Error::usage(format!("{name}={cards} says that this container has cards, but /dev/accel has none"))
            .fix("run `hpurun check`; to continue without cards, pass --device cpu or --emulate-hpu"),
    )
}

fn label(card: &Card) -> String {
    card.module_id.map_or_else(|| card.device_file.display().to_string(), |id| format!("module {id}"))
}

pub fn card_count(node: &Node, expected: Option<usize>) -> Line {
    let rule = Rule("cards");
    let found = node.cards.len();
    let request =
        format!("put `habana.ai/gaudi: {}` under the container's resources.limits", expected.unwrap_or(1));
    if found == 0 {
        let host = match node.host_cards {
            0 => "and the host has none either, or its driver is not loaded".to_owned(),
            cards => format!("though the host has {cards}"),
        };
        return rule.fail(format!("this container has no Gaudi card, {host}"), request);
    }
    let Some(generation) = node.generation() else {
        let kind = node.cards[0].device_type.as_deref().unwrap_or("an unknown type");
        return match kind {
            "GOYA" => rule.fail("these are Goya cards, which only run inference", request),
            _ => rule.warn(
                format!("{} of {kind}", counted(found, "card")),
                "pass --mode, since hpurun cannot choose one",
            ),
        };
    };
    let modules: Vec<_> = node.cards.iter().filter_map(|card| Some(card.module_id?.to_string())).collect();
    let modules = if modules.is_empty() { String::new() } else { format!(", modules {}", modules.join(",")) };
    let message = format!("{found} x {generation}{modules}");
    match expected {
        Some(expected) if found < expected => {
            rule.fail(format!("{message}, and {expected} were expected"), request)
        }
        Some(expected) if found > expected => {
            rule.warn(format!("{message}, and only {expected} were expected"), request)
        }
        _ => rule.pass(message),
    }
}

/// The node, once no card is resetting or `timeout` has passed. A card resets itself after each process.
pub fn wait_for_cards(root: &Root, timeout: Duration) -> Node {
    let is_resetting = |card: &&Card| {
        let status = card.status.as_deref().unwrap_or_default().to_lowercase();
        status.starts_with("in reset") || status == "in device creation"
    };
    let (started, mut node) = (Instant::now(), Node::probe(root));
    if let Some(card) = node.cards.iter().find(is_resetting).filter(|_| !timeout.is_zero()) {
        tracing::info!("waiting up to {} s for {} to finish its reset", timeout.as_secs(), label(card));
    }
    while node.cards.iter().any(|card| is_resetting(&card)) && started.elapsed() < timeout {
        std::thread::sleep(Duration::from_millis(250));
        node = Node::probe(root);
    }
    node
}

pub(super) fn status(node: &Node) -> Line {
    let rule = Rule("card-status");
    if let Some(card) = node.cards.iter().find(|card| !card.accessible) {
        let fix = "run the container as root, or as a member of that file's group";
        return rule.fail(format!("this user may not open {}", card.device_file.display()), fix);
    }
    let not_ready: Vec<_> = (node.cards.iter())
        .filter_map(|card| Some((card, card.status.as_deref()?)))
        .filter(|(_, status)| !status.eq_ignore_ascii_case("operational"))
        .collect();
    let statuses = not_ready.iter().map(|(card, status)| format!("{}: {status}", label(card)));
    let message = statuses.collect::<Vec<_>>().join("; ");
    if !not_ready.is_empty() {
        let resets = |status: &str| status.eq_ignore_ascii_case("in reset after device release");
        return if not_ready.iter().all(|(_, status)| resets(status)) {
            rule.warn(message, "wait a few seconds: a card resets itself after each process")
        } else {
            rule.fail(message, CONTACT_SUPPORT)
        };
    }
    if node.cards.iter().all(|card| card.status.is_none()) {
        return rule.skip("the driver shows no status", "look at `hl-smi`");
    }
    rule.pass("operational")
}

pub fn hl_smi(node: &Node, answer: Result<Vec<Reading>, Trouble>) -> Line {
    let rule = Rule("hl-smi");
    let mut readings = match answer {
        Ok(readings) => readings,
        Err(Trouble::Absent) => {
            let fix = "use an image built on Intel's Gaudi image";
            return rule.warn("hl-smi is not on PATH, so busy cards would go unnoticed", fix);
        }
        Err(Trouble::Hung(limit)) => {
            let message = format!("hl-smi gave no answer in {} s: the driver may be stuck", limit.as_secs());
            return rule.fail(message, CONTACT_SUPPORT);
        }
        Err(Trouble::Complained(complaint)) if complaint.contains("Log initialization failed") => {
            return rule.fail(format!("hl-smi said: {complaint}"), "set HABANA_LOGS to a writable folder");
        }
        Err(Trouble::Complained(complaint)) => {
            return rule.fail(format!("hl-smi said: {complaint}"), CONTACT_SUPPORT);
        }
    };
    readings.retain(|reading| {
        node.cards.iter().any(|card| card.module_id.is_none_or(|id| id == reading.module_id))
    });
    if readings.len() < node.cards.len() {
        let unseen = node
            .cards
            .iter()
            .filter(|card| readings.iter().all(|reading| Some(reading.module_id) != card.module_id));
        let unseen = unseen.map(label).collect::<Vec<_>>().join(", ");
        let message =
            format!("hl-smi shows {} of {} cards; missing: {unseen}", readings.len(), node.cards.len());
        return rule.fail(message, CONTACT_SUPPORT);
    }
    let busy: Vec<_> = (readings.iter().filter(|reading| reading.used_mib > IDLE_CARD_MIB))
        .map(|reading| format!("module {} is busy, with {} MiB in use", reading.module_id, reading.used_mib))
        .collect();
    match (readings.first(), busy.is_empty()) {
        (None, _) => rule.fail("hl-smi shows none of this container's cards", CONTACT_SUPPORT),
        (Some(first), true) => {
            rule.pass(format!("{} x {}, {} MiB each, idle", readings.len(), first.name, first.total_mib))
        }
        (Some(_), false) => {
            rule.fail(busy.join("; "), "stop the process that uses it: only one process can use a card")
        }
    }
}
