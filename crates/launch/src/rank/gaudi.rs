//! A rank's card, and the variables that the Habana bridge reads as it is imported.

use std::path::PathBuf;

use hpurun_core::{Error, Result, counted};
use hpurun_node::Environment;
use hpurun_node::gaudi::{CARDS_PER_NODE, FIRST_WITH_AUTOLOAD, Release};
use hpurun_node::python::Interpreter;

use super::{PlanBuilder, Variable};
use crate::script;

const VISIBLE_MODULES: &str = "HABANA_VISIBLE_MODULES";
const MODULE_ID: &str = "HLS_MODULE_ID";
const MIGRATION: &str = "PT_HPU_GPU_MIGRATION";

/// Where the emulated cards of one attempt keep their locks and findings.
pub(crate) fn emulator_state(environment: &Environment, id: &str) -> PathBuf {
    environment.scratch_folder().join(format!("emulator-{id}"))
}

impl PlanBuilder<'_> {
    /// The Gaudi software that the rank will use, real or emulated.
    pub(super) fn release(&self) -> Option<Release> {
        let emulated = self.job.emulation.as_ref().map(|emulation| emulation.release);
        let installed = self.job.interpreter.as_ref().and_then(Interpreter::release);
        emulated.or(installed).or_else(|| self.node.driver()?.parse().ok())
    }

    pub(super) fn migration_toolkit(&mut self) -> Result<()> {
        if self.job.migrate {
            if let Some(release) = self.release().filter(|release| *release < FIRST_WITH_AUTOLOAD) {
                return Err(Error::usage(format!(
                    "--migrate needs Gaudi software {FIRST_WITH_AUTOLOAD} or later, and this is {release}"
                ))
                .fix("use a newer image, or convert the script with `hpurun port`"));
            }
            self.set(MIGRATION, 1, "--migrate");
            self.default(
                "PT_HPU_CONVERT_FP16_TO_BF16_FOR_MIGRATION",
                1,
                "first-generation cards have no float16",
            );
        }
        if self.job.migrate
            || self.environment.get(MIGRATION).is_some_and(|on| on == "1" || on.eq_ignore_ascii_case("true"))
        {
            self.default(
                "PT_HPU_AUTOLOAD",
                1,
                "a CUDA script does not import the bridge, which loads the toolkit",
            );
        }
        Ok(())
    }

    /// Returns the NUMA node of each local rank's card.
    pub(super) fn assign_card(&mut self) -> Result<Vec<Option<u32>>> {
        let topology = self.place.topology;
        let ranks = topology.local_size as usize;
        let modules = self.modules()?;
        let cards = modules.as_ref().map_or(self.node.cards.len(), Vec::len);
        let own = self.environment.get(MODULE_ID);
        // Another launcher's wrapper may have given each rank a card of its own.
        if ranks > cards && !(self.place.foreign && own.is_some()) {
            return Err(Error::usage(format!(
                "{ranks} ranks on {}, and {} visible",
                self.node.name,
                counted(cards, "card")
            ))
            .fix(format!("lower -n or slotsPerWorker to {cards}, or raise the habana.ai/gaudi limit")));
        }
        let pinned = modules.as_ref().filter(|_| self.leaves_node_whole().is_none());
        match (own, pinned) {
            (Some(own), _) => {
                if ranks > 1 && !self.place.foreign {
                    self.warn(
                        format!("{MODULE_ID}={own} gives every rank the same card"),
                        format!("unset {MODULE_ID}"),
                    );
                }
                self.plan.module_id = own.parse().ok();
                self.set(MODULE_ID, own, "already set");
            }
            (None, Some(modules)) => {
                let module = modules[topology.local_rank as usize];
                self.plan.module_id = Some(module);
                self.set(MODULE_ID, module, format!("entry {} of {VISIBLE_MODULES}", topology.local_rank));
            }
            (None, None) => {}
        }
        self.bridge_folders();
        self.default(
            "USE_HUB_KERNELS",
            0,
            "transformers' downloaded kernels refuse a model that is on an HPU",
        );
        let numa_node =
            |module: &u32| self.node.cards.iter().find(|card| card.module_id == Some(*module))?.numa_node;
        Ok(modules.iter().flatten().take(ranks).map(numa_node).collect())
    }

    /// The module IDs by local rank. `None` if an old driver does not show them.
    fn modules(&mut self) -> Result<Option<Vec<u32>>> {
        let present: Option<Vec<u32>> = match &self.job.emulation {
            Some(emulation) => {
                // A CUDA script chooses DataParallel by the count of cards, which in a job is the count of ranks.
                let least = if self.job.migrate && !script::starts_ranks(&self.job.work) {
                    1
                } else {
                    CARDS_PER_NODE
                };
                let cards = emulation.cards.unwrap_or(least.max(self.place.topology.local_size));
                let card = hpurun_emulator::Emulation {
                    generation: emulation.generation as u8,
                    release: emulation.release.to_string(),
                    cards,
                };
                for (name, value) in
                    hpurun_emulator::variables(&card, &emulator_state(self.environment, &self.place.id))
                {
                    self.set(&name, value, "the emulator");
                }
                Some((0..cards).collect())
            }
            None => self.node.cards.iter().map(|card| card.module_id).collect(),
        };
        let joined = |modules: &[u32]| modules.iter().map(u32::to_string).collect::<Vec<_>>().join(",");
        let Some(listed) = self.environment.get(VISIBLE_MODULES) else {
            match &present {
                Some(modules) => {
                    self.set(VISIBLE_MODULES, joined(modules), "the cards that this container has")
                }
                None => self.plan.variables.push(Variable {
                    name: VISIBLE_MODULES.to_owned(),
                    value: None,
                    why: "the driver shows no module IDs, so the bridge chooses the card".to_owned(),
                }),
            }
            return Ok(present);
        };
        let refuse = |why: String| {
            Error::usage(format!("{VISIBLE_MODULES}={listed} {why}")).fix("unset it: hpurun finds the cards")
        };
        let modules: Vec<u32> =
            (listed.split(',').map(|entry| entry.trim().parse()).collect::<std::result::Result<_, _>>())
                .map_err(|_| refuse("is not a list of module IDs, such as 0,1".to_owned()))?;
        for (index, module) in modules.iter().enumerate() {
            if modules[..index].contains(module) {
                return Err(refuse(format!("names module {module} twice")));
            }
            if let Some(present) = present.as_ref().filter(|present| !present.contains(module)) {
                return Err(refuse(format!(
                    "names module {module}, but this container has {}",
                    joined(present)
                )));
            }
        }
        self.set(VISIBLE_MODULES, listed, "already set");
        Ok(Some(modules))
    }

    fn bridge_folders(&mut self) {
        let scratch = self.environment.scratch_folder();
        let release =
            self.job.interpreter.as_ref().and_then(|python| python.bridge.as_deref()).unwrap_or("any");
        let recipes = scratch.join(format!("recipes-{release}")).display().to_string();
        // Commas separate the fields, and release 1.19 refuses a fourth.
        if !recipes.contains(',') {
            let why = "the node's ranks share compiled graphs, on its own disk";
            self.default("PT_HPU_RECIPE_CACHE_CONFIG", format!("{recipes},false,1024"), why);
        }
        if let Some(logs) = self.environment.spare_log_folder() {
            self.set("HABANA_LOGS", logs.display(), "the folder that was set is not writable");
        }
    }
}
