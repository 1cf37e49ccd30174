//! What the user is told about launches and dropped commands.

use hpurun_shell::{Arg, Script, Step};

use super::Rewriter;
use crate::allocation::Allocation;
use crate::launch::{Launch, Place, Ranks, list_length};
use crate::plumbing::{self, Reason};

/// Programs that start others on a Slurm cluster, and not in a Pod.
const OTHER_LAUNCHERS: &str = "singularity apptainer docker podman enroot shifter ibrun aprun jsrun horovodrun salloc ssh pdsh nsys ncu";

impl Rewriter<'_, '_> {
    pub(super) fn check(&mut self, launch: &Launch, place: &Place, line: usize) {
        let Allocation { cards, .. } = *self.allocation;
        let ranks = match launch.ranks {
            Ranks::Alone => 1,
            Ranks::Count(count) => count,
            Ranks::Expression(_) => cards.max(1),
        };
        let at_once =
            if place.background && place.repeated { cards } else { ranks.saturating_add(self.in_background) };
        if place.background {
            self.in_background = at_once;
        }
        self.widest = self.widest.max(Some((at_once, line)));
        if ranks == 0 || cards > 0 && ranks > cards {
            let message =
                format!("this starts {ranks} ranks on {cards} cards, and each rank needs a card of its own");
            return self.notes.error(
                "too-many-ranks",
                line,
                message,
                "start one task for each GPU, or pass --cards",
            );
        }
        let option =
            launch.rank_option(self.allocation).iter().flat_map(|word| [" ", word]).collect::<String>();
        let from = if launch.replaced.is_empty() {
            "this".into()
        } else {
            format!("`{}`", launch.replaced.join(" "))
        };
        self.notes.note(
            "launch",
            line,
            format!("{from} becomes `hpurun run{option}`"),
            "if the program is written for CUDA, `hpurun port` adapts it",
        );
        self.report_losses(launch, line);
        if launch.lead.is_empty() {
            self.check_opaque(&launch.rest, line);
        }
        let names_cuda = |arg: &&Arg| {
            let value = arg.text.rsplit('=').next().unwrap_or_default();
            ["cuda", "nccl"].contains(&value) || value.starts_with("cuda:")
        };
        if let Some(arg) = launch.rest.iter().find(names_cuda).filter(|_| self.for_gaudi()) {
            let message = format!("the program is given `{}`, which a Gaudi node lacks", arg.text);
            self.notes.warning(
                "not-translated",
                line,
                message,
                "write hpu for the device, and hccl for the backend",
            );
        }
    }

    pub(super) fn report_losses(&mut self, launch: &Launch, line: usize) {
        for (message, fix) in &launch.losses {
            self.notes.warning("not-translated", line, message, *fix);
        }
    }

    /// If this step sets `CUDA_VISIBLE_DEVICES`: to how many GPUs, where that is known.
    pub(super) fn chosen_gpus(&mut self, step: &Step, line: usize) -> Option<Option<u32>> {
        let (_, value) = step.assigned.iter().rfind(|(name, _)| *name == "CUDA_VISIBLE_DEVICES")?;
        let count = value.known().and_then(list_length);
        if self.for_gaudi() && count.is_none_or(|count| count < self.allocation.cards_per_node()) {
            let fix = "nothing, unless launches of several ranks run at once: give each of those its own HABANA_VISIBLE_MODULES";
            self.notes.warning(
                "not-translated",
                line,
                "CUDA_VISIBLE_DEVICES does not choose or hide Gaudi cards",
                fix,
            );
        }
        Some(count)
    }

    /// A command that stays as it is may not work here.
    pub(super) fn check_kept(&mut self, step: &Step, line: usize) {
        self.check_opaque(step.program(), line);
        if OTHER_LAUNCHERS.split(' ').any(|name| name == step.name()) {
            let message = format!("`{}` and what it starts are not converted", step.name());
            self.notes.warning(
                "not-read",
                line,
                message,
                "start the program itself, with srun for several ranks",
            );
        } else if step.name() == "trap" && step.args.iter().any(|arg| plumbing::mentions_slurm(&arg.text)) {
            let message = "the Slurm command of this trap will fail";
            self.notes.warning("not-read", line, message, "remove it; --retries starts a failed job again");
        } else if self.for_gaudi() && step.args.iter().any(|arg| arg.text.contains("torch.cuda")) {
            let fix = "remove it if the job depends on the answer; `hpurun check` shows the cards";
            self.notes.warning("not-translated", line, "this asks for CUDA, which a Gaudi node lacks", fix);
        }
    }

    pub(super) fn check_use_of_cards(&mut self) {
        let Allocation { cards, pods, .. } = *self.allocation;
        match self.widest {
            None if cards > 0 => {
                let fix = "start the training in this file with python, mpirun, torchrun or accelerate, or put srun before it";
                if pods > 1 {
                    self.notes.error(
                        "no-launch",
                        1,
                        "no launch was found, so nothing would run on the workers' cards",
                        fix,
                    );
                } else {
                    self.notes.warning(
                        "no-launch",
                        1,
                        "no launch was found, so the script runs without hpurun's set-up of the cards, and only its last command can fail the job",
                        fix,
                    );
                }
            }
            Some((ranks, line)) if ranks < cards => {
                let message = format!(
                    "this uses {ranks} of {cards} cards, unless the program starts more processes itself"
                );
                self.notes.warning(
                    "idle-cards",
                    line,
                    message,
                    "start one task for each GPU, or pass a lower --cards",
                );
            }
            _ => {}
        }
    }

    /// The image finds its own programs and libraries through these.
    pub(super) fn check_search_paths(&mut self, step: &Step, line: usize) {
        for (name, value) in
            step.assigned.iter().filter(|(name, _)| ["PATH", "LD_LIBRARY_PATH"].contains(name))
        {
            if value.known().is_some() {
                let message =
                    format!("this replaces the image's {name}, which its MPI and card libraries need");
                self.notes.warning(
                    "not-translated",
                    line,
                    message,
                    format!("remove it, or end it with :${name}"),
                );
            }
        }
    }

    /// Another script, or a command in a variable, may hold more of Slurm.
    fn check_opaque(&mut self, args: &[Arg], line: usize) {
        let target = match args {
            [shell] if matches!(shell.file_name(), "bash" | "sh") => Some(shell),
            [shell, script, ..] if matches!(shell.file_name(), "bash" | "sh" | "source" | ".") => {
                Some(script).filter(|script| !script.text.starts_with('-'))
            }
            [program, ..] => Some(program)
                .filter(|program| program.text.ends_with(".sh") || program.file_name().starts_with('$')),
            [] => None,
        };
        if let Some(target) = target {
            let message = format!("what {} runs is not converted", target.text);
            self.notes.warning(
                "not-read",
                line,
                message,
                "if it uses srun, torchrun or modules, move those lines into this file",
            );
        }
    }

    pub(super) fn report(&mut self, step: &Step, reason: Reason, line: usize, script: &Script) {
        let source = script.text[step.statement.span.clone()].lines().next().unwrap_or_default();
        let message = format!("`{}` is dropped", source.chars().take(80).collect::<String>());
        match reason {
            Reason::Environment => self.notes.note(
                "dropped",
                line,
                message,
                "the job's image supplies Python and PyTorch; install other packages for it",
            ),
            Reason::Terminal => {
                self.notes.note("dropped", line, message, "nothing to do: a job has no terminal")
            }
            Reason::Nvidia => self.notes.note(
                "dropped",
                line,
                message,
                "`hpurun check` shows the cards, and the run folder records their use",
            ),
            Reason::Query => self.notes.note(
                "dropped",
                line,
                message,
                "`hpurun status` and `hpurun report` tell about a job",
            ),
            Reason::Rendezvous => self.notes.note(
                "dropped",
                line,
                message,
                "nothing to do: hpurun connects the ranks and gives each its variables",
            ),
            Reason::Control => self.notes.warning(
                "dropped",
                line,
                message,
                "--retries starts a failed job again, and `hpurun submit --wait` chains jobs",
            ),
        }
    }
}
