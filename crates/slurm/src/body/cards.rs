//! Whether the launches fit the job's cards.

use hpurun_shell::{Context, Step};

use super::Rewriter;
use crate::allocation::Allocation;
use crate::launch::{Place, list_length};

/// Keeps the search of a very long loop from taking quadratic time.
const MAX_STEPS_TO_WAIT: usize = 100;

/// Whether the first of these steps runs in the background, and may be started again before it has ended.
pub fn piles_up(steps: &[Step]) -> bool {
    let Context { background, block, .. } = steps[0].context;
    let is_wait = |step: &Step| step.context.block == block && step.name() == "wait";
    background && block.is_some() && !steps.iter().take(MAX_STEPS_TO_WAIT).any(is_wait)
}

impl Rewriter<'_, '_> {
    pub(super) fn take_cards(&mut self, ranks: u32, place: &Place, line: usize) {
        let Allocation { cards, pods, .. } = *self.allocation;
        let piles_up = place.piles_up;
        let at_once = if piles_up { cards.max(ranks) } else { ranks.saturating_add(self.in_background) };
        if place.background {
            self.in_background = at_once;
        }
        self.max_ranks = self.max_ranks.max(Some((at_once, line)));
        let message = if at_once > ranks && (pods > 1 || ranks > 1) {
            "launches that run at the same time all start on the job's first cards".into()
        } else if cards > 0 && self.for_gaudi() && (piles_up || at_once > cards.max(ranks)) {
            let cards = hpurun_core::counted(cards, "card");
            format!("the job has {cards}, and a launch fails if earlier ones are still using all of them")
        } else {
            return;
        };
        let fix = "processes cannot share a card: run them one after the other, or submit them with --array";
        self.notes.warning("not-translated", line, message, fix);
    }

    /// If this step sets `CUDA_VISIBLE_DEVICES`: to how many GPUs, where that is known.
    pub(super) fn chosen_gpus(&mut self, step: &Step, line: usize) -> Option<Option<u32>> {
        let (_, value) = step.assigned.iter().rfind(|(name, _)| *name == "CUDA_VISIBLE_DEVICES")?;
        let count = value.known().and_then(list_length);
        if self.for_gaudi() && count.is_none_or(|count| count < self.allocation.cards_per_node()) {
            let fix = "if several multi-rank launches run at the same time, set HABANA_VISIBLE_MODULES for each; otherwise nothing to do";
            let message = "CUDA_VISIBLE_DEVICES has no effect on Gaudi cards";
            self.notes.warning("not-translated", line, message, fix);
        }
        Some(count)
    }

    pub(super) fn check_use_of_cards(&mut self) {
        let Allocation { cards, pods, .. } = *self.allocation;
        match self.max_ranks {
            None if cards > 0 => {
                let fix = "start the training in this file with python, mpirun, torchrun or accelerate, or put srun before it";
                if pods > 1 {
                    let message = "no launch command was found, so nothing would run on the workers' cards";
                    self.notes.error("no-launch", 1, message, fix);
                } else {
                    let message = "no launch command was found, so hpurun does not set up the cards, and only the script's last command decides the exit code";
                    self.notes.warning("no-launch", 1, message, fix);
                }
            }
            Some((ranks, line)) if ranks < cards => {
                let message = format!(
                    "this uses {ranks} of {cards} cards, unless the program starts more processes itself"
                );
                let fix = "start one task for each GPU, or pass a lower --cards";
                self.notes.warning("idle-cards", line, message, fix);
            }
            _ => {}
        }
    }
}
