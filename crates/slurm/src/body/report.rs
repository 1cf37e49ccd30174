//! What the user is told about launches and dropped commands.

use hpurun_core::Severity;
use hpurun_shell::{Arg, Script, Step};

use super::Rewriter;
use crate::allocation::Allocation;
use crate::launch::{Launch, Place, Ranks, list_length};
use crate::slurm_only::{self, Reason};

/// Programs that start others on a Slurm cluster, and not in a Pod.
const OTHER_LAUNCHERS: &str = "singularity apptainer docker podman enroot shifter ibrun aprun jsrun horovodrun salloc ssh pdsh nsys ncu";

impl Rewriter<'_, '_> {
    pub(super) fn check(&mut self, launch: &Launch, place: &Place, line: usize) {
        let Allocation { cards, .. } = *self.allocation;
        let ranks = match launch.ranks {
            Ranks::Single => 1,
            Ranks::Count(count) => count,
            Ranks::Expression(_) => cards.max(1),
        };
        let at_once =
            if place.background && place.repeated { cards } else { ranks.saturating_add(self.in_background) };
        if place.background {
            self.in_background = at_once;
        }
        self.max_ranks = self.max_ranks.max(Some((at_once, line)));
        if ranks == 0 || cards > 0 && ranks > cards {
            let message =
                format!("this starts {ranks} ranks on {cards} cards, but each rank needs its own card");
            let fix = "start one task for each GPU, or pass --cards";
            return self.notes.error("too-many-ranks", line, message, fix);
        }
        let option =
            launch.rank_option(self.allocation).iter().flat_map(|word| [" ", word]).collect::<String>();
        let from = if launch.replaced.is_empty() {
            "this".into()
        } else {
            format!("`{}`", launch.replaced.join(" "))
        };
        let fix = "if the program is written for CUDA, convert it with `hpurun port`";
        self.notes.note("launch", line, format!("{from} becomes `hpurun run{option}`"), fix);
        self.report_warnings(launch, line);
        if launch.prefix.is_empty() {
            self.check_opaque(&launch.rest, line);
        }
        let names_cuda = |arg: &&Arg| {
            let value = arg.text.rsplit('=').next().unwrap_or_default();
            ["cuda", "nccl"].contains(&value) || value.starts_with("cuda:")
        };
        if let Some(arg) = launch.rest.iter().find(names_cuda).filter(|_| self.for_gaudi()) {
            let message =
                format!("the program gets the argument `{}`, but a Gaudi node has no CUDA or NCCL", arg.text);
            let fix = "write hpu for the device, and hccl for the backend";
            self.notes.warning("not-translated", line, message, fix);
        }
    }

    pub(super) fn report_warnings(&mut self, launch: &Launch, line: usize) {
        for (message, fix) in &launch.warnings {
            self.notes.warning("not-translated", line, message, *fix);
        }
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

    /// A command that stays as it is may not work here.
    pub(super) fn check_kept(&mut self, step: &Step, line: usize) {
        self.check_opaque(step.program(), line);
        if OTHER_LAUNCHERS.split(' ').any(|name| name == step.name()) {
            let message = format!("`{}` and what it starts are not converted", step.name());
            let fix = "start the program directly, or with srun for several ranks";
            self.notes.warning("not-read", line, message, fix);
        } else if step.name() == "trap" && step.args.iter().any(|arg| slurm_only::mentions_slurm(&arg.text)) {
            let message = "the Slurm command in this trap will fail";
            self.notes.warning("not-read", line, message, "remove it; use --retries to restart a failed job");
        } else if self.for_gaudi() && step.args.iter().any(|arg| arg.text.contains("torch.cuda")) {
            let fix = "remove it if the job depends on its result; `hpurun check` shows the cards";
            let message = "this calls torch.cuda, but a Gaudi node has no CUDA";
            self.notes.warning("not-translated", line, message, fix);
        }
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

    /// The image finds its own programs and libraries through these.
    pub(super) fn check_search_paths(&mut self, step: &Step, line: usize) {
        for (name, value) in
            step.assigned.iter().filter(|(name, _)| ["PATH", "LD_LIBRARY_PATH"].contains(name))
        {
            if value.known().is_some() {
                let message =
                    format!("this replaces the image's {name}, which its MPI and card libraries need");
                let fix = format!("remove it, or end it with :${name}");
                self.notes.warning("not-translated", line, message, fix);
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
            let message = format!("the commands in {} are not converted", target.text);
            let fix = "if it uses srun, torchrun or modules, move those lines into this file";
            self.notes.warning("not-read", line, message, fix);
        }
    }

    pub(super) fn report(&mut self, step: &Step, reason: Reason, line: usize, script: &Script) {
        let source = script.text[step.statement.span.clone()].lines().next().unwrap_or_default();
        let message = format!("`{}` is dropped", source.chars().take(80).collect::<String>());
        let fix = match reason {
            Reason::Environment => {
                "the job's image provides Python and PyTorch; install other packages for that Python"
            }
            Reason::Terminal => "nothing to do: a job has no terminal",
            Reason::Nvidia => "`hpurun check` shows the cards, and the run folder records their utilization",
            Reason::Query => "use `hpurun status` and `hpurun report` for information about a job",
            Reason::Rendezvous => {
                "nothing to do: hpurun connects the ranks and sets their environment variables"
            }
            Reason::Control => {
                "use --retries to restart a failed job, and `hpurun submit --wait` to chain jobs"
            }
        };
        let severity = if reason == Reason::Control { Severity::Warning } else { Severity::Note };
        self.notes.add(severity, "dropped", line, message, fix.into());
    }
}
