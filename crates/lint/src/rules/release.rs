//! Gaudi software releases that should be the same.

use hpurun_node::gaudi::Release;
use hpurun_shell::Arg;

use crate::command::Command;
use crate::report::{Report, rules};
use crate::workload::{Role, Workload};

rules! {
    CODE: Warning "release-mismatch" "Intel's model code is fetched for a different Gaudi release than the image's";
    IMAGES: Warning "image-mismatch" "Launcher and workers have images of different Gaudi releases";
}

pub fn check(workload: &Workload, report: &mut Report) {
    for container in workload.containers() {
        let Some(image) = container.release() else { continue };
        let from_intel =
            container.program.is_some_and(|program| program.text.to_lowercase().contains("habanaai/"));
        for command in &container.commands {
            if let Some(code) = fetched(command, from_intel).filter(|code| *code != image) {
                let message = format!("this code is for Gaudi release {code}, but the image has {image}");
                let fix = format!("fetch the {image} branch, or use the {code} image");
                report.add(CODE, command.line, message, fix);
            }
        }
    }
    let image = |role| {
        let container = workload.pod(role)?.first()?;
        Some((container.release()?, container.node.line_at("image")))
    };
    if let Some(((launcher, _), (worker, line))) = image(Role::Launcher).zip(image(Role::Worker))
        && launcher != worker
    {
        let message = format!("the workers have Gaudi release {worker}, but the launcher has {launcher}");
        let fix = "use one image for both, so that their MPI and library versions match";
        report.add(IMAGES, line, message, fix);
    }
}

/// The release in `git clone -b R`, `git checkout R`, `pip install git+...@R`, or the variable from which
/// Voyager's set-up scripts take their branch.
fn fetched(command: &Command, from_intel: bool) -> Option<Release> {
    let release = |text: &str| {
        text.trim_start_matches(['v', 'r']).parse().ok().filter(|release: &Release| release.0 == 1)
    };
    let args = command.step.program();
    // Intel's other repositories, such as its forks, keep versions of their own.
    let versioned = |arg: &Arg| {
        let address = arg.text.to_lowercase();
        ["model-references", "deepspeed", "megatron", "gaudi-tutorials", "setup_and_install"]
            .iter()
            .any(|name| address.contains(&format!("habanaai/{name}")))
    };
    let after = |options: &[&str]| {
        args.windows(2)
            .find(|pair| options.contains(&pair[0].text.as_str()))
            .and_then(|pair| release(&pair[1].text))
    };
    match (command.step.name(), args.iter().find(|arg| versioned(arg))) {
        ("git", Some(_)) => after(&["-b", "--branch"])
            .or_else(|| args.iter().find_map(|arg| release(arg.text.strip_prefix("--branch=")?))),
        ("git", None) if from_intel => after(&["checkout"]).filter(|release| release.facts().is_some()),
        (_, Some(address)) => release(address.text.rsplit_once('@')?.1.split('#').next()?),
        _ => command
            .step
            .assigned
            .iter()
            .find(|(name, _)| name.starts_with("SYNAPSE") && name.contains("VER"))
            .and_then(|(_, value)| release(&value.text)),
    }
}
