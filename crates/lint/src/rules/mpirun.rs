//! mpirun's options, against the Open MPI in the image.

use hpurun_shell::{Call, Tool};

use crate::report::{Report, rules};
use crate::workload::{Container, Pod, Role, Workload};

rules! {
    VERSION: Error "open-mpi-version" "mpirun is called in a way that the image's Open MPI rejects or interprets differently";
    ROOT: Warning "mpirun-as-root" "mpirun runs as root without `--allow-run-as-root`";
    CORES: Warning "hard-coded-cores" "The number of cores per rank is hard-coded, but nodes differ";
}

pub fn check(workload: &Workload, report: &mut Report) {
    let Some(pod) = workload.driver() else { return };
    for container in &pod.containers {
        let open_mpi =
            container.release().filter(|_| container.is_stock_image()).and_then(|release| release.facts());
        let launches =
            container.commands.iter().filter_map(|command| Some((command, command.call(Tool::Mpirun)?)));
        let refuses_root = refuses_root(pod, container);
        let lacks_hostfile = workload.pod(Role::Worker).is_some()
            && !container.sets("PRTE_MCA_prte_default_hostfile")
            && !container.has_hidden_variables();
        for (command, mpirun) in launches.filter(|(_, mpirun)| !mpirun.rest.is_empty()) {
            let option = |name: &str| {
                let value = mpirun.value(&[name])?;
                Some((value.text.to_lowercase(), command.program.line(value.word.start)))
            };
            if let Some((mapping, line)) = option("map-by") {
                if let Some(cores) =
                    mapping.split(':').find_map(|part| part.strip_prefix("pe=")?.parse::<u32>().ok())
                {
                    let message = format!(
                        "each rank is bound to {cores} cores, which leaves cores idle on a larger node and fails on a smaller one"
                    );
                    let fix = "launch with `hpurun run`, which divides the CPUs that the Pod has";
                    report.add(CORES, line, message, fix);
                }
                if open_mpi.is_some_and(|facts| facts.open_mpi < 5) && mapping.contains("package") {
                    let fix = "write `socket`, which both versions accept";
                    report.add(VERSION, line, "this image's Open MPI 4 cannot map by `package`", fix);
                }
            }
            if open_mpi.is_some_and(|facts| facts.open_mpi >= 5) {
                if let Some((_, line)) = option("rank-by").filter(|(ranking, _)| ranking == "core") {
                    let fix = "write `--rank-by slot`";
                    report.add(VERSION, line, "this image's Open MPI 5 rejects `--rank-by core`", fix);
                }
                if lacks_hostfile && !names_hosts(&mpirun) {
                    let message = "this image's Open MPI 5 ignores the operator's hostfile, so the ranks start on the launcher";
                    let fix = "add `--hostfile /etc/mpi/hostfile`, or launch with `hpurun run`";
                    report.add(VERSION, command.line, message, fix);
                }
            }
            if refuses_root && !mpirun.has(&["allow-run-as-root"]) {
                let message = "the image runs as root unless the cluster sets another user, and mpirun refuses to run as root";
                report.add(ROOT, command.line, message, "add `--allow-run-as-root`");
            }
        }
    }
}

fn names_hosts(mpirun: &Call) -> bool {
    mpirun.has(&["hostfile", "default-hostfile", "machinefile", "H", "host"])
        || mpirun.values().any(|value| value.text.contains("hostfile"))
}

fn refuses_root(pod: &Pod, container: &Container) -> bool {
    let user =
        [container.node, pod.spec].into_iter().find_map(|owner| owner.count_at("securityContext.runAsUser"));
    container.is_stock_image()
        && user.unwrap_or(0) == 0
        && !container.sets("OMPI_ALLOW_RUN_AS_ROOT")
        && !container.has_hidden_variables()
}
