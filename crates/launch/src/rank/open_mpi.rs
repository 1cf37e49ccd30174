//! Open MPI's settings for a rank.

use std::path::{Path, PathBuf};

use super::PlanBuilder;

/// Open MPI refuses to start if both are set.
const INTERFACE_SETTINGS: [&str; 2] = ["btl_tcp_if_include", "btl_tcp_if_exclude"];
const LONGEST_SAFE_HOST_NAME: usize = 56;

impl PlanBuilder<'_> {
    pub(super) fn open_mpi_variables(&mut self) {
        let topology = self.place.topology;
        if topology.world_size == 1 {
            // A rank that starts MPI by itself also starts Open MPI's daemon.
            if self.node.name.len() > LONGEST_SAFE_HOST_NAME {
                let (name, value) = crate::mpirun::LONG_HOST_NAMES;
                self.default(name, value, "Open MPI 4.1 crashes on a host name as long as this one");
            }
            return;
        }
        let why = "containers often may not copy between processes directly";
        self.default("OMPI_MCA_btl_vader_single_copy_mechanism", "none", format!("{why} (Open MPI 4)"));
        self.default("OMPI_MCA_smsc", "^cma", format!("{why} (Open MPI 5)"));
        // Left alone, Open MPI tries every interface, and hangs on one that does not lead to the other Pods.
        if let Some(interface) = self.place.interface.as_ref().filter(|_| !self.user_chose_interface()) {
            self.set("OMPI_MCA_btl_tcp_if_include", interface, "the interface that leads to the launcher");
        }
        if self.job.training().is_some() {
            self.default(
                "OMPI_MCA_mpi_yield_when_idle",
                1,
                "a waiting rank must not take a working one's CPU",
            );
            self.default(
                "OMPI_MCA_pml",
                "ob1",
                "skips the search for fast networks, which MPI does not use here",
            );
            let one_node = topology.local_size == topology.world_size;
            self.default("OMPI_MCA_btl", if one_node { "self,vader" } else { "self,vader,tcp" }, "likewise");
        }
    }

    /// In a variable, or in one of Open MPI's files of settings.
    fn user_chose_interface(&self) -> bool {
        let under = |variable, file| Some(Path::new(self.environment.get(variable)?).join(file));
        let files = [
            under("HOME", ".openmpi/mca-params.conf"),
            under("OPAL_PREFIX", "etc/openmpi-mca-params.conf"),
            Some(PathBuf::from("/etc/openmpi/openmpi-mca-params.conf")),
        ];
        let texts: Vec<_> = files.iter().flatten().flat_map(std::fs::read_to_string).collect();
        INTERFACE_SETTINGS.iter().any(|name| {
            self.environment.get(&format!("OMPI_MCA_{name}")).is_some()
                || texts.iter().flat_map(|text| text.lines()).any(|line| line.trim_start().starts_with(name))
        })
    }
}
